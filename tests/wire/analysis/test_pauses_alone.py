"""Captures that hold nothing but pause frames."""

import io
import struct

import pytest

from tests.support.tools import tshark
from tests.support.traffic import pcap
from wire.analysis import explain
from wire.capture.reader import CaptureError, DamagedCaptureError, read_frames

WHOLE_LINK, PRIORITY_3, LIFT = "0001ffff", "01010008000000000000ffff", "00010000"


def pause(body):
    return bytes.fromhex("0180c20000010200000000098808" + body).ljust(60, b"\0")


def sniffer(*frames, form=1, unit=1):
    def record(kind, body):
        return struct.pack("<HH2x", kind, len(body)) + body

    version = struct.pack("<4H4B6x", 4, 0, 0, 44 << 9 | 2 << 5 | 29, 4, 1, form, unit)
    records = [
        record(4, struct.pack("<IBBH6x", 50_000 * n, 1, 2, len(frame)) + frame)
        for n, frame in enumerate(frames)
    ]
    return b"".join([b"TRSNIFF data    \x1a", record(1, version), *records, record(3, b"")])


@pytest.mark.parametrize("write", [sniffer, lambda *frames: pcap(list(enumerate(frames)))])
@pytest.mark.parametrize(("body", "what"), [(WHOLE_LINK, "whole link"), (PRIORITY_3, "priority 3")])
def test_explain_reports_them(write, body, what):
    report = explain(io.BytesIO(write(pause(LIFT), pause(body))))
    (finding,) = report.findings
    assert (finding.code, finding.frames) == ("pfc-pause", [2]) and what in finding.text
    assert "only 2 pause frames" in report.notes[0]


def test_a_sniffer_file_has_the_times_that_tshark_reads(tmp_path, monkeypatch):
    monkeypatch.setenv("TZ", "UTC")
    (path := tmp_path / "old.cap").write_bytes(sniffer(pause(LIFT), pause(WHOLE_LINK)))
    theirs = [int(time.replace(".", "")) for (time,) in tshark(path, "frame.time_epoch")]
    assert [frame.time_ns for frame in read_frames(path)] == theirs


def test_a_sniffer_file_that_cannot_be_read_says_why():
    with pytest.raises(CaptureError, match=r"compressed.*editcap"):
        explain(io.BytesIO(sniffer(form=0)))
    with pytest.raises(DamagedCaptureError, match="unit"):
        list(read_frames(io.BytesIO(sniffer(unit=9))))
