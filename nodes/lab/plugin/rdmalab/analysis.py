"""`rdmalab.analysis` is `wire.analysis`."""

from rdmalab import _become

TYPE_CHECKING = False
if TYPE_CHECKING:
    from wire.analysis import *  # noqa: F403

_become(__name__)
