"""The bytes of a command's region, and the check `stale-region`."""

from collections.abc import Iterator

from nodes.base.timers import Callback
from nodes.kernel.pinning.address_space import AddressSpace, Piece
from nodes.verbs.device import Device
from nodes.verbs.memory.backing import Memory
from nodes.verbs.misuse.report import Origin
from wire.buffer import Buffer


class ProcessMemory(Memory):
    """It is one piece in its process, until the program unmaps or moves some of its pages."""

    watchable = True

    def __init__(
        self,
        space: AddressSpace,
        device: Device,
        start: int,
        length: int,
        origin: Origin,
        on_write: Callback,
    ) -> None:
        self._space, self._device, self._origin, self._on_write = space, device, origin, on_write
        self._start, self.length = start, length
        self._pieces = [space.add(Piece(self, 0, length, space.live, start))]
        space.watches[device.buffers] = None

    def release(self) -> None:
        for piece in self._pieces:
            self._space.remove(piece)
        self._pieces.clear()
        self._device.buffers.stale_regions -= self.stale

    def split(self, piece: Piece, parts: list[Piece]) -> None:
        index = self._pieces.index(piece)
        self._pieces[index : index + 1] = parts
        self._device.buffers.stale_regions += not self.stale
        self.stale = True

    def _parts(self, offset: int, length: int) -> Iterator[tuple[Piece, int, int]]:
        """Each with the bounds of its share, as offsets in the region."""
        for piece in self._pieces:
            first = max(offset, piece.offset)
            if first < (last := min(offset + length, piece.offset + piece.length)):
                yield piece, first, last

    def read(self, offset: int, length: int) -> Buffer:
        if self._space.before_use:
            self._space.before_use()
        if not self.stale:
            return self._space.live.read(self._start + offset, length) if length else b""
        return b"".join(
            piece.pages.read(piece.at + first - piece.offset, last - first)
            for piece, first, last in self._parts(offset, length)
        )

    def _writing(self, offset: int, length: int) -> None:
        if self._space.before_use:
            self._space.before_use()
        for watch in self._space.watches:
            if watch.active:
                watch.writing(self, offset, length)

    def write(self, offset: int, data: Buffer) -> None:
        self._writing(offset, len(data))
        if not self.stale:
            self._space.live.write(self._start + offset, data)
        else:
            self._judge(offset, len(data), "wrote to")
            for piece, first, last in self._parts(offset, len(data)):
                at = piece.at + first - piece.offset
                piece.pages.write(at, data[first - offset : last - offset])
        self._on_write()

    def write_strided(self, offset: int, data: memoryview, starts: range, size: int) -> None:
        self._writing(offset, len(starts) * size)
        if not self.stale:
            self._space.live.write_strided(self._start + offset, data, starts, size)
            self._on_write()
        else:
            super().write_strided(offset, data, starts, size)

    def place(self, offset: int) -> int:
        return self._space.place(self._start + offset)

    def reading(self, offset: int, length: int, local: bool) -> None:
        self._judge(offset, length, "read from", self._device.buffers.locate() if local else None)

    def _judge(self, offset: int, length: int, did: str, poster: Origin | None = None) -> None:
        misuses = self._device.misuses
        for piece, first, last in self._parts(offset, length):
            if not (piece.loss and misuses.wants("stale-region")):
                continue
            loss, address = piece.loss, self._start + piece.offset
            # Pages that have moved, or are a file's, may be used on purpose.
            in_reach = loss.file or piece.pages is self._space.live
            if in_reach and not self._space.is_replaced(address, piece):
                continue
            piece.loss = None  # once is enough
            post = ("request", poster) if poster else self._device.buffers.poster_of(self, first)
            stacks = [post[1].stack(f"posted the {post[0]}")] if post else []
            stacks += [self._origin.stack("registered it"), loss.origin.stack(loss.how)]
            what = (
                f"the adapter {did} the old pages of a region ({last - first} bytes at "
                f"{self._start + first:#x}), which the program no longer has there"
            )
            misuses.report("stale-region", what, *stacks)
