"""Where a run's captures and events go: files that all its processes append to, or memory."""

import io
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO, Protocol

import msgspec

from nodes.base.env import Event
from nodes.base.errors import InputError
from nodes.link.recorder import Sink
from wire.capture.amendments import Amendment, amended
from wire.capture.writer import file_header

TRACE, EVENTS, RESULT = "trace.pcapng", "events.jsonl", "result.json"
TIMELINE = "timeline.json"  # of a timed network
_AMENDMENTS, _AMENDED = ".amendments", ".amended"  # both are gone when a run has ended
_OPEN_FILES = 128

encode_json = msgspec.json.Encoder(enc_hook=repr).encode


def capture_name(node: str) -> str:
    return f"{node.replace('/', '.')}.pcapng"


def output_names(node: str) -> tuple[str, str]:
    """Of what a node's commands print."""
    return f"{node}.out", f"{node}.err"


class Recording(Protocol):
    def output(self, name: str) -> Sink:
        """Appends to a file of a command's output, which this makes if it is not there."""

    def capture(self, name: str) -> Sink:
        """Appends blocks to a capture that `begin` has started."""

    def begin(self, name: str, linktype: int, snaplen: int = 0) -> None: ...

    def size(self, name: str) -> int:
        """Of a capture as it is now, whoever has written to it."""

    def amend(self, amendment: Amendment) -> None:
        """Notes what became of a packet in the trace, which shows it after `settle`."""

    def settle(self) -> None: ...

    def event(self, event: Event) -> None: ...

    def events(self) -> Iterator[Event]: ...

    def open_capture(self, name: str) -> BinaryIO: ...


class FileRecording:
    """Each append is one write, so a file is whole whenever a process stops."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._descriptors: dict[str, int] = {}

    def _append(self, name: str, data: bytes) -> None:
        try:
            descriptor = self._descriptors.get(name) or self._open(name)
            written = os.write(descriptor, data)
            if written < len(data):  # only when the disk is full; take the torn piece back
                os.ftruncate(descriptor, os.fstat(descriptor).st_size - written)
                raise InputError(f"cannot write {self.directory / name}: No space left on device")
        except OSError as error:
            raise InputError(f"cannot write {self.directory / name}: {error.strerror}") from None

    def _open(self, name: str) -> int:
        if len(self._descriptors) >= _OPEN_FILES:
            self.close()
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)
        descriptor = self._descriptors[name] = os.open(self.directory / name, flags, 0o666)
        return descriptor

    def capture(self, name: str) -> Sink:
        return partial(self._append, name)

    def output(self, name: str) -> Sink:
        self._append(name, b"")
        return self.capture(name)

    def begin(self, name: str, linktype: int, snaplen: int = 0) -> None:
        if name == TRACE:
            (self.directory / _AMENDMENTS).unlink(missing_ok=True)  # of a run that was cut off
        self._append(name, file_header(linktype, Path(name).stem, snaplen))

    def size(self, name: str) -> int:
        try:
            return os.lseek(self._descriptors.get(name) or self._open(name), 0, os.SEEK_END)
        except OSError as error:
            raise InputError(f"cannot write {self.directory / name}: {error.strerror}") from None

    def amend(self, amendment: Amendment) -> None:
        self._append(_AMENDMENTS, encode_json(amendment) + b"\n")

    def settle(self) -> None:
        """Only for when no node writes any more."""
        notes, draft = self.directory / _AMENDMENTS, self.directory / _AMENDED
        if not notes.exists():
            return
        self.close()
        try:
            amendments = msgspec.json.Decoder(Amendment).decode_lines(notes.read_bytes())
            with self.open_capture(TRACE) as trace, draft.open("wb") as file:
                file.writelines(amended(trace, amendments))
            draft.replace(self.directory / TRACE)
        except OSError as error:
            raise InputError(f"cannot write {self.directory / TRACE}: {error.strerror}") from None
        finally:
            notes.unlink()
            draft.unlink(missing_ok=True)

    def event(self, event: Event) -> None:
        self._append(EVENTS, encode_json(event) + b"\n")

    def events(self) -> Iterator[Event]:
        if (self.directory / EVENTS).exists():
            with (self.directory / EVENTS).open("rb") as lines:
                yield from (msgspec.json.decode(line) for line in lines if line.endswith(b"\n"))

    def open_capture(self, name: str) -> BinaryIO:
        return (self.directory / name).open("rb")

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])


class MemoryRecording:
    def __init__(self) -> None:
        self.captures: dict[str, bytearray] = {}
        self.log: list[Event] = []
        self._amendments: list[Amendment] = []

    def capture(self, name: str) -> Sink:
        return self.captures[name].extend

    def output(self, name: str) -> Sink:
        return self.captures.setdefault(name, bytearray()).extend

    def begin(self, name: str, linktype: int, snaplen: int = 0) -> None:
        self.captures[name] = bytearray(file_header(linktype, Path(name).stem, snaplen))

    def size(self, name: str) -> int:
        return len(self.captures[name])

    def amend(self, amendment: Amendment) -> None:
        self._amendments.append(amendment)

    def settle(self) -> None:
        if self._amendments:
            trace = self.captures[TRACE]
            trace[:] = b"".join(amended(io.BytesIO(trace), self._amendments))
            self._amendments.clear()

    def event(self, event: Event) -> None:
        self.log.append(event)

    def events(self) -> Iterator[Event]:
        return iter(self.log)

    def open_capture(self, name: str) -> BinaryIO:
        self.settle()
        return io.BytesIO(self.captures[name])
