"""What users may rely on. api.txt lists the public names, so that none changes unnoticed."""

import json
from pathlib import Path

import pytest

from nodes import api
from nodes.api import dapl, wsd
from nodes.lab import Workbench, load_scenario, open_lab, run_scenario, run_virtually
from tests.public.surface import INSTANCE_ATTRIBUTES, surface
from tests.support.dat import QUAL, sides
from wire.analysis import explain, read_packets

HERE = Path(__file__).parent
STORED = HERE / "format-1"


@pytest.mark.pure  # a compiled method may have no signature to inspect
def test_the_public_surface_is_the_listed_one():
    assert list(surface()) == (HERE / "api.txt").read_text().splitlines()


def test_live_objects_have_the_listed_attributes():
    found = []

    async def main():
        async with open_lab() as lab:
            server, client = sides(lab)
            lab.hook(client.node, lambda packet, crossing: found.append(crossing))
            psp = server.ia.psp_create(QUAL, server.crs)
            client.ep.connect(server.node, QUAL, 10)
            found.extend([lab, psp, await server.request(), server.ia, server.ep, server.crs])
            connection = await api.resolve(client.node, server.node, 1)
            found.extend([connection, connection.id, connection.qp, connection.qp.send_cq])
            found.extend([socket := wsd.Socket(client.node), client.node, client.pz.lmr_create(8)])
            with pytest.raises(api.CmError) as refused:
                await connection.connect()
            with pytest.raises(api.VerbsError) as invalid:
                client.node.create_cq(-1)
            with pytest.raises(dapl.DatError) as in_use:
                client.pz.free()
            with pytest.raises(wsd.WsaError) as unconnected:
                await socket.recv(1)
            qp = client.node.alloc_pd().create_qp(client.node.create_cq())
            qp.modify(api.QpState.INIT)
            qp.modify(api.QpState.ERR)
            qp.post_recv(api.RecvWR(1, []))
            with pytest.raises(api.CompletionError) as flushed:
                (await qp.recv_cq.wait()).check()
            found.extend(error.value for error in (refused, invalid, in_use, unconnected, flushed))

    run_virtually(main, seed=1)
    with Workbench() as bench:
        found.extend([bench, bench.start(bench.add_node("a"), "rping", listen=True)])
    live = {type(value).__name__: value for value in found}
    listed = [(kind, key) for kind, keys in INSTANCE_ATTRIBUTES.items() for key in keys.split()]
    assert [(kind, key) for kind, key in listed if not hasattr(live[kind], key)] == []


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
