"""Named timers on a heap. Time is integer nanoseconds from the start of the run.

In real time each node has a heap of its own. In virtual time the whole lab shares one.
"""

from collections.abc import Callable
from heapq import heapify, heappop, heappush
from itertools import count

NEVER = (1 << 62) - 1  # the largest number that compiled code keeps in a register
US = 1_000
MS = 1_000_000
SECOND = 1_000_000_000

Callback = Callable[[], object]
_Entry = tuple[int, int, "Timer"]  # the deadline, and the order among equal deadlines


class Timer:
    """Restarting or stopping one is cheap: the heap is put right only when its entry comes up."""

    __slots__ = ("_queued", "_timers", "armed", "callback", "deadline", "is_retry", "name")

    def __init__(self, timers: "Timers", name: str, callback: Callback) -> None:
        self._timers = timers
        self._queued = NEVER
        self.name = name
        self.callback = callback
        self.deadline = NEVER
        self.armed = False
        self.is_retry = False  # it makes up for a lost packet

    def start(self, delay_ns: int) -> None:
        timers = self._timers
        self.deadline = deadline = timers.now() + delay_ns
        self.armed = True
        if deadline < self._queued:
            timers.heap._push(self)

    def stop(self) -> None:
        self.deadline = NEVER
        self.armed = False


class Timers:
    """The timers of one owner, such as a node, which can be held or dropped together."""

    def __init__(self, now: Callable[[], int], heap: "TimerHeap | None" = None) -> None:
        self.now = now
        self.heap = heap or TimerHeap()
        self.on_error: Callable[[BaseException], None] | None = None
        """Takes what a callback raises, in place of whoever fired it. The timers are dropped."""
        self.running = True  # neither held nor dropped
        self._dropped = False
        self._held: list[_Entry] = []

    def later(self, delay_ns: int, name: str, callback: Callback) -> Timer:
        timer = Timer(self, name, callback)
        timer.start(delay_ns)
        return timer

    def hold(self) -> None:
        """No timer fires until `release`. Those that fall due meanwhile fire then, in order."""
        self.running = False

    def release(self) -> None:
        self.running = not self._dropped
        held, self._held = self._held, []
        for entry in held:
            self.heap._insert(entry)

    def drop(self) -> None:
        """None of these timers ever fires again."""
        self.running, self._dropped, self._held = False, True, []

    def fail(self, error: BaseException) -> None:
        """Takes what was raised by work done for their owner."""
        if self.on_error is None:
            raise error
        self.drop()
        self.on_error(error)

    def armed(self) -> list[Timer]:
        return [
            timer
            for at, _, timer in (*self.heap._entries, *self._held)
            if timer._timers is self and timer.armed and at == timer._queued and not self._dropped
        ]


class TimerHeap:
    """Fires timers by deadline, and those with one deadline in the order they were started."""

    def __init__(self) -> None:
        self.on_earlier: Callable[[int], None] = lambda deadline: None
        self.ends_burst = False  # a callback sets it, so that trio has a turn before the next
        self.after_burst: list[Callback] | None = None
        """While a virtual clock fires timers in a row, what must be done before trio's turn."""
        self.fired = 0
        self.fired_in_vain = 0  # of those, for programs that only woke to wait again
        self._entries: list[_Entry] = []
        self._order = count()
        self._sweep_at = 1024

    def advance(self, time_ns: int) -> bool:
        """Lets a callback with many events of its own move a virtual clock on to the next.

        It refuses if anything else must happen first, and then the callback starts a timer.
        """
        return False

    def _push(self, timer: Timer) -> None:
        entries = self._entries
        if len(entries) > self._sweep_at:
            self._sweep()
        timer._queued = deadline = timer.deadline
        heappush(entries, (deadline, next(self._order), timer))
        if entries[0][2] is timer:
            self.on_earlier(deadline)

    def _insert(self, entry: _Entry) -> None:
        heappush(self._entries, entry)
        self.on_earlier(entry[0])

    def _sweep(self) -> None:
        """Lets go of stopped timers, which would keep their owners alive until they came up."""
        for _, _, timer in self._entries:
            if not timer.armed or timer._timers._dropped:
                timer._queued = NEVER
        self._entries[:] = [entry for entry in self._entries if entry[0] == entry[2]._queued]
        heapify(self._entries)
        self._sweep_at = max(1024, 2 * len(self._entries))

    def next_deadline(self) -> int:
        """Of the timers that can fire: held and dropped ones do not count."""
        entries = self._entries
        while entries:
            deadline, _, timer = entries[0]
            if deadline == timer.deadline == timer._queued:
                owner = timer._timers
                if owner.running:
                    return deadline
                entry = heappop(entries)
                if not owner._dropped:
                    owner._held.append(entry)
                continue
            heappop(entries)
            if deadline == timer._queued:
                timer._queued = timer.deadline
                if timer.armed:
                    heappush(entries, (timer.deadline, next(self._order), timer))
        return NEVER

    def due_by(self, time_ns: int) -> list[Timer]:
        return [timer for _, _, timer in self._entries if timer.deadline <= time_ns]

    def fire_next(self, now: int) -> bool:
        """Runs the earliest timer if it is due."""
        if self.next_deadline() > now:
            return False
        self.fire()
        return True

    def fire(self) -> None:
        """Runs the timer whose deadline `next_deadline` has just given."""
        _, _, timer = heappop(self._entries)
        timer.deadline = timer._queued = NEVER
        timer.armed = False
        self.fired += 1
        try:
            timer.callback()
        except BaseException as error:
            timer._timers.fail(error)
