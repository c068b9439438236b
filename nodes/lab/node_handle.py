"""A node from its power-on to its end, as its lab sees it. A restart makes a new handle."""

import traceback
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import msgspec
import trio

from nodes.api.events import Deadlock
from nodes.base.errors import ApiError, InputError, leaves
from nodes.base.progress import note_progress
from nodes.base.stacks import Refusal, Stack
from nodes.base.timers import SECOND
from nodes.base.trio_internals import wait_all_tasks_blocked
from nodes.base.waiting import Waiters
from nodes.host.node import Node
from nodes.kernel.command import Command
from nodes.lab.commands import Process
from nodes.lab.faults.counts import FaultCounts
from nodes.lab.faults.injector import Injector
from nodes.lab.faults.rules import Fault
from nodes.lab.loop.stalls import Hung, describe_waits, is_idle
from nodes.lab.network import Network
from nodes.lab.results.model import NodeReport, Outcome
from nodes.lab.results.recording import encode_json
from nodes.lab.scenario.model import NodeSpec
from nodes.verbs.types import WcStatus

if TYPE_CHECKING:
    from nodes.kernel.execution import Execution
    from nodes.kernel.hosts.ssh import Login

_HEAD_START = 1.0  # seconds that a busy program is given before the next one starts

Observer = Callable[[Node], object]
"""Is given each node as it is powered on, and again after each restart."""


Reports = dict[str, NodeReport]
"""Of a host, and of each of its further adapters."""
Counts = dict[str, list[FaultCounts]]
"""For each of those, what each rule has done."""


class Notice(NamedTuple):
    node: str
    outcome: Outcome | Literal["serving", "ready"]
    restart_after: int | None = None


class Status(NamedTuple):
    idle: bool  # nothing but a packet can wake it
    busy: bool  # its stack still owes the peer data
    packets: int


class RestartState(NamedTuple):
    """What a node takes over from its previous life."""

    restarts: int = 0  # a node that comes back draws new IDs and PSNs, and starts at once
    counts: Counts = {}  # so that a rule which has fired does not fire again


class Nursery(Protocol):
    """trio's, or a workbench's stand-in for it."""

    @property
    def cancel_scope(self) -> trio.CancelScope: ...

    @property
    def start_soon(self) -> Callable[..., None]: ...


class NodeHandle(Protocol):
    """The node is in this process (LocalNode), or is a process of its own (ProcessNode)."""

    async def load(self) -> None:
        """Does what takes time before the node can be powered on."""

    def power_on(self, state: RestartState) -> None: ...

    async def until_up(self) -> None:
        """This or `power_on` raises InputError, as for a port in use."""

    async def start(self) -> None:
        """Starts its program, and returns when that first waits."""

    async def status(self) -> Status: ...

    async def check_waits(self) -> None:
        """For a run that has been cut short: reports waits that the program has made endless."""

    async def stop(self) -> Reports: ...

    def fault_counts(self) -> Counts:
        """A process gives them only once it has been stopped."""


def failure_of(error: BaseException) -> dict[str, Any]:
    """The fields of the report of a program that has raised `error`."""
    if isinstance(error, ApiError) and error.cause:
        return {"error": str(error), "cause": error.cause._asdict()}
    # The first frame is the runner's own.
    frames = error.__traceback__ and (error.__traceback__.tb_next or error.__traceback__)
    return {
        "error": f"{type(error).__name__}: {error}",
        "traceback": "".join(traceback.format_exception(type(error), error, frames)),
        "timed_out": isinstance(error, TimeoutError | trio.TooSlowError)
        or (isinstance(error, ApiError) and error.timed_out),
    }


def _only_cancelled(error: BaseException) -> bool:
    return all(isinstance(leaf, trio.Cancelled) for leaf in leaves(error))


class LocalNode:
    """A node in this process."""

    node: Node

    def __init__(
        self,
        network: Network,
        nursery: Nursery,
        spec: NodeSpec,
        faults: Sequence[Fault],
        notify: Callable[[Notice], None],
        observers: Sequence[Observer],
    ) -> None:
        self._network = network
        self._nursery = nursery
        self._scopes: dict[trio.CancelScope, None] = {}
        self.error: BaseException | None = None
        self._spec = spec
        self._faults = faults
        self._notify = notify
        self._observers = observers
        self._restarts = 0
        self._report = NodeReport(address=network.directory.by_name[spec.name].address)
        self._program: trio.lowlevel.Task | None = None
        self._command: Execution | None = None  # if the program is a command
        self._logins: dict[Execution, None] = {}  # the commands that ssh has started here
        self._refusals: list[Refusal] = []  # of those that have ended
        self._program_scope = trio.CancelScope()
        self._program_over = trio.Event()
        self._serving = self._sealed = False
        self.adapters = [
            LocalNode(network, nursery, one, faults, self._adapter_ended, observers)
            for one in spec.adapters
        ]
        self._up, self._down, self._stopped = trio.Event(), trio.Event(), trio.Event()

    async def load(self) -> None:
        pass

    def power_on(self, state: RestartState) -> None:
        for one in (self, *self.adapters):
            spec, one._restarts = one._spec, state.restarts
            one.node = self._network.create_node(spec.name, spec.settings, state.restarts)
        self.node.adapters += [one.node for one in self.adapters]
        self._network.shells.hosts[self._spec.name] = self._log_in
        for one in (*self.adapters, self):
            one._come_up(state.counts.get(one._spec.name, []), self.kill)

    def _come_up(self, counts: list[FaultCounts], kill: Callable[[int | None], None]) -> None:
        spec, node = self._spec, self.node
        hook = spec.load_hook() if spec.load_hook else None
        if hook:
            node.port.intercept().hook = hook
        node.on_serving = self._on_serving
        note_progress()  # thousands of nodes take a while
        for observer in self._observers:
            observer(node)
        if node.driver.is_passive:  # which spares a scope and its cancellation
            self._nursery.start_soon(self._drive, name=f"engines of {spec.name}")
        else:
            self.spawn(self._drive, f"engines of {spec.name}")
        self.injector = Injector(node, self.spawn, kill)
        self.injector.add(self._faults, counts)
        node.device.stack.start(self._up.set)

    async def until_up(self) -> None:
        for one in (self, *self.adapters):
            await one._up.wait()

    def _adapter_ended(self, notice: Notice) -> None:
        for error in filter(None, (one.error for one in self.adapters)):
            self._failed(error)

    def spawn(self, function: Callable[[], Awaitable[object]], name: str) -> None:
        """Starts a task that ends with this life."""
        scope = trio.CancelScope()
        self._scopes[scope] = None

        async def run() -> None:
            with scope:
                await function()
            del self._scopes[scope]

        if not self._sealed:
            self._nursery.start_soon(run, name=name)

    async def _drive(self) -> None:
        try:
            await self.node.driver.run()
        except (Exception, Hung, BaseExceptionGroup) as error:  # from a hook or the link
            if not _only_cancelled(error):
                self._failed(error)
                self._shut_down()
        finally:
            self._up.set()
            if isinstance(self.error, Deadlock) and self._sealed:
                self._nursery.start_soon(self._stay_on_link)
            else:
                self._leave_link()

    async def _stay_on_link(self) -> None:
        """A host whose CM hangs answers no REQ, but its port is up and its peers still find it."""
        try:
            await self._stopped.wait()
        finally:
            self._leave_link()

    def _leave_link(self) -> None:
        self.node.port.medium.close()
        self._down.set()

    async def start(self) -> None:
        self.spawn(self._run, f"program of {self._spec.name}")
        virtual = self._network.clock.virtual
        with nullcontext() if virtual else trio.move_on_after(self._patience()):
            await wait_all_tasks_blocked()

    def _patience(self) -> float:
        """In real time the supervisor takes a node that is silent for hang_limit to have hung."""
        if self._network.clock.virtual:
            return _HEAD_START
        return min(_HEAD_START, self._network.options.hang_limit / SECOND / 2)

    async def _run(self) -> None:
        node, spec = self.node, self._spec
        self._program = trio.lowlevel.current_task()
        try:
            with self._program_scope:
                if spec.start and not self._restarts:
                    await trio.sleep(max(spec.start - node.env.now(), 0) / SECOND)
                if spec.command:
                    await self._run_command(spec.command)
                    return
                if not spec.load:  # a host that only takes what ssh brings
                    node.serving()
                    await Waiters("the end of the run").wait()
                assert spec.load
                program = spec.load()
                node.env.log("program", "started", program=program.name)
                if spec.daemon:
                    node.serving()
                written = spec.written_args
                args = spec.args if written is None else program.arguments(written, "args")
                returned = await program.main(node, **args)
                self._ended("ok", result=msgspec.json.decode(encode_json(returned)))
        except (Exception, SystemExit, Hung, BaseExceptionGroup) as error:
            if self._sealed or _only_cancelled(error):
                return  # what a killed program raises is not reported
            self._failed(error)
        finally:
            self._program = None
            self._program_over.set()

    async def _run_command(self, command: Command) -> None:
        spec, network = self._spec, self._network
        ready = partial(self._notify, Notice(spec.name, "ready"))
        process = Process(network, self.node, command, spec.terminal, ready)
        self._command, process.execution.is_daemon = process.execution, spec.daemon
        if spec.daemon:
            self.node.serving()
        await process.run()
        self._ended("failed" if process.status else "ok", **process.report())

    def _log_in(self, login: "Login") -> None:
        from nodes.kernel.execution import Execution  # slow to import, and only for Linux

        async def run() -> None:
            self._logins[execution] = None
            try:
                await execution.run()
            except (Exception, Hung, BaseExceptionGroup) as error:
                if not (self._sealed or _only_cancelled(error)):
                    self._failed(error)
            finally:
                del self._logins[execution]
                self._refusals += execution.refusals()
                login.close()

        network, limit = self._network, self._network.options.hang_limit
        how = login.command, network.tracer, network.shells.log_in
        execution = Execution(self.node, *how, hang_limit=limit, login=login)
        self.spawn(run, f"ssh to {self._spec.name}")

    def _on_serving(self) -> None:
        self._serving = True
        self._notify(Notice(self._spec.name, "serving"))

    def _ended(self, outcome: Outcome, **fields: Any) -> None:
        if not self._sealed:
            self._report = msgspec.structs.replace(self._report, outcome=outcome, **fields)
            self._notify(Notice(self._spec.name, outcome))
            if outcome != "bad-input":  # after bad input, the log may not be writable
                self.node.env.log("program", "ended", outcome=outcome, why=self._report.error)

    def _failed(self, group: BaseException) -> None:
        error = next(leaf for leaf in leaves(group) if not isinstance(leaf, trio.Cancelled))
        if isinstance(error, KeyboardInterrupt):
            raise error
        self.error = error
        if isinstance(error, SystemExit) and not error.code:
            self._ended("ok")
        elif isinstance(error, Hung):
            self._ended("hung", error=str(error))
        elif isinstance(error, InputError):
            self._ended("bad-input", error=str(error))
        else:
            self._ended("failed", **failure_of(error))

    def kill(self, restart_after: int | None = None) -> None:
        """The node sends nothing as it dies."""
        if not self._sealed:
            if self._report.outcome not in ("failed", "bad-input"):  # a kill must not hide these
                self._report.outcome = "killed"
            self._shut_down()
            self._notify(Notice(self._spec.name, "killed", restart_after))

    def _shut_down(self) -> None:
        node, report = self.node, self._report
        self._sealed = True
        self._network.shells.hosts.pop(node.name, None)
        counters = {name: count for name, count in node.env.counters.items() if count > 0}
        counters["kernel_drops"] = node.port.medium.kernel_drops()
        report.counters = {name: counters[name] for name in sorted(counters)}
        counts = node.device.completions
        report.completions = {WcStatus(status).name: n for status, n in enumerate(counts) if n}
        report.qps = node.device.qp_reports()
        report.qp_counters = dict(sorted(node.device.qp_totals().items()))
        report.refusals = [*(self._command.refusals() if self._command else ()), *self._refusals]
        # Until a program has ended, whatever exists may be in use. A process cannot leak.
        if self._program_over.is_set() and not self._command:
            report.leaks = node.device.leaks() + node.device.stack.cm.leaks()
        node.driver.halt()
        node.driver.stop()
        node.env.observers.clear()
        node.cleanups.close()
        for one in self.adapters:
            one._report.outcome = "killed" if report.outcome == "killed" else "ok"
            if not one._sealed:
                one._shut_down()
        with self._network.clock.entered():
            for scope in self._scopes:
                scope.cancel()

    async def status(self) -> Status:
        node = self.node
        idle = is_idle(self._program, self._network.clock)
        busy = not self._sealed and any(one.device.stack.busy() for one in node.adapters)
        counters = (one.env.counters for one in node.adapters)
        return Status(idle, busy, sum(one["tx_packets"] + one["rx_packets"] for one in counters))

    async def check_waits(self) -> None:
        if self._sealed:
            return
        for login in self._logins:
            login.check_waits()
        if self._command:
            self._command.check_waits()
            if self._serving and self._program:  # a daemon may be what the others wait for
                self._add_waits(self._command.stacks())
        elif self._program and is_idle(self._program, self._network.clock):
            for cq in sorted(self.node.device.cqs, key=lambda cq: cq.number):
                cq.check_waits()

    def _add_waits(self, stacks: list[Stack]) -> None:
        report = self._report
        report.waits = [*report.waits, *(stack.title for stack in stacks)]
        report.stacks = [*report.stacks, *stacks]

    def _note_waits(self, program: trio.lowlevel.Task) -> None:
        if self._command:
            self._add_waits(self._command.stacks())
            self._report.last_output = self._command.tail()
        else:
            self._report.waits = describe_waits(program)

    async def stop(self) -> Reports:
        if self._serving and self._command and not self._sealed:
            await self._command.check_leftovers()
        if not self._sealed:
            remote = [one for login in self._logins if login.is_running for one in login.stacks()]
            if self._program:
                if not self._serving:
                    self._note_waits(self._program)
                    self.node.driver.halt()
                # A program that is stopped may still save its work, as `peer` does.
                self._program_scope.cancel()
                with trio.move_on_after(self._patience()):
                    await self._program_over.wait()
                if self._serving and self._report.outcome == "stopped" and not remote:
                    self._report.outcome = "ok"
            self._add_waits(remote)
            if not self._sealed:
                self._shut_down()
        for one in (all_of_it := (self, *self.adapters)):
            one._stopped.set()
            await one._down.wait()
            one._report.faults = one.injector.counts()
        return {one._spec.name: one._report for one in all_of_it}

    def fault_counts(self) -> Counts:
        return {one._spec.name: one.injector.counts() for one in (self, *self.adapters)}
