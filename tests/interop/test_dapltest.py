"""Our dapltest against the stock one, over rxe and siw. `role` is our node's."""

import pytest

LINUX = {"roce": "10.77.0.2", "iwarp": "10.78.0.2"}
US = {"roce": "10.77.0.1", "iwarp": "10.78.0.1"}
OVERLAY = ("--underlay", US["roce"], "--peer", f"{LINUX['iwarp']}={LINUX['roce']}")
# siw misses an FPDU that follows its MPA Reply too closely, and the guest is slow.
OVERLAY += ("--set", "iwarp.foreign_pause=1s")
OPS = "client SR 300 2 server RW 5000 client RR 3000 server RR 100 client RW 64 server SR 9000"

pytestmark = pytest.mark.parametrize("fabric", ["roce", "iwarp"])


def ours(linux, fabric, port, *arguments, flags=()):
    where = ("--fabric", fabric, "--address", US[fabric], *(OVERLAY if fabric == "iwarp" else ()))
    return linux.node(*where, *flags, "dapltest", "--port", port, *arguments)


def result_of(node):
    result = node.result(70)
    assert result["ok"], result["problems"]
    assert result["nodes"]["node"]["leaks"] == []
    return result["nodes"]["node"]["result"]


def spaced_port(linux):
    """A server's data connections take the ports above its own."""
    return min(linux.port() for _ in range(8))


def test_our_client_runs_every_test_against_the_stock_server(linux, fabric):
    port = spaced_port(linux)
    server = linux.serves(f"dapltest -T S -D {fabric} -n {port}", port)

    def run(*arguments):
        return result_of(ours(linux, fabric, port, "--connect", LINUX[fabric], *arguments))

    transaction = run("--iterations", 5, "--endpoints", 2, "--verify", "--ops", OPS)
    assert transaction["operations"] == 5 * 2 * 9
    assert run("--test", "performance", "--iterations", 20, "--ops", "RR 2048")["bytes"] == 40960
    run("--test", "quit")
    status, output = server.finish()
    assert status == 0 and "rror" not in output, output


def test_our_server_runs_every_test_for_the_stock_client(linux, fabric):
    port = spaced_port(linux)
    # The stock performance client waits for the server to send first, and siw offers no RTR.
    lenient = ("--set", "iwarp.startup_rule=send")
    node = ours(linux, fabric, port, "--listen", flags=lenient).wait_for("started")

    def run(test, options=""):
        command = f"dapltest -T {test} -D {fabric} -s {US[fabric]} -n {port} {options}"
        status, output = linux.guest(command).finish()
        assert status == 0 and "rror" not in output, output
        return output

    assert "Total WQE" in run("T", f"-i 5 -w 2 -V -r {OPS}")
    assert "Total Time" in run("P", "-i 20 -p 4 RW 2048")
    run("Q")
    assert result_of(node) == {"tests": 2}
    assert len(node.logged("mpa-startup-rule")) == (fabric == "iwarp")
