"""`rdmalab.dapl` is `nodes.api.dapl`."""

from rdmalab import _become

TYPE_CHECKING = False
if TYPE_CHECKING:
    from nodes.api.dapl import *  # noqa: F403

_become(__name__)
