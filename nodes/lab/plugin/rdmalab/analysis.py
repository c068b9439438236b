import sys

from wire.analysis import *  # noqa: F403 (for type checkers)

sys.modules[__name__] = sys.modules["wire.analysis"]
