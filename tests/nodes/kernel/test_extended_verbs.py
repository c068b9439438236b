"""The ibv_wr_* calls and the extended CQ, through the stock rxe provider."""

import pytest

from nodes.kernel.linux import provider_fixes
from tests.support.commands import commands, compiled, succeeding
from tests.support.runs import run


def document(fabric="roce"):
    return commands(node=compiled("extended")) | {"fabric": fabric}


@pytest.mark.parametrize(
    ("clock", "fabric"),
    [("udp", "roce"), ("udp", "ib"), ("virtual", "roce")],
)
def test_they_do_what_their_man_pages_say(clock, fabric):
    assert succeeding(document(fabric), clock).trace.events("note") == []


def test_the_run_says_so_where_the_provider_cannot_be_put_right(monkeypatch):
    def forbidden(pid, address, code):
        raise PermissionError

    monkeypatch.setattr(provider_fixes, "overwrite_code", forbidden)
    notes = [note["why"] for note in run(document(), "udp").trace.events("note")]
    for call in ("ibv_next_poll", "ibv_wr_set_inline_data_list"):
        assert len([why for why in notes if call in why]) == 1
