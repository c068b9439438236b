"""Scenarios, and running them as processes or in virtual time."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nodes.base.errors import InputError
    from nodes.lab.commands import Process
    from nodes.lab.lab import Lab, open_lab
    from nodes.lab.loop.stalls import StallError
    from nodes.lab.loop.watch import run_virtually
    from nodes.lab.results.model import Result
    from nodes.lab.results.trace import Trace
    from nodes.lab.scenario.model import load_scenario
    from nodes.lab.scenario.run import run_scenario
    from nodes.lab.workbench.frame_port import FramePort, SentFrame
    from nodes.lab.workbench.job import Job
    from nodes.lab.workbench.workbench import Workbench

__all__ = [
    "FramePort",
    "InputError",
    "Job",
    "Lab",
    "Process",
    "Result",
    "SentFrame",
    "StallError",
    "Trace",
    "Workbench",
    "load_scenario",
    "open_lab",
    "run_scenario",
    "run_virtually",
]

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


def __getattr__(name: str) -> Any:
    """Loads on first use, since `rdmalab --help` passes through here and must not load scapy."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
