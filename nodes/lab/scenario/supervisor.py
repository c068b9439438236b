"""Starts a scenario's programs in a lab, and decides when the run is over, in either clock."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import NamedTuple, TypeVar

import trio

from nodes.base.errors import InputError, leaves
from nodes.base.progress import note_progress
from nodes.base.timers import SECOND
from nodes.base.units import format_duration
from nodes.base.waiting import Mailbox
from nodes.host.clock import Clock
from nodes.lab.faults.counts import FaultCounts
from nodes.lab.lab import Lab
from nodes.lab.loop.stalls import POLL, until_stalled
from nodes.lab.node_handle import Notice, Reports, RestartState, Status
from nodes.lab.results.model import FATAL, NodeReport, Problem, ProblemKind
from nodes.lab.scenario.model import Scenario
from wire.network_report import NetworkReport

T = TypeVar("T")

_SETTLE = 0.02  # for the last packets to arrive
_LINGER = 120.0  # at most, for a stack that still owes its peer data


class Ending(NamedTuple):
    reports: dict[str, NodeReport]
    cut_short: Problem | None  # why, if the programs had not all ended
    duration_ns: int
    epoch_ns: int
    lost: Problem | None = None  # what became of the process that all the nodes shared
    network: NetworkReport | None = None
    network_faults: Sequence[FaultCounts] = ()  # for each rule, at the links and switches


class Supervisor:
    """In a lab that is not `closed`, a peer may still come, so waiting is never a stall."""

    def __init__(self, scenario: Scenario, lab: Lab) -> None:
        self._scenario = scenario
        self._lab, self._handles = lab, lab.handles
        self._closed = lab.network.directory.closed
        self._notices: Mailbox[Notice] = Mailbox("the programs to end")
        self._running = set(scenario.hosts)
        self._serving: set[str] = set()
        self._ready: dict[str, trio.Event] = {}  # of the nodes that have had their turn to start
        self._held_back: dict[str, str] = {}  # each with the node that it waits for
        self._scope = trio.CancelScope()
        self._cut_short: Problem | None = None
        self._restarting = 0
        lab.on_notice = self._notices.put
        for spec in scenario.hosts.values():
            lab.add_planned(spec)

    def interrupt(self, why: str, kind: ProblemKind = ProblemKind.INTERRUPTED) -> None:
        self._cut_short = self._cut_short or Problem(kind, None, why)
        self._scope.cancel()

    async def load(self) -> None:
        """This precedes the clock's start, since processes start slowly."""
        await _for_each(self._handles, lambda name: self._handles[name].load())

    async def run(self, clock: Clock) -> Ending:
        scenario = self._scenario
        limit = self._scope.deadline = clock.trio_time(scenario.options.time_limit)
        powered: set[str] = set()

        async def boot(name: str) -> None:
            powered.add(name)
            self._handles[name].power_on(RestartState())
            await self._handles[name].until_up()

        with self._scope:
            async with trio.open_nursery() as nursery:
                order = scenario.start_order()
                services = [name for name in order if scenario.nodes[name].service]
                for stage in filter(None, (services, order[len(services) :])):
                    await _for_each(stage, boot)
                    for name in stage:
                        await self._start(name, nursery)
                if not clock.virtual:
                    nursery.start_soon(self._watch)
                await self._follow(nursery)
                nursery.cancel_scope.cancel()
        self._handles = {name: self._handles[name] for name in scenario.nodes if name in powered}
        if self._scope.cancelled_caught and self._scope.deadline == limit and not self._cut_short:
            await self._out_of_time()
        stalled = self._cut_short and self._cut_short.kind is ProblemKind.STALLED
        duration = self._lab.network.date_stall() if stalled and clock.virtual else clock.now()
        if not self._cut_short:
            await self._settle(clock)
        else:
            await _for_each(self._handles, lambda name: self._handles[name].check_waits())
        return Ending(
            await self._stop_all(bool(stalled)), self._cut_short, duration, clock.epoch_ns
        )

    async def _start(self, name: str, nursery: trio.Nursery) -> None:
        """A Python program is ready once it first waits, but a command takes its own time."""
        spec, ready = self._scenario.nodes[name], self._ready
        awaited = [other for other in spec.names if other in ready and not ready[other].is_set()]
        ready[name] = trio.Event()

        async def start() -> None:
            for other in awaited:
                self._held_back[name] = other
                await ready[other].wait()
            self._held_back.pop(name, None)
            await self._handles[name].start()
            if not spec.command:
                ready[name].set()

        if awaited:
            nursery.start_soon(start)
        else:
            await start()

    async def _follow(self, nursery: trio.Nursery) -> None:
        awaited = self._running
        while awaited - self._serving or (awaited and not self._closed):
            name, outcome, restart_after = await self._notices.get()
            if outcome != "serving" and restart_after is None and name in self._ready:
                self._ready[name].set()
            if outcome == "ready":
                continue
            if outcome == "serving":
                self._serving.add(name)
            elif outcome in FATAL:
                self.interrupt(f"{name} could not go on")
            elif restart_after is not None:
                awaited.add(name)
                self._serving.discard(name)
                nursery.start_soon(self._restart, name, restart_after)
            else:
                awaited.discard(name)
                if outcome == "failed":
                    grace = trio.current_time() + self._scenario.options.grace / SECOND
                    self._scope.deadline = min(self._scope.deadline, grace)

    async def _restart(self, name: str, delay: int) -> None:
        self._restarting += 1
        if handle := await self._lab.bring_back(name, delay):
            await handle.until_up()
            await handle.start()
        self._restarting -= 1

    async def _statuses(self) -> list[Status]:
        if self._scenario.options.virtual:  # where asking takes no time, and so needs no tasks
            return [await handle.status() for handle in self._handles.values()]
        return await _for_each(self._handles, lambda name: self._handles[name].status())

    async def _packets_if_idle(self) -> list[int] | None:
        """In real time, asking also shows a hang: such a node gives no answer."""
        statuses = await self._statuses()
        idle = self._closed and not self._restarting and all(status.idle for status in statuses)
        return [status.packets for status in statuses] if idle else None

    async def _watch(self) -> None:
        await until_stalled(self._packets_if_idle)
        self._stall()

    def _stall(self) -> None:
        why = "the run stalled: every program is waiting, and nothing is left to happen"
        self.interrupt(why, ProblemKind.STALLED)

    async def _out_of_time(self) -> None:
        """Virtual time leaps to the limit as soon as nothing else is left to happen."""
        if await self._packets_if_idle() is not None:
            self._stall()
        else:
            limit = format_duration(self._scenario.options.time_limit)
            self.interrupt(f"the run reached its time_limit of {limit}", ProblemKind.TIME_LIMIT)

    async def _settle(self, clock: Clock) -> None:
        """Asks less and less often, since a lost FIN can keep a stack busy for minutes."""
        with trio.move_on_after(_LINGER) as self._scope:
            await trio.sleep(pause := _SETTLE)
            while any(status.busy for status in await self._statuses()):
                await trio.sleep(pause := min(2 * pause, 8 if clock.virtual else POLL))

    async def _stop_all(self, stalled: bool) -> dict[str, NodeReport]:
        async def stop(name: str) -> Reports:
            reports = await self._lab.stop(name)
            report = reports[name]
            note_progress()
            if other := self._held_back.get(name):
                report.waits = [
                    f"has not started, since {other} has not listened; if it never does, "
                    f"give it a ready pattern"
                ]
            if stalled and report.outcome == "stopped":
                report.outcome = "stalled"
            return reports

        stopped = await _for_each(self._handles, stop)
        return {name: report for reports in stopped for name, report in reports.items()}


async def _for_each(names: Collection[str], action: Callable[[str], Awaitable[T]]) -> list[T]:
    """Side by side. Of several errors in the user's input, the first is enough."""
    results: dict[str, T] = {}

    async def run(name: str) -> None:
        results[name] = await action(name)

    try:
        async with trio.open_nursery() as nursery:
            for name in names:
                nursery.start_soon(run, name)
    except ExceptionGroup as group:
        errors = leaves(group)
        raise errors[0] if all(isinstance(e, InputError) for e in errors) else group from None
    return [results[name] for name in names]
