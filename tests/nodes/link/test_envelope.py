"""An address vector's hop limit, traffic class and flow label, on every medium."""

import socket

import pytest
import trio
from scapy.contrib.roce import BTH
from scapy.layers.inet import IP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Ether

from nodes.lab import open_lab
from nodes.link.media import ancillary, udp
from rdmalab import Opcode, QpType, RecvWR, SendWR, VerbsError, WcStatus, Workbench
from tests.support.runs import passing, pings
from tests.support.tools import tshark
from wire.analysis import explain
from wire.codec.inet import Envelope
from wire.ib.flows import cm_flow_label, source_port
from wire.layers.transport import GRH

VECTOR = {"hop_limit": 7, "traffic_class": 0x20, "flow_label": 0x92345}
PORT = 0xC000 | 0x2345 ^ 0x24  # the label's low 14 bits, and its high 6
LEAVES = {"topology": "leaf-spine", "spines": 4}


def send(a, b, qp_type=QpType.RC, **vector):
    """Returns the two QPs, and the buffer that receives."""
    ours, theirs = (node.alloc_pd().create_qp(node.create_cq(), qp_type=qp_type) for node in (a, b))
    wr = SendWR(1, Opcode.SEND, [ours.pd.reg_mr(8).sge()])
    if qp_type == QpType.UD:
        ours.connect(qkey=5)
        theirs.connect(qkey=5)
        wr.ah, wr.remote_qpn, wr.remote_qkey = a.create_ah(b, **vector), theirs.qp_num, 5
    else:
        ours.connect(a.create_ah(b, **vector), theirs.qp_num, timeout=8, retry_cnt=2)
        theirs.connect(b.create_ah(a), ours.qp_num)
    inbox = theirs.pd.reg_mr(48)
    theirs.post_recv(RecvWR(2, [inbox.sge()]))
    ours.post_send(wr)
    return ours, theirs, inbox


def test_source_ports_are_those_in_recordings_of_linux():
    assert source_port(cm_flow_label(0x833B, 7174), 0x11, 0x11) == 49195
    assert source_port(0, 0x21, 0x22) == 50274
    assert [source_port(0, qpn, None) for qpn in (1, 0x13, 0x17)] == [55410, 53368, 62017]


@pytest.mark.parametrize("ipv6", [False, True])
@pytest.mark.parametrize("medium", [{}, {"network": {}}, {"frames": True}], ids=str)
@pytest.mark.parametrize("qp_type", [QpType.RC, QpType.UD])
def test_they_reach_the_wire_and_the_grh(qp_type, medium, ipv6):
    with Workbench(ipv6=ipv6, **medium) as bench:
        _, theirs, inbox = send(*bench.add_nodes("a", "b"), qp_type, **VECTOR)
        assert bench.wait(theirs.recv_cq).status == WcStatus.SUCCESS
        (frame,) = (Ether(p.data) for p in bench.trace.packets() if "send" in p.kinds[0])
        assert not bench.explain().problems
    headers = [frame.payload]
    if qp_type == QpType.UD:
        headers.append(IPv6(bytes(inbox.view[:40])) if ipv6 else IP(bytes(inbox.view[20:40])))
    for ip in headers:
        if ipv6:
            assert (ip.hlim, ip.tc, ip.fl) == (7, 0x20, 0x92345)
        else:
            assert (ip.ttl, ip.tos) == (7, 0x20)
    assert frame.sport == PORT
    if not ipv6:  # scapy has no ICRC for IPv6, which explain has checked
        again = frame.copy()
        again[BTH].icrc = None
        assert bytes(again) == bytes(frame)


def test_they_reach_infinibands_grh():
    with Workbench(fabric="ib") as bench:
        _, theirs, inbox = send(*bench.add_nodes("a", "b", ib={"grh": True}), QpType.UD, **VECTOR)
        bench.wait(theirs.recv_cq)
    grh = GRH(bytes(inbox.view[:40]))
    assert (grh.hoplmt, grh.tclass, grh.flowlabel) == (7, 0x20, 0x92345)


@pytest.mark.parametrize("field", [{"hop_limit": 256}, {"flow_label": 1 << 20}], ids=str)
def test_a_field_must_fit(field):
    with Workbench() as bench, pytest.raises(VerbsError, match=next(iter(field))):
        send(*bench.add_nodes("a", "b"), **field)


@pytest.mark.parametrize("taken", [False, True])
def test_the_kernel_carries_them_even_if_the_source_port_is_taken(taken):
    async def main():
        async with open_lab(virtual=False) as lab:
            a, b = lab.add_nodes("a", "b")
            with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as other:
                if taken:
                    other.bind((a.address, PORT))
                _, theirs, inbox = send(a, b, QpType.UD, **VECTOR)
                await theirs.recv_cq.wait()
            ip, (packet,) = IP(bytes(inbox.view[20:40])), lab.trace.packets()
            assert (ip.ttl, ip.tos, Ether(packet.data).sport) == (7, 0x20, 4791 if taken else PORT)

    trio.run(main)


def test_a_grh_has_them_without_a_capture_too():
    async def main():
        async with open_lab(virtual=False, capture=False) as lab:
            _, theirs, inbox = send(*lab.add_nodes("a", "b"), QpType.UD, **VECTOR)
            await theirs.recv_cq.wait()
            ip = IP(bytes(inbox.view[20:40]))
            assert (ip.ttl, ip.tos) == (7, 0x20)

    trio.run(main)


def test_flows_share_few_descriptors(monkeypatch):
    async def main():
        async with open_lab(virtual=False) as lab:
            a, b = lab.add_nodes("a", "b")
            for label in (1, 2, 3, 1):
                await send(a, b, QpType.UD, flow_label=label)[1].recv_cq.wait()
            ports = [Ether(packet.data).sport - 0xC000 for packet in lab.trace.packets()]
            assert ports == [1, 2, 3, 1]
            with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as other:
                other.bind((a.address, 0xC003))

    sysconf = udp.os.sysconf
    monkeypatch.setattr(udp.os, "sysconf", lambda key: 0 if key == "SC_OPEN_MAX" else sysconf(key))
    trio.run(main)


@pytest.mark.parametrize("envelope", [Envelope(), Envelope(7, 0x6A, 0x92345)], ids=str)
def test_the_kernel_carries_them_in_ipv6(envelope):
    try:
        own = ancillary.open_socket(ipv6=True)
        own.bind(("::1", 0))
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    with own:
        ancillary.show_envelopes(own)
        own.sendmsg([b"x"], ancillary.write(True, envelope, 0), 0, own.getsockname())
        _, messages, _, source = own.recvmsg(1, ancillary.ROOM)
    assert ancillary.read(source[1], *messages) == (envelope._replace(sport=source[1]), 0)


@pytest.mark.parametrize("fabric", ["roce", "iwarp"])
def test_rdma_cms_type_of_service_marks_both_directions(tmp_path, fabric):
    passing(pings(cm={"tos": 0x48}, fabric=fabric), out=tmp_path)
    trace = tmp_path / "trace.pcapng"
    classes = tshark(trace, "ip.dsfield.dscp", where="tcp || infiniband")
    assert {dscp.split(",")[-1] for (dscp,) in classes} == {"18"}
    if fabric == "roce":
        ports = "infiniband.cm.req.ip_cm.sport", "infiniband.cm.req.serviceid.dport"
        (ends,) = tshark(trace, *ports, where="infiniband.cm.req")
        label = cm_flow_label(*(int(port, 0) for port in ends))
        used = tshark(trace, "udp.srcport", where="infiniband.bth.destqp > 1")
        assert {int(port) for (port,) in used} == {source_port(label, 0, 0)}


@pytest.mark.parametrize(
    ("network", "hop_limit", "left"), [({}, 1, 1), (LEAVES, 4, 1), (LEAVES, 0, 61)]
)
def test_each_router_takes_one_from_the_hop_limit(network, hop_limit, left):
    with Workbench(network=network) as bench:
        _, theirs, inbox = send(*bench.add_nodes("a", "b"), QpType.UD, hop_limit=hop_limit)
        bench.wait(theirs.recv_cq)
    assert IP(bytes(inbox.view[20:40])).ttl == left


@pytest.mark.parametrize(("hop_limit", "switch"), [(1, "leaf1"), (3, "leaf2")])
def test_too_small_a_hop_limit_loses_the_packet(tmp_path, hop_limit, switch):
    with Workbench(network=LEAVES) as bench:
        ours, _, _ = send(*bench.add_nodes("a", "b"), hop_limit=hop_limit)
        assert bench.wait(ours.send_cq).status == WcStatus.RETRY_EXC_ERR
        assert sum(p.drops for p in bench.network_report().ports if p.device == switch) == 3
        bench.save(tmp_path / "run")
    (finding,) = explain(tmp_path / "run/trace.pcapng").find("hop-limit-exceeded")
    assert finding.frames == [1, 2, 3]
    assert f"at {switch}: it was {hop_limit}, and the path needs 4" in finding.text


def test_the_flow_label_chooses_the_spine():
    def spines(*labels):
        with Workbench(network=LEAVES) as bench:
            a, b = bench.add_nodes("a", "b")
            for label in labels:
                bench.wait(send(a, b, QpType.UC, flow_label=label)[1].recv_cq)
            ports = bench.network_report().ports
            return {port.device for port in ports if port.tx_packets and port.peer == "leaf2"}

    assert len(spines(*[9] * 24)) == 1
    assert len(spines(*range(1, 25))) == 4
