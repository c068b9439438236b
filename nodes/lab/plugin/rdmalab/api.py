import sys

from nodes.api import *  # noqa: F403 (for type checkers)

sys.modules[__name__] = sys.modules["nodes.api"]
