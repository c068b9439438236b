"""Reads reference captures with scapy, so that these tests do not lean on our own reader."""

from scapy.utils import RawPcapReader

from tests.support.tools import LINUX_CAPTURES


def frames(path):
    with RawPcapReader(str(path)) as reader:
        return [frame for frame, _ in reader]


def roce_frames(name):
    """The RoCEv2 frames of one of our recordings of Linux."""
    port = (4791).to_bytes(2)
    return [frame for frame in frames(LINUX_CAPTURES / f"{name}.pcap") if frame[36:38] == port]
