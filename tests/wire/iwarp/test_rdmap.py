"""The decoder against other people's captures, with tshark as the judge."""

import pytest

from tests.support.tools import outside, tshark
from wire.iwarp.classify import Classifier
from wire.iwarp.fpdu import Deframer, Framer
from wire.iwarp.kinds import KINDS, RDMAP_KINDS
from wire.iwarp.rdmap import Decoder, Tagged, parse_terminate, terminate_ulpdu
from wire.iwarp.startup import parse_startup
from wire.iwarp.terminate import Cause, describe
from wire.layers.iwarp import DDPUntagged, RdmapOpcode, RDMAPReadRequest

TCP = ("tcp.srcport", "tcp.seq_raw", "tcp.flags", "tcp.payload")
DDP = ("iwarp_rdma.opcode", "iwarp_mpa.ulpdulength", "iwarp_ddp.stag", "iwarp_ddp.tagged_offset")
DDP += ("iwarp_ddp.qn", "iwarp_ddp.msn", "iwarp_ddp.mo")
MPA = ("iwarp_mpa.marker_flag", "iwarp_mpa.crc_flag", "iwarp_mpa.rej_flag", "iwarp_mpa.rev")


def numbers(fields):
    return tuple(int(field, 0) for field in fields if field)


@pytest.mark.parametrize(
    ("name", "fpdus"),
    [
        ("connect-C00-M00-reject", 0),
        ("connect-C11-M11", 0),
        ("read", 6),
        ("snd-recv-crc-mrkr", 2),
        ("snd-recv-se-inv", 2),
        ("write-crc", 4),
    ],
)
def test_public_captures_hold_the_messages_that_tshark_finds(name, fpdus):
    rows = tshark(outside(f"public/iwarp-{name}.pcap"), *TCP, *MPA, *DDP, where="tcp")
    classifier, frames, streams, seen = Classifier(), {}, {}, 0
    for port, seq, flags, payload, *fields in rows:
        data = bytes.fromhex(payload)
        kinds = classifier.kinds(port, int(seq), int(flags, 0), data)
        assert set(kinds) <= set(KINDS)
        if not data:
            continue
        if port not in frames:
            frame = frames[port] = parse_startup(data)[0]
            assert (frame.markers, frame.crc, frame.reject, frame.revision) == numbers(fields[:4])
            assert bytes(frame) == data
            continue
        if port not in streams:
            (peer,) = (frame for other, frame in frames.items() if other != port)
            mode = {"crc": peer.crc or frames[port].crc, "markers": peer.markers}
            streams[port] = Deframer(**mode), Framer(**mode)
        deframer, framer = streams[port]
        (ulpdu,) = deframer.feed(data)
        segment = Decoder().segment(ulpdu)
        place = segment[2:4] if isinstance(segment, Tagged) else segment[3:6]
        assert (segment.opcode, len(ulpdu), *place) == numbers(fields[4:])
        assert kinds[0] == RDMAP_KINDS[segment.opcode]
        assert framer.frame(bytes(ulpdu)) == data
        seen += 1
    assert seen == fpdus


def test_a_terminate_quotes_the_headers_of_the_read_request_that_caused_it():
    header = bytes(DDPUntagged(opcode=RdmapOpcode.READ_REQUEST, qn=1))
    request = header + bytes(RDMAPReadRequest(source_stag=7))
    ulpdu = terminate_ulpdu(Cause.RDMAP_INVALID_STAG, request)
    assert ulpdu[18:] == bytes.fromhex("0100e000002e") + request
    terminate = parse_terminate(Decoder().segment(memoryview(ulpdu)).payload)
    assert terminate == (0, 1, 0, header)
    assert str(terminate) == "RDMAP: invalid STag (0/1/0x00)"


def test_a_cause_that_no_rfc_lists_keeps_its_numbers():
    assert describe(3, 1, 2) == "unknown cause (3/1/0x02)"


def test_siws_terminate_is_understood_although_it_swaps_layer_and_type():
    from_siw = memoryview(bytes.fromhex("210203000020414300000000000000000000000100000000"))
    assert str(parse_terminate(from_siw)).startswith("DDP: no receive posted (2/1/0x02: layer and")
