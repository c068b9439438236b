"""When these tests boot the guest, shown with a stand-in for the rig."""

import pytest

from tests.interop.conftest import booted, emulator_runs

# It notes each call, and the guest fails to answer the first two.
STAND_IN = """#!/bin/sh
echo "$1" >>"$0.calls"
[ "$1" != guest ] || [ "$(wc -l <"$0.calls")" -gt 2 ]
"""


@pytest.mark.parametrize(("running", "calls"), [(True, ["guest"] * 3), (False, ["up", "down"])])
def test_a_slow_guest_is_waited_for_and_only_an_absent_one_booted(tmp_path, running, calls):
    rig = tmp_path / "rig"
    rig.write_text(STAND_IN)
    rig.chmod(0o755)
    with booted(rig, running):
        pass
    assert (tmp_path / "rig.calls").read_text().split() == calls


def test_a_guest_that_runs_is_seen(guest_is_up):
    assert emulator_runs()
