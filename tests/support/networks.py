"""Scenarios on a timed network, and the arithmetic that they are checked against."""

from nodes.base.config import merge
from tests.support.runs import passing

ROCE_OVERHEAD = 7 + 1 + 14 + 20 + 8 + 12 + 4 + 4 + 12
"""Preamble, delimiter, Ethernet, IPv4, UDP, BTH, ICRC, FCS and gap."""
RETH, AETH = 16, 4


def incast(senders=1, size="256k", network=(), args=(), **top):
    """All start together, once they have connected."""
    sending = {"connect": "receiver", "size": size, "at": "100us", "ack_timeout": 9} | dict(args)
    nodes = {
        "receiver": {"program": "transfer", "args": {"listen": True}},
        "sender": {"program": "transfer", "copies": senders, "args": sending},
    }
    return merge({"network": dict(network), "capture": False, "nodes": nodes}, top)


def report(document):
    return passing(document).result.network


def port(network, device, peer):
    (found,) = [one for one in network.ports if (one.device, one.peer) == (device, peer)]
    return found


def total(network, name):
    return sum(getattr(one, name) for one in network.ports)


def last_done(network):
    began = min(flow.start_ns for flow in network.flows)
    return max(flow.start_ns + flow.completion_ns for flow in network.flows) - began


def transfers(flows, network, args=(), **top):
    """`flows` gives each sender's receiver. Nodes take their places senders first."""
    sending = {"size": "256k", "at": "100us", "ack_timeout": 9} | dict(args)
    nodes = {name: {"args": sending | {"connect": peer}} for name, peer in flows.items()}
    nodes |= {name: {"args": {"listen": True}} for name in flows.values()}
    nodes = {name: node | {"program": "transfer"} for name, node in nodes.items()}
    return merge({"network": dict(network), "capture": False, "nodes": nodes}, top)


def flow_of(network, sender):
    (found,) = [flow for flow in network.flows if flow.sender == sender]
    return found
