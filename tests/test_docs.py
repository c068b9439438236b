"""Runs the manual: the blocks of a page, in order, in one scratch directory.

An `sh` or `python` block must succeed, and a `console` block must print what it shows. A block that
starts with `file: NAME` is saved. A `shell` block needs more than a test has, and is not run.
"""

import doctest
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.support.commands import need_compiler, stock
from tests.support.manual import BLOCK, PAGES, prose
from tests.support.tools import ROOT, need

FILE = re.compile(r"(?:#|//) file: (\S+)")
TYPED = re.compile(r"^\$ ((?:.*\\\n)*.*\n)", re.MULTILINE)
FAILS = re.compile(r"^(FAILED|error )", re.MULTILINE)
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def runnable(page):
    blocks = BLOCK.findall(page.read_text())
    return [b for b in blocks if b[0] in ("sh", "console", "python") or FILE.match(b[1])]


def run_block(language, code, folder):
    script = "".join(TYPED.findall(code)) if language == "console" else code
    done = subprocess.run(
        [sys.executable, "-c", script] if language == "python" else ["bash", "-euc", script],
        cwd=folder,
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )
    story = f"{code}\n{done.stdout[-6000:]}"
    assert done.returncode == bool(FAILS.search(code)), story
    if language == "console":
        shown = TYPED.sub("", code)
        loosely = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        assert doctest.OutputChecker().check_output(shown, done.stdout, loosely), story


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if runnable(page)], ids=lambda page: page.name
)
def test_the_commands_and_code_work(page, tmp_path):
    if "```c\n" in page.read_text():
        need_compiler(), stock("ibv_devinfo")
    if page.name == "cluster.md":
        need("mpicc"), stock("mpirun")
    for shared in ("pcaps", "tests"):
        (tmp_path / shared).symlink_to(ROOT / shared)
    for language, code in runnable(page):
        if named := FILE.match(code):
            (tmp_path / named[1]).write_text(code)
        else:
            run_block(language, code, tmp_path)


@every_page
def test_a_page_opens_with_a_command_and_its_output(page):
    blocks = BLOCK.findall(page.read_text())
    opening = next(code for _, code in blocks if not FILE.match(code))
    assert TYPED.match(opening) and TYPED.sub("", opening).strip(".\n")


def sessions(page):
    return [code for language, code in BLOCK.findall(page.read_text()) if language == "pycon"]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if sessions(page)], ids=lambda page: page.name
)
def test_the_repl_lines_print_what_the_page_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = doctest.DocTestParser().get_doctest("\n".join(sessions(page)), {}, page.name, None, 0)
    report = []
    results = doctest.DocTestRunner().run(lines, out=report.append)
    assert results.attempted and not results.failed, "".join(report)


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\((docs/[\w-]+\.md)", PAGES[0].read_text()))
    assert listed == {f"docs/{page.name}" for page in PAGES[1:]}


def test_the_files_that_the_architecture_names_exist():
    named = re.findall(
        r"`((?:nodes|wire|scripts|tests)/[\w./-]+)", prose(ROOT / "docs/architecture.md")
    )
    assert named and [path for path in named if not (ROOT / path).exists()] == []


def test_no_folder_of_source_holds_more_than_16_modules():
    folders = Counter(
        path.parent for top in ("nodes", "wire") for path in ROOT.glob(f"{top}/**/*.py")
    )
    assert len(folders) > 40
    assert [folder for folder, files in folders.items() if files > 16] == []
