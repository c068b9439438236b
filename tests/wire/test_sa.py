"""The SA layers, against a Mellanox capture."""

import pytest

from tests.support.tools import outside
from wire.capture import erf
from wire.capture.reader import read_frames
from wire.layers.mad import MAD
from wire.layers.sa import (
    SA,
    SERVICE_COMPONENT_SIZES,
    Method,
    Notice,
    PathComponent,
    PathRecord,
    Selector,
    ServiceRecord,
    port_gid,
    response_to,
    sa_mad,
)
from wire.layers.transport import BTH

ENDS = {"dgid": port_gid(0x0002C90300001895), "sgid": port_gid(0x0002C9020024F636)}
MASK = PathComponent.DGID | PathComponent.SGID | PathComponent.NUMB_PATH | PathComponent.PKEY
TCLASS = 1 << 10


@pytest.fixture(scope="module")
def exchange():
    """Frames 32 and 33, from the BTH to the end of the MAD."""
    frames = list(read_frames(outside("public/ib-mellanox.pcap")))[31:33]
    return [bytes(frame.data[erf.HEADER_SIZE + 8 :][:276]) for frame in frames]


def test_records_have_their_sizes():
    assert [layer.size() for layer in (SA, Notice, ServiceRecord, PathRecord)] == [32, 80, 176, 64]
    assert sum(SERVICE_COMPONENT_SIZES) == ServiceRecord.size()


def test_a_query_is_built_as_linux_built_it(exchange):
    query = bytes(PathRecord(**ENDS, numb_path=1))
    mad = sa_mad(Method.GET, 0xBB9647F9E, PathRecord.attr_id, query, MASK | TCLASS)
    assert mad == exchange[0][20:]


def test_an_answer_is_built_as_a_real_administrator_built_it(exchange):
    exactly = dict.fromkeys(
        ("mtu_selector", "rate_selector", "lifetime_selector"), Selector.EXACTLY
    )
    record = PathRecord(
        **ENDS, **exactly, dlid=2, slid=4, reversible=1, mtu=4, rate=3, packet_lifetime=18
    )
    method = response_to(Method.GET)
    assert sa_mad(method, 0xBB9647F9E, 0x35, bytes(record), MASK | TCLASS) == exchange[1][20:]


def test_an_answer_is_dissected_from_the_bth(exchange):
    packet = BTH(exchange[1])
    assert (packet[MAD].method, packet[SA].comp_mask) == (0x81, 0x340C)
    record = packet[PathRecord]
    assert (record.dlid, record.slid, record.mtu, record.packet_lifetime) == (2, 4, 4, 18)
    assert bytes(packet) == exchange[1]
