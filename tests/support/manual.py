"""Reads the manual's pages."""

import re

from tests.support.tools import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
TABLE = re.compile(r"^\| *(.*?) *\|.*\n\|---.*\n((?:\|.*\n)+)", re.MULTILINE)


def prose(page):
    return BLOCK.sub("", page.read_text())


def rows(heading):
    """The cells of every table whose first column has that heading."""
    return [
        [cell.strip() for cell in line[1:-1].split("|")]
        for page in PAGES
        for first, body in TABLE.findall(prose(page))
        if first == heading
        for line in body.splitlines()
    ]


def code_in(text):
    return re.findall(r"`([^`]+)`", text)


def names(heading):
    """What those tables set in code, in their first column."""
    return [name for first, *_ in rows(heading) for name in code_in(first)]
