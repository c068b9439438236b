"""Completion queues and their channels."""

import struct
from typing import Any, ClassVar

from nodes.kernel.call import Call
from nodes.kernel.linux import provider_fixes
from nodes.kernel.stacks.history import Takes
from nodes.kernel.stacks.origins import Origin
from nodes.kernel.uverbs import abi
from nodes.kernel.uverbs.completions import RingCompletions
from nodes.kernel.uverbs.context import Command, Context, EventFile, Object, Request
from nodes.kernel.uverbs.device_commands import COMP_VECTORS
from nodes.kernel.uverbs.rings import MMAP_INFO, rounded
from nodes.verbs.queues.cq import CompletionQueue
from nodes.verbs.types import invalid

_EVENT = struct.Struct("Q")
_ACKNOWLEDGED_AT = 120  # comp_events_completed, in ibv_cq


class Cq(Object[CompletionQueue]):
    kind: ClassVar[str] = "CQ"
    order = 3
    _fixed = False
    acknowledged_at = 124
    # For the report of a wait on its channel
    polled: Origin | None = None
    armed: Origin | None = None
    polled_at = 0
    touched = 0  # when it was last armed, or gave an event

    def __init__(self, request: Request, cq: CompletionQueue, channel: EventFile | None) -> None:
        super().__init__(cq, request.fields.user_handle)
        self._context = context = request.context
        self._process = context.services.processes.thread(request.call.tid).process
        self.channel, self.awaited = channel, f"a completion, polling {cq}"
        self.takes = Takes("completion event", self.user_handle + _ACKNOWLEDGED_AT)
        self.completions = RingCompletions(cq, context.services.scheduler.stir, context.shared)
        cq.sink, cq.handler = self.completions.push, self._notify
        cq.sift = self._sift
        context.shims.cover_context(request.call, self.user_handle)
        context.place(request.call, self)

    @property
    def context_address(self) -> int:
        return self._context.shims.context

    def fix_provider(self, call: Call) -> None:
        if not self._fixed:
            self._fixed, ring = True, self.completions.mmap_info
            provider_fixes.fix_cq(self._context.services.note, call, self.user_handle, ring)
            self._context.shims.cover_cq(call, self.user_handle)

    def _sift(self, qp_num: int) -> list[bool]:
        """A ring has no lock that we could take, so it is left alone while a thread may poll it."""
        context = self._context
        if context.closing or context.services.scheduler.is_running(self._process):
            return []
        return self.completions.sift(qp_num)

    def _notify(self) -> None:
        if placement := self.engine.device.placement:
            placement.settle()
        if self.channel and not self.engine.destroyed:
            self.touched = self._context.node.env.now()
            self.channel.put(self.user_handle, _EVENT.pack(self.user_handle), self.takes)

    def destroy(self) -> None:
        self.engine.destroy()
        self.completions.close()


def granted(context: Context, wanted: int, limit: int) -> int:
    """rxe rounds a queue up to what its ring holds. A strict adapter gives only what was asked."""
    exact = context.device.strict
    return wanted if exact or not 0 < wanted <= limit else min(rounded(wanted), limit)


def create_comp_channel(request: Request) -> Any:
    context = request.context
    context.channels = {n: file for n, file in context.channels.items() if file.pipe.open}
    channel = EventFile(context.services, request.call, _EVENT.size, "get_cq_event")
    context.channels[channel.pipe.inode] = channel
    return abi.Handle(handle=channel.number)


def _create(request: Request) -> tuple[Any, bytes]:
    context, fields, channel = request.context, request.fields, None
    request.require_room(MMAP_INFO.size)
    if fields.comp_vector >= COMP_VECTORS:
        raise invalid(f"the device has no completion vector {fields.comp_vector}")
    if fields.comp_channel >= 0:
        inode = context.services.descriptors.inode(request.call.tid, fields.comp_channel)
        if (channel := context.channels.get(inode)) is None:
            raise invalid(f"descriptor {fields.comp_channel} is no completion channel")
    engine = context.device.create_cq(granted(context, fields.cqe, context.device.adapter.max_cqe))
    try:
        cq = Cq(request, engine, channel)
    except OSError:
        engine.destroy()
        raise
    return abi.CreateCqResp(cq_handle=context.add(cq), cqe=engine.cqe), cq.completions.mmap_info


def create_cq_ex(request: Request) -> Any:
    if request.fields.comp_mask or request.fields.reserved:
        raise invalid("comp_mask must be 0")
    if request.fields.flags:
        raise request.context.services.unsupported("create_cq with flags")
    base, ring = _create(request)
    return abi.ExCreateCqResp(base=base), ring


def resize_cq(request: Request) -> Any:
    context, wanted = request.context, request.fields.cqe
    cq = context.get(Cq, request.fields.cq_handle)
    request.require_room(MMAP_INFO.size)
    if wanted < len(cq.completions):
        raise invalid(f"{cq.engine} holds {len(cq.completions)} completions, more than {wanted}")
    cq.engine.resize(granted(context, wanted, context.device.adapter.max_cqe))
    cq.completions.resized()
    return abi.ResizeCqResp(cqe=cq.engine.cqe), cq.completions.mmap_info


def destroy_cq(request: Request) -> Any:
    cq = request.context.destroy(Cq, request.fields.handle)
    cq.takes.taken = cq.channel.withdraw(cq.user_handle) if cq.channel else 0
    return abi.DestroyCqResp(
        comp_events_reported=cq.takes.taken,
        async_events_reported=request.context.withdraw_events(request.call, cq, cq.takes),
    )


def req_notify_cq(request: Request) -> None:
    context, cq = request.context, request.context.get(Cq, request.fields.cq_handle)
    cq.engine.req_notify(bool(request.fields.solicited_only))
    cq.armed, cq.touched = (
        context.services.scheduler.origins.of(request.call),
        context.node.env.now(),
    )


COMMANDS: dict[int, Command] = {
    17: Command("create_comp_channel", create_comp_channel, abi.OnlyResponse, abi.Handle),
    18: Command("create_cq", _create, abi.CreateCq, abi.CreateCqResp),
    abi.EXTENDED | 18: Command("create_cq_ex", create_cq_ex, abi.ExCreateCq, abi.ExCreateCqResp),
    19: Command("resize_cq", resize_cq, abi.ResizeCq, abi.ResizeCqResp),
    20: Command("destroy_cq", destroy_cq, abi.HandleWithResponse, abi.DestroyCqResp, destroys=True),
    23: Command("req_notify_cq", req_notify_cq, abi.ReqNotifyCq),
}
