"""Tells the watchdog that this process is at work, although virtual time stands still."""

_steps = 0
_stopping = False


def note_progress() -> None:
    """Whatever holds the lab's clock for long must call this at least once in each `hang_limit`."""
    global _steps
    _steps += 1


def note_stopping(asked: bool) -> None:
    """A signal has asked for the run's end, so whatever holds the clock should let go often."""
    global _stopping
    _stopping = asked


def is_stopping() -> bool:
    return _stopping


def steps() -> int:
    return _steps
