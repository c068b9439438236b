"""Scenarios, and running them as processes or in virtual time."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nodes.base.errors import InputError as InputError
    from nodes.lab.commands import Process as Process
    from nodes.lab.lab import Lab as Lab
    from nodes.lab.lab import open_lab as open_lab
    from nodes.lab.loop.stalls import StallError as StallError
    from nodes.lab.loop.watch import run_virtually as run_virtually
    from nodes.lab.results.model import Result as Result
    from nodes.lab.results.trace import Trace as Trace
    from nodes.lab.scenario.model import load_scenario as load_scenario
    from nodes.lab.scenario.run import run_scenario as run_scenario
    from nodes.lab.workbench.frame_port import FramePort as FramePort
    from nodes.lab.workbench.frame_port import SentFrame as SentFrame
    from nodes.lab.workbench.job import Job as Job
    from nodes.lab.workbench.workbench import Workbench as Workbench

_HOMES = {
    "FramePort": "nodes.lab.workbench.frame_port",
    "InputError": "nodes.base.errors",
    "Job": "nodes.lab.workbench.job",
    "Lab": "nodes.lab.lab",
    "Process": "nodes.lab.commands",
    "Result": "nodes.lab.results.model",
    "SentFrame": "nodes.lab.workbench.frame_port",
    "StallError": "nodes.lab.loop.stalls",
    "Trace": "nodes.lab.results.trace",
    "Workbench": "nodes.lab.workbench.workbench",
    "load_scenario": "nodes.lab.scenario.model",
    "open_lab": "nodes.lab.lab",
    "run_scenario": "nodes.lab.scenario.run",
    "run_virtually": "nodes.lab.loop.watch",
}
if not TYPE_CHECKING:  # type checkers go by the imports above
    __all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    """Loads on first use, since `rdmalab --help` passes through here and must not load scapy."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
