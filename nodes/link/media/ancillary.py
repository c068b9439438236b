"""The control messages by which a UDP socket takes and shows an envelope and a batch's stride."""

import socket
import struct
import sys
from functools import lru_cache

from wire.codec.inet import FLOW_LABEL_MASK, TTL, Envelope

# From Linux's headers; Python's socket module lacks some of them.
UDP_SEGMENT, UDP_GRO = 103, 104
_IP, _IPV6, _UDP = 0, 41, 17
_IP_TOS, _IP_TTL, _IP_MTU_DISCOVER, _IP_RECVTTL, _IP_RECVTOS = 1, 2, 10, 12, 13
_FLOWINFO, _UNICAST_HOPS, _IPV6_MTU_DISCOVER = 11, 16, 23
_RECVHOPLIMIT, _HOPLIMIT, _TCLASS, _AUTOFLOWLABEL = 51, 52, 67, 70
_PMTUDISC_DO = 2

# Besides forbidding fragments, _PMTUDISC_DO makes the IPv4 ID 0, and the ICRC covers the ID.
_TO_SEND = {
    _IP: {_IP_MTU_DISCOVER: _PMTUDISC_DO, _IP_TTL: TTL},
    _IPV6: {_IPV6_MTU_DISCOVER: _PMTUDISC_DO, _UNICAST_HOPS: TTL, _AUTOFLOWLABEL: 0},
}
_TO_RECEIVE = {_IP: (_IP_RECVTTL, _IP_RECVTOS), _IPV6: (_RECVHOPLIMIT, _FLOWINFO)}
_int = struct.Struct("i").pack

ROOM = 96  # for the three messages that a datagram may come with
Message = tuple[int, int, bytes]


def open_socket(ipv6: bool) -> socket.socket:
    """Without control messages, it sends the plain envelope."""
    opened = socket.socket(socket.AF_INET6 if ipv6 else socket.AF_INET, socket.SOCK_DGRAM)
    level = _IPV6 if ipv6 else _IP
    for option, value in _TO_SEND[level].items():
        opened.setsockopt(level, option, value)
    return opened


def show_envelopes(receiver: socket.socket) -> None:
    level = _IPV6 if receiver.family == socket.AF_INET6 else _IP
    for option in _TO_RECEIVE[level]:
        receiver.setsockopt(level, option, 1)


@lru_cache(maxsize=16384)
def write(ipv6: bool, envelope: Envelope, stride: int) -> list[Message]:
    """`stride` is 0 for a lone datagram."""
    hop_limit, traffic_class, label, _ = envelope
    messages = [(_UDP, UDP_SEGMENT, struct.pack("H", stride))] if stride else []
    if hop_limit != TTL:
        messages.append((*((_IPV6, _HOPLIMIT) if ipv6 else (_IP, _IP_TTL)), _int(hop_limit)))
    if traffic_class:
        messages.append((*((_IPV6, _TCLASS) if ipv6 else (_IP, _IP_TOS)), _int(traffic_class)))
    if label and ipv6:
        messages.append((_IPV6, _FLOWINFO, label.to_bytes(4)))
    return messages


@lru_cache(maxsize=16384)
def read(sport: int, *messages: Message) -> tuple[Envelope, int]:
    """The envelope, and the stride or else 0."""
    hop_limit, traffic_class, label, stride = TTL, 0, 0, 0
    for level, kind, data in messages:
        if level == _UDP:
            stride = int.from_bytes(data, sys.byteorder)
        elif (level, kind) == (_IPV6, _FLOWINFO):
            traffic_class, label = divmod(int.from_bytes(data), FLOW_LABEL_MASK + 1)
        elif (level, kind) == (_IP, _IP_TOS):
            traffic_class = data[0]
        else:
            hop_limit = int.from_bytes(data, sys.byteorder)
    return Envelope(hop_limit, traffic_class, label, sport), stride
