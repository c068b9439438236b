"""What an analysis gives back."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from wire.capture.rotation import CaptureFile

Severity = Literal["info", "warning", "error"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")
# The codes of findings in which a sender repeated itself and no answer reached it.
UNANSWERED = frozenset(
    {"cm-unanswered", "rc-unacknowledged", "mpa-unanswered", "tcp-unanswered", "tcp-unacknowledged"}
)


@dataclass(frozen=True, slots=True)
class Endpoint:
    """A host, with its QP number or, for iWARP, its TCP port, where the capture shows them."""

    host: str
    qp: int | None = None
    port: int | None = None

    def __str__(self) -> str:
        if self.port is not None:
            return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
        return self.host if self.qp is None else f"{self.host} QP {self.qp:#x}"


@dataclass(slots=True)
class Connection:
    """`client` opened it, or sent first if the capture lacks the set-up.

    Bytes are payload, counted once however often it was resent.
    """

    fabric: str
    transport: str
    client: Endpoint
    server: Endpoint
    outcome: str
    service: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)
    id: int = 0
    first_frame: int = 0
    last_frame: int = 0
    packets: int = 0
    bytes_to_server: int = 0
    bytes_to_client: int = 0
    retransmissions: int = 0
    stalled_ns: int = 0


@dataclass(slots=True)
class Finding:
    """One kind of event on one connection or host, however often it happened.

    `count` is how often. `frames` holds the first ones and the last. `likely` is set when the
    verdict is inferred rather than proved. `filter` is a Wireshark display filter.
    """

    code: str
    severity: Severity
    frames: list[int]
    text: str
    filter: str
    count: int = 1
    likely: bool = False
    hosts: tuple[str, ...] = ()
    qps: tuple[int, ...] = ()
    connection: int | None = None
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class Report:
    """`packets` counts the RDMA frames analysed. `notes` tell what the capture left unchecked."""

    files: list[CaptureFile]
    frames: int
    packets: int
    start_ns: int
    duration_ns: int
    connections: list[Connection]
    findings: list[Finding]
    notes: list[str]
    pauses: int = 0  # PFC and Ethernet pause frames

    def __repr__(self) -> str:
        """As `rdmalab explain` prints it."""
        from wire.analysis.render.text import report_lines  # which imports this module

        return "\n".join(text for text, _ in report_lines(self))

    @property
    def codes(self) -> set[str]:
        return {finding.code for finding in self.findings}

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def problems(self) -> list[Finding]:
        """The warnings and errors."""
        return [finding for finding in self.findings if finding.severity != "info"]

    def find(self, code: str) -> list[Finding]:
        return [finding for finding in self.findings if finding.code == code]

    def as_json(self) -> dict[str, Any]:
        return {"format": 1, **asdict(self)}
