"""Lists the public surface. `python -m tests.public.surface > tests/public/api.txt` renews it."""

import inspect
import re
from enum import Enum
from importlib import import_module
from pathlib import Path

import msgspec
import typer.main
from scapy.packet import Packet

from nodes.cli.main import app
from nodes.host.settings import Settings
from nodes.lab.scenario.loader import bundled_programs, load_program
from tests.support.tools import ROOT

PACKAGES = [
    "nodes.api",
    "nodes.api.dapl",
    "nodes.api.wsd",
    "nodes.lab",
    "nodes.lab.explore",
    "wire.analysis",
]
LAYERS = [f"wire.layers.{name}" for name in ("transport", "mad", "cm", "sa", "roce", "iwarp")]
# The engines' side of public classes, whose names the manual uses for other things.
INTERNAL = {
    "Job.run", "Job.outcome", "Lab.describe", "Process.run", "Process.report", "Ia.debug",
    "EventChannel.peek", "EventChannel.get_nowait",
    "CmId.report", "Connection.accepted", "ProtectionDomain.local", "ProtectionDomain.remote",
    "MemoryRegion.memory",
    "MemoryRegion.invalidate", "MemoryRegion.windows", "MemoryRegion.holds", "MemoryWindow.bind",
    "MemoryWindow.invalidate", "QueuePair.drop", "QueuePair.fail", "QueuePair.refuse",
    "SharedReceiveQueue.post", "SharedReceiveQueue.take", "SharedReceiveQueue.complete",
}  # fmt: skip
# What the manual says of attributes that only an instance has. A test finds each on a live one.
INSTANCE_ATTRIBUTES = {
    "CmError": "event private_data status",
    "CmId": "context qp settings",
    "CompletionError": "status wc",
    "CompletionQueue": "cqe handler",
    "Connection": "id param",
    "Crossing": "kinds outgoing peer time_ns",
    "Node": "address fabric name",
    "QueuePair": "attr event_handler pd qp_num qp_type recv_cq send_cq srq state",
    "VerbsError": "errno",
    "Cr": "private_data remote",
    "DatError": "code",
    "Ep": "attr state",
    "Evd": "upcall",
    "Ia": "async_evd attr",
    "Lmr": "view",
    "Psp": "conn_qual",
    "Socket": "state",
    "WsaError": "code",
    "Workbench": "trace",
    "Job": "done error result",
}


def documented():
    """The words that the manual sets in code."""
    text = "\n".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    return set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))))


def call(function):
    """A signature without its types, whose spelling differs between Python versions."""
    parameters = [
        parameter.replace(
            annotation=parameter.empty,
            default=parameter.empty if parameter.default is parameter.empty else ...,
        )
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    shown = str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")
    return shown + " async" * inspect.iscoroutinefunction(function)


def members(name, kind, words):
    if issubclass(kind, Enum):
        yield from (f"{name}.{key} = {member.value}" for key, member in kind.__members__.items())
        return
    fields = getattr(kind, "__struct_fields__", None) or getattr(kind, "__dataclass_fields__", ())
    yield f"{name}: {', '.join(fields)}" if fields else name
    ours = [base for base in kind.__mro__ if base.__module__.startswith(("nodes.", "wire."))]
    for key in sorted({key for base in ours for key in vars(base)} & words - set(fields)):
        if not key.startswith("_") and f"{kind.__name__}.{key}" not in INTERNAL:
            member = getattr(kind, key)
            yield f"{name}.{key}{call(member) if inspect.isfunction(member) else ''}"
    yield from (f"{name}.{key}" for key in INSTANCE_ATTRIBUTES.get(kind.__name__, "").split())


def settings(prefix, kind):
    for field in msgspec.structs.fields(kind):
        if inspect.isclass(field.type) and issubclass(field.type, msgspec.Struct):
            yield from settings(f"{prefix}{field.name}.", field.type)
        else:
            yield f"setting {prefix}{field.name} = {field.default}"


def surface():
    words = documented()
    for package in map(import_module, PACKAGES):
        for key in sorted(package.__all__):
            name, value = f"{package.__name__}.{key}", getattr(package, key)
            if inspect.isclass(value) and value.__module__ != "typing":
                yield from members(name, value, words)
            else:
                yield name + (call(value) if inspect.isfunction(value) else "")
    yield from (f"rdmalab.{name}" for name in import_module("rdmalab")._MODULES)
    for module in map(import_module, LAYERS):
        for key, value in sorted(vars(module).items()):
            ours = getattr(value, "__module__", "") == module.__name__ and not key.startswith("_")
            if ours and inspect.isclass(value) and issubclass(value, Packet) and value.fields_desc:
                yield f"{module.__name__}.{key}: {', '.join(f.name for f in value.fields_desc)}"
    for name, command in typer.main.get_command(app).commands.items():
        flags = [flag for p in command.params for flag in p.opts + p.secondary_opts]
        yield from (f"rdmalab {name} {flag}" for flag in sorted(flags) if flag.startswith("-"))
    for name in bundled_programs():
        yield from (f"program {name} {key}" for key in load_program(name, Path()).parameters)
    yield from settings("", Settings)
    plugin = (ROOT / "nodes/lab/plugin/rdmalab_pytest.py").read_text()
    yield from (f"pytest {name}" for name in sorted(set(re.findall(r"\brdma_\w+", plugin)) & words))


if __name__ == "__main__":
    print("\n".join(surface()))
