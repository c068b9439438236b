"""The iWARP fabric against Linux's SoftiWARP and Linux's TCP, as client and as server."""

import errno

import pytest

from tests.support.tools import tshark

US, LINUX = "10.78.0.1", "10.78.0.2"
NODE = ("--fabric", "iwarp", "--address", US, "--underlay", "10.77.0.1")
NODE += ("--peer", f"{LINUX}=10.77.0.2")
# An emulated guest on a busy machine can take far longer than a real host to ready its socket.
NODE += ("--set", "iwarp.foreign_pause=1s")


def we_serve(linux, *arguments):
    return linux.node(*NODE, *arguments).wait_for("started")


def succeeds(node, guest):
    result, (status, output) = node.result(), guest.finish()
    assert (result["ok"], status) == (True, 0), (result, output)
    assert not node.logged("terminate-sent") + node.logged("terminate-received")
    return result["nodes"]["node"]


def rping(linux, role, size, pings, *flags):
    port = linux.port()
    theirs = f"-p {port} -C {pings} -S {size} -V"
    ours = ("rping", "--port", str(port), "--count", str(pings), "--size", str(size))
    if role == "client":
        guest = linux.serves(f"rping -s -a {LINUX} {theirs}", port)
        node = linux.node(*NODE, *flags, *ours, "--connect", LINUX)
    else:
        node = we_serve(linux, *flags, *ours, "--listen")
        guest = linux.guest(f"rping -c -a {US} {theirs}")
    return node, succeeds(node, guest)


@pytest.mark.parametrize("role", ["client", "server"])
@pytest.mark.parametrize("size", [64, 60_000])
def test_rping(linux, role, size):
    node, _ = rping(linux, role, size, 5)
    (agreed,) = node.logged("mpa-negotiated")
    assert (agreed["crc"], agreed["rtr"]) == (True, "write" if role == "client" else None)
    opcodes = tshark(node.out / "trace.pcapng", "iwarp_rdma.opcode", where="iwarp_ddp")
    assert {int(code, 0) for (row,) in opcodes for code in row.split(",")} == {0, 1, 2, 3}


@pytest.mark.parametrize("role", ["client", "server"])
def test_rping_with_two_percent_of_segments_lost(linux, role):
    node, report = rping(linux, role, 60_000, 10, "--loss", "2%", "--seed", "1")
    assert {line["sender"] for line in node.logged("dropped")} == {"node", LINUX}
    assert report["counters"]["tcp_retransmits"]


@pytest.mark.parametrize(
    "settings",
    [["crc=off", "rtr=off"], ["rtr=read"], ["align=off", "max_ulpdu=3001"]],
    ids=["like-siw", "read-rtr", "split-fpdus"],
)
def test_rping_with_other_mpa_settings(linux, settings):
    rping(linux, "client", 20_000, 3, *(f"--set=iwarp.{setting}" for setting in settings))


def ucmatose(linux, role, *flags):
    port = linux.port()
    theirs = f"-p {port} -c 2 -C 5 -S 1000"
    ours = "ucmatose", f"--port={port}", "--connections=2", "--count=5", "--size=1000"
    if role == "client":
        guest = linux.serves(f"ucmatose -b {LINUX} {theirs}", port)
        node = linux.node(*NODE, *flags, *ours, "--connect", LINUX)
    else:
        node = we_serve(linux, *flags, *ours, "--listen")
        guest = linux.guest(f"ucmatose -s {US} {theirs}")
    succeeds(node, guest)
    return [line["action"] for line in node.logged("mpa-startup-rule")]


def test_our_rtr_lets_linuxs_ucmatose_server_send_first_within_the_rule(linux):
    assert ucmatose(linux, "client", "--set=iwarp.startup_rule=strict") == []


@pytest.mark.parametrize("setting", ["rtr=off", "mpa_revision=1"])
def test_without_rtr_linuxs_ucmatose_server_breaks_the_startup_rule(linux, setting):
    assert ucmatose(linux, "client", f"--set=iwarp.{setting}") == ["accepted"] * 2


def test_our_ucmatose_server_has_to_send_anyway_since_siw_asks_for_no_rtr(linux):
    assert ucmatose(linux, "server", "--set=iwarp.startup_rule=send") == ["sent"] * 2


def errors(linux, role, path):
    """Starts our end of an error path in `role`, and Linux's in the other."""
    port, program = linux.port(), linux.program("errors")
    ours = "errors", f"--path={path}", f"--port={port}"
    if role == "client":
        guest = linux.serves(f"{program} server {LINUX} {path} {port}", port)
        return linux.node(*NODE, *ours, "--connect", LINUX), guest
    return we_serve(linux, *ours, "--listen"), linux.guest(f"{program} client {US} {path} {port}")


def test_linux_rejects_us(linux):
    told = {"event": "REJECTED", "status": -errno.ECONNRESET, "private_data": "busy"}
    assert succeeds(*errors(linux, "client", "reject"))["result"] == told


def test_we_reject_linux(linux):
    node, guest = errors(linux, "server", "reject")
    assert "RDMA_CM_EVENT_REJECTED status -104, 4 private bytes" in guest.finish()[1]
    assert node.result()["ok"]


@pytest.mark.parametrize(
    ("path", "cause"), [("rnr", [1, 2, 2]), ("too-long", [1, 2, 5]), ("bad-rkey", [1, 1, 0])]
)
def test_linuxs_mistakes_get_a_terminate_and_change_no_memory(linux, path, cause):
    node, guest = errors(linux, "server", path)
    assert not node.result()["nodes"]["node"]["result"]["changed"]
    assert [line["cause"] for line in node.logged("terminate-sent")] == [cause]
    guest.finish()


def test_no_listener_here(linux):
    we_serve(linux, "rping", "--listen", "--port", str(linux.port()))
    status, output = linux.guest(f"ucmatose -s {US} -p {linux.port()}").finish()
    assert status != 0
    assert "Connection refused" in output


def test_no_listener_in_linux(linux):
    node = linux.node(*NODE, "rping", "--connect", LINUX, "--port", str(linux.port()))
    assert not node.result()["ok"]
    assert [line["status"] for line in node.logged("REJECTED")] == [-errno.ECONNREFUSED]


def test_siw_rejects_a_request_for_markers(linux):
    port = linux.port()
    linux.serves(f"timeout 20 rping -s -a {LINUX} -p {port}", port)
    ours = "rping", "--connect", LINUX, "--port", str(port)
    node = linux.node(*NODE, "--set=iwarp.markers=on", *ours)
    assert not node.result()["ok"]
    assert [line["status"] for line in node.logged("REJECTED")] == [-errno.ECONNRESET]
