"""Users' own programs: their arguments, results, failures, leaks and stalls."""

import pytest

from nodes.base.errors import InputError
from nodes.base.timers import SECOND
from tests.support.runs import passing, run, write

PROGRAMS = """
    import enum, sys, trio
    from nodes import api
    from neighbour import GREETING

    class Mode(enum.Enum):
        QUIET = 1
        LOUD = 2

    calls = []

    async def server(node):
        with api.listen(node, 7000) as listener:
            node.serving()
            while True:
                async with await listener.accept() as connection:
                    async for message in connection:
                        await connection.send(message)

    async def client(node, peer: str, size: api.Size = 16, mode: Mode = Mode.QUIET):
        calls.append(node.name)
        async with await api.connect(node, peer, 7000) as connection:
            await connection.send(GREETING.ljust(size))
            node.record("answered", size=len(await connection.recv()))
        return {"loud": mode is Mode.LOUD, "calls": calls}

    async def waits(node):
        node.alloc_pd()
        await trio.sleep(0.25)
        node.print("waiting")
        with node.create_cq() as cq:
            await cq.wait()

    async def ticks(node):
        while True:
            await trio.sleep(1)

    async def raises(node):
        async with trio.open_nursery():
            raise KeyError("oops")

    async def exits(node, status: int):
        sys.exit(status)

    def plain(node):
        pass

    async def late_receiver(node, after: float):
        with api.listen(node, 7000) as listener:
            async with await listener.accept(receives=0) as connection:
                await trio.sleep(after)
                connection.post_receives(1, 64)
                await trio.sleep(60)
"""


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "mine.py", PROGRAMS)
    write(tmp_path / "neighbour.py", "GREETING = b'a greeting of some length'")
    return tmp_path


def alone(function, **args):
    return {"nodes": {"a": {"program": f"mine.py:{function}", "args": args}}}


@pytest.mark.parametrize("clock", ["virtual", "processes"])
def test_clients_start_after_their_server_and_share_no_globals(folder, clock):
    args = {"peer": "hub", "size": "1k", "mode": "loud"}
    document = {
        "nodes": {
            "c": {"program": "mine.py:client", "args": args, "copies": 2},
            "hub": {"program": "mine.py:server"},
        },
        "expect": [{"event": "answered", "where": {"size": 1024}, "count": 2}],
    }
    nodes = passing(document, clock, base=folder).result.nodes
    assert [nodes[name].result for name in ("c1", "c2")] == [
        {"loud": True, "calls": ["c1"]},
        {"loud": True, "calls": ["c2"]},
    ]
    assert (nodes["hub"].outcome, nodes["hub"].leaks) == ("ok", [])


@pytest.mark.parametrize("clock", ["virtual", "processes"])
def test_a_stall_says_who_waits_for_what_and_what_leaked(folder, clock):
    result = run(alone("waits"), clock, base=folder).result
    assert result.problems[0].startswith("the run stalled")
    assert result.problems[1:] == ["a: mine.py:31 in waits waits for a completion on CQ 1"]
    assert len(result.nodes["a"].leaks) == 1
    assert result.duration_ns == SECOND // 4 or clock != "virtual"


@pytest.mark.parametrize(("after", "blamed"), [(60, True), (2, False)])
def test_a_run_that_ends_amid_rnr_retries_says_so(folder, after, blamed):
    hub = {"program": "mine.py:late_receiver", "args": {"after": after}}
    nodes = {"hub": hub, "c": {"program": "mine.py:client", "args": {"peer": "hub"}}}
    result = run({"nodes": nodes, "time_limit": "9s"}, base=folder).result
    blame = "; QP 0x11 of c keeps retrying, as its peer posts no receive"
    assert result.problems[0] == "the run reached its time_limit of 9s" + blame * blamed
    assert result.nodes["c"].qp_counters["rnr_naks_received"] > 2


def test_a_stall_may_be_expected(folder):
    done = passing(alone("waits") | {"expect": [{"node": "a", "outcome": "stalled"}]}, base=folder)
    assert done.result.nodes["a"].waits


@pytest.mark.parametrize("clock", ["virtual", "udp"])
def test_the_time_limit_ends_a_program_that_never_would(folder, clock):
    result = run(alone("ticks") | {"time_limit": "100ms"}, clock, base=folder).result
    assert result.problems[0] == "the run reached its time_limit of 100ms"


@pytest.mark.parametrize(
    ("document", "outcome", "error"),
    [
        (alone("raises"), "failed", "KeyError: 'oops'"),
        (alone("exits", status=3), "failed", "SystemExit: 3"),
        (alone("exits", status=0), "ok", ""),
    ],
)
def test_how_a_program_ends(folder, document, outcome, error):
    report = run(document, base=folder).result.nodes["a"]
    assert (report.outcome, report.error) == (outcome, error)
    assert ("mine.py" in report.traceback) == bool(error)


@pytest.mark.parametrize(
    ("document", "says"),
    [
        (alone("plain"), "must be declared as `async def plain"),
        (alone("clinet"), "did you mean 'client'"),
        (alone("client"), "nodes.a.args: 'peer' is missing"),
        (alone("client", peer="a", mode="lout"), "did you mean 'LOUD'"),
    ],
)
def test_a_wrong_call_is_refused(folder, document, says):
    with pytest.raises(InputError, match=says):
        run(document, base=folder)


def test_a_file_that_does_not_load_is_named_with_the_line(folder):
    write(folder / "mine.py", "import trio\nimport no_such_module\n")
    with pytest.raises(InputError, match=r"mine\.py, line 2: ModuleNotFoundError"):
        run(alone("main"), base=folder)
