"""The verbs that make no system call, as they return through their shims."""

from nodes.kernel.linux.syscalls import signed
from nodes.kernel.services import Services
from nodes.kernel.tracer.idling import Idle
from nodes.kernel.tracer.tracee import TracedCall
from nodes.kernel.uverbs.cq_commands import Cq
from nodes.kernel.uverbs.qp_commands import Qp
from nodes.kernel.uverbs.shims import VERBS
from nodes.kernel.uverbs.srq_commands import Srq


def returned(services: Services, call: TracedCall) -> None:
    address, _, _, result, number, _ = call.args
    verb, result = VERBS[number], signed(result)
    call.name, made = verb.name, services.by_address.get((call.thread.process, address))
    if isinstance(made, Cq):
        made.completions.catch_up()
        if made.channel:
            made.polled = services.scheduler.origins.of(call)
        if result == verb.nothing:
            what = f"a completion, polling {made.engine}"
            call.idle = Idle(address, what, context=made.context_address)
    elif isinstance(made, Qp | Srq):
        made.pull_receives()
    elif result == verb.nothing:
        call.idle = Idle(address, "a completion")
    call.thread.scheduler.history.called(call.thread, verb.name, call.idle is not None)
    call.answer(result)
