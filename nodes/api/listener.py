"""The passive side of `connection`: a port on which requests arrive."""

from contextlib import suppress
from typing import Any, Self

import trio

from nodes.api.cm_id import CmId, EventChannel, IdState
from nodes.api.connection import CmError, Connection, closing_on_error, new_id
from nodes.host.node import Node
from nodes.verbs.cm_interface import CmEventType
from nodes.verbs.types import QpType, Resource, VerbsError, copy_of

_HEAD_START = 0.25  # seconds that a handshake has before `accept` answers another request too
_MOST_ANSWERED = 64  # beyond these, requests wait in the backlog


class Listener(Resource):
    def __init__(self, cm_id: CmId, channel: EventChannel) -> None:
        self.id = cm_id
        self._channel = channel
        # Both map to the private data that the accept sends.
        self._answered: dict[Connection, bytes] = {}  # by `accept`, and not yet handed out
        self._accepting: dict[trio.CancelScope, bytes] = {}  # calls of `accept` that are waiting

    @property
    def port(self) -> int:
        return self.id.local.port

    async def get_request(self) -> Connection:
        """The next request. Post receives on it and call its `accept`, or call its `reject`."""
        while True:
            try:
                event = await self._channel.get()
            except trio.ClosedResourceError:
                if self.id.state == IdState.DEVICE_REMOVAL:
                    raise CmError(CmEventType.DEVICE_REMOVAL, 0) from None
                raise
            if event.type == CmEventType.CONNECT_REQUEST:
                return Connection(event.id, event.param)
            if event.type == CmEventType.DEVICE_REMOVAL:
                self._channel.close()  # no event follows, and other tasks may be waiting here

    async def accept(
        self,
        private_data: bytes = b"",
        *,
        receives: int = 8,
        receive_size: int = 4096,
        **param: Any,
    ) -> Connection:
        """The next connection that comes up, with receives posted for `recv`.

        A slow handshake does not hold up the others, and a later call gets its connection.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        private_data, next_turn = copy_of("private_data", private_data), trio.current_time()
        while not (connection := self._take_accepted(private_data)):
            with trio.CancelScope() as change:
                self._accepting[change] = private_data
                try:
                    if len(self._answered) >= _MOST_ANSWERED:
                        await trio.sleep_forever()
                    if self._answered:
                        await trio.sleep_until(next_turn)
                    request = await self.get_request()
                finally:
                    del self._accepting[change]
                with suppress(CmError), closing_on_error(request):
                    request.post_receives(receives, receive_size)
                    request.answer(private_data, **param)
                    request.on_change, self._answered[request] = self._wake, private_data
                    next_turn = trio.current_time() + _HEAD_START
        return connection

    def _take_accepted(self, private_data: bytes) -> Connection | None:
        wanted = private_data, *self._accepting.values()
        for connection, told in list(self._answered.items()):
            # Private data may name one client's buffer, so a stale answer must not be handed out.
            with suppress(CmError):
                if connection.accepted() and told == private_data:
                    self._release(connection)
                    return connection
                if told in wanted:
                    continue
            self._release(connection)
            connection.close()
        return None

    def _release(self, connection: Connection) -> None:
        del self._answered[connection]
        connection.on_change = None
        self._wake()

    def _wake(self) -> None:
        with self.id.node.driver.entered():
            for change in self._accepting:
                change.cancel()

    def destroy(self) -> None:
        self.id.destroy()
        self._channel.close()
        for connection in list(self._answered):
            self._release(connection)
            connection.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        self.destroy()


def listen(
    node: Node,
    port: int = 0,
    backlog: int = 0,
    *,
    qp_type: QpType = QpType.RC,
    settings: dict[str, Any] | None = None,
) -> Listener:
    """Listens from now until the listener's `with` block ends."""
    channel = EventChannel()
    cm_id = new_id(node, channel, qp_type, settings)
    try:
        cm_id.bind(port)
        cm_id.listen(backlog)
    except VerbsError:
        cm_id.destroy()
        raise
    return Listener(cm_id, channel)
