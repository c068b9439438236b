"""The frames that docs/historic-cases.md points to are the ones that its filters find."""

import re

import pytest

from tests.support.tools import ROOT, tshark

PAGE = (ROOT / "docs" / "historic-cases.md").read_text()
ROWS = re.findall(r"^\| `([\w-]+)` \| `(.+?)` \| ([\d, -]+) \|", PAGE, re.MULTILINE)


def numbers(spans):
    for span in spans.split(", "):
        first, _, last = span.partition("-")
        yield from range(int(first), int(last or first) + 1)


@pytest.mark.slow
def test_each_filter_finds_the_frames_that_the_page_names():
    assert len(ROWS) == len(re.findall(r"^\| `[\w-]+` \| `(?:infiniband|tcp)\.", PAGE, re.M)) > 0
    for scenario, where, spans in ROWS:
        found = tshark(ROOT / "pcaps" / f"{scenario}.pcapng", "frame.number", where=where)
        assert [int(number) for (number,) in found] == list(numbers(spans)), (scenario, where)
