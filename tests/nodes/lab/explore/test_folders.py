"""Each run of a search finds its working folder as the user left it, and leaves that alone."""

import os

import pytest

from nodes.lab.explore import Space, explore, folders, local_workers
from nodes.lab.scenario.model import load_scenario
from nodes.lab.sweep import grid, runs

SCRIPT = """
set -e
test ! -e new -a ! -e deep/er/new -a ! -e ../beside/new -a ! -e moved
test "$(cat kept gone deep/er/kept deep/gone/file ../beside/kept linked)" = 123455
test "$(tail -c 3 big)$(wc -c <big)" = end2000003 -a -w kept
echo x | tee new deep/er/new ../beside/new | tee -a kept deep/er/kept big linked ../beside/kept
test "$(cat kept)" = 1x
rm -r gone deep/gone
chmod 0 kept
mv deep moved
echo x >moved/other
ln -s /nowhere deep
"""


def contents(top):
    paths = [path for path in top.rglob("*") if path.is_file()]
    return {path: (path.read_bytes(), path.stat().st_mode) for path in paths}


@pytest.fixture
def scenario(tmp_path):
    work = tmp_path / "work"
    files = ["kept", "gone", "deep/er/kept", "deep/gone/file", "../beside/kept", "deep/other"]
    for number, name in enumerate(files, 1):
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_text(str(number))
    (work / "linked").symlink_to(tmp_path / "beside/kept")
    (work / "big").write_bytes(bytes(2_000_000) + b"end")
    (work / "script").write_text(SCRIPT)
    (work / "s.toml").write_text('[nodes.a]\ncommand = "sh script"')
    before = contents(tmp_path)
    yield work / "s.toml"
    assert contents(tmp_path) == before


@pytest.mark.parametrize("at_once", [256, 0])
def test_explore(scenario, at_once, monkeypatch):
    monkeypatch.setattr(folders, "_ENTRIES_AT_ONCE", at_once)
    found = explore(load_scenario(scenario), Space(orders=3, races=False))
    assert (found.failures, found.runs) == ([], 3)


@pytest.mark.slow
@pytest.mark.parametrize("virtual", [True, False])
def test_sweep(scenario, virtual):
    with local_workers(2) as executor:
        found = runs.sweep("s", grid.points(scenario, [], virtual=virtual), 4, executor)
    assert [run.problems for run in found.rows[0].runs] == [[]] * 4


def test_a_huge_folder_is_not_copied_and_a_report_names_the_users_path(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        os.truncate(file.fileno(), 1 << 40)
    line = "head -c 1 huge >one && test -s one && : >huge && pwd -P && exit 3"
    (tmp_path / "s.toml").write_text(f'[nodes.a]\ncommand = ["sh", "-c", "{line}"]')
    (failure,) = explore(load_scenario(tmp_path / "s.toml")).failures
    assert failure.text.endswith(f"status 3\na | {tmp_path}")
    assert (tmp_path / "huge").stat().st_size == 1 << 40
    (tmp_path / "huge").unlink()


def test_a_python_program_finds_the_folder_as_it_was(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log").write_text("1")
    (tmp_path / "p.py").write_text(
        "async def main(node):\n"
        "    with open('new', 'x'), open('log', 'r+') as log:\n"
        "        assert log.read() == '1'\n"
        "        log.write('2')\n"
    )
    (tmp_path / "s.toml").write_text('[nodes.a]\nprogram = "p.py"')
    found = explore(load_scenario(tmp_path / "s.toml"), Space(orders=3))
    assert (found.failures, found.runs, (tmp_path / "log").read_text()) == ([], 3, "1")


PROGRAM = """
import os, shutil
from pathlib import Path

async def main(node):
    assert Path("deep/er/kept").read_text() == "3" and not Path("deep/er/made").exists()
    Path("deep/er/kept").write_text("changed")
    Path("deep/er/made").touch()
    with open("big", "ab") as file:
        file.write(b"more")
    os.chmod("../beside/kept", 0o600)
    os.rename("deep/other", "other")
    shutil.rmtree("deep/gone")
"""


def test_a_python_program_changes_no_original(scenario, monkeypatch, tmp_path_factory):
    monkeypatch.setattr(folders, "_ENTRIES_AT_ONCE", 0)
    monkeypatch.chdir(scenario.parent)
    own = tmp_path_factory.mktemp("own")
    (own / "p.py").write_text(PROGRAM)
    (own / "s.toml").write_text(
        f'nodes.a = {{ command = "cat deep/gone/file", cwd = "{scenario.parent}" }}\n'
        'nodes.b = { program = "p.py", start = "1s" }'
    )
    found = explore(load_scenario(own / "s.toml"), Space(orders=2, races=False))
    assert (found.failures, found.runs) == ([], 2)
