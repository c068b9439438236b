"""rdmalab: an RDMA network in ordinary processes.

    bench = rdmalab.Workbench()
    a, b = bench.add_nodes("a", "b")

This module is the front door to the public API, whose names live in `nodes` and `wire`. Each is
loaded on first use, so importing it costs next to nothing.
"""

from importlib import import_module

TYPE_CHECKING = False  # importing `typing` would take longer than all the rest
if TYPE_CHECKING:
    from nodes.api import *  # noqa: F403
    from nodes.api import dapl as dapl
    from nodes.api import wsd as wsd
    from nodes.lab import *  # noqa: F403
    from nodes.lab.explore import explore as explore
    from wire.analysis import CaptureError as CaptureError
    from wire.analysis import Finding as Finding
    from wire.analysis import NoRdmaError as NoRdmaError
    from wire.analysis import Packet as Packet
    from wire.analysis import Report as Report
    from wire.analysis import explain as explain
    from wire.analysis import read_packets as read_packets

# If two export a name, the first wins: `Connection` is the one that `connect` gives.
_PACKAGES = ("nodes.lab", "nodes.api", "wire.analysis", "nodes.lab.explore")
_MODULES = {
    "api": "nodes.api",
    "dapl": "nodes.api.dapl",
    "wsd": "nodes.api.wsd",
    "analysis": "wire.analysis",
}


def _shadowing() -> str:
    """The project's own module, if it has one with the name of an rdmalab package."""
    from importlib.util import find_spec
    from os.path import exists, join

    for package, proof in (("nodes", "lab/pytest_support.py"), ("wire", "kinds.py")):
        spec = find_spec(package)
        folders = list(spec.submodule_search_locations or ()) if spec else []
        if spec and not any(exists(join(folder, proof)) for folder in folders):
            return f"{spec.origin or folders[0]} hides rdmalab's package '{package}'; rename it"
    return ""


def _public_names() -> list[str]:
    return sorted({*_MODULES, *(n for name in _PACKAGES for n in import_module(name).__all__)})


def _find(name: str) -> object:
    if name == "__version__":
        from importlib.metadata import version

        return version("rdmalab")
    if name == "__all__" or not name.startswith("_"):
        if problem := _shadowing():
            raise ImportError(problem)
        if name == "__all__":
            return _public_names()
        if name in _MODULES:
            return import_module(_MODULES[name])
        for package in map(import_module, _PACKAGES):
            if name in package.__all__:
                return getattr(package, name)
    raise AttributeError(f"module 'rdmalab' has no attribute {name!r}")


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        globals()[name] = value = _find(name)
        return value

    def __dir__() -> list[str]:
        return _public_names()
