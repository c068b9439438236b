"""Arguments of the wrong kind give Winsock's errors, not Python's."""

import pytest

from nodes.api.wsd import Condition, Socket, Wsa, WsaError, wait_for_events


@pytest.mark.parametrize(
    ("mistake", "code"),
    [
        (lambda listener: listener.accept(Condition.CF_DEFER), Wsa.WSAEFAULT),
        (lambda listener: wait_for_events(listener), Wsa.WSAEINVAL),
        (lambda listener: wait_for_events([listener, 3]), Wsa.WSAENOTSOCK),
    ],
)
async def test_an_argument_of_the_wrong_kind(rdma_lab, mistake, code):
    async with Socket(*rdma_lab.add_nodes("server")) as listener:
        listener.bind()
        listener.listen()
        with pytest.raises(WsaError) as caught:
            await mistake(listener)
    assert caught.value.code == code
