"""What only a run's own events show. The names of events are those of the stored format."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from wire.analysis import formatting as fmt
from wire.analysis.packets.packet import read_packets
from wire.analysis.report import UNANSWERED, Finding, Report, Severity
from wire.analysis.run_folder import NodeEvent, RunFolder
from wire.ib.opcodes import OPCODES

_SUCCESS, _FLUSHED = 0, 5  # a flush follows every disconnect
_FATAL_EVENTS = frozenset(
    {"QP_FATAL", "QP_REQ_ERR", "QP_ACCESS_ERR", "CQ_ERR", "SRQ_ERR", "DEVICE_FATAL"}
)
_FAILED = ("failed", "crashed")
_STUCK = ("stalled", "hung")
_MAX_DUPLICATES = 1 << 16
_MAX_SUBJECTS = 1000
_REQUESTS = frozenset(code for code, info in OPCODES.items() if not info.is_response)


class _Subject(NamedTuple):
    """Events that agree in these make one finding."""

    code: str
    severity: Severity
    node: str
    qp: int | None
    kind: object = None


class _Request(NamedTuple):
    node: str  # that received it
    qp: int
    psn: int


@dataclass(slots=True)
class _Story:
    time_ns: int
    text: str
    details: dict[str, object]
    count: int = 1
    frame: int = 0  # its own frame, or else the last one before it
    comment: str = ""  # with which the trace marks its own frame


def run_findings(run: RunFolder, report: Report, window: tuple[int, int]) -> Iterator[Finding]:
    """The findings of events within `window`, which holds times of the trace."""
    epoch_ns = report.start_ns if run.epoch_ns is None else run.epoch_ns
    unanswered = not report.codes.isdisjoint(UNANSWERED)
    stories: dict[_Subject, _Story] = {}
    duplicates: Counter[_Request] = Counter()
    first_duplicates: dict[_Request, NodeEvent] = {}

    def tell(subject: _Subject, story: _Story) -> None:
        if not window[0] <= story.time_ns <= window[1]:
            return
        if subject in stories:
            stories[subject].count += 1
        elif len(stories) < _MAX_SUBJECTS:
            stories[subject] = story

    for event in run.events():
        # A deadlock is noticed only well after it has stopped the traffic.
        event.time_ns = epoch_ns + (event.stopped_ns or event.time_ns)
        if told := _trouble(event, unanswered):
            tell(*told)
        elif event.event == "duplicate" and event.expected is not None:  # only acknowledged
            request = _Request(event.node, event.qp or 0, event.psn or 0)
            if request in duplicates or len(duplicates) < _MAX_DUPLICATES:
                duplicates[request] += 1
                first_duplicates.setdefault(request, event)
    for name, node in run.nodes.items():
        if node.outcome in _STUCK:
            why = node.error or "; ".join(node.waits) or "it made no progress"
            story = _Story(
                report.start_ns + report.duration_ns, f"{name} {node.outcome}: {why}.", {}
            )
            tell(_Subject("run-program-failed", "error", name, None), story)
    for request, frame in _never_carried_out(run, duplicates):
        tell(*_ignored(first_duplicates[request], frame))
    _find_frames(run, list(stories.values()))
    for subject, story in stories.items():
        yield _finding(run, report, subject, story)


def _trouble(event: NodeEvent, unanswered: bool) -> tuple[_Subject, _Story] | None:
    """Discarded packets are routine, and matter only if something went `unanswered`."""
    node, why = event.node, event.why.rstrip(".")
    on_qp = "" if event.qp is None else f" on QP {event.qp:#x}"
    severity: Severity = "error"
    details: dict[str, object] = {}
    if event.event == "completion" and event.status not in (None, _SUCCESS, _FLUSHED):
        code, details = "run-failed-completion", {"status": event.status}
        status = f"IBV_WC_{event.name} ({event.status})"
        text = f"{node}'s {event.opcode}{on_qp} completed with {status}."
    elif event.event == "bad-completion":
        code, text = "run-bad-completion", f"{node} got a wrong completion{on_qp}: {why}."
    elif event.layer == "async" and event.event in _FATAL_EVENTS:
        code, details = "run-async-error", {"event": event.event}
        text = f"{node} got IBV_EVENT_{event.event} for {event.element}: {why}."
    elif event.event == "mpa-startup-rule" and event.action == "failed":
        code = "mpa-startup-refused"
        text = (
            f"The adapter of {node} failed the connection: {why}. MPA lets a responder send no "
            f"FPDU until it has received one, so {event.remedy}."
        )
    elif event.event == "dropped" and event.link:
        code, severity, details = "link-down", "warning", {"link": event.link}
        text = f"A packet was lost because {why.removeprefix('dropped: ')}."
    elif (event.layer, event.event, event.reason) == ("network", "dropped", "buffer_full"):
        code, severity = "buffer-overflow", "warning"
        details = {"device": event.device, "peer": event.peer}
        text = (
            f"A packet was lost because {why.removeprefix('dropped: ')}. PFC, congestion control "
            "or a larger buffer would spare it."
        )
    elif (event.layer, event.event) == ("network", "pfc-watchdog"):
        code, severity, text = "pfc-watchdog", "warning", f"In the network, {why}."
    elif event.event == "pfc-deadlock":
        code, text = "pfc-deadlock", f"In the network, {why}."
        if event.stopped_ns is not None:
            details = {"stopped_ns": event.stopped_ns}
            text += f" Traffic on it stopped {fmt.duration(event.stopped_ns)} into the run."
        text += " Route so that no flows form a loop, or turn on the PFC watchdog."
    elif (event.layer, event.event) == ("program", "ended") and event.outcome in _FAILED:
        code, text = "run-program-failed", f"The program of {node} {event.outcome}: {why}."
    elif event.event == "drop" and unanswered and event.reason != "out_of_sequence":
        code, severity, details = "run-discarded", "info", {"reason": event.reason}
        text = f"{node} received a packet{on_qp} and discarded it ({event.reason}): {why}."
    else:
        return None
    subject = _Subject(code, severity, node, event.qp, tuple(details.values()))
    comment = event.why if event.event == "dropped" else ""
    return subject, _Story(event.time_ns, text, details, comment=comment)


def _never_carried_out(
    run: RunFolder, duplicates: Counter[_Request]
) -> Iterator[tuple[_Request, int]]:
    """Each request that was called a duplicate every time that it arrived, and its frame."""
    if not duplicates or not run.trace.is_file():
        return
    names, nodes = run.names, {request.node for request in duplicates}
    arrivals: Counter[_Request] = Counter()
    frames: dict[_Request, int] = {}
    for packet in read_packets(run.trace):
        if packet.qp is None or packet.psn is None or packet.opcode not in _REQUESTS:
            continue
        # An older result has no LIDs, so there such a packet counts for each node.
        for node in [names[packet.dst]] if packet.dst in names else nodes:
            request = _Request(node, packet.qp, packet.psn)
            if request in duplicates and packet.fate != "dropped":
                arrivals[request] += 2 if packet.fate == "duplicated" else 1
                frames.setdefault(request, packet.number)
    yield from (
        (request, frames[request]) for request in frames if arrivals[request] <= duplicates[request]
    )


def _ignored(event: NodeEvent, frame: int) -> tuple[_Subject, _Story]:
    text = (
        f"{event.node} took the request in frame {frame} (PSN {event.psn}) for a duplicate, "
        f"because it expected PSN {event.expected}. It acknowledged the request and never carried "
        "it out: the sender may see success, yet nothing was written or received. Make sq_psn "
        "equal the peer's rq_psn."
    )
    details: dict[str, object] = {"psn": event.psn, "expected_psn": event.expected}
    subject = _Subject("rc-taken-for-duplicate", "error", event.node, event.qp)
    return subject, _Story(event.time_ns, text, details, frame=frame)


def _find_frames(run: RunFolder, stories: list[_Story]) -> None:
    stories = sorted((story for story in stories if not story.frame), key=lambda s: s.time_ns)
    if not stories or not run.trace.is_file():
        return
    times, latest = [story.time_ns for story in stories], [0] * len(stories)
    comments = {story.comment for story in stories if story.comment}
    marked: dict[str, int] = {}
    for packet in read_packets(run.trace):
        if packet.comment and (comment := packet.comment.partition("; ")[0]) in comments:
            marked.setdefault(comment, packet.number)
        if (index := bisect_right(times, packet.time_ns - 1)) < len(times):
            latest[index] = packet.number
    frame = 1
    for story, number in zip(stories, latest, strict=True):
        frame = max(frame, number)
        story.frame = marked.get(story.comment, frame)


def _finding(run: RunFolder, report: Report, subject: _Subject, story: _Story) -> Finding:
    node, qp = run.nodes.get(subject.node), subject.qp
    hosts = (node.host,) if node else ()
    owners = [
        connection.id
        for connection in report.connections
        for end in (connection.client, connection.server)
        if end.host in hosts and qp is not None and end.qp == qp
    ]
    text = story.text + (f" That happened {fmt.times(story.count)}." if story.count > 1 else "")
    return Finding(
        subject.code, subject.severity, [story.frame], fmt.plain(text),
        f"frame.number == {story.frame}", story.count, False, hosts, () if qp is None else (qp,),
        owners[0] if len(owners) == 1 else None,
        {"node": subject.node, "first_ns": story.time_ns, **story.details},
    )  # fmt: skip
