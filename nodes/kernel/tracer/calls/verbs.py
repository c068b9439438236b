"""The verbs that make no system call, as they return through their shims."""

import struct
from functools import partial

from nodes.kernel.linux.syscalls import signed
from nodes.kernel.services import Services
from nodes.kernel.tracer.idling import Idle
from nodes.kernel.tracer.tracee import FreePosts, TracedCall
from nodes.kernel.uverbs.cq_commands import Cq
from nodes.kernel.uverbs.qp_commands import Qp
from nodes.kernel.uverbs.shims import FREE_POSTS, VERBS, Verb
from nodes.kernel.uverbs.srq_commands import Srq
from nodes.verbs.types import InjectedError

_NEXT_AT, _POINTER = 8, 8  # in an ibv_recv_wr
_LONG_RUN = 16


def returned(services: Services, call: TracedCall) -> None:
    address, _, _, result, number, _ = call.args
    verb, result = VERBS[number], signed(result)
    call.name, made = verb.name, services.by_address.get((call.thread.process, address))
    if isinstance(made, Cq):
        if made.engine.device.faults:
            result = _fail_poll(made, verb, result)
        made.completions.catch_up()
        if made.channel:
            made.polled, made.polled_at = (
                services.scheduler.origins.of(call),
                services.node.env.now(),
            )
        if result == verb.nothing:
            call.idle = Idle(address, made.awaited, context=made.context_address)
    elif isinstance(made, (Qp, Srq)):
        if not (result := _take_receives(made, call) or result):
            _allow_more(made, call)
    elif result == verb.nothing:
        call.idle = Idle(address, "a completion")
    call.thread.scheduler.history.called(call.thread, verb.name, call.idle is not None)
    if result == signed(call.args[3]):  # the shim keeps it, so no register need be set
        call.answered = True
        call.thread.scheduler.returned(call.thread, call.idle)
    else:
        call.regs.r10 = result
        call.answer(result)


def _fail_poll(cq: Cq, verb: Verb, result: int) -> int:
    """An ibv_start_poll that has found something holds a lock, so it is too late to fail that."""
    extended, faults = bool(verb.nothing), cq.engine.device.faults
    try:
        if faults and (result == verb.nothing or not extended):
            faults.verb("poll_cq")
    except InjectedError as error:
        cq.completions.unpoll()
        return (error.errno or 0) * (1 if extended else -1)
    return result


def _take_receives(queue: Qp | Srq, call: TracedCall) -> int:
    """Gives the errno of the first that is refused, and points `bad_wr` at it."""
    if not (refusal := queue.services.post_for(call, queue.pull_receives)):
        return 0
    taken, error = refusal
    request = call.args[1].to_bytes(_POINTER, "little")
    for _ in range(taken):
        request = call.read(int.from_bytes(request, "little") + _NEXT_AT, _POINTER)
    if call.args[2]:
        call.write(call.args[2], request)
    queue.services.refused(call.name, error)
    return error.errno or 0


def _allow_more(queue: Qp | Srq, call: TracedCall) -> None:
    """A loop that fills a queue needs no stop for those receives that cannot be refused."""
    thread, address = call.thread, call.args[0]
    before, first, last = thread.posting
    if (before, last) != (address, thread.calls - 1):
        first = thread.calls
    thread.posting = address, first, thread.calls
    if thread.calls - first < _LONG_RUN or queue.services.node.device.faults:
        return
    if (room := queue.room_for_receives()) > 0:
        origin = thread.scheduler.origins.of(call)
        context = int.from_bytes(call.read(address, _POINTER), "little")
        take = partial(queue.services.post_from, lambda: origin, queue.pull_receives)
        thread.free_posts = FreePosts(context + FREE_POSTS, struct.pack("qQ", room, address), take)
