"""`rdmalab.api` is `nodes.api`."""

from rdmalab import _become

TYPE_CHECKING = False
if TYPE_CHECKING:
    from nodes.api import *  # noqa: F403

_become(__name__)
