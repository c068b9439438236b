import pytest

from wire.iwarp.classify import Classifier
from wire.iwarp.fpdu import Framer
from wire.iwarp.startup import StartupFrame
from wire.layers.iwarp import DDPTagged, DDPUntagged, RdmapOpcode
from wire.layers.overlay import ACK, FIN, RST, SYN

REQUEST = bytes(StartupFrame(reply=False))
SEND = ("rdmap.send", "mpa.fpdu", "tcp.data")
WRITE = ("rdmap.write", "mpa.fpdu", "tcp.data")


class Direction:
    """A Request, a Write of 1,000 bytes and two Sends, whose sequence numbers wrap."""

    def __init__(self, markers=False):
        framer = Framer(crc=True, markers=markers)
        frames = [REQUEST, framer.frame(bytes(DDPTagged()), bytes(1000))]
        frames += [framer.frame(bytes(DDPUntagged(msn=msn)), bytes(30)) for msn in (1, 2)]
        self.stream = b"".join(frames)
        self.write, self.send, self.last = (len(b"".join(frames[:n])) for n in (1, 2, 3))
        self.classifier = Classifier()
        assert self.classifier.kinds("a", 0xFFFFFEFF, SYN, b"") == ("tcp.syn",)

    def kinds(self, start, end=None, flags=ACK):
        seq = (0xFFFFFF00 + start) & 0xFFFFFFFF
        return self.classifier.kinds("a", seq, flags, self.stream[start:end])


@pytest.mark.parametrize("markers", [False, True])
def test_a_segment_has_the_kind_of_every_frame_it_overlaps_also_when_sent_again(markers):
    flow = Direction(markers)
    for _ in range(2):
        assert flow.kinds(0, 100) == ("mpa.request", *WRITE)
        assert flow.kinds(100, 700) == WRITE
        assert flow.kinds(700, flow.send + 10) == ("rdmap.write", *SEND)
        assert flow.kinds(flow.send + 10, flags=FIN | ACK) == (*SEND[:2], "tcp.fin", "tcp.data")


def test_a_header_cut_in_two_is_named_once_it_is_whole():
    flow = Direction()
    flow.kinds(0, flow.send)
    assert flow.kinds(flow.send, flow.send + 3) == ("mpa.fpdu", "tcp.data")
    assert flow.kinds(flow.send + 3, flow.last) == SEND
    assert flow.kinds(flow.send, flow.send + 3) == SEND


@pytest.mark.parametrize("markers", [False, True])
def test_segments_beyond_a_gap_are_named_too(markers):
    flow = Direction(markers)
    flow.kinds(0, 100)
    assert flow.kinds(500, flow.send) == WRITE
    assert flow.kinds(flow.last) == SEND
    assert flow.kinds(100, 500) == WRITE
    assert flow.kinds(flow.send, flow.last) == SEND


@pytest.mark.parametrize(
    ("flags", "kind"),
    [(SYN | ACK, "tcp.syn-ack"), (ACK, "tcp.ack"), (FIN | ACK, "tcp.fin"), (RST | ACK, "tcp.rst")],
)
def test_empty_segments_are_named_by_their_flags(flags, kind):
    assert Classifier().kinds("a", 1, flags, b"") == (kind,)


def test_a_reject_is_a_reply_and_a_stream_joined_late_is_guessed_at():
    classifier, reject = Classifier(), bytes(StartupFrame(reply=True, reject=True))
    assert classifier.kinds("a", 7, ACK, reject) == ("mpa.reject", "mpa.reply", "tcp.data")
    fpdu = Framer(crc=True, markers=False).frame(bytes(DDPUntagged(opcode=RdmapOpcode.SEND_SE)))
    assert classifier.kinds("b", 7, ACK, fpdu) == ("rdmap.send.se", *SEND[1:])


def test_another_protocol_is_only_tcp():
    classifier = Classifier()
    classifier.kinds("a", 0, SYN, b"")
    assert classifier.kinds("a", 1, ACK, b"GET / HTTP/1.1\r\n") == ("tcp.data",)
    assert classifier.kinds("a", 17, ACK, REQUEST) == ("tcp.data",)
