import os
import pty
import signal
import subprocess
import time

import pytest

from tests.support.commands import compiled, is_running
from tests.support.runs import COMMAND, rdmalab, started

clocks = pytest.mark.parametrize("clock", [(), ("--virtual",)], ids=["real", "virtual"])
slow = pytest.mark.slow


@clocks
def test_the_streams_and_the_exit_status_are_the_commands(tmp_path, clock):
    script = 'read line; echo "$line {node} $RDMALAB_ADDRESS"; exit 7'
    done = rdmalab("exec", *clock, "--", "sh", "-c", script, cwd=tmp_path, input="hello\n")
    assert done.returncode == 7 and done.stdout.startswith("hello {node} 127.")
    assert done.stdout.count("\n") == 1 and "sh exited with status 7" in done.stderr


@slow
def test_faults_and_the_capture_apply_between_the_qps_of_one_node(tmp_path):
    script = f"{compiled('process')} threads $RDMALAB_ADDRESS"
    done = rdmalab("exec", "--fault", "drop rc.send nth=3", "--", "sh", "-c", script, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "dropped: drop rc.send nth=3" in done.stderr
    assert (tmp_path / "rdmalab-out" / "sh" / "trace.pcapng").stat().st_size > 10_000


def test_a_run_that_fails_gives_1_though_the_command_succeeds(tmp_path):
    done = rdmalab("exec", "--fault", "drop cm.req", "true", cwd=tmp_path)
    assert done.returncode == 1 and "never fired" in done.stderr


def test_a_missing_command_is_bad_input(tmp_path):
    done = rdmalab("exec", "--", "no-such-program", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (
        2,
        "rdmalab: there is no command 'no-such-program' on the PATH\n",
    )


@slow
def test_inside_itself_it_says_why_it_cannot_work(tmp_path):
    done = rdmalab("exec", "--", *COMMAND, "exec", "--out", "inner", "true", cwd=tmp_path)
    assert done.returncode == 2 and "under a seccomp listener already" in done.stderr


@slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_no_child_outlives_a_launcher_that_is_killed(tmp_path, number):
    script = "setsid sleep 500 & echo $! $$; exec sleep 500"
    with started("exec", "--", "sh", "-c", script, cwd=tmp_path) as launcher:
        pids = list(map(int, launcher.stdout.readline().split()))
        assert len(pids) == 2 and all(map(is_running, pids))
        launcher.send_signal(number)
        deadline = time.monotonic() + 60
        while any(map(is_running, pids)):
            assert time.monotonic() < deadline
            time.sleep(0.05)


@slow
def test_a_signal_ends_a_virtual_run_whose_command_only_computes(tmp_path):
    script = "echo up; i=1; while :; do i=$((i * 5 % 1000003)); done"
    words = "exec", "--virtual", "--", "sh", "-c", script
    with started(*words, cwd=tmp_path) as launcher:
        assert launcher.stdout.readline() == "up\n"
        launcher.terminate()
        assert "\n  interrupted by SIGTERM" in launcher.communicate(timeout=60)[1]


@slow
def test_ctrl_c_at_the_terminal_is_the_commands_to_handle(tmp_path):
    script = (
        "trap 'sleep 0.2; echo tidied; exit 5' INT; test -t 0 && echo up; while :; do sleep 1; done"
    )
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", "--wait", *COMMAND, "exec", "--", "sh", "-c", script]
    with subprocess.Popen(
        command, stdin=theirs, stdout=subprocess.PIPE, text=True, cwd=tmp_path
    ) as run:
        try:
            assert run.stdout.readline() == "up\n"
            os.write(ours, b"\x03")
            assert (run.stdout.readline(), run.wait(60)) == ("tidied\n", 5)
        finally:
            run.kill()
            os.close(ours)
            os.close(theirs)
