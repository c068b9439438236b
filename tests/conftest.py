import sys
from pathlib import Path

# This tree's plugin, whether or not the tree is the one that is installed.
sys.path.append(str(Path(__file__).parents[1] / "nodes/lab/plugin"))
pytest_plugins = ["rdmalab_pytest", "pytester"]
