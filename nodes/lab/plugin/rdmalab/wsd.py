"""`rdmalab.wsd` is `nodes.api.wsd`."""

from rdmalab import _become

TYPE_CHECKING = False
if TYPE_CHECKING:
    from nodes.api.wsd import *  # noqa: F403

_become(__name__)
