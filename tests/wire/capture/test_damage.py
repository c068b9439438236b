"""Whatever is done to a capture's bytes, the result is a report or a CaptureError."""

import io
import json
import random

import pytest

from tests.support.traffic import Rc, flipped, pcap, recording
from wire.analysis import CaptureError, NoRdmaError, explain
from wire.analysis.render.page import render_page
from wire.analysis.render.text import report_lines


@pytest.mark.parametrize("name", ["rxe-lost-write-middle", "rxe-udaddy", "rxe-rnr", "siw-rnr"])
def test_flipped_bits(name):
    draw, reports = random.Random(name), 0
    # Cutting frames short takes the checksums away, so that the damage is believed.
    whole = pcap(recording(name), snap=180)
    for _ in range(100):
        data = whole
        for _ in range(draw.randrange(1, 12)):
            data = flipped(data, draw.randrange(len(data)), 1 << draw.randrange(8))
        try:
            report = explain(io.BytesIO(data))
        except CaptureError:
            continue
        reports += 1
        assert all(line.isprintable() for line, _ in report_lines(report))
        assert json.loads(json.dumps(report.as_json()))["format"] == 1
        assert render_page(report, [io.BytesIO(data)]).count("</script>") == 3
    assert reports > 50


def test_an_ipv6_frame_that_claims_to_be_ipv4_with_options():
    rc = Rc(None, "fd00::1", "fd00::2")
    rc.send(0, body=b"")
    rc.tap.change_last(14, 0x60 ^ 0x4F)
    with pytest.raises(NoRdmaError):
        rc.report()
