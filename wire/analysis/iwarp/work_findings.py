"""Puts into words the work that an iWARP connection took and never did."""

from collections.abc import Iterator
from typing import Any

from wire.analysis import formatting as fmt
from wire.analysis.evidence import Scope, Tally, timing
from wire.analysis.iwarp.tallies import Closes
from wire.analysis.iwarp.tcp import Direction, InFlight
from wire.analysis.iwarp.work import Message
from wire.analysis.packets.naming import segment_name
from wire.analysis.report import Finding
from wire.iwarp.kinds import RDMAP_KINDS, STARTUP_KINDS
from wire.layers.iwarp import RdmapOpcode

_QUIET_NS = 2 * 10**9  # longer than a responder takes over a Read


def details_of(direction: Direction, tally: Tally, **more: int) -> dict[str, Any]:
    sender, receiver = direction.end, direction.peer.end
    ends = {"sender": sender.host, "sender_port": sender.port}
    return ends | {"receiver": receiver.host, "receiver_port": receiver.port} | timing(tally) | more


def lost_work(direction: Direction, scope: Scope, end_ns: int) -> Iterator[Finding]:
    """What one end had asked for or begun when the connection ended, or the capture did."""
    peer = direction.peer
    reads = direction.reader.work.unanswered_reads() if peer.heard else []
    closes = [close for end in (direction, peer) for close in (end.fin, end.reset) if close.count]
    if closes:
        yield from _closed_over(direction, scope, reads, min(closes, key=lambda c: c.frames[0]))
    elif reads and not direction.in_flight and end_ns - reads[0].time_ns > _QUIET_NS:
        yield _hanging(direction, scope, reads, end_ns)


def _hanging(direction: Direction, scope: Scope, reads: list[Message], end_ns: int) -> Finding:
    first = reads[0]
    text = (
        f"{direction.peer.end} received the Read Request of {direction.end} in frame "
        f"{first.frame}, and had not answered it in full {fmt.duration(end_ns - first.time_ns)} "
        "later. iWARP has no timeout for that, so likely the program hangs. Check the responder's "
        "IRD and its kernel log."
    )
    tally = Tally(len(reads), first.time_ns, frames=[first.frame])
    details = details_of(direction, tally, reads=len(reads), segments=0)
    return scope.finding("iwarp-work-lost", "warning", tally, text, likely=True, details=details)


def _closed_over(
    direction: Direction, scope: Scope, reads: list[Message], close: Closes
) -> Iterator[Finding]:
    peer, refused, cut = direction.peer, _refused(direction), direction.reader.work.unfinished
    lost = []
    frames = {close.frames[0], *(read.frame for read in reads), *(sent.frame for sent in refused)}
    if reads:
        lost.append(
            f"{fmt.count(len(reads), 'Read')} got no whole response (from frame {reads[0].frame})"
        )
    if refused:
        first = f"{segment_name(refused[0].kind)} in frame {refused[0].frame}"
        lost.append(f"{fmt.count(len(refused), 'segment')} met a reset (from the {first})")
        frames.update(peer.reset.frames)
    elif cut and cut.opcode != RdmapOpcode.READ_RESPONSE:
        name = segment_name(RDMAP_KINDS[cut.opcode])
        lost.append(f"the {name} that starts in frame {cut.frame} never ended")
        frames.add(cut.frame)
    if not lost:
        return
    closer = direction.end if close is direction.fin or close is direction.reset else peer.end
    text = (
        f"{closer} closed the connection in frame {close.frames[0]}, and work of {direction.end} "
        f"was lost: {', and '.join(lost)}. A Read is then flushed with IBV_WC_WR_FLUSH_ERR (5), "
        "but a Send or Write may have completed with success, since it does once TCP has it. "
        f"See in the log of {closer.host} why it closed."
    )
    tally = Tally(max(len(reads) + len(refused), 1), close.first_ns)
    for frame in sorted(frames):
        tally.cite(frame)
    details = details_of(direction, tally, reads=len(reads), segments=len(refused))
    # The capture may only have missed the ACK of what was sent before the close.
    likely = not reads and bool(refused) and refused[-1].frame < close.frames[0]
    yield scope.finding("iwarp-work-lost", "warning", tally, text, likely=likely, details=details)


def _refused(direction: Direction) -> list[InFlight]:
    """The segments that the peer never acknowledged, if it reset the connection."""
    reset = direction.peer.reset
    taken = direction.acked if reset.ack is None else reset.ack
    waiting = direction.in_flight if reset.count else ()
    return [sent for sent in waiting if sent.end > taken and sent.kind not in STARTUP_KINDS]
