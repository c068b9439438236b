"""A user's class as the congestion control."""

import re

import pytest

from nodes.base.errors import InputError
from nodes.lab import open_lab
from nodes.lab.scenario.model import build_scenario
from nodes.programs import transfer
from tests.support.networks import incast
from tests.support.runs import passing, run, write

FIXED = """
    class Control:
        def __init__(self, line_rate, share=0.5):
            self.rate = line_rate * share

        def on_send(self, now, size):
            return self.rate

        def on_ack(self, now, rtt):
            pass
"""


@pytest.mark.parametrize("op", ["write", "read"])
def test_it_sets_the_rate(tmp_path, op):
    write(tmp_path / "mine.py", FIXED)
    document = incast(
        1, "1M", args={"op": op}, congestion="mine.py", congestion_args={"share": 0.1}
    )
    (flow,) = passing(document, base=tmp_path).result.network.flows
    assert flow.goodput_bps == pytest.approx(9.8e9, rel=0.01)


def test_an_ack_interval_that_is_no_count_is_refused(tmp_path):
    write(tmp_path / "mine.py", FIXED.replace("line_rate * share", "1e9; self.ack_interval = None"))
    result = run(incast(congestion="mine.py"), base=tmp_path).result
    assert "Control.ack_interval is None, and not a count of packets" in result.bad_input


def test_any_integer_will_do(tmp_path):
    source = FIXED.replace("line_rate * share", "10**400; self.ack_interval = numpy.int64(4)")
    write(tmp_path / "mine.py", "\n    import numpy" + source)
    network = passing(incast(congestion="mine.py"), base=tmp_path).result.network
    assert network.flows[0].slowdown == pytest.approx(1, abs=0.01)


async def test_it_hears_of_round_trips_marks_and_losses(autojump_clock):
    heard = {"rtts": [], "cnps": 0, "losses": 0}

    class Listener:
        def __init__(self, line_rate):
            assert line_rate == 100e9

        def on_send(self, now, size):
            return None

        def on_ack(self, now, rtt):
            heard["rtts"].append(rtt)

        def on_cnp(self, now):
            heard["cnps"] += 1

        def on_loss(self, now):
            heard["losses"] += 1

    links = [{"between": ["b", "switch"], "rate": "50G"}]
    async with open_lab(network={"ecn": {"kmin": 0, "kmax": 0}, "links": links}) as lab:
        (a,) = lab.add_nodes("a", congestion=Listener)
        (b,) = lab.add_nodes("b", congestion="dcqcn")
        lab.start(b, transfer.main, listen=True)
        await transfer.main(a, connect="b", size=4096)
        # Four links' latency, and the frame's time on each of two.
        assert heard == {"rtts": [pytest.approx(4000 + 336 + 671, abs=30)], "cnps": 0, "losses": 0}
        lab.fault("drop rc.write nth=40")
        await transfer.main(a, connect="b", size=1 << 18)
        assert heard["losses"] == 1 and heard["cnps"] == b.env.counters["tx_cnps"] > 0


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ("pass", "1 / 0", "line 9: Control.on_ack raised ZeroDivisionError"),
        ("pass", "import json; json.loads('')", "line 9: Control.on_ack raised JSONDecodeError"),
        ("* share", "* shares", "line 3: Control.__init__ raised NameError"),
        ("return self.rate", "return self.rat", "line 6: Control.on_send raised AttributeError"),
        ("return self.rate", "return 0", "line 5: Control.on_send returned 0"),
        ("return self.rate", "return float('nan')", "line 5: Control.on_send returned nan"),
        ("return self.rate", "return '1G'", "line 5: Control.on_send returned '1G'"),
        (
            "def on_ack(self, now, rtt):",
            "ack_interval = property(lambda self: 1 // 0)\n        def on_ack(self, now, rtt):",
            "line 8: Control.ack_interval raised ZeroDivisionError",
        ),
        (
            "def on_send(self, now, size):\n            return self.rate",
            "@__import__('functools').cache\n        def on_send(self, now, size): return 0",
            "line 5: Control.on_send returned 0",
        ),
    ],
)
def test_an_error_names_its_file_and_line(tmp_path, old, new, error):
    path = write(tmp_path / "mine.py", FIXED.replace(old, new))
    result = run(incast(congestion="mine.py:Control"), base=tmp_path).result
    assert f"{path}, {error}" in result.bad_input and result.exit_status == 2


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ("on_ack", "on_akc", "unknown method of Control 'on_akc'"),
        ("now, rtt", "rtt", "must be declared as `def on_ack(self, now, rtt)`"),
        ("on_send", "send", "must be a class with the method on_send"),
        ("share=0.5", "share", "cannot call Control(line_rate)"),
        ("Control", "Controller", "unknown class of"),
        ("pass", "pass)", "cannot load"),
    ],
)
def test_a_class_that_cannot_work_is_refused_before_the_run(tmp_path, old, new, error):
    write(tmp_path / "mine.py", FIXED.replace(old, new))
    with pytest.raises(InputError, match=re.escape(error)):
        build_scenario("test", incast(congestion="mine.py"), tmp_path)
