import pytest

from nodes.lab.scenario.model import load_scenario
from nodes.lab.scenario.run import run_scenario
from nodes.programs.peer import pattern
from tests.nodes.programs.running import pair, results, run_nodes
from tests.support.tools import tshark


def test_the_chosen_numbers_are_those_on_the_wire(tmp_path):
    run_scenario(load_scenario("peer", virtual=True), tmp_path)
    fields = [f"infiniband.{name}" for name in ("bth.destqp", "bth.psn", "reth.r_key", "reth.va")]
    writes = tshark(tmp_path / "trace.pcapng", *fields, where="infiniband.reth")
    assert [tuple(int(value, 0) for value in write) for write in writes] == [
        (0x200, psn, 0xCAFE, 0x80000000 + 2048 * n)
        for n, psn in enumerate((0xFFFFFD, 0xFFFFFF, 1, 3))
    ]


@pytest.mark.parametrize("uc", [False, True])
@pytest.mark.parametrize("op", ["send", "write"])
def test_a_file_reaches_the_dump_of_a_server_that_is_stopped(tmp_path, op, uc):
    source, dump = tmp_path / "source", tmp_path / "dump"
    source.write_bytes(data := bytes(range(256)) * 15)
    client = {"op": op, "count": 4, "load": str(source), "imm": 0xABC}
    run = run_nodes(pair("peer", {"dump": str(dump)}, client, size=1024, uc=uc))
    results(run)
    assert dump.read_bytes() == data + bytes(256)
    lines = [event["text"] for event in run.trace.events("output", "server")]
    assert lines.count("1024 bytes came with immediate data 0xabc") == 4


def test_a_smaller_peer_sets_the_mtu_and_where_its_pieces_wrap(tmp_path):
    server = {"length": 1024, "mtu": 256, "dump": str(tmp_path / "dump")}
    client = {"op": "write", "count": 4, "size": 512, "remote_length": 1024, "remote_mtu": 256}
    run = run_nodes(pair("peer", server, client))
    results(run)
    assert (tmp_path / "dump").read_bytes() == pattern(2048)[1024:]
    assert run.trace.count("rc.write") == 8


def test_an_operation_is_by_default_as_large_as_the_smaller_region():
    server = {"length": 100, "fill": "pattern"}
    run = run_nodes(pair("peer", server, {"op": "read", "remote_length": 100}))
    assert results(run)[1]["changed"] == 100


def test_verify_does_not_hide_the_error_that_ended_a_server():
    run = run_nodes(pair("peer", {"verify": True, "size": 8}, {"op": "send"}))
    assert run.result.nodes["server"].cause == {"event": "completion", "status": 1}


def test_a_read_fetches_the_servers_memory(tmp_path):
    client = {"op": "read", "verify": True, "dump": str(tmp_path / "dump")}
    assert results(run_nodes(pair("peer", {"fill": "pattern"}, client)))[1]["changed"] == 4096
    assert (tmp_path / "dump").read_bytes() == pattern(4096)


def test_a_server_takes_more_messages_than_it_first_posted():
    run = run_nodes(pair("peer", {"verify": True}, {"op": "send", "count": 300}, size=16))
    results(run)
    assert run.trace.count("rc.nak") == 0


@pytest.mark.parametrize(
    ("server", "client", "victim"),
    [
        ({"verify": True}, {"op": "write", "size": 100}, "server"),
        ({}, {"op": "read", "verify": True}, "client"),
    ],
)
def test_verify_names_the_first_wrong_byte(server, client, victim):
    error = run_nodes(pair("peer", server, client)).result.nodes[victim].error
    assert f"byte {client.get('size', 0)} is 0x00" in error


def test_memory_is_dumped_after_a_failure_too(tmp_path):
    client = {"op": "write", "remote_rkey": 7, "dump": str(tmp_path / "dump")}
    run = run_nodes(pair("peer", client=client))
    assert run.result.nodes["client"].cause == {"event": "completion", "status": 10}
    assert (tmp_path / "dump").read_bytes() == pattern(4096)


@pytest.mark.parametrize(
    ("key", "name", "complaint"),
    [
        ("load", "absent", "cannot read"),
        ("load", "long", "exceeds the region's length"),
        ("dump", "absent/dump", "cannot write"),
    ],
)
def test_a_bad_file_is_bad_input_and_nothing_is_sent(tmp_path, key, name, complaint):
    (tmp_path / "long").write_bytes(bytes(4097))
    run = run_nodes(pair("peer", client={"op": "write", key: str(tmp_path / name)}))
    assert (run.result.exit_status, run.trace.count()) == (2, 0)
    assert complaint in run.result.problems[0]
