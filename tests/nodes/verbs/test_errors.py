"""Every row of the table of errors, between two nodes. The expected values are written out here."""

from types import SimpleNamespace

import pytest
import trio

from nodes.api import Access, MwType, Opcode, QpState, QpType, RecvWR, SendWR, Sge
from nodes.api import WcStatus as Wc
from nodes.verbs.errors import Failure
from tests.support.pairs import every_fabric, outcomes, pair
from tests.support.scripted import MTU, PEER_QPN, Rig, ack, packet, pattern
from wire.ib.opcodes import UC, Op
from wire.layers.transport import AETH

RC, UD = QpType.RC, QpType.UD
BAD_KEY, FLUSHED = 0xBAD, "WR_FLUSH_ERR"


class End:
    def __init__(self, node, service, shared=False, cqe=8):
        self.node, self.pd = node, node.alloc_pd()
        self.region = self.pd.reg_mr(4 * MTU, Access.ALL | Access.MW_BIND)
        self.srq = self.pd.create_srq() if shared else None
        self.qp = self.pd.create_qp(node.create_cq(), node.create_cq(cqe), service, srq=self.srq)

    def connect(self, peer, **attributes):
        self.ah = self.node.create_ah(peer.node)
        self.qp.connect(self.ah, peer.qp.qp_num, path_mtu=MTU, rnr_retry=1, **attributes)

    def receive(self, length=64, key=None):
        sge = Sge(self.region.addr, length, key or self.region.lkey)
        (self.srq or self.qp).post_recv(RecvWR(1, [sge]))

    def window(self, mw_type=MwType.TYPE_2, qp=None):
        """The key of a window that is bound through a QP of this end."""
        window, access = self.pd.alloc_mw(mw_type), Access.REMOTE_READ
        return (qp or self.qp).bind_mw(window, self.region.sge(), access, flags=0)

    def other_qp(self):
        qp = self.pd.create_qp(self.node.create_cq())
        qp.connect(self.ah, PEER_QPN)
        return qp


class Ends(SimpleNamespace):
    def post(self, opcode=Opcode.SEND, length=8, lkey=None, at=0, **fields):
        ours, theirs = self.requester, self.responder
        usual = {"remote_addr": theirs.region.addr + at, "rkey": theirs.region.rkey}
        usual |= {"ah": ours.ah, "remote_qpn": theirs.qp.qp_num}
        sge = Sge(ours.region.addr, length, lkey or ours.region.lkey)
        ours.qp.post_send(SendWR(1, opcode, [sge], **usual | fields))


def connected(lab, service=RC, shared=False, cqe=8, **attributes):
    requester, responder = lab.add_nodes("requester", "responder")
    ends = Ends(requester=End(requester, service), responder=End(responder, service, shared, cqe))
    ends.requester.connect(ends.responder)
    ends.responder.connect(ends.requester, **attributes)
    return ends


async def outcome(lab, ends):
    """The sends' statuses, the NAKs, the receives' statuses, the events, and both states."""
    await trio.sleep(2)
    ours, theirs = ends.requester.qp, ends.responder.qp
    events = [e["event"] for e in lab.trace.events() if e["layer"] == "async"]
    parts = [
        [wc.status.name for wc in ours.send_cq.poll_nowait()],
        sorted({e["nak"] for e in lab.trace.events("nak")}),
        [] if theirs.recv_cq.overrun else [wc.status.name for wc in theirs.recv_cq.poll_nowait()],
        [event for event in events if event != "QP_LAST_WQE_REACHED"],
        [ours.state.name, theirs.state.name],
    ]
    return tuple(" ".join(part) for part in parts)


ADD, READ, WRITE = Opcode.ATOMIC_FETCH_AND_ADD, Opcode.RDMA_READ, Opcode.RDMA_WRITE
WRITE_IMM, SEND_INV = Opcode.RDMA_WRITE_WITH_IMM, Opcode.SEND_WITH_INV


def invalidating(opcode, key):
    return lambda e: e.post(opcode, 0, invalidate_rkey=key(e))


LOCAL = {
    "SEND with a bad lkey": (Failure.LOCAL_PROTECTION, lambda e: e.post(lkey=BAD_KEY)),
    "SEND past its region": (Failure.LOCAL_PROTECTION, lambda e: e.post(length=4 * MTU + 1)),
    "WRITE with both keys bad": (
        Failure.LOCAL_PROTECTION,
        lambda e: e.post(WRITE, lkey=BAD_KEY, rkey=BAD_KEY),
    ),
    "READ with a bad lkey": (Failure.LOCAL_PROTECTION, lambda e: e.post(READ, 999, BAD_KEY)),
    "atomic with a bad lkey": (Failure.LOCAL_PROTECTION, lambda e: e.post(ADD, lkey=BAD_KEY)),
    "atomic of 4 bytes": (Failure.LOCAL_LENGTH, lambda e: e.post(ADD, 4)),
    "atomic of 9 bytes": (Failure.LOCAL_LENGTH, lambda e: e.post(ADD, 9)),
    "READ above 2 GiB": (Failure.LOCAL_LENGTH, lambda e: e.post(READ, 2**31 + 1)),
    "bind to a bad lkey": (
        Failure.MEMORY_MANAGEMENT,
        lambda e: e.requester.qp.bind_mw(e.requester.pd.alloc_mw(), Sge(0, 8, BAD_KEY), 0),
    ),
    "invalidate an unknown key": (
        Failure.MEMORY_MANAGEMENT,
        invalidating(Opcode.LOCAL_INV, lambda e: BAD_KEY),
    ),
    "invalidate another QP's window": (
        Failure.MEMORY_MANAGEMENT,
        invalidating(Opcode.LOCAL_INV, lambda e: e.requester.window(qp=e.requester.other_qp())),
    ),
    "malformed request": (
        Failure.MALFORMED_REQUEST,
        lambda e: e.requester.qp.post_failing(SendWR(1, 99), Failure.MALFORMED_REQUEST.send, ""),
    ),
}
LOCAL_STATUSES = {
    Failure.MALFORMED_REQUEST: "LOC_QP_OP_ERR",
    Failure.LOCAL_PROTECTION: "LOC_PROT_ERR",
    Failure.LOCAL_LENGTH: "LOC_LEN_ERR",
    Failure.MEMORY_MANAGEMENT: "MW_BIND_ERR",
}


@pytest.mark.parametrize("case", LOCAL)
async def test_a_fault_that_the_requester_finds_fails_only_its_own_qp(rdma_lab, case):
    ends, (row, act) = connected(rdma_lab), LOCAL[case]
    ends.responder.receive()
    act(ends)
    assert await outcome(rdma_lab, ends) == (LOCAL_STATUSES[row], "", "", "", "ERR RTS")


async def test_an_atomic_with_a_bad_lkey_is_still_carried_out(rdma_lab):
    ends = connected(rdma_lab)
    ends.post(ADD, lkey=BAD_KEY, compare_add=2**64 - 1)
    assert (await outcome(rdma_lab, ends))[0] == "LOC_PROT_ERR"
    assert ends.responder.region.view[:8] == b"\xff" * 8 and not any(ends.requester.region.view)


@every_fabric
async def test_a_read_with_both_keys_bad_is_the_responders_to_refuse(rdma_lab):
    _, active = await pair(rdma_lab)
    active.qp.post_send(SendWR(1, READ, [Sge(0, 8, BAD_KEY)], rkey=BAD_KEY))
    assert await outcomes(active.qp.send_cq, 1) == [(1, Wc.REM_ACCESS_ERR)]


@every_fabric
async def test_a_read_with_a_bad_lkey_fails_when_its_data_comes(rdma_lab):
    passive, active = await pair(rdma_lab)
    source = passive.register(8, Access.ALL)
    where = {"remote_addr": source.addr, "rkey": source.rkey}
    active.qp.post_send(SendWR(1, READ, [Sge(0, 8, BAD_KEY)], **where))
    assert await outcomes(active.qp.send_cq, 1) == [(1, Wc.LOC_PROT_ERR)]


INVALID = Failure.INVALID_REQUEST, "REM_INV_REQ_ERR", "INVALID_REQUEST", FLUSHED, "QP_REQ_ERR"
DENIED = Failure.REMOTE_ACCESS, "REM_ACCESS_ERR", "ACCESS", FLUSHED, "QP_ACCESS_ERR"
FAULTY = Failure.FAULTY_RECEIVE, "REM_OP_ERR", "OPERATIONAL", "LOC_PROT_ERR", ""
UNANSWERED = Failure.REMOTE_INVALIDATE, "RETRY_EXC_ERR", "", "MW_BIND_ERR", ""
FATAL = {
    "misaligned atomic": (lambda e: e.post(ADD, at=1), INVALID),
    "misaligned atomic with bad keys": (lambda e: e.post(ADD, 8, 1, at=1, rkey=1), INVALID),
    "SEND too long": (
        lambda e: e.post(length=65),
        (Failure.SEND_TOO_LONG, "REM_INV_REQ_ERR", "INVALID_REQUEST", "LOC_LEN_ERR", ""),
    ),
    "WRITE with a bad rkey": (lambda e: e.post(WRITE, rkey=BAD_KEY), DENIED),
    "READ past the region": (lambda e: e.post(READ, at=4 * MTU), DENIED),
    "atomic with both keys bad": (lambda e: e.post(ADD, lkey=BAD_KEY, rkey=BAD_KEY), DENIED),
    "WRITE with immediate data and a bad rkey": (
        lambda e: e.post(WRITE_IMM, rkey=BAD_KEY),
        (*DENIED[:3], "LOC_ACCESS_ERR", ""),
    ),
    "the same, refused before its immediate data": (
        lambda e: e.post(WRITE_IMM, 2 * MTU, rkey=BAD_KEY),
        DENIED,
    ),
    "receive with a bad lkey": (lambda e: e.post(), FAULTY),
    "invalidate an unknown key": (invalidating(SEND_INV, lambda e: BAD_KEY), UNANSWERED),
    "invalidate a window of type 1": (
        invalidating(SEND_INV, lambda e: e.responder.window(MwType.TYPE_1)),
        UNANSWERED,
    ),
    "invalidate another QP's window": (
        invalidating(SEND_INV, lambda e: e.responder.window(qp=e.responder.other_qp())),
        UNANSWERED,
    ),
}


@pytest.mark.parametrize("shared", [False, True], ids=["rq", "srq"])
@pytest.mark.parametrize("case", FATAL)
async def test_what_an_rc_responder_refuses_fails_both_qps(rdma_lab, case, shared):
    ends, (act, (row, sent, nak, received, event)) = connected(rdma_lab, RC, shared), FATAL[case]
    ends.responder.receive(key=BAD_KEY if row is Failure.FAULTY_RECEIVE else None)
    act(ends)
    if shared and received == FLUSHED:
        received = ""  # an SRQ keeps the receives that no message has claimed
    assert await outcome(rdma_lab, ends) == (sent, nak, received, event, "ERR ERR")


RETRIED = {
    Failure.NO_RECEIVE: ({}, ("RNR_RETRY_EXC_ERR", "RNR", "", "", "ERR RTS")),
    Failure.OUT_OF_SEQUENCE: (
        {"rq_psn": 2**24 - 5},
        ("RETRY_EXC_ERR", "SEQUENCE", "", "", "ERR RTS"),
    ),
    Failure.NO_ANSWER: ({"pkey": 0x8001}, ("RETRY_EXC_ERR", "", "", "", "ERR RTS")),
}


@pytest.mark.parametrize("row", RETRIED, ids=lambda row: row.name)
async def test_spent_retries_fail_only_the_requester(rdma_lab, row):
    attributes, expected = RETRIED[row]
    ends = connected(rdma_lab, **attributes)
    ends.post()
    assert await outcome(rdma_lab, ends) == expected


async def test_a_response_of_the_wrong_kind_fails_the_requester(rdma_lab):
    rig = Rig(rdma_lab)
    rig.post()
    rig.peer.sends(packet(Op.READ_RESPONSE_ONLY, 0, AETH(), bytes(8)), ack(0))
    assert (await rig.sent(), rig.qp.state) == ([(1, Wc.BAD_RESP_ERR)], QpState.ERR)


@pytest.mark.parametrize("service", QpType, ids=lambda service: service.name)
async def test_an_overrun_fails_the_qp_of_that_cq(rdma_lab, service):
    ends = connected(rdma_lab, service, cqe=1)
    for _ in range(2):
        ends.responder.receive()
        ends.post()
    expected = "SUCCESS SUCCESS", "", "", "CQ_ERR QP_FATAL", "RTS ERR"
    assert await outcome(rdma_lab, ends) == expected


UNRELIABLE = {  # what the receive gets on a queue of the QP's own, and on an SRQ
    "SEND too long": (lambda e: e.post(length=65), "", "LOC_LEN_ERR"),
    "WRITE with a bad rkey": (lambda e: e.post(WRITE, rkey=BAD_KEY), "", ""),
    "WRITE with immediate data": (lambda e: e.post(WRITE_IMM, rkey=BAD_KEY), "", "LOC_ACCESS_ERR"),
}


@pytest.mark.parametrize("shared", [False, True], ids=["rq", "srq"])
@pytest.mark.parametrize(
    ("service", "case"), [(UD, "SEND too long"), *((QpType.UC, case) for case in UNRELIABLE)]
)
async def test_uc_and_ud_drop_a_bad_request_and_go_on(rdma_lab, service, case, shared):
    ends, (act, *received) = connected(rdma_lab, service, shared), UNRELIABLE[case]
    ends.responder.receive()
    ends.responder.receive()
    act(ends)
    ends.post()
    expected = "SUCCESS SUCCESS", "", f"{received[shared]} SUCCESS".strip(), "", "RTS RTS"
    assert await outcome(rdma_lab, ends) == expected


async def test_uc_completes_the_srqs_receive_of_a_message_that_lost_a_packet(rdma_lab):
    rig = Rig(rdma_lab)
    srq = rig.pd.create_srq()
    qp = rig.pd.create_qp(rig.send_cq, rig.recv_cq, QpType.UC, srq=srq)
    qp.connect(rig.node.create_ah("peer"), PEER_QPN, path_mtu=MTU)
    for wr_id, opcode in enumerate([Op.SEND_FIRST, Op.SEND_ONLY]):
        srq.post_recv(RecvWR(wr_id, [rig.region.sge()]))
        rig.peer.sends(packet(UC | opcode, 2 * wr_id, pattern(MTU), dqpn=qp.qp_num))
    assert await rig.received() == [(0, Wc.REM_INV_REQ_ERR), (1, Wc.SUCCESS)]
    assert qp.state == QpState.RTS


@pytest.mark.parametrize("shared", [False, True], ids=["rq", "srq"])
@pytest.mark.parametrize("service", [QpType.UC, UD], ids=lambda service: service.name)
async def test_a_faulty_receive_fails_a_uc_or_ud_qp_too(rdma_lab, service, shared):
    ends = connected(rdma_lab, service, shared)
    ends.responder.receive(key=BAD_KEY)
    ends.post()
    assert await outcome(rdma_lab, ends) == ("SUCCESS", "", "LOC_PROT_ERR", "", "RTS ERR")


@pytest.mark.parametrize(
    ("service", "fields", "status"),
    [
        (QpType.UC, {"lkey": BAD_KEY}, "LOC_PROT_ERR"),
        (QpType.UC, {"opcode": Opcode.LOCAL_INV}, "MW_BIND_ERR"),
        (UD, {"lkey": BAD_KEY}, "LOC_PROT_ERR"),
        (UD, {"length": MTU + 1}, "LOC_LEN_ERR"),
    ],
)
async def test_a_failed_request_takes_uc_and_ud_to_sqe(rdma_lab, service, fields, status):
    ends = connected(rdma_lab, service)
    ends.responder.receive()
    ends.post(**fields)
    ends.post()
    assert await outcome(rdma_lab, ends) == (f"{status} {FLUSHED}", "", "", "", "SQE RTS")


def test_no_row_is_left_out():
    tested = {row for row, _ in LOCAL.values()} | {facts[0] for _, facts in FATAL.values()}
    tested |= {*RETRIED, Failure.BAD_RESPONSE, Failure.CQ_OVERRUN}
    assert {row.name for row in tested} == set(Failure.__members__)
