"""Runs the manual: every sh and python block of a page, in order, in one scratch directory."""

import doctest
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import need_compiler, stock
from tests.support.tools import ROOT, need

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
FILE = re.compile(r"(?:#|//) file: (\S+)")
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def runnable(page):
    blocks = BLOCK.findall(page.read_text())
    return [b for b in blocks if b[0] in ("sh", "python") or FILE.match(b[1])]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if runnable(page)], ids=lambda page: page.name
)
def test_the_commands_and_code_work(page, tmp_path):
    if page.name.startswith("commands"):
        need_compiler()
        stock("ibv_devinfo"), stock("rping")
    if page.name == "cluster.md":
        need("mpicc"), stock("mpirun"), stock("ibv_devinfo")
    for shared in ("pcaps", "tests"):
        (tmp_path / shared).mkdir()
    for capture in [*(ROOT / "pcaps").glob("*.pcapng"), ROOT / "tests" / "captures"]:
        (tmp_path / capture.relative_to(ROOT)).symlink_to(capture)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for language, code in runnable(page):
        if named := FILE.match(code):
            (tmp_path / named[1]).write_text(code)
            continue
        command = ["bash", "-euc", code] if language == "sh" else [sys.executable, "-c", code]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, f"{code}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"


@pytest.mark.slow
def test_the_readme_opens_with_a_true_report(tmp_path):
    need_compiler()
    (_, program), (_, session) = BLOCK.findall(PAGES[0].read_text())[:2]
    (tmp_path / FILE.match(program)[1]).write_text(program)
    command, _, report = session.removeprefix("$ ").partition("\n")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(
        command,
        shell=True,
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == 1
    assert doctest.OutputChecker().check_output(report, done.stderr, doctest.ELLIPSIS), done.stderr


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
    headings = re.findall(r"^#+ (.*)$", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", BLOCK.sub("", page.read_text())):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\((docs/[\w-]+\.md)", PAGES[0].read_text()))
    assert listed == {f"docs/{page.name}" for page in PAGES[1:]}
