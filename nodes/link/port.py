"""A node's port: seals and checks packets, and records what passes."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Protocol

from nodes.base.env import Env
from nodes.base.errors import InputError
from nodes.base.path import Path
from nodes.link.directory import Directory, Host
from nodes.link.faults.interceptor import Interceptor
from nodes.link.framing import Framing, Receiver, Refused, split
from nodes.link.liveness import LivenessProbe
from nodes.link.media import MAX_DATAGRAM, MAX_SEGMENTS, Medium
from nodes.link.recorder import Datagrams, Recorder
from nodes.link.scheduler import Scheduler
from nodes.link.scheduler.socket_buffer import SocketBufferScheduler
from wire.buffer import Buffer
from wire.codec.inet import DONT_FRAGMENT, PLAIN, ROCE_PORT, TTL, Envelope
from wire.ib.flows import source_port

_BULK = 4096  # bytes of capture; anything smaller is written, and sent, at once


@lru_cache(maxsize=4096)
def _flow(path: Path, qpn: int, peer_qpn: int | None) -> Path:
    hop_limit, _, label, _ = path.envelope
    # No packet may leave with a hop limit of 0, and Linux fills in its route's.
    return path.with_envelope(hop_limit=hop_limit or TTL, sport=source_port(label, qpn, peer_qpn))


class ReceiveObserver(Protocol):
    """Is called on both sides of each batch that the stack takes in."""

    def before_receive(self) -> None: ...

    def after_receive(self) -> None: ...


class Port:
    stack: Receiver

    def __init__(
        self,
        env: Env,
        host: Host,
        directory: Directory,
        framing: Framing,
        medium: Medium,
        recorder: Recorder | None = None,
        scheduler: Scheduler | None = None,
    ) -> None:
        self.env = env
        self.host = host
        self.directory = directory
        self.framing = framing
        self.medium = medium
        self.recorder = recorder
        self.scheduler = scheduler or SocketBufferScheduler(env, medium)
        self.interceptor: Interceptor | None = None
        self.liveness = LivenessProbe(
            env, host, directory, self.is_linked, medium.has_node, self.transmit
        )
        self.observers: list[ReceiveObserver] = []
        self.send = self.send_resolved = self.send_plain
        """The engines call the first, where address resolution may put itself in front of the
        second. An interceptor puts itself in front of the third."""
        self._powered = True
        self._flush_timer = env.timer("writing the capture", self.flush)
        self._counters, self._own = env.counters, directory.own
        medium.attach(self.arrive, self.end_of_burst)
        if recorder:
            medium.show_envelopes()

    def intercept(self) -> Interceptor:
        """Wraps the port, the first time that a fault, a hook or a watcher needs it."""
        if self.interceptor is None:
            self.interceptor = Interceptor(self)
            if self.send == self.send_resolved:
                self.send = self.interceptor.send
            self.send_resolved = self.interceptor.send
            self.medium.attach(self.interceptor.arrive, self.end_of_burst)
            self.medium.show_envelopes()
        return self.interceptor

    @property
    def powered(self) -> bool:
        return self._powered

    @powered.setter
    def powered(self, powered: bool) -> None:
        with suppress(InputError):  # a full disk has been reported, and may be why it stops
            self.flush()
        self._powered = powered

    def is_linked(self, name: str) -> bool:
        """False if this node knows that node's link to be down."""
        return not (self.interceptor and name in self.interceptor.faults.down)

    def reaches(self, underlay: str) -> bool:
        if self.directory.closed:
            return underlay in self._own
        return self.medium.reaches(underlay)

    def pause(self) -> None:
        self.intercept().pause()

    def resume(self) -> None:
        self.intercept().resume()

    def flush(self) -> None:
        if self.recorder and self.recorder.waiting:
            self.recorder.flush()

    # Sending

    def flow(self, path: Path, qpn: int, peer_qpn: int | None = None) -> Path:
        """The path as one QP takes it. On RoCE, each flow has its own UDP source port."""
        return _flow(path, qpn, peer_qpn) if self.framing.udp_port == ROCE_PORT else path

    def send_plain(self, path: Path, headers: Sequence[bytes], payloads: Sequence[Buffer]) -> None:
        """Sends the bodies `header + payload`. All are one length, but the last may be shorter."""
        if not self._powered:
            return
        count, path = len(headers), self.medium.stamp(path, headers[0])
        if count == 1:
            batch = self.framing.seal(path, headers, payloads)
            stride = len(batch)
        else:
            stride = len(headers[0]) + len(payloads[0]) + self.framing.overhead(path)
            batching = self.medium.batches_to(path.address)
            if not batching or count * stride > MAX_DATAGRAM or count > MAX_SEGMENTS:
                most = min(MAX_DATAGRAM // stride or 1, MAX_SEGMENTS) if batching else 1
                for at in range(0, count, most):
                    self.send_plain(path, headers[at : at + most], payloads[at : at + most])
                return
            batch = self.framing.seal(path, headers, payloads)
        self._counters["tx_packets"] += count
        self._counters["tx_bytes"] += len(batch)
        if (recorder := self.recorder) is None:
            if (address := path.address) in self._own:
                self.medium.transmit(address, batch, stride, path.envelope)
            else:
                self.transmit(address, batch, stride, path.envelope)
            return
        transmit = partial(self.transmit, path.address, batch, stride, path.envelope)
        recorder.record(self.outgoing(path, batch, stride), traced=True, then=transmit)
        if recorder.waiting < _BULK or not self.medium.overflows:
            recorder.flush()
        elif not self._flush_timer.armed:
            self._flush_timer.start(0)

    def outgoing(self, path: Path, batch: bytes, stride: int) -> Datagrams:
        source, destination = path.ends or (self.host.underlay, path.address)
        return Datagrams(source, destination, path.envelope, DONT_FRAGMENT, batch, stride)

    def transmit(self, address: str, batch: bytes, stride: int, envelope: Envelope = PLAIN) -> None:
        if not self._powered:
            return
        if address in self._own:
            self.medium.transmit(address, batch, stride, envelope)
        elif self.framing.is_group(address):
            # Each of our nodes gets a copy, this one too, and its stack picks out its own groups.
            for member in sorted(self.directory.own):
                self.medium.transmit(member, batch, stride, envelope)
        elif self.directory.closed:
            self.env.drop("link", "no_route", f"{address} is not a node of this lab")
        else:
            self.medium.transmit(address, batch, stride, envelope)

    # Receiving

    def arrive(self, source: str, envelope: Envelope, batch: memoryview, stride: int) -> None:
        if not self._powered:
            return
        try:
            arrival = self.framing.open(source, envelope, batch, stride)
        except Refused as refusal:
            if len(batch) <= stride:
                packet = self.incoming(source, envelope, DONT_FRAGMENT, batch)
                self.refuse(packet, refusal, traced=source not in self._own)
                return
            for one in split(batch, stride):
                (self.interceptor or self).arrive(source, envelope, one, len(one))
            return
        if self.recorder:
            ours, theirs = arrival.path.ends or (arrival.path.group or self.host.underlay, source)
            packet = Datagrams(theirs, ours, envelope, arrival.ident, batch, stride)
            self.recorder.record(packet, traced=source not in self._own)
        counters, total = self._counters, len(batch)
        counters["rx_packets"] += 1 if total == stride else -(-total // stride)
        counters["rx_bytes"] += total
        if self.observers:
            self.hand_over(arrival.path, arrival.data, arrival.size, stride)
        else:
            self.stack.receive(arrival.path, arrival.data, arrival.size, stride)

    def hand_over(self, path: Path, data: memoryview, size: int, stride: int) -> None:
        for observer in self.observers:
            observer.before_receive()
        self.stack.receive(path, data, size, stride)
        for observer in self.observers:
            observer.after_receive()

    def incoming(self, source: str, envelope: Envelope, ident: int, datagram: Buffer) -> Datagrams:
        return Datagrams(source, self.host.underlay, envelope, ident, datagram, len(datagram))

    def saw(self, packet: Datagrams, traced: bool) -> None:
        """Counts and records one datagram that has come in."""
        self._counters["rx_packets"] += 1
        self._counters["rx_bytes"] += len(packet.data)
        if self.recorder:
            self.recorder.record(packet, traced=traced)
            self.recorder.flush()

    def refuse(self, packet: Datagrams, refusal: Refused, traced: bool) -> None:
        if self.liveness.take(packet.source, packet.data):
            return
        self.saw(packet, traced)
        self.env.drop(
            "link", refusal.reason, str(refusal), sender=self.directory.name(packet.source)
        )

    def end_of_burst(self) -> None:
        self.stack.end_of_burst()
        if self.recorder:
            self.flush()
