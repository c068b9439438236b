"""The tracer's own rdtsc traps between stops, and nobody else may notice."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nodes.kernel.linux import cycle_counter
from nodes.lab.scenario.model import build_scenario
from nodes.lab.scenario.run import RunHooks, run_scenario
from tests.support.commands import commands, stock
from tests.support.tools import ROOT, need


def traps():
    ctypes.CDLL(None).prctl(25, ctypes.byref(mode := ctypes.c_int()))  # PR_GET_TSC
    return mode.value == cycle_counter.TRAPS


def handler():
    ctypes.CDLL(None).sigaction(signal.SIGSEGV, None, action := (ctypes.c_uint64 * 19)())
    return action[0]


def rping(observer, base=Path(), **server):
    document = commands(
        server=stock("rping -s -a {server} -C 3"), client="rping -c -a {server} -C 3"
    )
    document["nodes"]["server"] |= server
    scenario = build_scenario("test", document | {"virtual": True}, base)
    hooks = RunHooks(observers=[lambda node: node.env.observers.append(observer)])
    return run_scenario(scenario, None, hooks).result


def test_the_clock_can_be_read_between_stops_and_all_is_put_back():
    before, seen = handler(), []
    began = time.monotonic()
    assert rping(lambda event: seen.append((traps(), time.monotonic()))).ok
    trapped, times = zip(*seen, strict=True)
    assert sum(trapped) > 1
    assert began <= times[0] <= times[-1] <= time.monotonic()
    assert (traps(), handler()) == (False, before)


def test_all_is_put_back_after_ctrl_c():
    def interrupt(event):
        if traps():
            raise KeyboardInterrupt

    before = handler()
    with pytest.raises(KeyboardInterrupt):
        rping(interrupt)
    assert (traps(), handler()) == (False, before)


@pytest.mark.parametrize(
    "start",
    [
        lambda: subprocess.run(["true"]).returncode,
        lambda: os.system("true"),
        lambda: os.waitpid(os.posix_spawnp("true", ["true"], {}), 0)[1],
        lambda: os.spawnlp(os.P_WAIT, "true", "true"),
    ],
)
def test_a_signal_handler_or_finalizer_of_the_caller_can_start_a_program(start):
    statuses = set()
    assert rping(lambda event: traps() and statuses.add(start())).ok
    assert statuses == {0}


def test_nothing_traps_beside_a_hook(tmp_path):
    (tmp_path / "hook.py").write_text("def hook(packet, crossing):\n    return packet\n")
    seen = set()
    assert rping(lambda event: seen.add(traps()), tmp_path, hook="hook.py:hook").ok
    assert seen == {False}


def test_only_a_main_thread_that_takes_sigsegv_traps():
    with ThreadPoolExecutor(1) as pool:
        assert not pool.submit(cycle_counter.can_trap).result()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGSEGV])
    try:
        assert not cycle_counter.can_trap()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    assert cycle_counter.can_trap()


def test_nothing_traps_under_a_debugger():
    script = "from nodes.kernel.linux.cycle_counter import can_trap; print(can_trap())"
    words = [need("strace"), "-e", "trace=none", sys.executable, "-c", script]
    assert subprocess.run(words, cwd=ROOT, capture_output=True, timeout=60).stdout == b"False\n"


def test_a_true_fault_reaches_the_handler_that_was_there(tmp_path):
    script = (
        f"import ctypes, sys; sys.path.insert(0, {str(ROOT)!r})\n"
        "from nodes.kernel.linux.cycle_counter import trap\n"
        "trap(); ctypes.string_at(0)"
    )
    words = [sys.executable, "-X", "faulthandler", "-c", script]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == -signal.SIGSEGV
    assert "in string_at" in done.stderr
