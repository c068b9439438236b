"""The verbs that make no system call, as they return through their shims."""

from nodes.kernel.linux.syscalls import signed
from nodes.kernel.services import Services
from nodes.kernel.tracer.idling import Idle
from nodes.kernel.tracer.tracee import TracedCall
from nodes.kernel.uverbs.cq_commands import Cq
from nodes.kernel.uverbs.qp_commands import Qp
from nodes.kernel.uverbs.shims import VERBS, Verb
from nodes.kernel.uverbs.srq_commands import Srq
from nodes.verbs.types import InjectedError

_NEXT_AT, _POINTER = 8, 8  # in an ibv_recv_wr


def returned(services: Services, call: TracedCall) -> None:
    address, _, _, result, number, _ = call.args
    verb, result = VERBS[number], signed(result)
    call.name, made = verb.name, services.by_address.get((call.thread.process, address))
    if isinstance(made, Cq):
        if made.engine.device.faults:
            result = _fail_poll(made, verb, result)
        made.completions.catch_up()
        if made.channel:
            made.polled = services.scheduler.origins.of(call)
        if result == verb.nothing:
            what = f"a completion, polling {made.engine}"
            call.idle = Idle(address, what, context=made.context_address)
    elif isinstance(made, Qp | Srq):
        result = _take_receives(made, call) or result
    elif result == verb.nothing:
        call.idle = Idle(address, "a completion")
    call.thread.scheduler.history.called(call.thread, verb.name, call.idle is not None)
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
