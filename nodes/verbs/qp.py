"""Queue pairs: their states and queues. A transport moves the data."""

from __future__ import annotations

import errno
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nodes.base.events import DROP_COUNTERS, DropReason, EventName, new_counters
from nodes.base.path import Path
from nodes.verbs.attributes import RTS_ONLY, QpCaps, check_change, default_attributes
from nodes.verbs.errors import ENDS_THE_RECEIVE, FAILS_THE_QP, REQUESTER_STATE, Failure
from nodes.verbs.memory import AccessDenied
from nodes.verbs.memory.scatter import Scatter
from nodes.verbs.memory.window import BindError, MemoryWindow, bind_window
from nodes.verbs.queues.cq import CompletionQueue
from nodes.verbs.queues.send import WC_OPCODES, SendWqe, admit_send
from nodes.verbs.queues.srq import SharedReceiveQueue
from nodes.verbs.strict import Rule, Slots
from nodes.verbs.types import (
    AsyncEventType,
    MwBind,
    Number,
    Opcode,
    QpState,
    QpType,
    RecvWR,
    Resource,
    SendFlags,
    SendWR,
    Sge,
    VerbsError,
    WcOpcode,
    WcStatus,
    WorkCompletion,
    invalid,
    malformed,
    member,
)
from wire.buffer import Buffer

if TYPE_CHECKING:
    from nodes.verbs.pd import ProtectionDomain

# Plain names for the data path, where looking up an enum member costs as much as a call.
_SIGNALED = SendFlags.SIGNALED.value
_RESET = QpState.RESET
_INIT = QpState.INIT
_RTR = QpState.RTR
_RTS = QpState.RTS
_SQD = QpState.SQD
_SQE = QpState.SQE
_ERR = QpState.ERR
_SUCCESS = WcStatus.SUCCESS


class QueuePair(Resource):
    def __init__(
        self,
        pd: ProtectionDomain,
        qp_type: QpType,
        send_cq: CompletionQueue,
        recv_cq: CompletionQueue,
        caps: QpCaps,
        sq_sig_all: bool,
        srq: SharedReceiveQueue | None,
        qp_num: Number | None,
    ) -> None:
        self.pd = pd
        self.device = device = pd.device
        self.qp_type = qp_type
        self.qp_num = device.new_qp_num(qp_num)
        self.send_cq, self.recv_cq = send_cq, recv_cq
        self.caps = caps
        self.srq = srq
        self.state: QpState = _RESET
        self.counters = new_counters()
        self.destroyed = False
        self.event_handler: Callable[[AsyncEventType], object] | None = None
        """If set, gets this QP's asynchronous events in place of the node's queue."""
        self.refill: Callable[[], object] | None = None
        """If set, runs before a receive is taken or receives are flushed, and may post more."""
        self.on_send_done: Callable[[], object] | None = None
        """If set, runs as each request leaves `sends`, before its completion is pushed."""
        self.sends: deque[SendWqe] = deque()
        self._held: deque[SendWqe] = deque()  # posted in SQD, and not yet given to the transport
        self._signal_all = _SIGNALED if sq_sig_all else 0
        self._start_afresh()
        self.has_peer = qp_type != QpType.UD and device.stack.names_peers
        self.transport = device.stack.transport(self)
        for used in (send_cq, recv_cq, srq):
            if used is not None:
                used.users += 1
        device.qps[self.qp_num] = self
        pd.children[self] = None

    def __str__(self) -> str:
        return f"QP {self.qp_num:#x}"

    def __repr__(self) -> str:
        state = "destroyed" if self.destroyed else f"in {self.state.name}"
        facts = [f"{self.qp_type.name} {self} of {self.device.env.name} {state}"]
        if self.has_peer and self.attr.ah:
            facts.append(f"to QP {self.attr.dest_qp_num:#x} at {self.attr.ah.address}")
        return f"<{', '.join(facts)}, {len(self.sends)} in its send queue>"

    def _start_afresh(self) -> None:
        device, caps, srq = self.device, self.caps, self.srq
        self.attr = default_attributes(device.mtu, device.adapter)
        self._receives = srq or device.receive_queue(caps.max_recv_wr, caps.max_recv_sge)
        self._receiving: RecvWR | None = None
        self._send_slots, self._recv_slots = Slots(), srq.slots if srq else Slots()

    # For programs

    def modify(self, state: QpState, **attributes: Any) -> None:
        """ibv_modify_qp, with the fields of QpAttr as keywords."""
        self.device.begin("modify_qp")
        self._check_alive()
        state = member(QpState, state)
        check_change(self, self.state, state, attributes)
        if (self.state, state) == (_RTR, _RTS) and not self.device.stack.names_peers:
            raise invalid(f"only its connection takes {self} to RTS; connect with rdma_cm")
        if self.attr.sq_draining and state not in (_ERR, _RESET):
            raise invalid(f"{self} is still draining; wait for SQ_DRAINED")
        for name, value in attributes.items():
            setattr(self.attr, name, int(value) if name == "access" else value)
        if state == self.state == _SQD:
            self.transport.reconfigure()
        self.enter(state, "modify_qp")

    def connect(
        self, ah: Path | Any = None, dest_qp_num: Number | None = None, **attributes: Any
    ) -> None:
        """Takes the QP through INIT and RTR to RTS, with no connection manager."""
        self.device.stack.check_manual_setup()
        sending = {name: attributes.pop(name) for name in RTS_ONLY & set(attributes)}
        if self.qp_type != QpType.UD:
            attributes.update(ah=ah, dest_qp_num=dest_qp_num)
        # Before the first step, so that a mistake leaves the QP fit for another try.
        check_change(self, _INIT, _RTR, attributes)
        check_change(self, _RTR, _RTS, sending)
        self.modify(_INIT)
        self.modify(_RTR, **attributes)
        self.modify(_RTS, **sending)

    def post_send(self, wr: SendWR, *, payload: Buffer | None = None) -> None:
        """`payload` is inline data that takes the place of `wr.sg_list`, and needs no lkey."""
        device = self.device
        if device.faults:
            device.begin("post_send")
        if self.state < _RTS:
            raise self._not_ready()
        if len(self.sends) + len(self._held) + self._send_slots.held >= self.caps.max_send_wr:
            raise self._full()
        try:
            wqe = admit_send(self, wr, self._signal_all, payload)
        except (AttributeError, TypeError) as error:
            raise malformed(SendWR, error) from error
        if device.faults and (status := device.faults.forced_status("send", self)):
            wqe.spoil(status, "a fault rule failed it")
        self._enqueue(wqe)
        if device.preemptor:
            device.preemptor.verb_returned("post_send", False)

    def bind_mw(
        self,
        window: MemoryWindow,
        sge: Sge,
        access: Number,
        *,
        wr_id: Number = 0,
        flags: Number = SendFlags.SIGNALED,
    ) -> int:
        """Posts a BIND_MW. Returns the new rkey, which a later request may tell the peer."""
        if not isinstance(window, MemoryWindow):
            raise invalid("give a window from pd.alloc_mw")
        rkey, bind = window.new_rkey(), MwBind(window, sge, access)
        self.post_send(SendWR(wr_id, Opcode.BIND_MW, flags=flags, rkey=rkey, bind=bind))
        return rkey

    def post_failing(self, wr: SendWR, status: WcStatus, why: str) -> None:
        """Queues a request that fails unsent in its turn, as a bad WQE in a ring does."""
        if self.state < _RTS:
            raise self._not_ready()
        wqe = SendWqe(SendWR(wr.wr_id, wr.opcode if wr.opcode in WC_OPCODES else Opcode.SEND), 0)
        wqe.spoil(status, why)
        self._enqueue(wqe)

    def _enqueue(self, wqe: SendWqe) -> None:
        if self.state is _SQD:
            self._held.append(wqe)
            return
        self.sends.append(wqe)
        for observer in self.device.observers:
            observer.posted_send(self, wqe)
        if self.state is _RTS:
            self.transport.post(wqe)
        else:
            self._flush_sends()

    @property
    def free_send_slots(self) -> int:
        return self.caps.max_send_wr - len(self.sends) - len(self._held) - self._send_slots.held

    def _not_ready(self) -> VerbsError:
        self._check_alive()
        remedy = "connect it first, or move it to RTS"
        return invalid(f"{self} cannot send while in {self.state.name}; {remedy}")

    def _full(self) -> VerbsError:
        why = f"the send queue of {self} is full at {self.caps.max_send_wr}"
        if (strict := self.device.strict) and self._send_slots.held:
            why += ": a request keeps its slot until its completion, or a later one, is polled"
            return VerbsError(errno.ENOMEM, strict.punish(Rule.SEND_SLOTS, why, qp=self.qp_num))
        return VerbsError(errno.ENOMEM, f"{why}; await a completion or raise max_send_wr")

    def post_recv(self, wr: RecvWR) -> None:
        if self.srq is not None:
            raise invalid(f"{self} takes its receives from an SRQ; post them there")
        if not self.state:
            self._check_alive()
            raise invalid(f"{self} cannot take receives while in RESET; move it to INIT")
        queue, caps = self._receives, self.caps
        size, sges = caps.max_recv_wr, caps.max_recv_sge
        queue.post(self.device.admit_recv(self, queue, self._recv_slots, wr, size, sges))
        if self.state is _ERR:
            self._flush_receives()
        if self.device.preemptor:
            self.device.preemptor.verb_returned("post_recv", False)

    def attach_mcast(self, gid: bytes | Any, lid: Number = 0) -> None:
        """Has this UD QP receive a group's datagrams. Attaching twice is harmless."""
        self.device.begin("attach_mcast")
        self._check_alive()
        self.device.groups.attach(self, gid, lid)

    def detach_mcast(self, gid: bytes | Any, lid: Number = 0) -> None:
        self.device.groups.detach(self, gid, lid)

    @property
    def groups(self) -> list[str]:
        """The addresses of the groups that it is attached to. `destroy` detaches it."""
        return self.device.groups.groups_of(self)

    def destroy(self) -> None:
        if self.destroyed:
            return
        for group in self.groups:
            self.device.groups.remove(self, group)
        self.enter(_RESET, "destroy_qp")
        self.destroyed = True
        for used in (self.send_cq, self.recv_cq, self.srq):
            if used is not None:
                used.users -= 1
        del self.pd.children[self]
        self.device.retire(self)

    def _check_alive(self) -> None:
        if self.destroyed:
            raise invalid(f"{self} has been destroyed")

    # For transports and connection managers

    def log(self, event: EventName, why: str, **fields: Any) -> None:
        self.device.env.log("qp", event, qp=self.qp_num, why=why, **fields)

    def drop(self, reason: DropReason, why: str, **fields: Any) -> None:
        self.counters[DROP_COUNTERS[reason]] += 1
        self.device.env.drop("qp", reason, why, qp=self.qp_num, **fields)

    def enter(self, state: QpState, why: str) -> None:
        """Changes state unchecked. The transport hears of it before anything is flushed."""
        old, self.state = self.state, state
        if state == old:
            return
        self.log("qp-state", why, old=old._name_, new=state._name_)
        for observer in self.device.state_observers:
            observer(self)
        self.attr.sq_draining = state is _SQD
        if state is _SQD:  # the transport goes on, and is given nothing more
            self._check_drained()
            return
        if (old, state) != (_SQD, _RTS):
            self.transport.on_state(old, state)
        if state == _RESET:
            self._reset()
        elif state in (_SQE, _ERR):
            self._flush_sends()
            if state == _ERR:
                self._flush_receives()
                if self.refill:
                    self.refill()  # what it posts is flushed at once
                if self.srq is not None:
                    self.raise_event(AsyncEventType.QP_LAST_WQE_REACHED, "the QP is in error")
        while self._held:
            self._enqueue(self._held.popleft())

    def _reset(self) -> None:
        self.sends += self._held
        self._held.clear()
        while self.sends:
            self.sends.popleft()
            if self.on_send_done:
                self.on_send_done()
        self._start_afresh()
        strict, number = self.device.strict, self.qp_num
        if strict and (lost := self.send_cq.purge(number) + self.recv_cq.purge(number)):
            why = f"{self} was reset or destroyed, which took {lost} unpolled completions along"
            strict.punish(Rule.CQ_CLEANUP, why, qp=number)
        for observer in self.device.observers:
            observer.reset(self)

    def _check_drained(self) -> None:
        if not self.sends:
            self.attr.sq_draining = False
            if self.attr.en_sqd_async_notify:
                self.raise_event(AsyncEventType.SQ_DRAINED, "the requests under way have completed")

    def fail(self, why: str, event: AsyncEventType | None = None) -> None:
        """Enters the error state, and flushes both queues."""
        if self.state not in (_RESET, _ERR):
            if event is not None:
                self.raise_event(event, why)
            self.enter(_ERR, why)

    def fail_send(self, status: WcStatus, why: str) -> None:
        """Completes the oldest request in error. Only RC loses its receive queue with it."""
        self.complete_send(status)
        if self.state in (_RTS, _SQD):
            self.enter(REQUESTER_STATE[self.qp_type], why)

    def refuse(self, failure: Failure, why: str) -> None:
        """Does to the claimed receive and to the QP what a responder's class of error demands."""
        kind = failure.responder_class(self.qp_type, self.srq is not None)
        told = kind in ENDS_THE_RECEIVE and self.fail_recv(failure.receive)
        if kind in FAILS_THE_QP:
            self.fail(why, None if told else failure.event)

    def settle(self, wqe: SendWqe) -> WcStatus:
        """Decides a request that cannot be sent, now that its turn has come.

        It has failed already, or has lost its memory, or is a local operation, which is now done.
        """
        if wqe.status:
            return wqe.status
        if not wqe.memory.valid:
            wqe.lose_memory()
            return wqe.status
        wr = wqe.wr
        try:
            if wr.opcode == Opcode.LOCAL_INV:
                self.pd.to_invalidate(self, wr.invalidate_rkey).invalidate()
            elif wr.bind:
                bind_window(self, wr.bind, wr.rkey)
        except BindError as error:
            wqe.spoil(Failure.MEMORY_MANAGEMENT.send, f"cannot bind: {error}")
        except AccessDenied as denied:
            wqe.spoil(Failure.MEMORY_MANAGEMENT.send, f"cannot invalidate: {denied}")
        return wqe.status

    def finish_unsent(self) -> None:
        """Settles the oldest request, and completes it."""
        wqe = self.sends[0]
        if self.settle(wqe):
            self.fail_send(wqe.status, wqe.why)
        else:
            self.complete_send()

    def raise_event(self, event: AsyncEventType, why: str) -> None:
        self.device.raise_event(event, self, why, self.event_handler)

    def complete_send(self, status: WcStatus = _SUCCESS) -> None:
        """Completes the oldest request."""
        wqe = self.sends.popleft()
        if self.on_send_done:
            self.on_send_done()
        for observer in self.device.observers:
            observer.completed_send(self, wqe, status)
        if status or wqe.flags & _SIGNALED:
            wr, length = wqe.wr, 0 if status else wqe.memory.length
            wc = WorkCompletion(wr.wr_id, status, WC_OPCODES[wr.opcode], self.qp_num, length)
            if not self.send_cq.push(wc):
                self._overran(self.send_cq)
            elif self.device.strict:
                self.send_cq.on_poll(self._send_slots.hold())
        elif self.device.strict:
            self._send_slots.hold_unsignalled()
        if self.attr.sq_draining and not status:
            self._check_drained()

    def take_recv(self) -> RecvWR | None:
        """Claims the next receive, which stays claimed until `complete_recv`."""
        if self._receiving is None:
            if self.refill:
                self.refill()
            self._receiving = self._receives.take()
        return self._receiving

    def recv_memory(self, slot: RecvWR) -> Scatter:
        """Raises AccessDenied for a faulty receive."""
        return (self.srq or self).pd.local(slot.sg_list, True)

    def complete_recv(self, wc: WorkCompletion) -> None:
        """Completes the claimed receive. The receive queue fills in the wr_id."""
        slot, self._receiving = self._receiving, None
        assert slot is not None
        device = self.device
        forced = device.faults and not wc.status and device.faults.forced_status("recv", self)
        if forced:
            wc.status = forced
        for observer in device.observers:
            observer.completed_recv(self, slot, wc)
        if not self._receives.complete(slot, wc, self.recv_cq):
            self._overran(self.recv_cq)
        elif device.strict and (self.srq or device.adapter.model == "generic"):
            self.recv_cq.on_poll(self._recv_slots.hold())  # a modelled ring counts for itself
        if forced:
            self.fail("a fault rule failed a receive")

    def fail_recv(self, status: WcStatus) -> bool:
        """Completes the claimed receive in error, if there is one."""
        if self._receiving is None:
            return False
        self.complete_recv(WorkCompletion(0, status, WcOpcode.RECV, self.qp_num))
        return True

    def _overran(self, cq: CompletionQueue) -> None:
        # Deferred, because the transport is in the middle of its work.
        self.device.env.soon(lambda: self.refuse(Failure.CQ_OVERRUN, f"{cq} has overrun"))

    def _flush_sends(self) -> None:
        while self.sends:
            self.complete_send(WcStatus.WR_FLUSH_ERR)

    def _flush_receives(self) -> None:
        self.fail_recv(WcStatus.WR_FLUSH_ERR)
        while self.srq is None and (slot := self._receives.take()) is not None:
            self._receiving = slot
            self.fail_recv(WcStatus.WR_FLUSH_ERR)
