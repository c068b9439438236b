import json

import pytest
from zlib_ng.zlib_ng import crc32

from tests.support.recordings import frames, roce_frames
from tests.support.tools import LINUX_CAPTURES, outside
from wire.codec import icrc
from wire.codec.inet import DONT_FRAGMENT, ROCE_PORT, Envelope, udp_headers


def linux_packets():
    return [f[14:] for path in sorted(LINUX_CAPTURES.glob("rxe-*")) for f in roce_frames(path.stem)]


def test_agrees_with_every_packet_that_linux_sent():
    packets = linux_packets()
    assert len(packets) > 200
    assert [icrc.roce_icrc(p[:-4]) for p in packets] == [p[-4:] for p in packets]


def test_agrees_with_hardware_vectors():
    document = json.loads(outside("public/vectors.json").read_text())
    assert len(document["vectors"]) > 15
    for vector in document["vectors"]:
        packet = bytes.fromhex(vector["hex"])
        if vector["starts_at"] == "ethernet":
            packet = packet[18 if packet[12:14] == b"\x81\x00" else 14 :]
        mask = icrc.masked_roce_v1 if vector["kind"] == "rocev1" else icrc.masked_roce
        assert icrc.icrc(mask(packet[:-4])).hex() == vector["icrc"], vector["id"]


def test_agrees_with_a_native_infiniband_adapter():
    records = frames(outside("public/ib-mellanox.pcap"))
    assert len(records) == 43
    for record in records:
        packet = record[16:][: int.from_bytes(record[14:16])]
        assert icrc.icrc(icrc.masked_ib(packet[:-6])) == packet[-6:-2]
        assert icrc.vcrc(packet[:-2]) == packet[-2:]


def test_solves_for_the_ip_id_that_linux_chose():
    for packet in linux_packets():
        datagram = packet[28:]
        guess = packet[:4] + DONT_FRAGMENT.to_bytes(4) + packet[8:28]
        residue = crc32(datagram, icrc.roce_seed(guess, datagram[4]))
        solved = DONT_FRAGMENT ^ icrc.ident_error(residue, len(datagram))
        assert solved.to_bytes(4) == packet[4:8]


@pytest.mark.parametrize("damaged", [None, 0, 1, 2])
def test_one_crc_checks_a_whole_batch(damaged):
    bodies = [bytes(12) + b"a" * 256, bytes(12) + b"b" * 256, bytes(12) + b"tail"]
    headers = [
        udp_headers(
            "10.0.0.1",
            "10.0.0.2",
            ROCE_PORT,
            len(body) + 4,
            i << 16 | DONT_FRAGMENT,
            Envelope(sport=1),
        )
        for i, body in enumerate(bodies)
    ]
    packets = [bytearray(b + icrc.roce_icrc(h + b)) for h, b in zip(headers, bodies, strict=True)]
    if damaged is not None:
        packets[damaged][13] ^= 1
    seeds = [icrc.roce_seed(header) for header in headers]
    expected = icrc.batch_residue(seeds, [len(packet) for packet in packets])
    assert (crc32(b"".join(packets), seeds[0]) == expected) == (damaged is None)
