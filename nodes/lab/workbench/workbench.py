"""The workbench: a lab in virtual time whose clock moves only when its caller says so."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

from nodes.base.config import convert
from nodes.base.errors import InputError
from nodes.base.timers import NEVER, SECOND
from nodes.base.units import format_duration, parse_duration
from nodes.host.fabrics import load_fabric
from nodes.host.node import Node
from nodes.lab.commands import Process
from nodes.lab.faults.rules import Fault
from nodes.lab.loop.stalls import STALLS, StallError, waited_for
from nodes.lab.loop.step import Stop
from nodes.lab.scenario.loader import load_program
from nodes.lab.scenario.schema import Options
from nodes.lab.workbench.frame_port import FramePort
from nodes.lab.workbench.job import Job
from nodes.lab.workbench.stepper import Stepper
from nodes.link.faults.hook import Hook
from nodes.link.faults.spec import parse_pattern
from nodes.verbs.queues.cq import CompletionQueue
from wire.analysis import Packet, Report
from wire.kinds import matches
from wire.network_report import NetworkReport

Time = str | float
"""With a unit, as in "5ms", or a number of seconds."""


class Workbench:
    """Takes a scenario's top-level keys. With `frames`, its nodes share an Ethernet with you."""

    def __init__(self, *, frames: bool = False, **options: Any) -> None:
        self.options: Options = convert({"virtual": True, **options}, Options)
        if not self.options.virtual:
            raise InputError("a workbench runs in virtual time; for real time, use open_lab")
        self._port: FramePort | None = None
        if frames and self.options.network:
            raise InputError("give frames=True or network, not both: raw frames have no rate")
        if frames and self.options.commands:
            raise InputError(
                "give frames=True or commands=True; for both, see rdmalab exec --frames"
            )
        if frames:
            load_fabric(self.options.fabric).check_ethernet()
        self._stepper = stepper = Stepper(self, self.options)
        self._lab = stepper.lab
        if frames:
            self._port = FramePort(stepper.clock.now, stepper.settle)
            directory = self._lab.network.directory
            directory.closed, directory.plug = False, self._port.segment.plug
        self._packets: deque[Packet] = deque()
        self.trace = self._lab.trace
        stepper.settle()

    def __repr__(self) -> str:
        closed = ", closed" if self._stepper.closed else ""
        return f"<workbench {self._lab.describe()}{closed}>"

    def _repr_html_(self) -> str:
        return self.trace.picture(caption=repr(self)[1:-1])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the nodes and their programs. The trace can still be read and saved."""
        self._stepper.close()

    # Nodes and faults

    @property
    def fabric(self) -> str:
        return self.options.fabric

    @property
    def frames(self) -> FramePort:
        if self._port is None:
            raise InputError("only a Workbench(frames=True) has a frame port")
        return self._port

    def add_nodes(self, *names: str, **settings: Any) -> list[Node]:
        """The keywords are settings, as in `mtu=1024, cm={"response_timeout": 14}`."""
        return [self.add_node(name, **settings) for name in names]

    def add_node(
        self, name: str, *, address: str | None = None, mac: str | None = None, **settings: Any
    ) -> Node:
        """On raw frames, a node can have the addresses that a device expects of it."""
        if (address or mac) and not self._port:
            raise InputError("only in a Workbench(frames=True) can a node choose its addresses")
        with self._stepper.entered():
            node = self._lab.add_station(name, settings, address, mac)
        self._stepper.settle()
        return node

    def add_peer(self, name: str, address: str, mac: str | None = None) -> None:
        """Names a device beyond the frame port. Give `mac` if it does not answer ARP."""
        if not self._port:
            raise InputError("only a Workbench(frames=True) has peers besides its own nodes")
        self._lab.add_foreign(name, address, mac)

    def node(self, name: str) -> Node:
        """The node of that name as it is now, which after a restart is a new one."""
        return self._lab.node(name)

    def fault(self, rule: str) -> Fault:
        """Puts a rule in force. Its counts start now, and its times with the workbench."""
        with self._stepper.entered():
            return self._lab.fault(rule)

    def heal(self, fault: Fault | None = None) -> None:
        """Takes one rule out of force, or all."""
        with self._stepper.entered():
            self._lab.heal(fault)

    def fired(self, fault: Fault) -> int:
        return self._lab.fired(fault)

    def network_report(self) -> NetworkReport:
        return self._lab.network_report()

    def hook(self, node: Node | str, hook: Hook | None) -> None:
        # A verb that is called from outside may send at once, and a hook may use trio.
        self._lab.hook(node, hook and self._stepper.entered()(hook))

    def kill(self, node: Node | str) -> None:
        with self._stepper.entered():
            self._lab.kill(node)
        self._stepper.settle()

    def restart(self, node: Node | str) -> Node:
        """Kills the node if it lives, and gives a new one with its address and GUID."""
        restarted: Node = self.wait(self._lab.restart(self._lab.node(_name(node))))
        return restarted

    # Programs

    def start(
        self,
        node: Node | str,
        program: str | Callable[..., Awaitable[object]] | Awaitable[object],
        /,
        **args: Any,
    ) -> Job:
        """Runs a program until it first waits, and goes on with it whenever time passes.

        It is `async def program(node, **args)`, a bundled program's name, "file.py:function",
        or a call that is yet to be awaited, such as `listener.accept()`.
        """
        node = self._lab.node(_name(node))
        work: Callable[[], Awaitable[object]]
        if isinstance(program, str):
            loaded = load_program(program, Path.cwd())
            name, work = program, partial(loaded.main, node, **loaded.arguments(args, program))
        elif callable(program):
            name, work = _title(program), partial(program, node, **args)
        elif inspect.isawaitable(program) and not args:
            name, work = _title(program), lambda: program
        else:
            raise InputError(f"{program!r} is no async function, and no program's name")
        job = self._stepper.job(f"{name} on {node.name}")
        with self._stepper.entered():
            self._lab.start(node, lambda _: job.run(work))
        self._stepper.settle()
        return job

    def command(
        self,
        node: Node | str,
        command: str | Sequence[object],
        /,
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | Path | None = None,
        ready: str | None = None,
    ) -> Process:
        """Runs an unmodified program until it first waits, and goes on whenever time passes."""
        if not self.options.commands:
            raise InputError("only a Workbench(commands=True) can run commands")
        with self._stepper.entered():
            process = self._lab.command(node, command, env=env, cwd=cwd, ready=ready)
        self._stepper.settle()
        return process

    def wait(
        self, *things: Job | CompletionQueue | Awaitable[object], timeout: Time | None = None
    ) -> Any:
        """Lets time pass until a job, an async call or a CQ has a result, and gives that.

        Several run side by side, and give a tuple. If the wait fails, jobs go on, calls end and
        CQs keep their completions. The error's `results` has what any finished call gave.
        """
        stepper = self._stepper
        limit = self._limit(timeout)
        for thing in things or (None,):
            if not (isinstance(thing, Job | CompletionQueue) or inspect.isawaitable(thing)):
                raise InputError(f"wait takes a job, a CQ or an async call, not {thing!r}")
        stepper.check_not_inside()
        jobs = [thing if isinstance(thing, Job) else self._call(thing) for thing in things]
        try:
            self._finish(jobs, [job for job in jobs if job not in things], limit)
            results = tuple(job.outcome() for job in jobs)
        except BaseException as error:
            for thing, job in reversed(list(zip(things, jobs, strict=True))):
                if isinstance(thing, CompletionQueue) and job.result is not None:
                    thing.put_back(job.result)
                    job.result = None
            vars(error)["results"] = tuple(job.result for job in jobs)
            raise
        return results[0] if len(results) == 1 else results

    def _finish(self, jobs: list[Job], calls: list[Job], limit: int) -> None:
        stepper = self._stepper
        try:
            stop = stepper.run(self.now_ns + limit, lambda: all(job.done for job in jobs))
            stepper.raise_errors(first=[job.error for job in jobs if job.error])
            if stop is not Stop.DONE:
                raise self._gave_up(stop, limit, jobs)
        finally:
            calls = [job for job in calls if not job.done]
            for job in calls:
                job.cancel()
            if calls:
                stepper.run(self.now_ns)
            self._forget_packets()

    def _call(self, thing: CompletionQueue | Awaitable[object]) -> Job:
        call = thing.wait() if isinstance(thing, CompletionQueue) else thing
        job = self._stepper.job(f"{_title(call)}()")
        with self._stepper.entered():
            self._stepper.start_soon(partial(job.run, lambda: call), name=job.name)
        return job

    def _gave_up(self, stop: Stop, limit: int, jobs: list[Job]) -> Exception:
        waiting = [(job.name, waited_for(job.task)) for job in jobs if job.task]
        waits = [f"{name} waits for {what}" if what else f"{name} waits" for name, what in waiting]
        if stop is Stop.TIME_UP:
            why = f"no result came within {format_duration(limit)}"
            return TimeoutError(self._stepper.report(why, *waits))
        why = f"the workbench {STALLS}"
        why += " until a frame comes" if self._port else ""
        return StallError(self._stepper.report(why, *waits))

    def _limit(self, timeout: Time | None) -> int:
        return self.options.time_limit if timeout is None else parse_duration(timeout)

    # Time

    @property
    def now_ns(self) -> int:
        return self._stepper.clock.now()

    def time(self) -> float:
        """Seconds since the workbench was made."""
        return self.now_ns / SECOND

    @property
    def next_deadline_ns(self) -> int | None:
        """When the lab next has something to do, or None if only you can give it something."""
        self._stepper.settle()
        due = self._stepper.loop.next_deadline()
        return None if due == NEVER else due

    def advance(self, time: Time | None = None, *, ns: float | None = None) -> None:
        """Lets that much time pass. What is due at its very end happens too."""
        self.advance_to(ns=self.now_ns + _nanoseconds(time, ns))

    def advance_to(self, time: Time | None = None, *, ns: float | None = None) -> None:
        """The same, up to a time since the workbench was made."""
        until = _nanoseconds(time, ns)
        if until < self.now_ns:
            raise InputError(f"time cannot go back from {self.now_ns} ns to {until} ns")
        try:
            self._stepper.run(until)
        finally:
            self._forget_packets()
        self._stepper.raise_errors()

    def next_packet(self, pattern: str = "*", timeout: Time | None = None) -> Packet | None:
        """Lets time pass until a packet of that kind is sent, and gives it. Lost ones count.

        Packets that leave at one instant are given one by one. None means that none came.
        """
        if not self.options.capture:
            raise InputError("packets are read from the capture, so it cannot be off")
        pattern, packets, stepper = parse_pattern(pattern), self._packets, self._stepper

        def found() -> bool:
            packets.extend(stepper.recording.new_packets())
            while packets and not matches(pattern, packets[0].kinds):
                packets.popleft()
            return bool(packets)

        def hold_the_clock() -> None:
            stepper.clock.time.horizon = 0

        stepper.recording.on_packet = hold_the_clock
        try:
            stepper.run(self.now_ns + self._limit(timeout), found)
        finally:
            stepper.recording.on_packet = lambda: None
        stepper.raise_errors()
        return packets.popleft() if packets else None

    def _forget_packets(self) -> None:
        self._packets.clear()
        self._stepper.recording.skip()

    # Results

    def save(self, folder: str | Path) -> Path:
        """Writes the captures and the events so far, under the names that a run gives them."""
        return self._lab.save(folder)

    def explain(self) -> Report:
        """What `rdmalab explain` finds in the trace so far."""
        return self.trace.explain()


def _name(node: Node | str) -> str:
    return node.name if isinstance(node, Node) else node


def _title(work: object) -> str:
    return getattr(work, "__qualname__", type(work).__name__).rpartition("<locals>.")[2]


def _nanoseconds(time: Time | None, ns: float | None) -> int:
    if (time is None) == (ns is None):
        raise InputError('give one time, such as "5ms", 0.005 or ns=5_000_000')
    return parse_duration(time if ns is None else f"{ns}ns")
