"""rc-pingpong's side channel. tests/interop has it against the real ibv_rc_pingpong."""

from types import SimpleNamespace

import pytest
import trio

from nodes.base.errors import InputError
from nodes.lab.network import loopback_block
from nodes.programs._common import DataMismatch
from nodes.programs.rc_pingpong.exchange import Destination, answer, ask, parse

TEXT = b"0000:000011:abcdef:00000000000000000000ffff0a4d0002\0"
OWN = Destination("10.77.0.2", 0x11, 0xABCDEF)
PORT = 18515


def test_the_text_is_lid_qpn_psn_and_gid():
    assert (bytes(OWN), parse(TEXT)) == (TEXT, OWN)


@pytest.mark.parametrize("gid", [b"0" * 32, b"fe80" + b"1" * 28])
def test_a_gid_that_is_no_routable_address_names_the_remedy(gid):
    with pytest.raises(InputError, match="give it -g"):
        parse(TEXT[:19] + gid + b"\0")


def test_other_text_is_refused():
    with pytest.raises(DataMismatch, match="not an ibv_rc_pingpong address"):
        parse(b"GET / HTTP/1.1\r\n")


@pytest.fixture
def node():
    with loopback_block() as block:
        listening = trio.Event()
        yield SimpleNamespace(
            sockets_reach_peers=True,
            address=f"{block}.1",
            address_of=str,
            print=lambda text: listening.set(),
            listening=listening,
        )


async def test_each_side_learns_the_other_over_tcp(node, nursery):
    learnt, other = [], OWN._replace(qpn=0x12)
    nursery.start_soon(answer, node, PORT, OWN, learnt.append)
    await node.listening.wait()
    assert (await ask(node, node.address, PORT, other), learnt) == (OWN, [other])


async def test_a_client_that_leaves_early_is_reported(node, nursery):
    async def leave():
        await node.listening.wait()
        async with await trio.open_tcp_stream(node.address, PORT) as stream:
            await stream.send_all(TEXT[:10])

    nursery.start_soon(leave)
    with pytest.raises(ConnectionError, match="after 10 of 52 bytes"):
        await answer(node, PORT, OWN, print)


async def test_no_server_is_reported(node):
    with pytest.raises(ConnectionError, match="refused"):
        await ask(node, node.address, PORT, OWN)
