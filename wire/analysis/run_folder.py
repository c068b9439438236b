"""The folder that `rdmalab run --out` wrote: its trace, and what its nodes logged."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from wire.capture.reader import CaptureError, Source
from wire.codec.inet import ipv6_addresses
from wire.network_report import NetworkReport

_TRACE, _EVENTS, _RESULT = "trace.pcapng", "events.jsonl", "result.json"
_TIMELINE = "timeline.json"


class NodeEvent(msgspec.Struct):
    """The fields of an event that the analysis reads."""

    time_ns: int
    node: str
    layer: str
    event: str
    why: str = ""
    qp: int | None = None
    psn: int | None = None
    expected: int | None = None
    status: int | None = None
    name: str = ""
    opcode: str | int = ""
    element: str = ""
    outcome: str = ""
    action: str = ""
    remedy: str = ""
    link: str = ""
    device: str = ""
    peer: str | int | None = ""
    reason: str | int = ""
    stopped_ns: int | None = None


class NodeResult(msgspec.Struct):
    address: str
    outcome: str = ""
    error: str = ""
    waits: list[str] = []
    lid: int | None = None

    @property
    def host(self) -> str:
        """As the trace shows it."""
        return f"lid:{self.lid}" if self.lid else self.address


class _Result(msgspec.Struct):
    epoch_ns: int
    nodes: dict[str, NodeResult]
    scenario: str = ""
    seed: int = 0
    duration_ns: int = 0
    problems: list[str] = []
    problem_details: list[dict[str, Any]] = []
    network: dict[str, Any] | None = None


@dataclass
class RunFolder:
    """A run that was cut off has no result, and so nothing but its `path`."""

    path: Path
    nodes: dict[str, NodeResult] = field(default_factory=dict)
    epoch_ns: int | None = None  # the time in the trace from which events count
    title: str = ""
    duration_ns: int = 0
    problems: list[dict[str, Any]] = field(default_factory=list)  # each has a `text`
    network: NetworkReport = field(default_factory=lambda: NetworkReport(flows=[], ports=[]))
    whole_network: dict[str, Any] | None = None  # as result.json has it

    @classmethod
    def read(cls, path: Path) -> "RunFolder":
        if (result := _stored(path / _RESULT, _Result)) is None:
            return cls(path)
        title = result.scenario and f"{result.scenario}, seed {result.seed}"
        problems = result.problem_details or [{"text": text} for text in result.problems]
        run = cls(path, result.nodes, result.epoch_ns, title, result.duration_ns, problems)
        with suppress(msgspec.ValidationError):
            run.network = msgspec.convert(result.network, NetworkReport)
            run.whole_network = result.network
        return run

    def timeline(self) -> dict[str, dict[str, list[tuple[int, float]]]]:
        """For each quantity, its named lines of (time_ns, value)."""
        kind = dict[str, dict[str, list[tuple[int, float]]]]
        return _stored(self.path / _TIMELINE, kind) or {}

    @property
    def trace(self) -> Path:
        return self.path / _TRACE

    @property
    def names(self) -> dict[str, str]:
        """Node names by address and by LID."""
        names = {node.address: name for name, node in self.nodes.items()}
        with suppress(ValueError):  # the file may hold anything
            names = {one: names[own] for own in names for one in ipv6_addresses(own)} | names
        return names | {node.host: name for name, node in self.nodes.items()}

    def events(self) -> Iterator[NodeEvent]:
        return self._decoded(NodeEvent)

    def whole_events(self) -> Iterator[dict[str, Any]]:
        return self._decoded(dict[str, Any])

    def _decoded(self, kind: Any) -> Iterator[Any]:
        """Skips a line that is torn, or that a program gave fields of its own."""
        decode, path = msgspec.json.Decoder(kind).decode, self.path / _EVENTS
        try:
            with suppress(FileNotFoundError), path.open("rb") as lines:
                for line in lines:
                    try:
                        yield decode(line.removeprefix(b"\xef\xbb\xbf"))
                    except (msgspec.DecodeError, UnicodeDecodeError):
                        continue
        except OSError as error:
            raise CaptureError(f"cannot read {path}: {error.strerror}") from None


def _stored(path: Path, kind: Any) -> Any:
    with suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode(path.read_bytes().removeprefix(b"\xef\xbb\xbf"), type=kind)
    return None


def open_run(sources: Sequence[Source]) -> RunFolder | None:
    """The run that `sources` name, if they name a folder."""
    folders = [Path(s) for s in sources if isinstance(s, str | os.PathLike) and os.path.isdir(s)]
    if not folders:
        return None
    run = RunFolder.read(folders[0])
    if len(sources) > 1:
        raise CaptureError(f"{run.path} is a folder, which must be given alone")
    if not run.trace.is_file():
        raise CaptureError(
            f"{run.path} has no {_TRACE}, so it is not the folder of a run that captured; "
            "to explain other captures, name the files"
        )
    return run
