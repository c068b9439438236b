"""Answers the trapped calls of one command and of all that it starts."""

import errno
import os
import select
from collections.abc import Callable
from functools import partial
from pathlib import Path

from nodes.base.descendants import Descendants
from nodes.base.timers import SECOND, Callback
from nodes.host.node import Node
from nodes.kernel.adapter import RDMA_CM, UVERBS, Adapter
from nodes.kernel.descriptors import Descriptors, DeviceFile
from nodes.kernel.doorbells import Doorbells
from nodes.kernel.family import Family
from nodes.kernel.linux.memory import Copier
from nodes.kernel.linux.scheduling import ask_for_short_turns, give_way
from nodes.kernel.linux.seccomp import Call, compile_filter, take_turns
from nodes.kernel.linux.stand_ins import StandIns
from nodes.kernel.linux.syscalls import architecture, signed
from nodes.kernel.obstacles import Obstacles
from nodes.kernel.pace import Pace
from nodes.kernel.paths import Paths
from nodes.kernel.services import Services
from nodes.kernel.sockets import Sockets
from nodes.kernel.ucma.file import UcmaFile
from nodes.kernel.ucma.ids import Table
from nodes.kernel.uverbs.file import UverbsFile
from nodes.kernel.virtual.activity import Observer
from nodes.kernel.virtual.alarms import Alarms
from nodes.kernel.virtual.clocks import Clocks
from nodes.kernel.virtual.lockstep import Lockstep, Member
from nodes.kernel.virtual.timeouts import Timeouts
from nodes.kernel.waits import Waits
from nodes.verbs.memory import MemoryFault

Handler = Callable[[Call], None]
_CALLS, _RELEASES, _EXITS = range(3)  # the order of what comes at one time
_RELISTENING = 2 * SECOND  # in virtual time a program always wins that race


class Kernel:
    def __init__(
        self,
        node: Node,
        root: Path,
        descendants: Descendants,
        stand_ins: StandIns,
        patience: int,
        on_listen: Callback,
        on_exit: Callback,
        on_crash: Callable[[Exception], None],
    ) -> None:
        """`root` is a folder for sysfs. `on_exit` hears of the end of each process."""
        env = node.env
        self.node = node
        self.pace = pace = Lockstep.of(env.timers) if node.clock.virtual else Pace()
        self.adapter = Adapter(node, pace.virtual)
        self.family = Family(env, pace, descendants, self._process_ended)
        self.waits = Waits(env, pace, self._in_turn)
        self._obstacles = obstacles = Obstacles(env)
        self.descriptors = Descriptors(pace, partial(self._later, _RELEASES), obstacles.forbidden)
        self.observer: Observer | None = None
        self.checks: list[Callable[[], bool]] = []
        """For virtual time: each looks for a change that tells nobody, before the clock moves."""
        self._rank = node.port.host.lid
        self._on_exit, self._on_crash = on_exit, on_crash
        self._copier = Copier(obstacles.forbidden)
        self._listener: int | None = None
        self._doorbells = Doorbells(pace, self._copier, self._dispatch)
        self._closed = False
        self._cleanups: list[Callback] = []
        self._services = services = Services(
            node,
            self.adapter,
            self.descriptors,
            self.family,
            self._doorbells,
            self.waits,
            on_listen,
        )
        devices = {
            UVERBS: partial(self._open, partial(UverbsFile, services)),
            RDMA_CM: partial(self._open, partial(UcmaFile, services, Table())),
        }
        paths = Paths(root, self.adapter, self.descriptors, devices)
        sockets = Sockets(node, self.family, pace.virtual, on_listen)
        self._traps = self.descriptors.traps() + paths.traps() + sockets.traps()
        # What does not act on the node is answered at once, even while the node is paused.
        at_once = paths.handlers | sockets.at_once | {"write": self._sort_write}
        in_turn = dict(sockets.handlers)
        if isinstance(pace, Lockstep):
            clocks = Clocks(env, node.clock.epoch_ns, self.waits)
            alarms = Alarms(env, clocks, self.family, self.waits, pace)
            timeouts = Timeouts(env, clocks, self.family, self.waits)
            self._traps += clocks.traps() + alarms.traps() + timeouts.traps()
            at_once |= clocks.at_once
            in_turn |= clocks.in_turn | alarms.in_turn | timeouts.in_turn
            self.observer = Observer(env, self.family, self._copier, patience)
            member = Member(self.observer, self.checks, on_crash)
            self.checks += [self.observer.is_dying, self.waits.wake_ready]
            pace.members.append(member)
            self._cleanups += [alarms.close, partial(pace.leave, member)]
        self._stand_ins = stand_ins
        self._traps += stand_ins.traps()
        numbers = architecture().numbers
        self._at_once = {numbers[name]: at_once[name] for name in at_once if name in numbers}
        self._ordered = {numbers[name]: in_turn[name] for name in in_turn if name in numbers}

    def may_lack_extended_verbs(self) -> bool:
        """The library refuses those by itself, so all that we see is a program that gives up."""
        idle = self.node.env.counters["device_opens"] and not any(self.node.device.completions)
        return bool(idle) and not self.adapter.has_rings and not self._services.gave_error

    def seccomp_filter(self) -> bytes:
        return compile_filter(self._traps)

    def adopt(self, pid: int, listener: int) -> None:
        self._listener = listener
        self.family.first = self.family.thread(pid).process
        take_turns(listener)
        self._doorbells.listen(listener)
        if not self.pace.virtual:
            self.node.device.stack.cm.relistening.patience = _RELISTENING
            self._cleanups.append(self.node.device.stack.cm.relistening.stop)
        if self.adapter.has_rings and not self.pace.virtual:
            # The program spins on its CQ. To spin beside it would lose us the core for a tick.
            self.node.driver.lingers = False
            self._cleanups.append(ask_for_short_turns())
            give_way(pid)
        self.pace.watch(listener, select.EPOLLIN, self._receive)
        self.pace.nudge()

    def close(self) -> None:
        """Once every process is dead. What they left open is torn down, as a kernel would."""
        self._closed = True
        self.waits.close()
        self.descriptors.close()
        self.family.close()
        for cleanup in self._cleanups:
            cleanup()
        if self._listener is not None:
            self.pace.unwatch(self._listener)
            os.close(self._listener)
        self.pace.close()

    # Dispatch

    def _receive(self, events: int) -> None:
        assert self._listener is not None
        if not events & select.EPOLLIN:  # no process is left
            self.pace.unwatch(self._listener)
        elif call := Call.receive(self._listener, self._copier):
            self._dispatch(call)

    def _dispatch(self, call: Call) -> None:
        try:
            thread = self.family.thread(call.tid)
        except ProcessLookupError:
            return
        thread.call = call
        if self.observer:
            self.observer.called(thread)
        if call.abi != architecture().audit:
            self._obstacles.foreign(call.tid)
            call.proceed()
        elif handler := self._ordered.get(call.number):
            self._in_turn(call, partial(handler, call))
        else:
            self._run(call, partial(self._answer_at_once, call))

    def _answer_at_once(self, call: Call) -> None:
        self._stand_ins.prepare(call)
        self._at_once.get(call.number, Call.proceed)(call)

    def _in_turn(self, call: Call, work: Callback) -> None:
        if self.pace.virtual or not self.node.env.timers.running:
            thread = self.family.threads.get(call.tid)
            self._later(_CALLS, thread.number if thread else 0, partial(self._run, call, work))
        else:
            self._run(call, work)

    def _later(self, kind: int, rank: int, work: Callback) -> None:
        def in_turn() -> None:
            if self._closed:
                return
            if not self.node.env.timers.running:  # paused: its timers fire when it resumes
                self.node.env.soon(partial(self._later, kind, rank, work))
                return
            try:
                work()
            except Exception as error:
                self._on_crash(error)

        self.pace.in_turn((self._rank, kind, rank), in_turn)

    def _run(self, call: Call, work: Callback) -> None:
        try:
            work()
        except (OSError, MemoryFault) as error:
            if not call.answered:
                call.fail(
                    (error.errno or errno.EIO) if isinstance(error, OSError) else errno.EFAULT
                )
        except Exception as error:
            self._on_crash(error)

    def _process_ended(self) -> None:
        self.waits.forget(self.family.threads.__contains__)
        self._later(_EXITS, 0, self._on_exit)

    # Device files

    def _open(self, make: Callable[[], DeviceFile], call: Call, flags: int) -> int:
        file = make()
        self.descriptors.devices[file.opened.inode] = file

        def give(descriptor: int) -> int:
            os.set_blocking(descriptor, not flags & os.O_NONBLOCK)
            return self.descriptors.give_reserved(call, bool(flags & os.O_CLOEXEC), descriptor)

        try:
            return file.opened.hand_over(give)
        except OSError:
            file.release()
            raise

    def _sort_write(self, call: Call) -> None:
        """A write to an ordinary file waits for no turn."""
        number = signed(call.args[0])
        if self.descriptors.is_reserved(number) or self.descriptors.device(call.tid, number):
            self._in_turn(call, partial(self._write, call))
        else:
            call.proceed()

    def _write(self, call: Call) -> None:
        if file := self.descriptors.device(call.tid, call.args[0]):
            file.write(call)
        else:
            call.proceed()
