"""Ctrl-C and its like, for a run that has the process to itself."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType

import trio

from nodes.base.progress import note_stopping

_ECHO = 0.05  # seconds; `timeout` signals a command and then its group, which is one request


class Interrupts:
    """The first signal asks for an orderly end, and a second for a quick one.

    Neither raises, so that whatever the run is doing, its files are written and its processes end.
    """

    def __init__(self) -> None:
        self.first: signal.Signals | None = None
        self.hurried = False
        self._heard_at = 0.0
        self._tell: Callable[[str], object] = lambda why: None

    @property
    def why(self) -> str:
        return f"interrupted by {self.first.name}" if self.first else ""

    @contextmanager
    def caught(self, ctrl_c: bool = True) -> Iterator[None]:
        """Without `ctrl_c`, SIGINT is left to a command that has the terminal."""
        numbers = [signal.SIGINT, signal.SIGTERM]
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            numbers.append(signal.SIGHUP)  # unless nohup has asked us to stay
        with ExitStack() as restore:
            restore.callback(note_stopping, False)
            for number in numbers:
                handler = self._on_signal if ctrl_c or number != signal.SIGINT else signal.SIG_IGN
                restore.callback(signal.signal, number, signal.signal(number, handler))
            yield

    def tell(self, interrupt: Callable[[str], None]) -> None:
        """Calls `interrupt` in the running trio at the first signal, even if that has come."""
        token = trio.lowlevel.current_trio_token()
        self._tell = lambda why: token.run_sync_soon(interrupt, why)
        if self.first:
            interrupt(self.why)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        heard = signal.Signals(number)
        if not self.first:
            self.first, self._heard_at = heard, time.monotonic()
            note_stopping(True)
            with suppress(trio.RunFinishedError):
                self._tell(self.why)
        elif heard in (signal.SIGINT, signal.SIGTERM):  # a closing terminal may hang up twice
            self.hurried |= time.monotonic() - self._heard_at > _ECHO
