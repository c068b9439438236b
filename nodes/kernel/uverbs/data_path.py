"""The doorbell. It comes with every message, so it skips the general route of commands."""

import errno
import struct

from nodes.kernel.call import Call
from nodes.kernel.realtime.scheduler import LinuxScheduler
from nodes.kernel.uverbs.context import Context
from nodes.kernel.uverbs.qp_commands import Qp
from nodes.verbs.types import QpState, VerbsError, invalid

POST_SEND = 28
_POST = struct.Struct("8x8xI12x")  # the handle, after the header and the response's address
_RTS, _ERR = QpState.RTS, QpState.ERR


def post_send(context: Context, call: Call, data: bytes) -> None:
    context.device.check_present()
    if len(data) < _POST.size:
        raise VerbsError(errno.ENOSPC, "the command is cut short")
    qp, scheduler = context.get(Qp, _POST.unpack_from(data)[0]), context.services.scheduler
    engine, device = qp.engine, context.device
    if engine.state < _RTS:
        qp.sends.discard()
        raise invalid(f"{engine} cannot send while in {engine.state.name}")
    watched = device.faults or device.buffers.active or device.buffers.stale_regions
    if watched or not isinstance(scheduler, LinuxScheduler) or not qp.sends.fits():
        context.services.post_for(call, qp.sends.pull)
        call.answer(len(data))
    elif qp.sends.is_streaming():
        scheduler.doorbells.answer_run(call, data, qp.sends.has_room, qp.sends.pull_what_fits)
    else:
        qp.sends.pull_what_fits()
        call.answer(len(data))
    if engine.state is _ERR:
        qp.refill()
