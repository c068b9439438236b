"""Runs one command on a node, from its start to the end of its last process."""

import os
from contextlib import ExitStack
from typing import NamedTuple, cast

import trio

from nodes.base.errors import InputError
from nodes.base.stacks import Refusal, Stack
from nodes.base.timers import SECOND, Callback
from nodes.base.waiting import Waiters
from nodes.host.node import Node
from nodes.host.races import Races
from nodes.kernel.command import SSH, Command
from nodes.kernel.hosts.identity import HOSTFILE
from nodes.kernel.hosts.ssh import LogIn, Login, RemoteShell, is_machines_ssh, path_with_ssh
from nodes.kernel.kernel import Kernel
from nodes.kernel.linux import launch
from nodes.kernel.linux.stand_ins import StandIns
from nodes.kernel.output import Output, Sink
from nodes.kernel.realtime.scheduler import LinuxScheduler
from nodes.kernel.scheduler import Scheduler
from nodes.kernel.sockaddr import parse_ip
from nodes.kernel.stacks.debugger import Debugger
from nodes.kernel.stacks.endings import signal_name
from nodes.kernel.stacks.history import History
from nodes.kernel.tracer.scheduler import LabScheduler
from nodes.kernel.tracer.start.startup import start
from nodes.kernel.tracer.tracer import Tracer
from nodes.verbs.misuse.events import LONG_WAIT

_STRAGGLERS = 1.0  # seconds for other processes to end, once the first has
_VIRTUAL_CALLS, _REAL_CALLS = 5000, 500  # the verbs that are logged
_LEAST_HANG_LIMIT = 60 * SECOND


class Exit(NamedTuple):
    status: int  # as a shell gives it: 128 and the number, for a signal
    signal: str | None

    def __str__(self) -> str:
        return f"died of {self.signal}" if self.signal else f"exited with status {self.status}"


def _exit(status: int) -> Exit:
    code = os.waitstatus_to_exitcode(status)
    return Exit(code, None) if code >= 0 else Exit(128 - code, signal_name(-code))


def _require_loopback(node: Node) -> None:
    """Programs open TCP connections of their own to their peers, and those must stay here."""
    addresses = (parse_ip(host.address) for host in node.port.directory.hosts)
    if node.in_lab and not all(address.is_loopback for address in addresses):
        raise InputError(
            "a lab needs loopback addresses to run commands; give commands=True to open_lab "
            "or to the rdma_lab marker"
        )


class Execution:
    """With no `streams` for its output and errors, the command has our own terminal.

    With a `login` it has the descriptors of an ssh, and what it leaves running goes on.
    """

    def __init__(
        self,
        node: Node,
        command: Command,
        tracer: Tracer | None,  # in virtual time
        log_in: LogIn,
        streams: tuple[Sink, Sink] | None = None,
        on_ready: Callback = lambda: None,
        hang_limit: int = 0,
        login: Login | None = None,
    ) -> None:
        _require_loopback(node)
        self._node = node
        self._command = command
        self._tracer = tracer
        self._races = node.part(Races)
        self._races.has_commands = True
        self._streams = streams
        self._log_in, self._login = log_in, login
        self._abandoned = False  # by that ssh
        self._on_ready = on_ready
        self._hang_limit = max(hang_limit, _LEAST_HANG_LIMIT)
        self._kernel: Kernel | None = None
        self._output: Output | None = None
        self._changed = Waiters(f"{command.argv[0]} to end")
        self._crash: Exception | None = None
        self._history: History | None = None
        self._last_stacks: list[Stack] = []
        self.is_ready = False
        self.logs_calls = False
        self.is_daemon = False
        """If so, what it leaves running after a good end is its server, as with daemon(3)."""

    @property
    def is_running(self) -> bool:
        return bool(self._kernel and self._kernel.scheduler.status is None)

    def stacks(self) -> list[Stack]:
        """Of its threads as they stand now, or of the end that gave it a bad status."""
        return self._kernel.waits.stacks() if self._kernel else self._last_stacks

    def check_waits(self) -> None:
        if self._kernel:
            self._kernel.waits.check()

    async def check_leftovers(self) -> None:
        """Before what still runs is killed. A thread that waits in a destroy call gets its time."""
        if self._kernel and self._kernel.waits.is_destroying():
            self._kernel.waits.check(cut_short=False)  # now too, as a rule may kill it meanwhile
            await trio.sleep(LONG_WAIT / SECOND)
            if self._kernel:
                self._kernel.waits.check(cut_short=False)

    def refusals(self) -> list[Refusal]:
        return list(self._history.refusals.values()) if self._history else []

    def tail(self) -> list[str]:
        """The last lines that it has printed."""
        if self._output:
            self._output.drain()
        return self._output.tail() if self._output else []

    def signal(self, number: int) -> None:
        """To the command's first process."""
        if self._kernel:
            self._kernel.scheduler.signal(number)

    async def run(self) -> Exit:
        launch.require_support()
        node, command, executable = self._node, self._command, self._command.executable()
        if node.in_lab and is_machines_ssh(executable):
            executable = str(SSH)
        node.env.counters["commands"] += 1
        with ExitStack() as stack:
            stack.enter_context(launch.adopting_orphans())
            scheduler = self._new_scheduler()
            stack.callback(scheduler.close)
            self._history = scheduler.history
            scheduler.endings.is_remote = self._login is not None
            node.part(Debugger).watch(scheduler)
            usual = _VIRTUAL_CALLS if self._tracer else _REAL_CALLS
            scheduler.history.calls_left = node.env.log_limit("call", usual * self.logs_calls)
            if self._streams:
                self._output = Output(scheduler.poller, *self._streams, self._printed)
                stack.callback(self._output.close)
            stand_ins = StandIns(command.cwd)
            output = self._login.output if self._login else self._output
            shell = RemoteShell(node, command, scheduler.processes, output, self._log_in)
            kernel = Kernel(node, scheduler, shell, stand_ins, output, self._listened)
            stack.enter_context(kernel.cleanups)
            stack.callback(self._kill, scheduler)
            child = self._launch(kernel, executable)
            if child.errors:
                stack.enter_context(child.errors)
            self._kernel = kernel
            async with trio.open_nursery() as nursery:
                nursery.start_soon(scheduler.serve)
                await (self._serve_login if self._login else self._await_end)(kernel)
                nursery.cancel_scope.cancel()
            if self._crash:
                raise self._crash
            launch.check_started(child, executable)
        ended = _exit(scheduler.status or 0)
        self._last_stacks = scheduler.endings.of_command(ended.status) if ended.status else []
        return ended

    def _new_scheduler(self) -> Scheduler:
        events = self._changed.wake, self._crashed
        if self._tracer:
            return LabScheduler(self._tracer, self._node, self._hang_limit, *events)
        return LinuxScheduler(self._node, *events)

    def _launch(self, kernel: Kernel, executable: str) -> launch.Child:
        command, output = self._command, self._output
        environment = {**os.environ, "RDMALAB_ADDRESS": self._node.address}
        environment["RDMALAB_DEVICE"] = kernel.adapter.name
        environment.pop("SYSFS_PATH", None)  # which would show libibverbs other devices
        if output:
            environment["TERM"] = "dumb"
        if kernel.identity.in_cluster:  # names made of host and PID are the same in other runs
            environment["TMPDIR"] = kernel.identity.tree.temporary
        environment |= command.env
        kernel.adapter.require_provider(executable, environment)
        if self._node.in_lab:
            environment["RDMALAB_HOSTFILE"] = HOSTFILE
            environment["PATH"] = path_with_ssh(environment.get("PATH", os.defpath))
        streams = output.theirs if output else self._login.descriptors[:3] if self._login else None
        program = kernel.scheduler.table.seccomp_filter
        how = launch.Launch(executable, command.argv, environment, program, command.cwd, streams)
        try:
            if isinstance(kernel.scheduler, LabScheduler):
                return start(kernel, kernel.scheduler, how)
            return cast(LinuxScheduler, kernel.scheduler).start(how)
        finally:
            if output:
                output.handed_over()

    async def _await_end(self, kernel: Kernel) -> None:
        while self.is_running and not self._crash:
            await self._changed.wait()
        scheduler = kernel.scheduler
        with trio.move_on_after(_STRAGGLERS):
            await self._await_all(scheduler)
        if self.is_daemon and scheduler.status == 0:
            if self._command.ready is None:  # it may never listen
                self._became_ready()
            await self._await_all(scheduler)
            scheduler.status = scheduler.endings.last_code << 8
        if not self._crash and (left := "; ".join(kernel.describe_threads()[:4])):
            why = f"killed what the command left running: {left}"
            self._node.env.log("kernel", "note", why=why)
            await self.check_leftovers()

    async def _serve_login(self, kernel: Kernel) -> None:
        """If the ssh ends first, so does the command, or it would keep its caller's pipes open."""
        login, scheduler = self._login, kernel.scheduler
        assert login

        def hung_up(events: int) -> None:
            scheduler.poller.unwatch(pipe)
            self._abandoned = True
            self._changed.wake()

        *standard, pipe = login.descriptors
        login.descriptors[:] = [pipe]
        for descriptor in standard:
            os.close(descriptor)
        if not login.detached:
            scheduler.poller.watch(pipe, 0, hung_up)
        scheduler.notify_runnable()
        try:
            while self.is_running and not (self._crash or self._abandoned):
                await self._changed.wait()
        finally:
            scheduler.poller.unwatch(pipe)
        if scheduler.status is not None:
            login.answer(_exit(scheduler.status).status)
            login.close()
            scheduler.notify_runnable()
            await self._await_all(scheduler)

    async def _await_all(self, scheduler: Scheduler) -> None:
        while not (scheduler.is_over() or self._crash):
            await self._changed.wait()

    def _kill(self, scheduler: Scheduler) -> None:
        self._kernel = None
        scheduler.kill()

    def _crashed(self, error: Exception) -> None:
        self._crash = self._crash or error
        self._changed.wake()

    def _listened(self) -> None:
        self._node.env.log("kernel", "listening")
        if self._command.ready is None:
            self._became_ready()

    def _printed(self) -> None:
        assert self._output
        for watcher in self._races.on_output:
            watcher(self._output.recent)
        ready = self._command.ready
        if ready and not self.is_ready and ready.search(self._output.recent):
            self._became_ready()

    def _became_ready(self) -> None:
        if not self.is_ready:
            self.is_ready = True
            self._on_ready()
