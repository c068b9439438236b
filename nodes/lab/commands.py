"""A command as the program of a node: where its output goes, and what its report says."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import trio

from nodes.base.env import Event
from nodes.base.errors import Cause
from nodes.base.timers import Callback
from nodes.base.waiting import Waiters
from nodes.host.node import Node
from nodes.kernel.command import Command
from nodes.lab.network import Network
from nodes.lab.results.recording import output_names
from nodes.verbs.cm_interface import BAD_NEWS, CmEventType
from nodes.verbs.types import WcStatus

if TYPE_CHECKING:
    from nodes.kernel.execution import Exit

_CONNECTED = CmEventType.ESTABLISHED.name, CmEventType.CONNECT_RESPONSE.name
# A flush only follows from something else, which may be reported after it.
_FLUSH = Cause("completion", WcStatus.WR_FLUSH_ERR)


def _is_bad_news(event: Event) -> bool:
    if event["layer"] == "completion":
        return bool(event["status"])
    return event["layer"] == "rdma_cm" and event["event"] in BAD_NEWS


class Process:
    """A command that runs on a node. `status` is its exit status, as a shell would give it."""

    def __init__(
        self,
        network: Network,
        node: Node,
        command: Command,
        has_terminal: bool = False,
        on_ready: Callback = lambda: None,
    ) -> None:
        from nodes.kernel.execution import Execution  # slow to import, and only for Linux

        self._heeded = False  # its status has been asked for, or it has been sent a signal
        self._node = node
        self._name = command.argv[0].rpartition("/")[2]
        self._on_ready = on_ready
        self._printed = bytearray()
        self._exit: Exit | None = None
        self._cause: Cause | None = None
        self._over = False
        self._changed = Waiters(f"{self._name} on {node.name}")
        streams = None
        if not has_terminal:
            recording = network.recording
            out, err = (self._keeping(recording.output(name)) for name in output_names(node.name))
            streams = out, err
        addresses = {host.name: host.address for host in node.port.directory.hosts}
        command = command.filled_in(addresses)
        tracer, limit = network.tracer, network.options.hang_limit
        self.execution = Execution(
            node, command, tracer, network.shells.log_in, streams, self._became_ready, limit
        )
        self.execution.logs_calls = bool(network.options.capture)

    def __repr__(self) -> str:
        state = self._exit or ("was killed" if self._over else "runs")
        return f"<{self._name} on {self._node.name}, which {state}>"

    @property
    def status(self) -> int | None:
        self._heeded |= self._exit is not None
        return self._exit.status if self._exit else None

    @property
    def output(self) -> str:
        """The last MiB of its standard output and standard error, as they came."""
        from nodes.kernel.output import as_text

        return as_text(bytes(self._printed))

    async def ready(self) -> None:
        """Returns once it listens or has printed its `ready` pattern, or has ended."""
        await self._until(lambda: self.execution.is_ready)

    async def wait(self) -> int | None:
        """Gives its exit status, or None if its node was killed."""
        await self._until(lambda: False)
        return self.status

    def signal(self, number: int) -> None:
        self._heeded = True
        self.execution.signal(number)

    async def _until(self, done: Callable[[], bool]) -> None:
        await trio.lowlevel.checkpoint()
        while not (self._over or done()):
            await self._changed.wait()

    def _keeping(self, sink: Callable[[bytes], object]) -> Callable[[bytes], None]:
        def write(data: bytes) -> None:
            sink(data)
            self._printed += data
            del self._printed[: -(1 << 20)]

        return write

    def _became_ready(self) -> None:
        self._changed.wake()
        self._on_ready()

    # For the lab

    async def run(self) -> None:
        env = self._node.env
        env.log("program", "started", program=self._name)
        env.observers.append(self._hear)
        try:
            self._exit = await self.execution.run()
        finally:
            if self._hear in env.observers:
                env.observers.remove(self._hear)
            self._over = True
            self._changed.wake()

    def _hear(self, event: Event) -> None:
        """An exit status names no cause, so the cause is the first bad news since it connected."""
        if not self.execution.is_running:
            return  # it has ended, and this event is from the clean-up
        layer, name = event["layer"], event["event"]
        if layer == "rdma_cm" and name in _CONNECTED:
            self._cause = None
        elif self._cause in (None, _FLUSH) and _is_bad_news(event):
            self._cause = Cause(name, event["status"])

    def report(self) -> dict[str, Any]:
        """The fields of its node's report, once it has ended."""
        assert self._exit
        fields: dict[str, Any] = {"exit": self._exit.status, "signal": self._exit.signal}
        if self._exit.status:
            fields.update(error=f"{self._name} {self._exit}", last_output=self.execution.tail())
            cause = self._cause._asdict() if self._cause else {}
            fields.update(cause=cause, stacks=self.execution.stacks())
        return fields


class Started:
    """The commands that a test has started."""

    def __init__(self) -> None:
        self.may_die: set[str] = set()  # the nodes where it has said so
        self._processes: list[Process] = []

    async def run(self, process: Process) -> None:
        self._processes.append(process)
        await process.run()

    async def check_leftovers(self) -> None:
        for process in list(self._processes):
            await process.execution.check_leftovers()

    def deaths(self, events: Iterable[Event]) -> list[str]:
        """Those that the test has not foreseen."""
        deaths = (e for e in events if (e["layer"], e["event"]) == ("kernel", "died"))
        found = [(event["node"], event["why"]) for event in deaths]
        for one in self._processes:
            if one._exit and one._exit.signal and not one._heeded:
                found.append((one._node.name, f"{one._name} {one._exit}"))
        return [f"{node}: {why}" for node, why in found if node not in self.may_die]
