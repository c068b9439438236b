"""Lets the commands of a run be forks of those that an earlier run has started."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_native_id
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nodes.kernel.tracer.start.templates import Templates
    from nodes.lab.explore.trial import Observer, Outcome

_by_thread: dict[int, Templates | None] = {}


@contextmanager
def forking() -> Iterator[None]:
    """For this thread's runs within the block, since only a process's own tracer can end it."""
    _by_thread[get_native_id()] = None
    try:
        yield
    finally:
        if templates := _by_thread.pop(get_native_id()):
            templates.close()


def with_forks(run: Callable[[Observer], Outcome], afresh: Callable[[], Outcome]) -> Outcome:
    """A failure is believed after a run with no fork, and with no kept copy, has had it too."""
    from nodes.kernel.tracer.start.templates import Templates  # only for Linux

    thread = get_native_id()
    templates = _by_thread.get(thread) or Templates()
    if thread in _by_thread:
        _by_thread[thread] = templates
    else:
        templates.is_off = True
    forks = templates.forks
    outcome = run(templates.lend)
    signature, is_doubtful = outcome.signature, templates.forks > forks or templates.kept
    if signature and is_doubtful and signature not in templates.trusted:
        templates.close()  # as even an idle copy shows in ps, and keeps its file busy
        outcome = afresh()
        templates.is_off |= outcome.signature != signature
    templates.trusted.add(outcome.signature)
    return outcome
