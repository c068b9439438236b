import struct
import subprocess
import sys
from random import Random

import pytest
from scapy.packet import Raw

from tests.support.recordings import roce_frames
from tests.support.tools import ROOT
from wire import kinds
from wire.codec.compiler import FAST, SCAPY
from wire.layers.base import field_bits
from wire.layers.cm import CM_MESSAGES, REQ, IpCmHeader
from wire.layers.mad import MAD, MAD_SIZE
from wire.layers.roce import dissect_frame
from wire.layers.transport import BTH, EXTENDED_HEADERS, GRH, LRH

LAYERS = [LRH, GRH, BTH, MAD, IpCmHeader, *EXTENDED_HEADERS.values(), *CM_MESSAGES.values()]
DERIVED = {"len", "chksum", "ihl", "padcount", "icrc"}


def from_field_values(layer):
    fields = {name: value for name, value in layer.fields.items() if name not in DERIVED}
    if layer.name == "UDP":
        fields["chksum"] = 0  # RoCEv2 sends none
    if isinstance(layer, REQ):
        header = IpCmHeader(**IpCmHeader(layer.private_data[:36]).fields)
        fields["private_data"] = bytes(header) + layer.private_data[36:]
    fresh = type(layer)(**fields)
    return fresh / from_field_values(layer.payload) if layer.payload else fresh


@pytest.mark.parametrize(
    "name", ["rxe-rping", "rxe-udaddy", "rxe-atomic", "rxe-reject", "rxe-rnr", "rxe-ucmatose"]
)
def test_frames_from_linux_are_rebuilt_from_their_field_values(name):
    for frame in roce_frames(name):
        packet = dissect_frame(frame)
        if Raw in packet:
            kind = kinds.summarize(frame[42:]).kinds
            assert kinds.matches("*.send,rc.write,rc.read.response", kind)
        assert bytes(from_field_values(packet)) == frame


def test_an_unset_pad_count_is_worked_out_and_survives_dissection():
    built = bytes(BTH(opcode=4) / Raw(b"hello"))
    assert built[12:] == b"hello\0\0\0"
    assert (BTH(built).padcount, BTH(built).load, bytes(BTH(built))) == (3, b"hello", built)


def test_every_cm_message_fills_a_mad():
    assert {MAD.size() + message.size() for message in CM_MESSAGES.values()} == {MAD_SIZE}


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.__name__)
def test_compiled_codecs_agree_with_their_layer(layer):
    rng = Random(layer.__name__)
    for _ in range(10):
        fields = rng.sample(layer.fields_desc, rng.randint(1, len(layer.fields_desc)))
        names = [field.name for field in fields]
        values = tuple(
            rng.randbytes(field_bits(field) // 8)
            if isinstance(field.default, bytes)
            else rng.getrandbits(field_bits(field))
            for field in fields
        )
        header = FAST.packer(layer, *names)(*values)
        assert header == SCAPY.packer(layer, *names)(*values)
        for codec in (FAST, SCAPY):
            assert codec.unpacker(layer, *names)(b"xx" + header, 2) == values
            with pytest.raises(struct.error):
                codec.unpacker(layer, *names)(header[:-1])


@pytest.mark.parametrize("codec", [FAST, SCAPY])
def test_a_counter_wraps_without_touching_its_neighbours(codec):
    headers = codec.counter(BTH, "psn")(bytes(BTH(dqpn=7, psn=0xFFFFFE, ackreq=1)), 4)
    assert headers == [bytes(BTH(dqpn=7, psn=p, ackreq=1)) for p in (0xFFFFFE, 0xFFFFFF, 0, 1)]


@pytest.mark.parametrize("order", [1, -1])
def test_scapys_own_roce_layers_work_beside_ours(order):
    imports = ["from scapy.contrib import roce", "from wire.layers import roce as ours"][::order]
    script = f"""
{"; ".join(imports)}
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Ether
from wire.layers.transport import AETH, BTH
under = Ether(src="2:0:0:0:0:1", dst="2:0:0:0:0:2") / IP(src="10.0.0.1", dst="10.0.0.2", id=7)
under /= UDP(sport=50000, dport=4791)
frame = bytes(under / ours.RoCE() / BTH(opcode=0x11, dqpn=5, psn=9) / AETH(syndrome=0x1F, msn=3))
assert frame == bytes(under / roce.BTH(opcode=0x11, dqpn=5, psn=9) / roce.AETH(syndrome=0x1F, msn=3))
assert type(Ether(frame)[UDP].payload) is roce.BTH
assert ours.dissect_frame(frame)[AETH].msn == 3
"""  # noqa: E501
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, timeout=60)


def test_kinds_of_a_linux_recording():
    seen = [kinds.summarize(frame[42:]).kinds[0] for frame in roce_frames("rxe-rnr")]
    assert seen[:5] == ["cm.req", "cm.rep", "cm.rtu", "rc.send.only", "rc.nak.rnr"]
    assert set(seen) <= set(kinds.IB_KINDS)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("rc.write.first", True), ("rc.write", True), ("rc.*", True), ("*.first", True),
     ("cm.*,rc.write", True), ("rc.wri", False), ("rc.send", False), ("write", False)],
)  # fmt: skip
def test_patterns(pattern, expected):
    assert kinds.matches(pattern, ("rc.write.first",)) is expected
