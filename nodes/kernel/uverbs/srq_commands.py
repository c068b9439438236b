"""Shared receive queues."""

import struct
from functools import partial
from typing import Any, ClassVar

from nodes.kernel.uverbs import abi
from nodes.kernel.uverbs.context import Command, Context, Object, Request
from nodes.kernel.uverbs.cq_commands import Cq, granted
from nodes.kernel.uverbs.memory_commands import Pd
from nodes.kernel.uverbs.receives import Refusal, RingReceives
from nodes.kernel.uverbs.rings import MMAP_INFO
from nodes.verbs.queues.srq import SharedReceiveQueue
from nodes.verbs.types import RecvWR, check_range, invalid

_MAX_WR, _LIMIT = 1, 2
_ADDRESS = struct.Struct("Q")


class Srq(Object[SharedReceiveQueue]):
    kind: ClassVar[str] = "SRQ"
    order = 2
    acknowledged_at = 120
    ring: RingReceives

    def attach_ring(self, context: Context) -> None:
        srq, refused = self.engine, partial(context.services.refused, "post_srq_recv")
        self.ring = RingReceives(context.shared, srq.max_wr, srq.max_sge, self._post, refused)
        self.services = context.services
        self._objects = context.objects.values()
        srq.refill = self.ring.take_one

    def pull_receives(self) -> Refusal | None:
        return self.ring.pull_or_refuse()

    def room_for_receives(self) -> int:
        return self.ring.room - self.engine.slots.held

    def _post(self, wr: RecvWR) -> None:
        srq = self.engine
        if len(srq) + srq.slots.held >= srq.max_wr:  # unless polls have freed slots meanwhile
            for made in self._objects:
                if isinstance(made, Cq):
                    made.completions.catch_up()
        srq.post_recv(wr)

    def destroy(self) -> None:
        self.engine.destroy()
        self.ring.close()


def create_srq(request: Request) -> Any:
    context, fields = request.context, request.fields
    request.require_room(MMAP_INFO.size)
    max_wr = granted(context, fields.max_wr, context.device.adapter.max_srq_wr)
    engine = context.get(Pd, fields.pd_handle).engine.create_srq(max_wr, max(fields.max_sge, 1))
    srq = Srq(engine, fields.user_handle)
    try:
        srq.attach_ring(context)
    except OSError:
        engine.destroy()
        raise
    context.place(request.call, srq)
    handle = context.add(srq)
    response = abi.CreateSrqResp(srq_handle=handle, max_wr=max_wr, max_sge=engine.max_sge)
    return response, srq.ring.mmap_info


def create_xsrq(request: Request) -> Any:
    if request.fields.srq_type:
        raise request.context.services.unsupported("an SRQ for XRC or tag matching")
    return create_srq(request)


def modify_srq(request: Request) -> None:
    context, fields = request.context, request.fields
    srq = context.get(Srq, fields.srq_handle)
    engine, max_wr = srq.engine, srq.engine.max_wr
    if fields.attr_mask & _MAX_WR:
        max_wr = granted(context, fields.max_wr, context.device.adapter.max_srq_wr)
    if fields.attr_mask & _LIMIT:
        check_range("srq_limit", fields.srq_limit, 0, max_wr)
    if fields.attr_mask & _MAX_WR:
        if len(request.provider_data) < _ADDRESS.size:
            raise invalid("the command does not say where to describe the new ring")
        srq.ring.pull()
        engine.resize(max_wr)
        srq.ring.resize(max_wr)
        (address,) = _ADDRESS.unpack_from(request.provider_data)
        request.call.write(address, srq.ring.mmap_info)
    if fields.attr_mask & _LIMIT:
        engine.set_limit(fields.srq_limit)


def query_srq(request: Request) -> Any:
    engine = request.context.get(Srq, request.fields.handle).engine
    return abi.QuerySrqResp(max_wr=engine.max_wr, max_sge=engine.max_sge, srq_limit=engine.limit)


def destroy_srq(request: Request) -> Any:
    srq = request.context.destroy(Srq, request.fields.handle)
    return abi.EventsReported(events_reported=request.context.withdraw_events(request.call, srq))


COMMANDS: dict[int, Command] = {
    32: Command("create_srq", create_srq, abi.CreateSrq, abi.CreateSrqResp),
    33: Command("modify_srq", modify_srq, abi.ModifySrq),
    34: Command("query_srq", query_srq, abi.HandleWithResponse, abi.QuerySrqResp, only_looks=True),
    35: Command(
        "destroy_srq", destroy_srq, abi.HandleWithResponse, abi.EventsReported, destroys=True
    ),
    39: Command("create_xsrq", create_xsrq, abi.CreateXsrq, abi.CreateSrqResp),
}
