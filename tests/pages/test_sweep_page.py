"""A sweep's page, against its JSON."""

import pytest

from nodes.lab.sweep import grid, runs
from nodes.lab.sweep.page import render_page
from tests.support.runs import write

pytestmark = pytest.mark.slow

PROGRAM = """
    async def main(node, scale: float = 1, how: str = ""):
        draw = node.env.stream("score").random()
        if how != "well" and draw < 0.5:
            raise RuntimeError("<img src=x> broke")
        return {"score": scale * draw}
"""


def test_points_lie_at_their_values_and_read_out_exactly(page, tmp_path):
    write(tmp_path / "program.py", PROGRAM)
    source = write(tmp_path / "s.toml", '[nodes.a]\nprogram = "program.py:main"')
    axes = ["nodes.a.args.scale=1,10,4", "nodes.a.args.how=well,<b>badly</b>"]
    points = grid.points(source, list(map(grid.parse_axis, axes)), virtual=True)
    found = runs.sweep(str(source), points, 4)
    (tmp_path / "s.html").write_text(render_page(found, ["a.score"]), encoding="utf-8")
    page.open(tmp_path / "s.html")
    failed = found.rows[1].failed
    assert page.texts(".annotation-text") == [f"\N{MULTIPLICATION SIGN} {failed}"] * 3
    assert "<img src=x>" in page.text("#failures") and not page.count("img")
    assert page.count(".point") == 6 + sum(row.passed for row in found.rows)
    page.press("ARROW_RIGHT", "ARROW_RIGHT")
    spread = found.rows[4].spreads["a.score"]
    assert page.text("figcaption").endswith("scale=4")
    assert (
        page.text(".legend b") == f"{spread.median:.12g} ({spread.min:.12g} to {spread.max:.12g})"
    )
    assert page.texts(".legend b")[1].endswith(f"{failed} failed")

    page.click(".legend button", "how=well")
    (x1, y1), (x4, y4), (x10, y10) = page.middles(".trace:last-child .point")
    assert (x4 - x1) / (x10 - x1) == pytest.approx(3 / 9, abs=0.01)
    (area,), (_, top) = page.boxes(".nsewdrag"), page.each(".plot", "one.layout.yaxis.range")[0]
    heights = [(area["bottom"] - y) / area["height"] * top for y in (y1, y4, y10)]
    medians = [found.rows[index].spreads["a.score"].median for index in (0, 4, 2)]
    assert heights == pytest.approx(medians, abs=top / 100)
    page.click("#logarithmic")
    (x1, _), (x4, _), (x10, _) = page.middles(".trace:last-child .point")
    assert (x4 - x1) / (x10 - x1) == pytest.approx(0.602, abs=0.01)

    page.click("#table th", "a.score")
    assert page.rows("#table")[1][0] == "10"
    assert page.copied("#runs .copy") == found.rows[0].runs[0].replay != ""
