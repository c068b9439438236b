"""DAPL's test suite: the server, and the transaction, performance, limit and quit tests.

It speaks the stock dapltest's protocol, so either end may be Linux's, on a little-endian host.
An operation is a send and receive (SR), an RDMA READ (RR) or an RDMA WRITE (RW), by default of
4,096 bytes. A transaction needs an SR each way. With a stock peer, the stock order applies.
On iWARP a WRITE's latency is the time until TCP has it. On RoCE and InfiniBand, Wireshark calls
the control messages malformed, as it does the stock program's.
"""

from typing import Annotated, Any, Literal, get_args

from msgspec import Meta

from nodes.api import Node, dapl
from nodes.base.errors import InputError
from nodes.programs import _dapl
from nodes.programs._common import Connect, Count, Listen, check_role
from nodes.programs.dapltest.client import run_client
from nodes.programs.dapltest.limit import Limit, find_limit
from nodes.programs.dapltest.protocol import VERIFY_OPS, Command, Order, Test, parse_ops
from nodes.programs.dapltest.server import Server

EVENTS = (*dapl.EVENTS, "dapltest-passed", "dapltest-failed")

_Positive = Annotated[int, Meta(ge=1, lt=1 << 32)]
_DEFAULT_OPS = {"transaction": "client SR server SR", "performance": "RW"}


def _command(
    test: str = "transaction",
    ops: list[str] | None = None,
    iterations: int = 1000,
    threads: int = 1,
    endpoints: int = 1,
    verify: bool = False,
    rsp: bool = False,
    pipeline: int = 16,
    order: str = "client-first",
    **others: object,
) -> Command:
    if test == "quit":
        return Command(test=Test.QUIT, order=Order.CLIENT_FIRST)
    if test == "performance" and (threads * endpoints > 1 or verify or rsp or order == "at-once"):
        raise InputError("threads, endpoints, verify, rsp and at-once are the transaction test's")
    command = Command(
        test=Test[test.upper()],
        ops=parse_ops(ops or [_DEFAULT_OPS[test]]) + (VERIFY_OPS if verify else ()),
        iterations=iterations,
        threads=threads,
        endpoints=endpoints,
        verify=verify,
        rsp=rsp,
        pipeline=pipeline,
        order=Order[order.upper().replace("-", "_")],
    )
    if fault := command.fault():
        raise InputError(fault)
    return command


def check(listen: bool = False, connect: str | None = None, **args: Any) -> None:
    if args.get("test") == "limit":
        if listen or connect is not None:
            raise InputError("the limit test runs alone; give neither listen nor connect")
        return
    check_role(listen, connect)
    if connect is not None:
        _command(**args)


async def main(
    node: Node,
    listen: Listen = False,
    connect: Connect = None,
    port: Annotated[
        int, Meta(ge=1, le=65000), "the server's port; data connections take those above it"
    ] = 62000,
    test: Annotated[
        Literal["transaction", "performance", "limit", "quit"], "the test to run"
    ] = "transaction",
    ops: Annotated[
        list[str] | None, "operations, each 'client|server SR|RR|RW [SIZE [SEGMENTS]]'"
    ] = None,
    iterations: Annotated[_Positive, "how often to repeat the operations"] = 1000,
    threads: Annotated[_Positive, "transaction: tasks that run side by side"] = 1,
    endpoints: Annotated[_Positive, "transaction: connections for each thread"] = 1,
    verify: Annotated[bool, "transaction: check every byte in every iteration"] = False,
    rsp: Annotated[bool, "transaction: the server uses reserved service points"] = False,
    pipeline: Annotated[int, Meta(ge=1, le=4096), "performance: operations in flight"] = 16,
    order: Annotated[
        Literal["client-first", "at-once", "server-first"], "who sends first on a data connection"
    ] = "client-first",
    limits: Annotated[list[Limit] | None, "limit: what to exhaust; by default everything"] = None,
    maximum: Annotated[_Positive, "limit: stop at this many"] = 1 << 20,
    clients: Annotated[Count, "tests that the server takes; 0 to go on until a quit test"] = 0,
    timeout: _dapl.Timeout = dapl.DAT_TIMEOUT_MAX,
    profile: _dapl.ProfileName = "kdapl-2005",
    connect_policy: _dapl.Policy = None,
    listener_removal: _dapl.Removal = None,
    lookup_retries: _dapl.Retries = None,
    cm_debug: _dapl.CmDebug = False,
) -> dict[str, float]:
    ia = _dapl.open_ia(node, profile, connect_policy, listener_removal, lookup_retries, cm_debug)
    with ia:
        figures: dict[str, float] = {}
        if test == "limit":
            for limit in limits or get_args(Limit):
                figures[limit] = find_limit(ia, limit, maximum)
                node.print(f"limit_{limit}: {figures[limit]}")
        elif connect is None:
            figures = await Server(ia, port).run(clients)
        else:
            command = _command(
                test, ops, iterations, threads, endpoints, verify, rsp, pipeline, order
            )
            figures = await run_client(ia, connect, port, timeout, command)
            node.print(f"{test} test passed{_summary(figures)}")
        ia.close(graceful=True)
    if not listen:
        node.record("dapltest-passed", test=test)
    return figures


def _summary(figures: dict[str, float]) -> str:
    if not figures:
        return ""
    seconds = figures["seconds"]
    text = f": {figures['operations']} operations, {figures['bytes']} bytes in {seconds:.6f}s"
    if seconds:
        text += f" ({figures['bytes'] / seconds / 1e6:.1f} MB/s)"
    if "latency_mean_us" in figures:
        text += f", mean latency {figures['latency_mean_us']:.1f}us"
    return text
