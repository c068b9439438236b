"""Loads the hot modules as mypyc compiled them, if that was done from these very sources.

A build lies in a folder that is named after its sources and its Python, so an edit or another
Python finds none, and runs the sources. So does a process with RDMALAB_PURE set.
"""

import linecache
import os
import sys
import zlib
from functools import partial
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader, ModuleSpec
from importlib.util import spec_from_file_location

ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
BUILDS = os.path.join(ROOT, "wire", "_compiled")
LIBRARY = "wire._hot"

# docs/architecture.md says what a module must keep to, to be listed here.
COMPILED = """
    nodes.base.env nodes.base.progress nodes.base.timers nodes.base.virtual_time
    nodes.ib.cm.connection nodes.ib.cm.exchange nodes.ib.cm.manager nodes.ib.cm.sidr nodes.ib.gsi
    nodes.ib.headers nodes.ib.placement nodes.ib.rc.requester nodes.ib.rc.responder
    nodes.ib.rc.selective nodes.ib.rc.service nodes.ib.segmentation nodes.ib.stack
    nodes.kernel.call nodes.kernel.descriptors nodes.kernel.hosts.netlink nodes.kernel.hosts.tree
    nodes.kernel.kernel nodes.kernel.linux.copier nodes.kernel.linux.cycle_counter
    nodes.kernel.linux.procfs nodes.kernel.linux.ptrace nodes.kernel.linux.seccomp
    nodes.kernel.linux.stand_ins
    nodes.kernel.linux.syscalls nodes.kernel.pinning.address_space nodes.kernel.pinning.calls
    nodes.kernel.pinning.live nodes.kernel.pinning.memory nodes.kernel.processes
    nodes.kernel.realtime.call nodes.kernel.realtime.doorbells nodes.kernel.realtime.scheduler
    nodes.kernel.realtime.turns nodes.kernel.scheduler nodes.kernel.services
    nodes.kernel.stacks.history nodes.kernel.stacks.origins nodes.kernel.syscalls.files
    nodes.kernel.syscalls.table nodes.kernel.tracer.calls.blocking
    nodes.kernel.tracer.calls.channels nodes.kernel.tracer.calls.clocks
    nodes.kernel.tracer.calls.futexes nodes.kernel.tracer.calls.identity
    nodes.kernel.tracer.calls.temporaries nodes.kernel.tracer.calls.verbs nodes.kernel.tracer.drag
    nodes.kernel.tracer.fairness nodes.kernel.tracer.idling nodes.kernel.tracer.lifecycle
    nodes.kernel.tracer.running nodes.kernel.tracer.scheduler nodes.kernel.tracer.signals
    nodes.kernel.tracer.tracee nodes.kernel.tracer.tracer nodes.kernel.ucma.commands
    nodes.kernel.ucma.file nodes.kernel.ucma.queries nodes.kernel.uverbs.completions
    nodes.kernel.uverbs.context nodes.kernel.uverbs.cq_commands nodes.kernel.uverbs.data_path
    nodes.kernel.uverbs.file nodes.kernel.uverbs.memory_commands nodes.kernel.uverbs.qp_commands
    nodes.kernel.uverbs.qp_masks nodes.kernel.uverbs.receives nodes.kernel.uverbs.rings
    nodes.kernel.uverbs.sends nodes.kernel.uverbs.srq_commands
    nodes.lab.checks.completions nodes.lab.checks.memory
    nodes.link.congestion.control nodes.link.congestion.dcqcn nodes.link.faults.interceptor
    nodes.link.faults.matcher nodes.link.framing.arrival nodes.link.framing.roce_icrc
    nodes.link.media.udp nodes.link.network.buffer nodes.link.network.event_queue
    nodes.link.network.host_port nodes.link.network.line_rate nodes.link.network.link_layer
    nodes.link.network.ports nodes.link.network.switch nodes.link.network.timeline nodes.link.port
    nodes.link.scheduler.flow nodes.link.scheduler.socket_buffer
    nodes.verbs.device nodes.verbs.memory.backing nodes.verbs.memory.scatter
    nodes.verbs.misuse.buffers nodes.verbs.misuse.intervals nodes.verbs.pd nodes.verbs.qp
    nodes.verbs.queues.send
    wire.analysis.ib.bulk_shortcut wire.analysis.ib.rc.flow wire.analysis.ib.rc.requests
    wire.analysis.iwarp.bulk_shortcut wire.analysis.iwarp.mpa wire.analysis.iwarp.tcp
    wire.analysis.iwarp.work wire.analysis.traffic
    wire.capture.frame wire.capture.pcap wire.capture.pcapng wire.capture.rotation
    wire.ib.opcodes
    wire.iwarp.classify wire.iwarp.fpdu wire.iwarp.reassembly
""".split()  # noqa: SIM905
# Compiled code also holds the types and constants of what it imports from these.
_FOLDERS = (
    "wire",
    "nodes/base",
    "nodes/ib",
    "nodes/link",
    "nodes/verbs",
    "nodes/kernel",
    "nodes/lab/checks",
)


def sources(root: str) -> list[str]:
    """All that the compiler reads, relative to `root`."""
    found = ["nodes/__init__.py", "nodes/lab/__init__.py"]
    for top in _FOLDERS:
        for folder, inner, files in os.walk(os.path.join(root, top)):
            inner[:] = [name for name in inner if not name.startswith(("_", "."))]
            folder = folder[len(root) + 1 :]
            found += [f"{folder}/{name}" for name in files if _is_module(name)]
    return sorted(found)


def _is_module(name: str) -> bool:
    return name.endswith(".py") and name[:-3].isidentifier()


def build_name(root: str = ROOT) -> str:
    text = []
    for name in sources(root):
        with open(os.path.join(root, name), "rb", buffering=0) as file:
            text += [name.encode(), file.read()]
    whole = b"\0".join(text)
    python = EXTENSION_SUFFIXES[0].split(".")[1]
    return f"{python}-{zlib.crc32(whole):08x}{zlib.adler32(whole):08x}"


class _Finder:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._names = {*COMPILED, f"{LIBRARY}__mypyc"}

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self._names:
            return None
        path = os.path.join(self._folder, name + EXTENSION_SUFFIXES[0])
        return spec_from_file_location(name, path, loader=ExtensionFileLoader(name, path))


def _read(file: str) -> str:
    with open(os.path.join(ROOT, file), encoding="utf-8") as source:
        return source.read()


def _find_build() -> bool:
    if os.environ.get("RDMALAB_PURE") or not os.path.isdir(BUILDS):
        return False
    if not os.path.isdir(folder := os.path.join(BUILDS, build_name())):
        return False
    sys.meta_path.insert(0, _Finder(folder))
    for name in COMPILED:  # a compiled frame names its source by a relative path
        file = name.replace(".", "/") + ".py"
        linecache.cache[file] = (partial(_read, file),)
    return True


IS_COMPILED = _find_build()
