"""Two iWARP stacks on an in-memory link and a clock that the test turns, with no trio."""

from nodes.base.config import convert
from nodes.base.env import Env
from nodes.base.path import Path
from nodes.base.timers import MS, SECOND
from nodes.base.waiting import Waiters
from nodes.iwarp.settings import IwarpSettings
from nodes.iwarp.stack import IwarpStack
from nodes.link.directory import Directory, Host
from nodes.link.faults.spec import PacketFault
from nodes.link.framing.vxlan import IwarpFraming
from nodes.link.media import MemoryMedium
from nodes.link.port import Port
from nodes.link.recorder import Recorder
from nodes.verbs.cm_interface import CmSettings, ConnParam, Endpoint, Route
from nodes.verbs.device import Device
from nodes.verbs.types import Access, Opcode, QpState, QpType, RecvWR, SendWR
from wire.capture.writer import LINKTYPE_ETHERNET, file_header
from wire.codec.compiler import FAST
from wire.iwarp.fpdu import Deframer, Framer
from wire.iwarp.rdmap import Decoder, parse_terminate
from wire.iwarp.startup import StartupFrame, parse_startup
from wire.layers.cm import PortSpace

CLIENT, SERVER, PORT = "10.78.0.1", "10.78.0.2", 7471
HOSTS = [Host("client", CLIENT, CLIENT), Host("server", SERVER, SERVER)]


class End:
    """An rdma_cm id with a QP, and one region of `size` bytes."""

    qp_type, port_space, settings = QpType.RC, PortSpace.TCP, CmSettings()

    def __init__(self, side, size=4096):
        self.pd, self.cq = side.device.alloc_pd(), side.device.create_cq(4096)
        self.qp = self.pd.create_qp(self.cq, max_send_wr=1024, max_recv_wr=1024)
        self.qp.modify(QpState.INIT)
        self.mr = self.pd.reg_mr(size, Access.ALL)
        self.events = []

    def report(self, event, status=0, param=None):
        self.events.append((event.name, status))
        self.param = param

    def receive(self, offset=0, length=None):
        self.qp.post_recv(RecvWR(offset, [self.mr.sge(offset, length)]))

    def post(self, opcode=Opcode.SEND, offset=0, length=None, **fields):
        self.qp.post_send(SendWR(offset, opcode, [self.mr.sge(offset, length)], **fields))

    def completions(self):
        return [(wc.opcode.name, wc.status.name) for wc in self.cq.poll_nowait()]


class Side:
    """A node, which as the server is its own listener."""

    qp_type, settings = QpType.RC, CmSettings()

    def __init__(self, bench, host, settings, seed, codec):
        self.log, self.requests, self.backlog = [], [], 256
        self.env = Env(host.name, lambda: bench.now, seed, self.log.append, codec)
        framing = IwarpFraming()
        directory = Directory([host], closed=False) if bench.foreign else Directory(HOSTS)
        self.medium = MemoryMedium(bench.network, self.env, host.address, True)
        recorder = Recorder(framing, self.env.now, bench.trace.extend, lambda blocks: None)
        self.port = Port(self.env, host, directory, framing, self.medium, recorder)
        self.device = Device(self.env, 4096, Waiters)
        self.async_events = []
        self.device.on_event = self.async_events.append
        self.stack = IwarpStack(self.device, self.port, convert(settings, IwarpSettings))
        self.device.stack = self.port.stack = self.stack
        self._bench = bench

    def has_room(self):
        return len(self.requests) < self.backlog

    def adopt(self, connection, param):
        end = End(self, self._bench.size)
        end.connection, end.request = connection, param
        self.requests.append(end)
        return end

    def fault(self, action, packet="*", **options):
        fault = {"action": action, "packet": packet, "text": f"{action} {packet}", **options}
        return self.port.intercept().faults.add(convert(fault, PacketFault))

    def logged(self, event):
        return [line for line in self.log if line["event"] == event]


class Bench:
    """`settings` go to both nodes, and `client` and `server` to one."""

    def __init__(
        self, client=(), server=(), seed=0, codec=FAST, size=4096, foreign=False, **settings
    ):
        self.now, self.network, self.size, self.foreign = 0, {}, size, foreign
        self.trace = bytearray(file_header(LINKTYPE_ETHERNET, "bench"))
        self.client = Side(self, HOSTS[0], {**settings, **dict(client)}, seed, codec)
        self.server = Side(self, HOSTS[1], {**settings, **dict(server)}, seed, codec)
        self.server.stack.cm.listen(PortSpace.TCP, PORT, self.server)
        self._ports = iter(range(40000, 65536))

    def run(self, duration=100 * MS, until=lambda: False):
        end = self.now + duration
        queues = self.client.env.timers.heap, self.server.env.timers.heap
        while not until():
            timers = min(queues, key=lambda queue: queue.next_deadline())
            if timers.next_deadline() > end:
                self.now = end
                return
            self.now = max(self.now, timers.next_deadline())
            timers.fire_next(self.now)

    def dial(self, port=PORT, **param):
        end = End(self.client, self.size)
        route = Route(address=SERVER, path=Path(SERVER))
        ends = Endpoint(CLIENT, next(self._ports)), Endpoint(SERVER, port)
        end.connection = self.client.stack.cm.connect(end, route, *ends, ConnParam(**param))
        return end

    def request(self):
        self.run(200 * SECOND, until=lambda: self.server.requests)
        return self.server.requests.pop(0)

    def connect(self, accept=(), **param):
        client, server = self.dial(**param), self.request()
        server.connection.accept(ConnParam(**dict(accept)))
        self.run(60 * SECOND, until=lambda: client.events and server.events)
        assert (client.events.pop(), server.events.pop()) == (("ESTABLISHED", 0),) * 2
        return client, server

    def raw_client(self):
        """A bare TCP connection to the server's port."""
        tcp = self.client.stack.tcp
        peer = RawPeer(self, tcp.create(next(self._ports), SERVER, PORT))
        peer.tcp.connect()
        self.run(MS)
        return peer

    def rogue(self, accept=(), **request):
        """A raw client that has got through MPA start-up, and the server's end."""
        peer = self.raw_client()
        peer.write(bytes(StartupFrame(False, crc=True, **request)))
        server = self.request()
        server.connection.accept(ConnParam(**dict(accept)))
        self.run(MS)
        reply, size = parse_startup(bytes(peer.data))
        del peer.data[:size]
        peer.framer = Framer(crc=True, markers=reply.markers)
        server.events.clear()
        return peer, server

    def settle(self, *ends):
        """Destroys the ids, waits out every timer, and requires that nothing is left."""
        for end in ends:
            end.connection.destroy()
        self.run(3600 * SECOND)
        for side in (self.client, self.server):
            assert (side.stack.cm.leaks(), side.stack.tcp.connections) == ([], {})
            assert side.env.timers.armed() == []
            assert not any(window.used for window in side.port.scheduler.windows.values())


class RawPeer:
    """A user of TCP that sends whatever the test says."""

    def __init__(self, bench, tcp):
        self.tcp, self.data, self.end, self._bench = tcp, bytearray(), None, bench
        tcp.user = self

    def connected(self):
        self.tcp.resume()

    def writable(self):
        """Tests write all at once."""

    def received(self, data):
        self.data += data

    def ended(self, error):
        self.end = error

    def write(self, *pieces):
        self.tcp.write(pieces)
        self._bench.run(10 * MS)

    def send(self, *ulpdus):
        self.write(*(self.framer.frame(bytes(ulpdu)) for ulpdu in ulpdus))

    def segments(self):
        ulpdus = Deframer(crc=True, markers=False).feed(bytes(self.data))
        return [Decoder().segment(ulpdu) for ulpdu in ulpdus]

    def terminate(self):
        """The layer, type and code of the Terminate that ended the stream."""
        assert self.end == 0
        return parse_terminate(self.segments()[-1].payload)[:3]
