"""Errors in what the user gave us, and the base of those that the APIs raise."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

_WORD = re.compile(r"[^\W_]+")


class InputError(ValueError):
    """A wrong scenario, rule, flag or file. The command prints it and exits with status 2."""


class Cause(NamedTuple):
    """The event that an error came from, named as an expectation would name it."""

    event: str
    status: int


class ApiError(Exception):
    """An error by which an API may pass on news from the network."""

    @property
    def cause(self) -> Cause | None:
        """None if the caller misused the API, for which a traceback is wanted."""
        return None

    @property
    def timed_out(self) -> bool:
        """Whether a deadline of the caller's own has passed."""
        return False


def nearest(given: str, choices: Iterable[str]) -> str | None:
    """The choice that `given` is a slip of the pen for, or a shortening of, if there is one."""
    folded = {choice.lower(): choice for choice in choices}
    word = given.lower()
    for choice in difflib.get_close_matches(word, folded, len(folded) or 1, cutoff=0):
        alike = difflib.SequenceMatcher(None, word, choice).ratio() >= 0.75
        if alike or _one_slip(word, choice) or _shortens(word, choice):
            return folded[choice]
    return None


def _one_slip(typed: str, meant: str) -> bool:
    """A wrong letter or a swap, either of which changes too much of a short word for a ratio."""
    if len(typed) != len(meant) or len(typed) < 3:
        return False
    wrong = [(a, b) for a, b in zip(typed, meant, strict=True) if a != b]
    return len(wrong) == 1 or (len(wrong) == 2 and wrong[0] == wrong[1][::-1])


def _shortens(typed: str, meant: str) -> bool:
    """As "time" does "time_limit", and "timeout" does "response_timeout". Or the reverse."""
    short, long = sorted(("_".join(_WORD.findall(text)) for text in (typed, meant)), key=len)
    return len(short) > 2 and (long.startswith(short) or f"_{short}_" in f"_{long}_")


def unknown(what: str, given: object, choices: Iterable[str]) -> InputError:
    """Names a valid choice that is close, and all of them if they are few or none is close."""
    valid = list(dict.fromkeys(choices))
    message = f"unknown {what} {given!r}"
    if close := nearest(str(given), valid):
        message += f"; did you mean {close!r}?"
    if len(valid) <= (16 if close else 48):
        message += f" (choices: {', '.join(valid) or 'none'})"
    return InputError(message)


def missing_file(path: Path) -> InputError:
    files = [other.name for other in path.parent.glob("*")]
    alike = {Path(name).stem: name for name in files if name.endswith(path.suffix)}
    # By the stem first, since a long suffix would make any two short names look alike.
    close = alike.get(nearest(path.stem, alike) or "") or next(
        (name for name in sorted(files) if Path(name).stem == path.stem), None
    )
    return InputError(f"there is no file {path}" + (f"; did you mean {close}?" if close else ""))


@contextmanager
def on_os_error(what: str) -> Iterator[None]:
    """Turns an OSError into an InputError: `what`, as in "cannot read x", and the reason."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{what}: {error.strerror}") from None


def printable(text: str) -> str:
    """Escapes control characters, so that text from a user or a packet cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def leaves(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in leaves(inner)]
    return [error]
