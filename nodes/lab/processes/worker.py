"""Runs the nodes that share a process in a fork of the launcher, which gives the verdict.

So there is a verdict even if a program crashes the interpreter, or never returns from a call into
C, where no signal handler can run. The fork keeps the terminal and the process group.
"""

import mmap
import os
import struct
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn

from nodes.base.descendants import Descendants
from nodes.base.errors import InputError
from nodes.base.timers import SECOND
from nodes.host.clock import Clock
from nodes.lab.loop.stalls import TICK
from nodes.lab.processes.child import flush_output
from nodes.lab.processes.signals import Interrupts
from nodes.lab.processes.spawn import Forked, describe_exit
from nodes.lab.processes.stack_dump import StackDump, answer_on
from nodes.lab.results.model import Problem, ProblemKind
from nodes.lab.scenario.schema import Options
from nodes.lab.scenario.supervisor import Ending

_PULSE = struct.Struct("3q")
_MARGIN = 1.0  # seconds, so that the worker's own and better report comes first

Beat = Callable[[Clock], None]
"""Tells the launcher that the worker still answers, and what time it is there."""


def in_worker(work: Callable[[Beat], Ending], options: Options, interrupts: Interrupts) -> Ending:
    """If the worker is lost, the ending has no reports, and `lost` says what happened."""
    flush_output()
    ours, theirs = Pipe(duplex=False)
    with (
        ours,
        theirs,
        mmap.mmap(-1, _PULSE.size) as pulse,
        closing(StackDump()) as stack_dump,
        Descendants() as descendants,
    ):
        _PULSE.pack_into(pulse, 0, 0, 0, time.time_ns())
        with warnings.catch_warnings():  # of threads: those of --live share nothing with the work
            warnings.simplefilter("ignore", DeprecationWarning)
            pid = os.fork()
        if pid == 0:
            descendants.add()
            answer_on(stack_dump.descriptor)
            _work(work, pulse, theirs)
        theirs.close()
        worker = Forked(pid)
        try:
            hung = _await_answer(worker, ours, pulse, options, interrupts)
            answer = None if hung else _receive(ours)
            where = stack_dump.ask(pid) if hung else ""
        finally:
            worker.kill()
            worker.wait()
        _, duration_ns, epoch_ns = _PULSE.unpack(pulse)
    if isinstance(answer, Exception):
        raise answer
    if hung:
        lost = Problem(ProblemKind.HUNG, None, f"the nodes hung{where}: {hung}")
    else:
        crash = f"the nodes crashed: their process {describe_exit(worker.returncode)}"
        lost = Problem(ProblemKind.CRASHED, None, crash)
    return answer or Ending({}, None, duration_ns, epoch_ns, lost)


def _work(work: Callable[[Beat], Ending], pulse: mmap.mmap, connection: Connection) -> NoReturn:
    def beat(clock: Clock) -> None:
        _PULSE.pack_into(pulse, 0, time.monotonic_ns(), clock.now(), clock.epoch_ns)

    try:
        answer: Ending | Exception
        try:
            answer = work(beat)
        except (InputError, OSError) as error:
            answer = error
        flush_output()
        connection.send(answer)
    except BaseException:
        traceback.print_exc()
    finally:
        flush_output()
        os._exit(1)  # never back into the launcher's code


def _receive(connection: Connection) -> Ending | Exception | None:
    """None if the worker has died."""
    with suppress(EOFError, OSError):
        if connection.poll():
            answer: Ending | Exception = connection.recv()
            return answer
    return None


def _await_answer(
    worker: Forked,
    connection: Connection,
    pulse: mmap.mmap,
    options: Options,
    interrupts: Interrupts,
) -> str:
    """Gives the reason if it stops waiting. Counts in steps, in case the launcher is suspended."""
    hang_limit, grace = options.hang_limit / SECOND, options.grace / SECOND
    # Among real peers a program may block for as long as it likes, until the run should be over.
    watched_from = 0 if options.virtual else time.monotonic() + options.time_limit / SECOND
    seen, silent, stopping = b"", 0.0, 0.0
    while not connection.poll(TICK) and worker.poll() is None:
        before, seen = seen, pulse[:]
        silent = silent + TICK if seen == before else 0
        if interrupts.first:
            if not stopping:
                os.kill(worker.pid, interrupts.first)
            stopping += TICK
        if interrupts.hurried:
            return f"they had not stopped at the second signal ({interrupts.why})"
        if stopping > hang_limit + grace + _MARGIN:
            return f"they did not stop within {hang_limit:g} s (hang_limit) when {interrupts.why}"
        if silent > hang_limit + _MARGIN and time.monotonic() > watched_from:
            return f"they gave no answer for {hang_limit:g} s (hang_limit); a program must await"
    return ""
