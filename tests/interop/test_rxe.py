"""RoCEv2 against Linux's Soft-RoCE and rdma-core's programs. `role` is our node's."""

import re

import pytest

from tests.support.tools import tshark

IPV4 = "10.77.0.1", "10.77.0.2"
IPV6 = "fd77::1", "fd77::2"
US, LINUX = IPV4
both_roles = pytest.mark.parametrize("role", ["client", "server"])


def meet(linux, role, ours, server, client, *, addresses=IPV4, tcp=False):
    """Runs our program against Linux's `server` or `client`. Gives our node and their output."""
    us, them = addresses
    port = linux.port()
    ours = ("--address", us, *ours, "--port", port)
    if role == "client":
        guest = linux.serves(server.format(ip=them, port=port), port, tcp)
        node = linux.node(*ours, "--connect", them)
    else:
        node = linux.node(*ours, "--listen").wait_for("output" if tcp else "started")
        guest = linux.guest(client.format(ip=us, port=port))
    return node, *finish(node, guest)


def finish(node, guest):
    result = node.result()
    assert result["ok"], result["problems"]
    status, output = guest.finish()
    assert status == 0, output
    report = result["nodes"]["node"]
    assert report["leaks"] == []
    assert "drop_bad_icrc" not in report["counters"]
    return report["result"], output


def rping(linux, role, size, pings, *flags, addresses=IPV4):
    """Each client compares what comes back, and our server checks each ping's text too."""
    theirs = f"-a {{ip}} -p {{port}} -C {pings} -S {size} -V"
    ours = (*flags, "rping", "--count", pings, "--size", size)
    node, result, _ = meet(
        linux, role, ours, f"rping -s {theirs}", f"rping -c {theirs}", addresses=addresses
    )
    assert result == {"pings": pings}
    return node


@both_roles
@pytest.mark.parametrize("size", [64, 60_000])
def test_rping(linux, role, size):
    node = rping(linux, role, size, 3)
    lengths = tshark(node.out / "trace.pcapng", "infiniband.reth.dmalen", where="infiniband.reth")
    assert lengths.count((str(size),)) >= 6  # a READ and a WRITE for each ping


@both_roles
def test_rping_over_ipv6(linux, role):
    linux.host("ip", "address", "replace", f"{IPV6[0]}/64", "dev", "br0", "nodad")
    linux.output(f"/opt/bin/ip address replace {IPV6[1]}/64 dev eth0 nodad")
    linux.output("ibv_devinfo -v -d rxe0 | grep -i fd77")
    rping(linux, role, 10_000, 3, addresses=IPV6)


@both_roles
@pytest.mark.parametrize("message", ["req", "rep", "rtu", "dreq", "drep"])
def test_rping_with_a_cm_message_lost_once(linux, role, message):
    quick = ("--set", "cm.response_timeout=18")
    sender = "node" if (role == "server") == message.endswith("rep") else LINUX
    node = rping(linux, role, 64, 3, *quick, "--fault", f"drop cm.{message} from={sender} nth=1")
    assert [event["packet"] for event in node.logged("dropped")] == [f"cm.{message}"]
    assert len(node.logged("ESTABLISHED")) == 1
    assert [event["status"] for event in node.logged("DISCONNECTED")] == [0]


@both_roles
def test_rping_with_two_percent_lost_each_way(linux, role):
    # Some 700 packets go each way, so one run in a million loses none in one direction.
    node = rping(linux, role, 60_000, 40, "--loss", "2%", "--set", "cm.ack_timeout=16")
    assert {event["sender"] for event in node.logged("dropped")} == {"node", LINUX}


@both_roles
def test_ucmatose(linux, role):
    theirs = "-p {port} -c 3 -C 20 -S 5000"
    ours = ("ucmatose", "--connections", 3, "--count", 20, "--size", 5000)
    _, result, output = meet(
        linux, role, ours, f"ucmatose -b {{ip}} {theirs}", f"ucmatose -s {{ip}} {theirs}"
    )
    assert result == {"connections": 3, "messages": 60}
    assert "data transfers complete" in output


def test_udaddy_as_client(linux):
    guest = linux.serves(f"udaddy -b {LINUX} -c 2", 7174)  # its port is fixed
    node = linux.node(
        "--address", US, "udaddy", "--connect", LINUX, "--connections", 2, "--timeout", 5
    )
    result, output = finish(node, guest)
    assert result == {"connections": 2, "messages": 20}
    assert "data transfers complete" in output


def test_udaddy_as_server(linux):
    node = linux.node("--address", US, "udaddy", "--listen", "--connections", 2).wait_for("started")
    result, output = finish(node, linux.guest(f"udaddy -s {US} -c 2"))
    assert result == {"connections": 2, "messages": 20}
    assert "data transfers complete" in output


@both_roles
def test_rc_pingpong(linux, role):
    theirs = "ibv_rc_pingpong -d rxe0 -g 1 -e -c -n 50 -s 10000 -p {port}"
    ours = ("rc-pingpong", "--count", 50, "--size", 10_000, "--timeout", 18)
    _, result, output = meet(linux, role, ours, theirs, f"{theirs} {{ip}}", tcp=True)
    assert result == {"exchanges": 50}
    assert "50 iters" in output
    assert "invalid data" not in output


def error_path(linux, role, path):
    theirs = f"{linux.program('errors')} %s {{ip}} {path} {{port}}"
    faults = ("--fault", "drop rc.send") if path == "no-ack" else ()
    ours = (*faults, "errors", "--path", path)
    return meet(linux, role, ours, theirs % "server", theirs % "client")


def statuses(output, queue):
    return [int(status) for status in re.findall(rf"{queue} wr \d+: status (\d+)", output)]


def sends(node):
    return len(tshark(node.out / "trace.pcapng", "frame.number", where="infiniband.bth.opcode==4"))


def test_linux_rejects_us(linux):
    node, result, _ = error_path(linux, "client", "reject")
    assert result == {"event": "REJECTED", "status": 28, "private_data": "busy"}
    assert node.logged("REJECTED")[0]["private_bytes"] == 148


def test_we_reject_linux(linux):
    _, _, output = error_path(linux, "server", "reject")
    assert "RDMA_CM_EVENT_REJECTED status 28, 148 private bytes" in output


def test_no_listener_in_linux(linux):
    node = linux.node("--address", US, "rping", "--connect", LINUX, "--port", linux.port())
    assert node.result()["nodes"]["node"]["cause"] == {"event": "REJECTED", "status": 8}


def test_no_listener_here(linux):
    linux.node("--address", US, "rping", "--listen").wait_for("started")
    _, output = linux.guest(f"rping -c -a {US} -p {linux.port()} -C 1").finish()
    assert "RDMA_CM_EVENT_REJECTED, error 8" in output


@pytest.mark.parametrize(
    ("path", "status", "tries", "received"),
    [
        ("rnr", 13, 3, []),
        ("no-ack", 12, 4, []),
        ("bad-rkey", 10, 0, [5, 5]),
        ("too-long", 11, 1, [2, 5]),  # rxe answers with NAK 3, where InfiniBand has NAK 1
    ],
)
def test_our_request_fails(linux, path, status, tries, received):
    node, result, output = error_path(linux, "client", path)
    assert (result["send"], statuses(output, "recv")) == ([status], received)
    assert sends(node) == tries


@pytest.mark.parametrize(
    ("path", "status", "tries", "received"),
    [
        ("rnr", 13, 3, []),
        ("no-ack", 12, 4, [5, 5]),  # flushed by the disconnect
        ("bad-rkey", 10, 0, [5, 5]),
        ("too-long", 9, 1, [1, 5]),
    ],
)
def test_linuxs_request_fails(linux, path, status, tries, received):
    node, result, output = error_path(linux, "server", path)
    assert (statuses(output, "send"), result) == ([status], {"recv": received, "changed": 0})
    assert sends(node) == tries


@both_roles
def test_peer_and_an_atomic_whose_answer_is_lost(linux, role, tmp_path):
    """The addition is sent again, and must not be done again."""
    log, mode = f"/tmp/counter{linux.port()}", "serve" if role == "client" else "add"
    guest = linux.guest(f"{linux.program('counter')} {mode} {US} 5 >{log}")
    qpn, rkey, va = linux.output(f"grep 0x {log}").split()
    ours = ("--address", US, "--fault", "drop rc.atomic-ack nth=2", "peer", "--remote", LINUX)
    ours += ("--qpn", 0x100, "--remote-qpn", qpn, "--length", 8, "--dump", "node.bin")
    dump = tmp_path / "node.bin"
    dump.touch()
    dump.chmod(0o666)
    if role == "client":
        adds = ("--op", "fetch-add", "--count", 5, "--timeout", 17)
        node = linux.node(*ours, *adds, "--remote-rkey", rkey, "--remote-va", va)
    else:
        node = linux.node(*ours)
        guest.process.wait(60)
        node.process.terminate()
    finish(node, guest)
    ours_then, theirs_then = (4, "5") if role == "client" else (5, "0 1 2 3 4")
    assert int.from_bytes(dump.read_bytes(), "little") == ours_then
    assert linux.output(f"grep -v 0x {log}").split() == theirs_then.split()
