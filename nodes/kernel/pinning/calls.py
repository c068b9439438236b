"""The system calls that take pages away. Each is seen before Linux carries it out."""

import mmap
import os
from collections.abc import Callable
from itertools import takewhile

from nodes.kernel.call import Call
from nodes.kernel.linux import procfs
from nodes.kernel.linux.memory import PAGE, mappings_within
from nodes.kernel.linux.seccomp import Trap, Within
from nodes.kernel.linux.syscalls import signed
from nodes.kernel.pinning.address_space import AddressSpace, Kept, Loss
from nodes.kernel.pinning.pages import process_file
from nodes.kernel.scheduler import Scheduler

_MAP_FIXED, _MAP_DENYWRITE, _MAP_FIXED_NOREPLACE = 0x10, 0x800, 0x100000
_MREMAP_FIXED = 2
_DONTNEED, _FREE, _REMOVE, _DONTNEED_LOCKED = 4, 8, 9, 24
_EVERYTHING = 1 << 63
# Only the dynamic loader passes MAP_DENYWRITE, and only for room that it has just reserved.
_FIXED = Within(3, _MAP_FIXED, _MAP_FIXED, _MAP_FIXED | _MAP_DENYWRITE | _MAP_FIXED_NOREPLACE)
_DISCARDS = _DONTNEED, _FREE, _REMOVE, _DONTNEED_LOCKED
TRAPS = (
    Trap("mmap", (_FIXED,)),
    *(Trap("madvise", (Within(2, advice, advice),)) for advice in _DISCARDS),
    Trap("brk", (Within(0, 1),)),
    *map(Trap, ("munmap", "mremap", "shmdt", "execve", "execveat")),
)


def watch(scheduler: Scheduler, call: Call) -> None:
    space = scheduler.processes.thread(call.tid).process.address_space
    if space and space.before_use:
        space.before_use()
    if space and space.pieces:
        _HANDLERS[call.name](_Change(scheduler, call, space))
    if not call.answered:
        call.proceed()


def _pages(size: int) -> int:
    return size + -size % PAGE


class _Change:
    def __init__(self, scheduler: Scheduler, call: Call, space: AddressSpace) -> None:
        self._scheduler, self._call, self._space = scheduler, call, space
        self._start = call.args[0]

    def _keep(self, start: int, size: int, **how: bool) -> list[Kept]:
        if start % PAGE:
            return []  # Linux refuses that
        return self._space.keep(self._call.tid, start, start + _pages(size), **how)

    def _loss(self, did: str) -> Loss:
        how = f"{did} its pages with {self._call.name}"
        return Loss(how, self._scheduler.origins.of(self._call))

    def _lose(self, kept: list[Kept], did: str, may_fail: bool = False) -> None:
        if kept:
            loss = self._loss(did)
            if not may_fail or (self._call.carry_out_now() or 0) >= 0:
                for pages in kept:
                    self._space.relocate(pages, loss._replace(file=pages.file))

    def munmap(self) -> None:
        self._lose(self._keep(self._start, self._call.args[1]), "unmapped")

    def mmap(self) -> None:
        _, size, _, flags, number = self._call.args[:5]
        of_file = not flags & mmap.MAP_ANONYMOUS
        # Without ptrace a failure would not show, so at least the likeliest is foreseen.
        if not of_file or procfs.descriptor(self._call.tid, signed(number)):
            self._lose(self._keep(self._start, size), "replaced", may_fail=of_file)

    def madvise(self) -> None:
        start, size, advice = self._call.args[:3]
        if advice == _FREE:  # Linux never frees a pinned page
            if not start % PAGE and self._space.pieces.overlapping(start, start + _pages(size)):
                self._call.answer()
        else:  # shared pages only come back after MADV_DONTNEED
            kept = self._keep(start, size, shared=advice == _REMOVE, files=False)
            self._lose(kept, "discarded", may_fail=True)

    def brk(self) -> None:
        start = _pages(self._start)
        found = mappings_within(self._call.tid, start, _EVERYTHING)
        heap = list(takewhile(lambda mapping: mapping.name == b"[heap]", found))
        if heap and heap[0].start <= start:
            self._lose(self._keep(start, heap[-1].end - start), "unmapped")

    def shmdt(self) -> None:
        found = mappings_within(self._call.tid, self._start, _EVERYTHING)
        first = next(found, None)
        if first and first.start == self._start and first.name.startswith(b"/SYSV"):
            rest = takewhile(
                lambda m: m.file == first.file and m.offset == m.start - first.start, found
            )
            self._lose(self._keep(self._start, [first, *rest][-1].end - self._start), "unmapped")

    def mremap(self) -> None:
        start, old, new, flags, target = self._call.args[:5]
        old, new, space = _pages(old), _pages(new), self._space
        kept = self._keep(start + new, old - new) if new < old else []
        if flags & _MREMAP_FIXED:
            kept += self._keep(target, new)
        if not (kept or space.pieces.overlapping(start, start + old)):
            return
        loss, moving = self._loss("unmapped"), self._loss("moved")
        if (result := self._call.carry_out_now()) is None:
            result = target if flags & _MREMAP_FIXED else start
        for pages in kept if result >= 0 else ():
            space.relocate(pages, loss._replace(file=pages.file))
        if result >= 0 and result != start:
            space.relocate(Kept(start, start + min(old, new), space.live, result), moving)

    def execve(self) -> None:
        call = self._call
        path = (
            os.fsdecode(call.copier.string(call.tid, self._start)) if call.name == "execve" else ""
        )
        if os.path.exists(os.path.join(f"/proc/{call.tid}/cwd", path)):  # execvp tries many
            self._space.expect_exec(process_file(call.tid), self._keep(0, _EVERYTHING))


_HANDLERS: dict[str, Callable[[_Change], None]] = {
    trap.name: getattr(_Change, trap.name.removesuffix("at")) for trap in TRAPS
}
