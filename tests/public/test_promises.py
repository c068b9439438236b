"""What users may rely on. A line may join api.txt, but once released none may leave or change."""

import json
from pathlib import Path

from nodes.lab import load_scenario, run_scenario
from tests.public.surface import surface
from wire.analysis import explain, read_packets

HERE = Path(__file__).parent
STORED = HERE / "format-1"


def test_the_public_surface_is_the_listed_one():
    assert list(surface()) == (HERE / "api.txt").read_text().splitlines()


def shape(value, path=""):
    """Every key's path with its value's type."""
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in shape(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {found for item in value for found in shape(item, f"{path}[]")}
    return {(path, type(value).__name__)}


def shapes(folder):
    events = map(json.loads, (folder / "events.jsonl").read_text().splitlines())
    found = shape(json.loads((folder / "result.json").read_text()), "result")
    return found.union(*(shape(event, f"{event['layer']}/{event['event']}") for event in events))


def test_a_stored_scenario_still_passes_and_its_files_lose_no_field(tmp_path):
    result, _ = run_scenario(load_scenario(STORED / "scenario.toml"), tmp_path)
    assert result.ok, result.problems
    assert len(shapes(STORED)) > 100
    assert shapes(STORED) - shapes(tmp_path) == set()


def test_a_stored_capture_still_opens_whole():
    fates = [packet.comment.partition(":")[0] for packet in read_packets(STORED / "trace.pcapng")]
    assert [fate for fate in fates if fate] == ["dropped", "delayed", "corrupted"]
    assert {"cm-retransmit", "bad-icrc"} <= set(explain(STORED / "trace.pcapng").codes)
