"""Reads the files of a rotated capture as one."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

from wire.capture.reader import (
    CaptureError,
    DamagedCaptureError,
    Frame,
    Progress,
    Source,
    read_frames,
    source_name,
)

_SECOND = 10**9


@dataclass(slots=True)
class CaptureFile:
    """Frames are numbered on through the files, as `mergecap -a` would number them."""

    name: str
    first_frame: int
    frames: int = 0


def in_time_order(sources: Sequence[Source]) -> list[Source]:
    """A ring buffer wraps and a shell sorts 10 before 2, so names do not give the order.

    Pipes can be read only once, so with one among them the order stays as given.
    """
    if len(sources) == 1 or not all(
        isinstance(source, str | os.PathLike) and os.path.isfile(source) for source in sources
    ):
        return list(sources)

    def start(source: Source) -> int:
        with closing(read_frames(source, on_damage=lambda _: None)) as frames:
            return next((frame.time_ns for frame in frames), 0)

    return sorted(sources, key=start)


class Rotation:
    """The frames of several files. Its attributes tell what has been read so far."""

    def __init__(self, sources: Sequence[Source], progress: Progress | None = None) -> None:
        self.files: list[CaptureFile] = []
        self.damage: list[tuple[CaptureFile, DamagedCaptureError]] = []
        self.linktypes: set[int] = set()
        self.start_ns = self.end_ns = self.count = 0
        self.snap_length: int | None = None  # if any frame was cut short
        self._sources = in_time_order(sources)
        self._progress = progress
        self._previous = "", 0  # the last file with frames, and when it began

    def frames(self) -> Iterator[Frame]:
        for source in self._sources:
            file = CaptureFile(source_name(source), self.count + 1)
            self.files.append(file)
            before, first, frame = self.count, None, None
            for frame in read_frames(source, on_damage=self._damaged, progress=self._progress):
                if first is None:
                    first = frame
                    self._begin(frame)
                if frame.original_length > len(frame.data):
                    self.snap_length = len(frame.data)
                frame.number += before
                yield frame
            if first and frame:
                self.count, self.end_ns = frame.number, frame.time_ns
                file.frames = self.count - before
                self._previous = file.name, first.time_ns

    def _damaged(self, error: DamagedCaptureError) -> None:
        self.damage.append((self.files[-1], error))

    def _begin(self, frame: Frame) -> None:
        self.linktypes.add(frame.linktype)
        name, first_ns = self._previous
        # Clocks step back a little, so some overlap is allowed.
        allowed = max(min((self.end_ns - first_ns) * 9 // 10, _SECOND), 0)
        if not self.count:
            self.start_ns = frame.time_ns
        elif frame.time_ns < self.end_ns - allowed:
            raise CaptureError(
                f"{name} and {self.files[-1].name} cover the same time, so they are not parts "
                "of one rotated capture: explain them one by one, or join them with mergecap"
            )
