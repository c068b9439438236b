"""Stock programs under `rdmalab exec`, against the same programs on Linux's rxe."""

import re

import pytest

from tests.support.commands import PROGRAMS, commands, compiled, stock, succeeding
from tests.support.error_paths import DEPARTURES, differences

LINUX, US = "10.77.0.2", "10.77.0.1"


def finished(node):
    status, output = node.finish()
    assert status == 0, output
    return output


def test_our_rping_client(linux):
    port = linux.port()
    line = stock(f"rping -a {LINUX} -p {port} -C 5 -S 5000 -V -v")
    server = linux.serves(f"{line} -s", port)
    assert "rdma-ping-4" in finished(linux.exec("--address", US, "--", *line.split(), "-c"))
    assert "rdma-ping-4" in finished(server)


def test_our_rping_server(linux):
    line = stock(f"rping -a {US} -p {linux.port()} -C 5 -S 5000 -V -v")
    server = linux.exec("--address", US, "--", *line.split(), "-s").wait_for("listening")
    assert "rdma-ping-4" in finished(linux.guest(f"{line} -c"))
    assert "rdma-ping-4" in finished(server)


@pytest.mark.parametrize("role", ["client", "server"])
def test_write_bw(linux, role):
    port = linux.port()
    line = stock(f"ib_write_bw -d rxe0 -x 1 -F -n 50 -s 16384 -t 4 -p {port}")
    if role == "client":
        server = linux.serves(line, port, tcp=True)
        client = ours = linux.exec("--address", US, "--", *line.split(), LINUX)
    else:
        server = ours = linux.exec("--address", US, "--", *line.split()).wait_for("listening")
        client = linux.guest(f"{line} {US}")
    assert re.search(r"^ 16384 +50 ", finished(client), re.MULTILINE)
    finished(server)
    counters = ours.saved_result()["nodes"]["node"]["counters"]
    assert counters["tx_bytes" if role == "client" else "rx_bytes"] > 50 * 16384


def test_the_error_paths_are_those_of_linux(linux):
    program = compiled("error_paths")
    linux.put(program)
    on_linux = finished(linux.guest(f"/tmp/error_paths {LINUX}"))
    assert on_linux == (PROGRAMS / "error_paths.rxe.txt").read_text()
    document = commands(node=f"{program} {{node}}") | {"settings": {"adapter": {"strict": False}}}
    ours = succeeding(document, "processes").trace.output("node")
    assert differences(ours, on_linux) == DEPARTURES
