"""What holds for every bundled scenario, and for pcaps/, which is made from them."""

import runpy
import subprocess
from functools import cache

import pytest

from nodes.lab.results.recording import TRACE
from nodes.lab.scenario.expectations import COMMON_EVENTS, COUNTERS
from nodes.lab.scenario.files import bundled_scenarios, read_document
from nodes.lab.scenario.model import load_scenario
from nodes.lab.scenario.run import run_scenario
from tests.support.commands import bundled, commands_of, stock
from tests.support.tools import ROOT, need, tshark

DOCUMENTS = {name: read_document(bundled_scenarios()[name]) for name in bundled(False)}
CAPTURED = [name for name, document in DOCUMENTS.items() if document.get("capture", True)]
SCRIPT = runpy.run_path(str(ROOT / "scripts" / "make-pcaps"))

virtually = cache(SCRIPT["run_virtually"])
shares_runs = pytest.mark.xdist_group("bundled")


@shares_runs
@pytest.mark.parametrize("name", DOCUMENTS)
def test_passes_in_virtual_time_and_leaks_nothing(name):
    result = virtually(name).result
    assert result.problems == []
    assert result.expectations and DOCUMENTS[name]["description"]
    assert {node: report.leaks for node, report in result.nodes.items() if report.leaks} == {}


@shares_runs
@pytest.mark.parametrize("name", DOCUMENTS)
def test_its_events_and_counters_can_be_expected(name):
    scenario, (result, trace) = load_scenario(name), virtually(name)
    declared = (event for node in scenario.nodes.values() for event in node.load().events or ())
    known = {*COMMON_EVENTS, *scenario.fabric.events, *declared}
    assert {event["event"] for event in trace.events()} - known == set()
    for report in result.nodes.values():
        counted = {*report.counters, *(key for qp in report.qps for key in qp["counters"])}
        assert counted - set(COUNTERS) == set()


@pytest.mark.parametrize("name", [name for name in DOCUMENTS if DOCUMENTS[name].get("faults")])
def test_fails_its_expectations_without_its_faults(name):
    result = run_scenario(load_scenario(name, virtual=True, sets=["faults=[]"])).result
    assert result.faults == []
    assert not all(expectation.ok for expectation in result.expectations)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name == "rping" else pytest.mark.slow)
        for name in DOCUMENTS
        if not load_scenario(name).options.virtual
    ],
)
def test_has_the_same_outcome_as_processes(name):
    def outcomes(result):
        return {node: (r.outcome, r.cause, r.restarts) for node, r in result.nodes.items()}

    real = run_scenario(name).result
    assert not real.virtual
    assert real.problems == []
    assert outcomes(real) == outcomes(virtually(name).result)


@pytest.mark.parametrize("virtual", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", bundled(True))
def test_those_with_commands_pass(name, virtual, tmp_path):
    stock(commands_of(name)[0])
    scenario = load_scenario(name, virtual=virtual)
    assert run_scenario(scenario, tmp_path).result.problems == []
    if not virtual:
        assert tshark(tmp_path / TRACE, "frame.number", where=SCRIPT["notes"](name)[1])


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    """Files, each with the names of its interfaces. tshark is slow to start, so traces share one.

    TCP traces do not, since tshark would take the second for a retransmission of the first.
    """
    folder = tmp_path_factory.mktemp("bundled")
    for name in CAPTURED:
        with virtually(name).trace.recording.open_capture(TRACE) as capture:
            (folder / name).write_bytes(capture.read())
    alone = [name for name in CAPTURED if virtually(name).result.fabric == "iwarp"]
    together = [name for name in CAPTURED if name not in alone]
    command = [need("mergecap"), "-a", "-I", "none", "-w", "all.pcapng", *together]
    subprocess.run(command, cwd=folder, check=True, timeout=120)
    return {folder / "all.pcapng": together} | {folder / name: [name] for name in alone}


@shares_runs
def test_tshark_decodes_every_frame(merged):
    fields = "frame.interface_id", "frame.protocols", "_ws.malformed", "frame.comment"
    frames = [
        (names[int(interface)], *rest)
        for path, names in merged.items()
        for interface, *rest in tshark(path, *fields)
    ]
    assert len(frames) == sum(virtually(name).trace.count() for name in CAPTURED)
    wrong = {
        (name, protocols, malformed)
        for name, protocols, malformed, comment in frames
        if not {"infiniband", "tcp", "arp", "macc"} & set(protocols.split(":"))
        or (malformed and "corrupted" not in comment)
    }
    assert wrong == set()


@shares_runs
def test_each_filter_matches_a_frame_of_its_own_trace(merged):
    unmatched = set(CAPTURED)
    for path, names in merged.items():
        either = " || ".join(
            f"(frame.interface_id == {index} && ({SCRIPT['notes'](name)[1]}))"
            for index, name in enumerate(names)
        )
        frames = tshark(path, "frame.interface_id", where=either)
        unmatched -= {names[int(interface)] for (interface,) in frames}
    assert unmatched == set()


@shares_runs
def test_pcaps_is_fresh():
    kept = {path.name: path.read_bytes() for path in (ROOT / "pcaps").glob("*")}
    made = SCRIPT["contents"](virtually)
    stale = sorted(name for name in {*kept, *made} if kept.get(name) != made.get(name))
    assert stale == [], "run scripts/make-pcaps"
