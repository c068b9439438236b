"""Reads of event channels and timerfds. Only we fill those, so we can read for the thread."""

import errno
import fcntl
import os
import termios
from functools import partial

from nodes.kernel.descriptors import Pipe
from nodes.kernel.linux.syscalls import signed
from nodes.kernel.tracer.idling import Idle
from nodes.kernel.tracer.tracee import TracedCall

_MOST = 1 << 20


def read_channel(call: TracedCall, pipe: Pipe, what: str) -> bool:
    """False if we may not borrow its descriptor."""
    try:
        theirs = call.thread.scheduler.processes.borrow(call.tid, signed(call.args[0]))
    except OSError:
        return False
    try:
        _read(call, pipe, theirs, what)
    finally:
        if wait := call.thread.wait:  # which keeps the file, even if another thread closes it
            wait.on_end.append(partial(os.close, theirs))
        else:
            os.close(theirs)
    return True


def _read(call: TracedCall, pipe: Pipe, theirs: int, what: str) -> None:
    scheduler = call.thread.scheduler
    fcntl.ioctl(theirs, termios.FIONREAD, unread := bytearray(4))
    if pipe.ended or any(unread):
        call.write(call.args[1], data := os.read(theirs, min(call.args[2], _MOST)))
        call.answer(len(data))
    elif os.get_blocking(theirs):
        wait = scheduler.block(call, what, partial(_read, call, pipe, theirs, what))
        wake = partial(scheduler.wake, wait)
        pipe.on_news[call.thread] = partial(scheduler.tracer.next.append, wake)
    else:
        call.idle = Idle((call.number, call.args[0]), what)
        call.fail(errno.EAGAIN)
        call.thread.found_ready = None
