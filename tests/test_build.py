"""The compiled build does what the sources do, and never outlives them."""

import inspect
import os
import shutil
import subprocess
import sys
import traceback
import weakref
from importlib import import_module

import msgspec
import numpy
import pytest

from nodes.api import Access, Opcode, SendWR
from nodes.base.timers import Timers
from nodes.lab import Workbench
from scripts.compiler import with_final_constants
from tests.support.runs import rdmalab
from tests.support.tools import ROOT, missing
from wire.build import BUILDS, COMPILED, IS_COMPILED, build_name

COMPILING = {name: value for name, value in os.environ.items() if name != "RDMALAB_PURE"}
PURE = COMPILING | {"RDMALAB_PURE": "1"}


@pytest.fixture
def built():
    if not os.path.isdir(os.path.join(BUILDS, build_name())):
        missing("these sources have not been compiled; run scripts/compile")


def test_the_version_names_the_build(built, tmp_path):
    assert rdmalab("--version", cwd=tmp_path, env=COMPILING).stdout.endswith(" (compiled)\n")
    assert rdmalab("--version", cwd=tmp_path, env=PURE).stdout.endswith(" (pure Python)\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        ["mixed-ops", "--loss", "5%"],
        ["mixed-ops", "--loss", "5%", "--fabric", "ib"],
        ["rping", "--loss", "5%", "--fabric", "iwarp"],
        ["incast-dcqcn"],
        ["pfc-victim"],
    ],
    ids=" ".join,
)
def test_a_seed_gives_the_same_bytes_in_both_builds(built, words, tmp_path):
    def made(name, env):
        (folder := tmp_path / name).mkdir()
        done = rdmalab("run", *words, "--virtual", "--seed", 7, "--out", "out", cwd=folder, env=env)
        explained = rdmalab("explain", "--json", "out", cwd=folder, env=env)
        assert not (done.stderr or explained.stderr)
        files = "trace.pcapng", "events.jsonl", "result.json"
        return done.stdout, explained.stdout, *((folder / "out" / f).read_bytes() for f in files)

    assert made("compiled", COMPILING) == made("pure", PURE)


@pytest.mark.parametrize("edited", ["nodes/base/timers.py", "wire/codec/inet.py"])
def test_an_edit_to_a_compiled_module_or_to_what_it_imports_takes_effect(built, edited, tmp_path):
    def loaded_from():
        code = "import nodes.base.timers as timers; print(timers.__file__)"
        command = [sys.executable, "-c", code]
        return subprocess.check_output(command, cwd=tmp_path, env=COMPILING, text=True).strip()

    for package in ("nodes", "wire"):
        ignored = shutil.ignore_patterns("__pycache__", "draft")
        shutil.copytree(ROOT / package, tmp_path / package, ignore=ignored)
    assert loaded_from().endswith(".so")
    with (tmp_path / edited).open("a") as file:
        file.write("\n")
    assert loaded_from() == str(tmp_path / "nodes/base/timers.py")


def test_a_traceback_shows_the_lines_of_the_sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    timers = Timers(lambda: 0)
    timers.later(0, "a bug", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError) as caught:
        timers.heap.fire_next(0)
    assert "timer.callback()" in [frame.line for frame in traceback.extract_tb(caught.tb)]


def test_constants_become_final_on_their_own_lines():
    source = (
        'AB, _CD = 1, (\n  2\n)\nEF: list[int] = []\nGH = 1\nGH += 1\nlow = "x"\nlast = AB + _CD\n'
    )
    lines = with_final_constants(source).splitlines()
    assert lines[0].endswith("; AB: Final = 1; _CD: Final = 2")
    assert lines[3].endswith("; EF: Final[list[int]] = []")
    assert lines[4:] == source.splitlines()[4:]


def test_a_request_may_hold_numpys_integers():
    with Workbench() as bench:
        nodes = bench.add_nodes("a", "b")
        near, far = (node.alloc_pd().create_qp(node.create_cq(4)) for node in nodes)
        near.connect(nodes[0].create_ah("b"), far.qp_num)
        far.connect(nodes[1].create_ah("a"), near.qp_num, access=Access.ALL)
        source, target = near.pd.reg_mr(bytearray(b"data")), far.pd.reg_mr(4, Access.ALL)
        where = {"remote_addr": numpy.uint64(target.addr), "rkey": numpy.uint32(target.rkey)}
        near.post_send(SendWR(1, Opcode.RDMA_WRITE, [source.sge(0, numpy.int64(4))], **where))
        bench.wait(near.send_cq.wait()).check()
        assert target.view == b"data"


@pytest.mark.parametrize("name", COMPILED)
def test_a_listed_module_holds_nothing_that_mypyc_would_change(name):
    module = import_module(name)
    assert module.__file__.endswith(".so") == IS_COMPILED
    assert "async def" not in (ROOT / f"{name.replace('.', '/')}.py").read_text()
    for _, kind in inspect.getmembers(module, inspect.isclass):
        assert not (kind.__module__ == name and issubclass(kind, msgspec.Struct))


def test_a_program_may_keep_its_own_attributes_on_a_verbs_object():
    with Workbench() as bench:
        (node,) = bench.add_nodes("a")
        pd, cq = node.alloc_pd(), node.create_cq()
        for one in (pd, cq, pd.create_qp(cq)):
            one.context = "ours"
            assert weakref.ref(one)().context == "ours"
