"""Fat trees, ECMP's collisions, and spraying."""

from collections import Counter
from itertools import count
from pathlib import Path

import pytest
import trio

from nodes.api import Access, Opcode, QpState, SendWR
from nodes.base.errors import InputError
from nodes.lab import open_lab
from nodes.lab.scenario.model import build_scenario
from nodes.link.network.spec import NetworkSpec
from nodes.link.network.topology import Topology
from tests.support.networks import flow_of, incast, port, report, transfers

SIZE = 1 << 19


@pytest.mark.parametrize("k", [2, 4, 6])
def test_a_fat_tree_has_k_ports_on_every_switch(k):
    """The counts of Al-Fares et al., SIGCOMM 2008."""
    tree = Topology(NetworkSpec(topology="fat-tree", k=k))
    for number in range(k**3 // 4):
        tree.place(f"n{number}")
    ports = Counter(end for link in tree.links for end in link[:2] if end in tree.neighbours)
    assert len(ports) == 5 * k * k // 4 and set(ports.values()) == {k}
    last = f"edge{k * k // 2}"
    cores = {core for agg in tree.next_hops("edge1", last) for core in tree.next_hops(agg, last)}
    assert len(cores) == k * k // 4
    with pytest.raises(InputError, match="no place for extra"):
        tree.place("extra")


@pytest.mark.parametrize("fabric", ["roce", "ib", "iwarp"])
@pytest.mark.parametrize("size", ["1k", "1M"])
def test_a_lone_flow_across_pods_has_no_slowdown(fabric, size):
    links = [["y", "edge8"], {"between": ["agg1", "edge1"], "latency": "1us"}]
    network = {"topology": "fat-tree", "links": links, "uplink_rate": "40G"}
    flow = flow_of(report(transfers({"x": "y"}, network, {"size": size}, fabric=fabric)), "x")
    assert [name.rstrip("12345678") for name in flow.path] == ["edge", "agg", "core", "agg", "edge"]
    # TCP has a slow start, and the program follows its WRITE with a READ.
    assert 0.99 < flow.slowdown < (2.5 if fabric == "iwarp" else 1.02)


class Writer:
    def __init__(self, node, peer):
        self.ends = [(one, one.alloc_pd().create_qp(one.create_cq())) for one in (node, peer)]
        self.source, self.sink = (qp.pd.reg_mr(SIZE, Access.ALL) for _, qp in self.ends)

    def connect(self, label):
        for (node, qp), (peer, other) in (self.ends, self.ends[::-1]):
            qp.modify(QpState.RESET)
            qp.connect(node.create_ah(peer, flow_label=label), other.qp_num)

    async def write(self):
        """Gives its Gbit/s."""
        node, qp = self.ends[0]
        began, where = node.time(), {"remote_addr": self.sink.addr, "rkey": self.sink.rkey}
        qp.post_send(SendWR(0, Opcode.RDMA_WRITE, [self.source.sge()], **where))
        (await qp.send_cq.wait()).check()
        self.rate = SIZE * 8e-9 / (node.time() - began)


async def test_flows_that_collide_get_half_until_one_changes_its_label(autojump_clock):
    async with open_lab(network={"topology": "leaf-spine", "rate": "10G"}, capture=False) as lab:
        a, b, c, d = lab.add_nodes("a", "b", "c", "d")
        first, second = Writer(a, b), Writer(c, d)
        first.connect(1)
        await first.write()
        whole, seen = first.rate, {}
        for label in count(1):
            second.connect(label)
            before = lab.network_report().collisions
            async with trio.open_nursery() as nursery:
                nursery.start_soon(first.write)
                nursery.start_soon(second.write)
            network = lab.network_report()
            collided = flow_of(network, "a").path == flow_of(network, "c").path
            assert (network.collisions != before) == collided
            seen[collided] = first.rate / whole, second.rate / whole
            if len(seen) == 2:
                break
    assert seen[True] == pytest.approx((0.5, 0.5), abs=0.02)
    assert seen[False] == pytest.approx((1, 1), abs=0.01)
    (collision,) = network.collisions
    assert collision.device == "leaf1" and list(map(str, collision.flows)) == ["a to b", "c to d"]


def test_a_link_that_no_flow_can_avoid_has_no_collision():
    network = {"topology": "leaf-spine", "spines": 1, "nodes_per_leaf": 2}
    found = report(transfers({"a": "c", "b": "d"}, network))
    assert port(found, "leaf1", "spine1").peak_queue_bytes > 200_000 and not found.collisions


def test_spraying_fills_every_spine_but_only_selective_repeat_can_use_that():
    def sprayed(retransmission):
        slower = {"between": ["leaf1", "spine1"], "latency": "3us"}
        network = {"topology": "leaf-spine", "spines": 4, "uplink_rate": "40G", "links": [slower]}
        args = {"size": "4M", "duration": "500us"}
        document = transfers({"x": "y"}, network | {"routing": "spray"}, args)
        return report(document | {"retransmission": retransmission})

    network = sprayed("selective-repeat")
    shares = [port(network, "leaf1", f"spine{n}").tx_packets for n in (1, 2, 3, 4)]
    assert min(shares) > 220 and sum(shares) < 1024 * 1.01
    assert flow_of(network, "x").goodput_bps > 90e9
    assert flow_of(sprayed("go-back-n"), "x").completion_ns is None


@pytest.mark.parametrize(
    ("network", "cause"),
    [
        ({"topology": "fat-tree", "k": 3}, "must be even"),
        ({"topology": "fat-tree", "k": 30}, "network.k.*28"),
        ({"k": 4}, "k goes with topology = 'fat-tree'"),
        ({"topology": "fat-tree", "links": [["edge1", "agg3"]]}, "no link from edge1 to agg3"),
        ({"lossless": [8]}, "network.lossless"),
        ({"pfc_watchdog": "1ms"}, "needs pfc"),
    ],
)
def test_a_bad_table_is_refused(network, cause):
    with pytest.raises(InputError, match=cause):
        build_scenario("test", incast(network=network), Path())
