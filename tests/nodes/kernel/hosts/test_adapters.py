"""Several adapters on a host, their GID tables, and what monitoring tools read of them."""

import re
from ipaddress import ip_address

import pytest
from scapy.contrib.roce import BTH
from scapy.layers.inet6 import IPv6
from scapy.utils import rdpcap

from nodes import api
from nodes.base.errors import InputError
from tests.support.commands import cluster, commands, stock, succeeding
from tests.support.runs import run
from tests.support.tools import need, tshark

both_clocks = pytest.mark.parametrize(
    "clock", ["virtual", pytest.param("processes", marks=pytest.mark.slow)]
)
GIDS = {"gids": ["link-local", "ipv6", "empty", "ipv4"]}


def pingpong(options, client="", program="ibv_rc_pingpong", **keys):
    line = stock(f"{program} -n 3 {options}")
    return commands(server=line, client=f"{line} {client} {{server}}") | keys


def packets(done):
    return {name: node.counters.get("tx_packets", 0) for name, node in done.result.nodes.items()}


@both_clocks
def test_a_second_adapter_has_its_own_traffic_capture_and_faults(clock, tmp_path):
    faults = ["drop rc.send from=client/2 nth=1"]
    done = succeeding(pingpong("-g 0 -d rxe1", adapters=2, faults=faults), clock, out=tmp_path)
    sent = packets(done)
    assert (sent["server"], sent["client"]) == (0, 0)
    assert len(tshark(tmp_path / "client.2.pcapng", "ip.src")) >= sent["client/2"] > 0
    assert tshark(tmp_path / "client.pcapng", "ip.src") == []


@pytest.mark.parametrize("fabric", ["roce", "ib", "iwarp"])
@pytest.mark.parametrize("listening", ["0.0.0.0", "{server/2}"])
def test_rdma_cm_takes_the_adapter_that_an_address_names(listening, fabric):
    server, client = stock(f"rping -s -C 2 -a {listening}"), "rping -c -C 2 -V -a {server/2}"
    done = succeeding(commands(server=server, client=client) | {"adapters": 2, "fabric": fabric})
    used = {name for name, node in done.result.nodes.items() if node.completions}
    assert used == {"server/2", "client/2"}


@both_clocks
def test_tcp_to_any_address_of_a_host_finds_its_listener(clock):
    line = stock("ibv_rc_pingpong -g 0 -n 1")
    succeeding(commands(server=line, client=f"{line} {{server/2}}") | {"adapters": 2}, clock)


async def test_a_python_program_uses_an_adapter_as_it_does_a_node(rdma_lab, nursery):
    server, client = rdma_lab.add_nodes("server", "client", adapters=2)
    listener = api.listen(server.adapters[1], 7000)
    nursery.start_soon(listener.accept)
    await api.connect(client.adapters[1], "server/2", 7000)
    assert client.peers == ["server"]
    assert len(list(rdma_lab.trace.packets("cm.req", "client/2", "server/2"))) == 1
    rdma_lab.kill("server")
    assert [one.port.powered for one in server.adapters] == [False, False]
    assert (await rdma_lab.restart("server")).adapters[1].port.powered


@both_clocks
@pytest.mark.parametrize("program", ["ibv_rc_pingpong", "ibv_ud_pingpong"])
@pytest.mark.parametrize(("index", "prefix"), [(0, "fe80::"), (1, "fd00::")])
def test_ipv6_gids_are_on_the_wire(index, prefix, program, clock, tmp_path):
    document = pingpong(f"-g {index}", program=program, adapter=GIDS)
    done = succeeding(document, clock, out=tmp_path)
    gids = set(re.findall(r"GID (\S+)", done.trace.output("client")))
    assert [gid[:6] for gid in gids] == [prefix] * 2
    for capture in ("trace", "server"):
        frames = tshark(tmp_path / f"{capture}.pcapng", "ipv6.src", "ipv6.dst", where="infiniband")
        assert {frozenset(frame) for frame in frames} == {frozenset(gids)}
    assert list(done.trace.packets("*", "client", "server"))


def test_the_icrc_of_an_ipv6_packet_is_the_one_that_scapy_computes(tmp_path):
    succeeding(pingpong("-g 1", adapter=GIDS), out=tmp_path)
    for frame in rdpcap(str(tmp_path / "trace.pcapng")):
        datagram = bytes(frame[IPv6].payload.payload)
        rebuilt = frame[IPv6].copy()
        rebuilt.payload.remove_payload()
        rebuilt /= BTH(datagram)
        rebuilt[BTH].icrc = None
        assert bytes(rebuilt)[-4:] == datagram[-4:]


@pytest.mark.parametrize(
    ("index", "errno", "why"),
    [(3, "EINVAL", "the IP versions differ"), (2, "ENODATA", "no GID of index 2; it has 0, 1, 3")],
)
def test_a_wrong_gid_index_is_refused_with_its_cause(index, errno, why):
    document = pingpong("-g 1", adapter=GIDS)
    document["nodes"]["server"]["command"] += f" -g {index}"
    (refusal,) = run(document).trace.events("refused", "server")
    assert (refusal["errno"], why in refusal["why"]) == (errno, True)


def test_rdma_cm_finds_its_own_entry():
    lines = {"server": stock("rping -s -C 1"), "client": "rping -c -C 1 -a {server}"}
    succeeding(commands(**lines) | {"adapter": GIDS})


@both_clocks
def test_a_rule_changes_the_table_and_raises_the_event(clock):
    stock("ibv_asyncwatch")
    script = "timeout 1 ibv_asyncwatch; ibv_devinfo -v | grep 'GID\\['"
    rule = "change-gids node1 gids=empty,link-local at=700ms"
    output = succeeding(cluster(script, hosts=1, faults=[rule]), clock).trace.output("node1")
    assert "event_type IBV_EVENT_GID_CHANGE (18), port 1" in output
    ((index, gid),) = re.findall(r"GID\[ *(\d+)\]:\s+([^,]+)", output)
    assert (index, ip_address(gid).is_link_local) == ("1", True)


@pytest.mark.parametrize(("table", "survives"), [("empty,ipv4,ipv6", True), ("ipv4", False)])
def test_a_connection_lasts_as_long_as_its_address_is_in_the_table(table, survives):
    rule = f"change-gids server gids={table} on=rc.send nth=2"
    done = run(pingpong("-g 1", adapter=GIDS, faults=[rule]))
    assert done.result.ok == survives
    assert bool(done.result.nodes["server"].counters.get("drop_no_gid")) != survives
    assert bool(done.result.nodes["client"].completions.get("RETRY_EXC_ERR")) != survives


@pytest.mark.parametrize(
    ("keys", "why"),
    [
        ({"adapter": {"gids": ["ipv5"]}}, "ipv5"),
        ({"adapter": {"gids": []}}, "gids"),
        ({"adapter": GIDS, "fabric": "ib"}, "belongs to RoCE"),
        ({"faults": ["change-gids node1 at=0"]}, "needs the new table"),
        ({"faults": ["link-down node1/2 at=0"]}, "unknown node 'node1/2'"),
        ({"adapters": 0}, "adapters"),
    ],
)
def test_bad_keys_are_refused(keys, why):
    with pytest.raises(InputError, match=why):
        run(cluster("true", **keys))


def test_ibstat_and_ibv_devinfo_show_each_port_as_it_is():
    stock("ibv_devinfo")
    script = f"{need('ibstat', '/usr/sbin')}; ibv_devinfo -v"
    keys = {"adapters": 2, "network": {"rate": "200Gbps"}, "faults": ["link-down node1/2 at=0"]}
    output = succeeding(cluster(script, **keys)).trace.output("node1")

    def shown(name):
        return re.findall(rf"^\s*{name}\s+(.*)", output, re.MULTILINE)

    assert shown("CA")[::2] == ["'rxe0'", "'rxe1'"]
    assert shown("hca_id:") == ["rxe0", "rxe1"]
    assert (shown("State:"), shown("Rate:")) == (["Active", "Down"], ["200", "200"])
    assert shown("state:") == ["PORT_ACTIVE (4)", "PORT_DOWN (1)"]
    assert (shown("active_width:")[0], shown("active_speed:")[0]) == ("4X (2)", "50.0 Gbps (64)")
    guids = [int(guid.replace(":", ""), 16) for guid in shown("node_guid:")]
    assert [int(guid, 16) for guid in shown("Node GUID:")] == guids != guids[::-1]


def test_the_counters_agree_with_the_capture(tmp_path):
    line = stock("ibv_rc_pingpong -g 0 -n 3")
    read = "cd /sys/class/infiniband/rxe0/ports/1; grep -r . counters hw_counters"
    document = commands(server=line, client=["sh", "-c", f"{line} {{server}}; {read}"])
    done = succeeding(document | {"faults": ["drop rc.send from=client nth=2"]}, out=tmp_path)
    found = re.findall(r"counters/(\w+):(\d+)", done.trace.output("client"))
    counts = {name: int(value) for name, value in found}
    own = done.result.nodes["client"].address
    sent = tshark(tmp_path / "client.pcapng", "udp.length", where=f"ip.src == {own}")
    assert counts["port_xmit_packets"] == counts["sent_pkts"] == len(sent)
    assert counts["port_xmit_data"] * 4 == sum(int(length) - 8 for (length,) in sent)
    naks = tshark(tmp_path / "client.pcapng", "ip.src", where="infiniband.aeth.syndrome == 0x60")
    assert counts["packet_seq_err"] == counts["rcvd_seq_err"] == len(naks) == 1
    assert counts["local_ack_timeout_err"] == counts["link_downed"] == 0
