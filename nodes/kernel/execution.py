"""Runs one command on a node, from its start to the end of its last process."""

import os
import signal
from contextlib import ExitStack, suppress
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

import trio

from nodes.base.descendants import Descendants
from nodes.base.errors import InputError
from nodes.base.scratch import scratch_folder
from nodes.base.timers import SECOND, Callback
from nodes.base.waiting import Waiters
from nodes.host.node import Node
from nodes.kernel.command import Command
from nodes.kernel.kernel import Kernel
from nodes.kernel.linux import launch
from nodes.kernel.linux.stand_ins import StandIns
from nodes.kernel.output import Output, Sink
from nodes.kernel.threads import describe_threads

_STRAGGLERS = 1.0  # seconds for other processes to end, once the first has
_LEAST_PATIENCE = 60 * SECOND
_EXTENDED_VERBS = (
    "it failed with no error from the device. The hfi1 provider has no ibv_wr_* calls, extended "
    'CQs or memory windows; if the program needs them, set adapter.provider = "rxe"'
)


class Exit(NamedTuple):
    status: int  # as a shell gives it: 128 and the number, for a signal
    signal: str | None

    def __str__(self) -> str:
        return f"died of {self.signal}" if self.signal else f"exited with status {self.status}"


def _require_loopback(node: Node) -> None:
    """Programs open TCP connections of their own to their peers, and those must stay here."""
    addresses = (ip_address(host.address) for host in node.port.directory.hosts)
    if node.in_lab and not all(address.is_loopback for address in addresses):
        raise InputError(
            "a lab needs loopback addresses to run commands; give commands=True to open_lab "
            "or to the rdma_lab marker"
        )


class Execution:
    """With no `streams` for its output and errors, the command has our own terminal."""

    def __init__(
        self,
        node: Node,
        command: Command,
        streams: tuple[Sink, Sink] | None = None,
        on_ready: Callback = lambda: None,
        patience: int = 0,
    ) -> None:
        _require_loopback(node)
        self._node = node
        self._command = command
        self._streams = streams
        self._on_ready = on_ready
        self._patience = max(patience, _LEAST_PATIENCE)
        self._kernel: Kernel | None = None
        self._output: Output | None = None
        self._changed = Waiters(f"{command.argv[0]} to end")
        self._crash: Exception | None = None
        self.pid = 0
        self.is_ready = False

    def waits(self) -> list[str]:
        return describe_threads(self._kernel) if self._kernel else []

    def tail(self) -> list[str]:
        """The last lines that it has printed."""
        if self._output:
            self._output.drain()
        return self._output.tail() if self._output else []

    def signal(self, number: int) -> None:
        """To the command's first process."""
        if self._kernel and (process := self._kernel.family.processes.get(self.pid)):
            process.signal(number)
            self._kernel.waits.stir()

    async def run(self) -> Exit:
        launch.require_support()
        executable = self._command.executable()
        with ExitStack() as stack:
            root = Path(stack.enter_context(scratch_folder(in_memory=True)))
            descendants = stack.enter_context(Descendants())
            stack.enter_context(launch.adopting_orphans())
            events = self._listened, self._changed.wake, self._crashed
            stand_ins = StandIns(self._command.cwd)
            kernel = Kernel(self._node, root, descendants, stand_ins, self._patience, *events)
            stack.callback(self._close, kernel)
            kernel.adapter.require_provider(executable, {**os.environ, **self._command.env})
            kernel.adapter.write_sysfs(root)
            child = self._launch(kernel, executable, descendants)
            stack.callback(child.errors.close)
            stack.callback(self._kill, descendants)
            self._kernel, self.pid = kernel, child.pid
            kernel.adopt(child.pid, child.listener)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(kernel.pace.serve)
                ended = await self._await_end(kernel)
                nursery.cancel_scope.cancel()
            if ended is None:
                assert self._crash
                raise self._crash
            launch.check_started(child, executable)
            if ended.status and not ended.signal and kernel.may_lack_extended_verbs():
                self._node.env.log("kernel", "note", why=_EXTENDED_VERBS)
        return ended

    def _launch(self, kernel: Kernel, executable: str, descendants: Descendants) -> launch.Child:
        command = self._command
        environment = {**os.environ, "RDMALAB_ADDRESS": self._node.address}
        environment["RDMALAB_DEVICE"] = kernel.adapter.name
        environment.pop("SYSFS_PATH", None)  # which would show libibverbs other devices
        if self._streams:
            self._output = Output(kernel.pace, *self._streams, self._printed)
            kernel.checks.append(self._output.drain)
            environment["TERM"] = "dumb"
        prepare = partial(self._prepare, descendants)
        try:
            return launch.launch(
                executable,
                command.argv,
                environment | dict(command.env),
                kernel.seccomp_filter(),
                prepare,
            )
        finally:
            if self._output:
                self._output.handed_over()

    def _prepare(self, descendants: Descendants) -> None:
        """In the child."""
        descendants.add()
        if self._output:
            os.setpgid(0, 0)  # out of the reach of Ctrl-C, which ends the run in good order
            for number, source in enumerate(
                (os.open(os.devnull, os.O_RDONLY), *self._output.theirs)
            ):
                os.dup2(source, number)
        if self._command.cwd:
            os.chdir(self._command.cwd)

    async def _await_end(self, kernel: Kernel) -> Exit | None:
        """None if we have crashed."""
        family = kernel.family
        while self.pid in family.processes and not self._crash:
            await self._changed.wait()
        if self._crash:
            return None
        code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        self.pid = 0
        with trio.move_on_after(_STRAGGLERS) as patience:
            while (family.discover() or family.processes) and not self._crash:
                await self._changed.wait()
        if patience.cancelled_caught:
            left = "; ".join(describe_threads(kernel)[:4])
            self._node.env.log(
                "kernel", "note", why=f"killed what the command left running: {left}"
            )
        if code >= 0:
            return Exit(code, None)
        names = {known.value: known.name for known in signal.Signals}
        return Exit(128 - code, names.get(-code, f"signal {-code}"))

    def _kill(self, descendants: Descendants) -> None:
        known = list(self._kernel.family.processes.values()) if self._kernel else []
        for process in known:
            process.signal(signal.SIGKILL)
        descendants.close()
        for pid in filter(None, {self.pid, *(process.pid for process in known)}):
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)

    def _close(self, kernel: Kernel) -> None:
        self._kernel = None
        try:
            if self._output:
                self._output.close()
        finally:
            kernel.close()

    def _crashed(self, error: Exception) -> None:
        self._crash = self._crash or error
        self._changed.wake()

    def _listened(self) -> None:
        self._node.env.log("kernel", "listening")
        if self._command.ready is None:
            self._became_ready()

    def _printed(self) -> None:
        ready = self._command.ready
        if ready and not self.is_ready and self._output and ready.search(self._output.recent):
            self._became_ready()

    def _became_ready(self) -> None:
        if not self.is_ready:
            self.is_ready = True
            self._on_ready()
