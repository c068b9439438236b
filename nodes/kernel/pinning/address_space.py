"""The registered pages of one process, and what becomes of them as it maps and unmaps."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from nodes.kernel.linux.copier import Copier
from nodes.kernel.linux.memory import Mapping, mappings_within
from nodes.kernel.pinning.live import LivePages
from nodes.kernel.pinning.pages import FilePages, copy_of, mapped_file
from nodes.kernel.processes import Process
from nodes.verbs.memory.backing import Memory
from nodes.verbs.misuse.buffers import BufferWatch
from nodes.verbs.misuse.intervals import Entry, Intervals
from nodes.verbs.misuse.report import Origin

if TYPE_CHECKING:
    from nodes.kernel.pinning.memory import ProcessMemory


class Loss(NamedTuple):
    """How pages have left the address at which they were registered."""

    how: str  # as in "unmapped its pages with munmap"
    origin: Origin
    file: Mapping | None = None  # through which they can still be reached


@dataclass(eq=False)
class Piece:
    """A part of a region whose pages have had one fate."""

    region: ProcessMemory
    offset: int  # in the region
    length: int
    pages: Memory
    at: int  # in `pages`
    loss: Loss | None = None
    entry: Entry[Piece] | None = None  # while its pages are in the process

    def part(self, start: int, end: int) -> Piece:
        """By offsets in `pages`."""
        offset = self.offset + start - self.at
        return Piece(self.region, offset, end - start, self.pages, start, self.loss)


class Kept(NamedTuple):
    """Where the pages of a range of addresses are from now on."""

    start: int
    end: int
    pages: Memory
    at: int
    file: Mapping | None = None


class AddressSpace:
    def __init__(self, process: Process, copier: Copier) -> None:
        self.process = process
        self.live = LivePages(process, copier)
        self.pieces: Intervals[Piece] = Intervals()
        self.watches: dict[BufferWatch, None] = {}  # of each adapter that it has registered with
        self.before_use: Callable[[], None] | None = None

    def place(self, address: int) -> int:
        return self.process.pid << 64 | address

    def add(self, piece: Piece) -> Piece:
        if piece.pages is self.live and piece.length:
            piece.entry = self.pieces.add(piece.at, piece.at + piece.length, piece)
        return piece

    def remove(self, piece: Piece) -> None:
        if piece.entry:
            self.pieces.remove(piece.entry)

    def _registered(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        """The registered stretches of a range, each once."""
        low = high = start
        for first, last, *_ in sorted(self.pieces.overlapping(start, end)):
            if first > high:
                if low < high:
                    yield low, high
                low = first
            high = max(high, min(last, end))
        if low < high:
            yield low, high

    def keep(
        self, tid: int, start: int, end: int, shared: bool = True, files: bool = True
    ) -> list[Kept]:
        """Saves a range's pages before they go. `shared` ones only if asked, by file if `files`."""
        kept = []
        for low, high in self._registered(start, end):
            for mapping in mappings_within(tid, low, high):
                first, last = max(low, mapping.start), min(high, mapping.end)
                if mapping.shared and not shared:
                    continue
                if mapping.shared and files and (file := mapped_file(tid, mapping)):
                    at = mapping.offset + first - mapping.start
                    kept.append(Kept(first, last, file, at, mapping))
                else:
                    kept.append(Kept(first, last, copy_of(self.live, first, last), 0))
        return kept

    def relocate(self, kept: Kept, loss: Loss | None) -> None:
        for low, high, _, piece in self.pieces.overlapping(kept.start, kept.end):
            first, last = max(low, kept.start), min(high, kept.end)
            at = kept.at + first - kept.start
            gone = replace(piece.part(first, last), pages=kept.pages, at=at, loss=loss)
            parts = piece.part(low, first), gone, piece.part(last, high)
            self.remove(piece)
            piece.region.split(piece, [self.add(part) for part in parts if part.length])
        if loss and not loss.file and kept.pages is not self.live:
            for watch in self.watches:
                watch.unmapping(self.place(kept.start), self.place(kept.end), loss.origin)

    def is_replaced(self, address: int, piece: Piece) -> bool:
        """For pages that can still be reached: whether others now lie at their old address."""
        if piece.pages is self.live and piece.at == address:
            return False
        with suppress(OSError):
            for now in mappings_within(self.process.pid, address, address + piece.length):
                was = piece.loss and piece.loss.file
                same_place = now.offset + address - now.start == piece.at
                return not (was and now.shared and now.file == was.file and same_place)
        return False

    def expect_exec(self, old: FilePages, kept: list[Kept]) -> None:
        """It may fail, so what was kept counts only once `old` is seen to have gone."""

        def check() -> None:
            if old.is_gone():
                self.before_use = None
                for pages in kept:
                    self.relocate(pages, None)

        self.before_use = check
