"""What decides when a command's threads go on: Linux in real time, and the lab in virtual time."""

import platform
import select
import struct
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable

from nodes.base.env import Env
from nodes.base.stacks import Stack
from nodes.base.timers import Callback, Timer
from nodes.kernel.call import Call, Rows
from nodes.kernel.deaths import Deaths
from nodes.kernel.linux.copier import Copier
from nodes.kernel.linux.syscalls import address_of, number_of, raw
from nodes.kernel.obstacles import Obstacles
from nodes.kernel.processes import Process, ProcessTable, Thread
from nodes.kernel.stacks.endings import Endings
from nodes.kernel.stacks.history import History
from nodes.kernel.stacks.origins import Origin, Origins

_EPOLL_WAIT, _MOST_EVENTS = number_of("epoll_pwait"), 16
_EVENT = struct.Struct("Ii4x" if platform.machine() == "x86_64" else "I4xi4x")


class Poller:
    """Watches descriptors of ours."""

    def __init__(self) -> None:
        self.epoll = select.epoll()
        self._events = bytearray(_MOST_EVENTS * _EVENT.size)
        self._events_at = address_of(self._events)
        self._watched: dict[int, Callable[[int], object]] = {}

    def watch(self, descriptor: int, events: int, ready: Callable[[int], object]) -> None:
        """`ready` takes the events, which include a hang-up whether it was asked for or not."""
        self.epoll.register(descriptor, events)
        self._watched[descriptor] = ready

    def unwatch(self, descriptor: int) -> None:
        if self._watched.pop(descriptor, None):
            self.epoll.unregister(descriptor)

    def has_news(self) -> bool:
        """Uses up no edge."""
        (poller := select.poll()).register(self.epoll, select.POLLIN)
        return bool(poller.poll(0))

    def serve_ready(self) -> bool:
        """Python's own poll would read the clock, which is slow while `cycle_counter` traps."""
        if (count := raw(_EPOLL_WAIT, self.epoll.fileno(), self._events_at, _MOST_EVENTS)) <= 0:
            return False
        for events, descriptor in _EVENT.iter_unpack(self._events[: count * _EVENT.size]):
            if callback := self._watched.get(descriptor):
                callback(events)
        return True


class Wait:
    """A call that is held."""

    def __init__(self, call: Call, what: str, resume: Callback) -> None:
        self.call = call
        self.what = what  # for a report, as in "waits for an rdma_cm event"
        self.resume = resume  # answers the call, or holds it again
        self.timer: Timer | None = None


class Scheduler(ABC):
    """One for each command."""

    virtual: bool
    poller: Poller

    def __init__(self, env: Env, on_exit: Callback, on_crash: Callable[[Exception], None]) -> None:
        """`on_exit` hears of the end of each process, and `on_crash` of our own errors."""
        self.env = env
        self.on_exit, self.on_crash = on_exit, on_crash
        self.obstacles = Obstacles(env)
        self.copier = Copier(self.obstacles.forbidden)
        self.processes = ProcessTable()
        self.origins = Origins(self.processes, self.copier)
        self.endings, self.history = Endings(self), History(env, self.origins)
        self.deaths = Deaths(env, self.processes, self.origins, self.endings)
        self.debugger: Callable[[Thread, Stack], None] | None = None
        self.table = Rows()
        self.closed = False
        self.status: int | None = None
        """The first process's, as waitpid gives it, once that has ended."""

    def in_turn(self, work: Callback) -> None:
        """Does work that acts on the node, once that is not paused."""
        if self.closed:
            return
        if not self.env.timers.running:
            self.env.soon(lambda: self.in_turn(work))
            return
        try:
            work()
        except Exception as error:
            self.on_crash(error)

    def failing(self, thread: Thread, origin: Origin, what: str) -> None:
        """The thread stands at what may be reported as a failure."""
        if self.debugger:
            self.debugger(thread, origin.stack(what))

    @abstractmethod
    def serve(self) -> Awaitable[None]:
        """Until it is cancelled."""

    @abstractmethod
    def block(self, call: Call, what: str, retry: Callback) -> Wait:
        """Holds a call until `wake`, or until a signal restarts it."""

    @abstractmethod
    def wake(self, wait: Wait) -> None: ...

    @abstractmethod
    def found_nothing(self, call: Call, what: str, finish: Callback) -> None:
        """Has `finish` answer a call. A thread that keeps making such calls is slowed down."""

    @abstractmethod
    def stir(self) -> None:
        """Something has changed that a spinning thread may be looking for."""

    def rouse(self) -> None:
        """The same, for what an idle loop does too, and so is no sign of progress."""
        self.stir()

    def notify_runnable(self) -> None:  # noqa: B027
        """We have made a descriptor ready, on which a thread may be blocked."""

    def real_path(self, path: bytes) -> bytes:
        """Under /proc, by the IDs that Linux knows."""
        return path

    @abstractmethod
    def signal(self, number: int) -> None:
        """To the first process."""

    @abstractmethod
    def is_over(self) -> bool:
        """Whether every process has ended."""

    @abstractmethod
    def is_running(self, process: Process) -> bool:
        """Whether one of its threads may be in the middle of using a ring."""

    @abstractmethod
    def doings(self, names: dict[int, str]) -> Iterable[tuple[Thread, str]]:
        """Each thread, with words such as "waits for a signal". `names` are of files, by inode."""

    @abstractmethod
    def whereabouts(self, thread: Thread) -> Origin: ...

    @abstractmethod
    def blocked_in(self, thread: Thread) -> list[int] | None:
        """The number and arguments of the system call that it waits in."""

    @abstractmethod
    def kill(self) -> None:
        """Ends every process."""

    @abstractmethod
    def close(self) -> None: ...
