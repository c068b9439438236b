"""Runs each node as a process of its own. Nothing that a node starts outlives the run."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import msgspec
import trio

from nodes.base.descendants import close_all
from nodes.base.errors import InputError
from nodes.base.scratch import scratch_folder
from nodes.base.timers import SECOND
from nodes.base.waiting import Mailbox
from nodes.lab.node_handle import Counts, Notice, Reports, RestartState, Status
from nodes.lab.processes.channel import Channel
from nodes.lab.processes.signals import Interrupts
from nodes.lab.processes.spawn import Started, describe_exit, spawn
from nodes.lab.results.model import NodeReport, Outcome
from nodes.lab.scenario.model import Scenario
from nodes.link.directory import Host

_LOADING, _LOADING_PER_NODE = 60.0, 5.0  # seconds; the processes start side by side
_EXITING = 5.0
_INTERRUPTED = 1.0
_STEP = 0.25


class Launcher:
    """Uses the processes in `ready`, in order, before it starts any."""

    def __init__(
        self,
        scenario: Scenario,
        hosts: list[Host],
        out: Path,
        nursery: trio.Nursery,
        ready: list[Started],
        interrupts: Interrupts,
    ) -> None:
        self._ready = ready
        self._latest: dict[str, Started] = {}
        self.epoch: tuple[int, int] = 0, 0  # the clock's start: monotonic, and by the wall
        self.interrupts = interrupts
        self._hang_limit = scenario.options.hang_limit / SECOND
        self._hosts = hosts
        self.loading_time = _LOADING + _LOADING_PER_NODE * len(hosts)
        self._nursery = nursery
        self._handles: list[ProcessNode] = []
        self._held, sockets = ExitStack(), ""
        if scenario.options.commands:
            sockets = self._held.enter_context(scratch_folder(in_memory=True))
        self.order = {
            "sockets": sockets,  # for ssh
            "terminal": next((n for n, spec in scenario.nodes.items() if spec.terminal), None),
            "scenario": scenario.name,
            "document": scenario.document,
            "base": str(scenario.base),
            "hosts": hosts,
            "out": str(out.absolute()),
        }

    @property
    def patience(self) -> float:
        return min(self._hang_limit, _INTERRUPTED) if self.interrupts.first else self._hang_limit

    def make_handle(self, name: str, notify: Callable[[Notice], None]) -> "ProcessNode":
        if name in self._latest:  # what its last life started may hold ports that the next needs
            self._latest[name].descendants.close()
        terminal = name == self.order["terminal"]
        started = self._latest[name] = self._ready.pop(0) if self._ready else spawn(terminal)
        handle = ProcessNode(self, started, [h for h in self._hosts if h.host == name], notify)
        self._handles.append(handle)
        self._nursery.start_soon(handle.listen)
        return handle

    def close(self) -> None:
        for unused in self._ready:
            unused.process.kill()
            unused.process.wait()
        for handle in self._handles:
            handle.kill()
        close_all(started.descendants for started in (*self._ready, *self._latest.values()))
        for handle in self._handles:
            handle.reap()
        self._held.close()


class ProcessNode:
    def __init__(
        self,
        launcher: Launcher,
        started: Started,
        adapters: list[Host],
        notify: Callable[[Notice], None],
    ) -> None:
        self._launcher = launcher
        self._name = adapters[0].name
        self._notify = notify
        self._replies: Mailbox[Any] = Mailbox(f"an answer from {self._name}")
        self._unanswered = 0
        self._turn = trio.Lock()
        self._booted = trio.Event()
        self._blank = {one.name: NodeReport(address=one.address) for one in adapters}
        self._last: Reports | None = None  # its final reports, once it has ended
        self._process, self._channel = started.process, Channel(started.connection)
        self._descendants = started.descendants
        self._stack_dump = started.stack_dump

    async def listen(self) -> None:
        with suppress(EOFError):
            while True:
                kind, body = await self._channel.receive()
                if kind == "reply":
                    self._replies.put(body)
                elif kind == "notice":
                    self._notify(Notice(*body))
                elif kind == "booted":
                    self._booted.set()
                else:
                    self._lost("bad-input", body)
        if self._last is None:
            with trio.move_on_after(_EXITING):
                while self._process.poll() is None:
                    await trio.sleep(0.01)
            self._lost("crashed", f"its process {describe_exit(self._process.returncode)}")
            self.end()

    def _lost(self, outcome: Outcome, why: str) -> None:
        if self._last is None:
            own = msgspec.structs.replace(self._blank[self._name], outcome=outcome, error=why)
            self._last = self._blank | {self._name: own}
            self._notify(Notice(self._name, outcome))
        self._replies.close()
        self._booted.set()

    async def call(self, name: str, body: Any = None, patience: float | None = None) -> Any:
        """None if the node is gone, or turns out to be."""
        async with self._turn:
            if self._last is not None:
                return None
            with suppress(OSError):  # `listen` will find out why
                self._channel.send(name, body)
            self._unanswered += 1
            with suppress(trio.ClosedResourceError):
                return await self._reply(patience)
        return None

    async def _reply(self, patience: float | None) -> Any:
        # In steps, so that a time in which the launcher itself was suspended counts for little.
        waited, interrupts = 0.0, self._launcher.interrupts
        while waited < (patience or self._launcher.patience):
            waited += _STEP
            if self._process.poll() is not None:
                self.end()  # a child of its own may be holding the channel open
            with trio.move_on_after(_STEP):
                while True:
                    reply = await self._replies.get()
                    self._unanswered -= 1
                    if not self._unanswered:  # the earlier ones were for cancelled calls
                        return reply
            if interrupts.hurried:
                break
        where = self._stack_dump.ask(self._process.pid) if self._process.poll() is None else ""
        if interrupts.hurried:
            why = f"it was still{where or ' running'} at the second signal ({interrupts.why})"
        else:
            why = f"it gave no answer for {waited:g} s (hang_limit){where}; a program must await"
        self._lost("hung", why)
        self.end()
        return None

    async def load(self) -> None:
        order = self._launcher.order | {"node": self._name}
        await self.call("load", order, self._launcher.loading_time)

    def power_on(self, state: RestartState) -> None:
        for name, counts in state.counts.items():
            self._blank[name].faults = list(counts)
        with suppress(OSError):
            self._channel.send("power_on", (self._launcher.epoch, state))

    async def until_up(self) -> None:
        await self._booted.wait()
        if self._last and (own := self._last[self._name]).outcome == "bad-input":
            raise InputError(f"{self._name}: {own.error}")

    async def start(self) -> None:
        await self.call("start")

    async def status(self) -> Status:
        return Status(*(await self.call("status") or (True, False, 0)))

    async def check_waits(self) -> None:
        await self.call("check_waits")

    async def stop(self) -> Reports:
        if report := await self.call("stop"):
            self._last = msgspec.convert(report, Reports)
        assert self._last
        self.kill()
        return self._last

    def fault_counts(self) -> Counts:
        return {name: report.faults for name, report in (self._last or self._blank).items()}

    def kill(self) -> None:
        """Leaves its descendants to the launcher, which finds those of all nodes at once."""
        self._process.kill()

    def end(self) -> None:
        self.kill()
        self._descendants.close()

    def reap(self) -> None:
        self._process.wait()
        self._channel.close()
        self._stack_dump.close()
