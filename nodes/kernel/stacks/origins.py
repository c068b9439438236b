"""Records where a thread stands, in a few microseconds. Only what is reported is ever resolved."""

from contextlib import suppress
from typing import NamedTuple

from nodes.base.stacks import Stack, stack_of
from nodes.kernel.call import Call
from nodes.kernel.linux import cycle_counter, procfs, ptrace
from nodes.kernel.linux.copier import Copier
from nodes.kernel.linux.memory import PAGE
from nodes.kernel.linux.ptrace import Registers
from nodes.kernel.processes import Process, ProcessTable, Thread

NEAR, WHOLE = 4096, 1 << 20
"""Bytes of a stack: enough for the innermost frames, and for all of them."""
_ABOVE_TOP = 64  # an unwinder looks there for the outermost frame's caller


class Image(NamedTuple):
    """What a process had mapped."""

    program: str
    maps: bytes

    @property
    def uses_verbs(self) -> bool:
        return b"/libibverbs" in self.maps or b"/memfd:uverbs" in self.maps


class Origin:
    """It stays good after its process has ended."""

    def __init__(
        self, thread: int, image: Image, registers: Registers | tuple[int, int], memory: bytes
    ) -> None:
        self.thread, self.image = thread, image
        self.registers = registers  # or only the stack pointer and the program counter
        self.memory = memory  # from the stack pointer up

    def numbered(self, thread: int) -> "Origin":
        """0 is for a thread that is alone in its process."""
        return Origin(thread, self.image, self.registers, self.memory)

    def stack(self, what: str) -> Stack:
        """The first takes some 0.1 s, and later ones of the same binaries 1 ms."""
        cycle_counter.release()  # drgn starts threads
        from nodes.kernel.stacks.unwinding import unwind  # drgn is slow to import

        frames = unwind(self.image.maps, self.registers, self.memory)
        return stack_of(what, self.image.program, self.thread, frames)


class Origins:
    """Those of one command."""

    def __init__(self, processes: ProcessTable, copier: Copier) -> None:
        self._processes, self._copier = processes, copier
        self._images: dict[Process, Image] = {}
        self._pointers: dict[int, tuple[object, tuple[int, int]]] = {}  # by thread

    def opening(self, call: Call) -> None:
        """The file may be a library, or the first that a new program loads."""
        self._images.pop(self._processes.thread(call.tid).process, None)
        self._pointers.pop(call.tid, None)
        call.proceed()

    def of(self, call: Call, depth: int = NEAR) -> Origin:
        """For a call that has not been answered yet."""
        thread = self._processes.thread(call.tid)
        return self.at(thread, getattr(call, "regs", None) or self._pointers_of(call), depth)

    def at(self, thread: Thread, registers: Registers | tuple[int, int], depth: int) -> Origin:
        if depth > NEAR or not (image := self._images.get(thread.process)):
            image = self._images[thread.process] = image_of(thread.tid, thread.process.pid)
        pointer = registers[0] if isinstance(registers, tuple) else registers.rsp
        # Above the stack lies a hole or another thread's stack, and both are slow to read.
        if 0 < (used := thread.stack_top - pointer) < depth:
            depth = used + _ABOVE_TOP
        memory = _read_stack(self._copier, thread.tid, pointer, depth)
        return Origin(thread.number, image, registers, memory)

    def _pointers_of(self, call: Call) -> tuple[int, int]:
        """/proc is slow. A command that lies at the same place on the stack has the same depth."""
        key, known = (call.name, call.args[1]), self._pointers.get(call.tid)
        if known and known[0] == key:
            return known[1]
        pointers = procfs.pointers(call.tid, patient=True) or (0, 0)
        if 0 <= call.args[1] - pointers[0] < NEAR:
            self._pointers[call.tid] = key, pointers
        return pointers


def _read_stack(copier: Copier, tid: int, pointer: int, depth: int) -> bytes:
    """After an overflow, the pointer lies below what is mapped."""
    memory, skipped = copier.read_some(tid, pointer, depth), -pointer % PAGE
    while pointer and not memory and skipped < depth:
        if found := copier.read_some(tid, pointer + skipped, depth):
            return bytes(skipped) + found
        skipped += PAGE
    return memory


def capture(tid: int, number: int, copier: Copier) -> Origin:
    """For the tracer of a thread that has stopped."""
    regs, status = ptrace.registers(tid), procfs.status(tid)
    image = image_of(tid, status.pid if status else tid)
    return Origin(number, image, regs, _read_stack(copier, tid, regs.rsp, WHOLE))


def image_of(tid: int, pid: int) -> Image:
    maps = b""
    with suppress(OSError), open(f"/proc/{tid}/maps", "rb", buffering=0) as file:
        maps = file.readall()
    return Image(procfs.name(pid), maps)
