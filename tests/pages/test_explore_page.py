"""An exploration's pages, against explore.json."""

import json

import pytest

from tests.support.runs import rdmalab, write

pytestmark = pytest.mark.slow

PROGRAM = """
    async def main(node):
        raise RuntimeError("<img src=x> broke")
"""


def test_the_index_lists_each_failure_and_leads_to_its_run(page, tmp_path):
    write(tmp_path / "program.py", PROGRAM)
    write(tmp_path / "s.toml", '[nodes.a]\nprogram = "program.py:main"')
    for _ in range(2):  # the second replaces the pages of the first
        done = rdmalab("explore", "s.toml", "--out", "my finds", "--workers", 1, cwd=tmp_path)
        assert done.returncode == 1 and "my finds/index.html" in done.stdout
    (failure,) = json.loads((tmp_path / "my finds/explore.json").read_text())["failures"]
    page.open(tmp_path / "my finds/index.html")
    assert page.text("pre") == failure["text"] and not page.count("img")
    assert page.copied(".copy") == failure["replay"]
    page.click("a")
    page.until(lambda: page.count(".problem"))
    assert "<img src=x> broke" in page.text(".problem")
    assert page.text("#verdict") == "The run failed."
