"""Joins a lab's nodes, captures and results to its timed network."""

from nodes.base.env import Env
from nodes.host.clock import Clock
from nodes.host.fabrics import Fabric
from nodes.host.node import Node
from nodes.host.settings import Settings
from nodes.lab.results.captures import make_recorder, node_captures
from nodes.lab.results.flows import FlowMeter
from nodes.lab.results.recording import TRACE, Recording
from nodes.lab.scenario.network import check_fabric, mtu_of
from nodes.lab.scenario.schema import Options
from nodes.link.directory import Directory, Host
from nodes.link.network.link_layer import link_layer
from nodes.link.network.report import NetworkReport
from nodes.link.network.timed import Capture, TimedNetwork
from nodes.link.port import Port


class TimedLab:
    def __init__(self, fabric: Fabric, options: Options, recording: Recording, clock: Clock):
        def write(block: bytes, nodes: list[str]) -> None:
            for name in (TRACE, *node_captures(options, nodes)):
                recording.capture(name)(block)

        assert options.network is not None
        check_fabric(options.network, fabric)
        env = Env("network", clock.now, options.seed, recording.event, heap=clock.heap)
        capture = Capture(clock.epoch_ns, write, recording.amend) if options.capture else None
        layer = link_layer(fabric.name, options.ipv6)
        self.network = TimedNetwork(options.network, layer, env, capture)
        self._fabric, self._options = fabric, options
        self._recording, self._clock = recording, clock
        self._order: dict[str, int] = {}
        self._meters: list[FlowMeter] = []

    def add(self, host: Host, settings: Settings) -> None:
        """Once for each node, in the order in which they take their places."""
        service = host.name in self._fabric.services
        self.network.add(host, mtu_of(self._fabric, settings), service)
        self._order[host.name] = len(self._order)

    def create_node(self, env: Env, host: Host, directory: Directory, settings: Settings) -> Node:
        fabric, clock = self._fabric, self._clock
        framing = fabric.framing(host, directory, settings)
        medium = self.network.medium(env, host, settings.congestion_control)
        recorder = make_recorder(self._recording, self._options, host.name, framing, clock.wall)
        port = Port(env, host, directory, framing, medium, recorder, medium.line)
        node = Node(fabric, port, clock, settings)
        self._meters.append(FlowMeter(node))
        return node

    def report(self, now: int) -> NetworkReport:
        flows = [flow for meter in self._meters for flow in meter.reports(now)]
        flows.sort(key=lambda flow: self._order[flow.sender])
        ports = self.network.port_reports(now)
        return NetworkReport(flows=flows, ports=ports, deadlock=self.network.deadlock)
