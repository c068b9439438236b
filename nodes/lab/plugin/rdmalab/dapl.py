import sys

from nodes.api.dapl import *  # noqa: F403 (for type checkers)

sys.modules[__name__] = sys.modules["nodes.api.dapl"]
