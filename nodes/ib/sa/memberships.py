"""A port's multicast memberships. As in Linux, all who join one group share one record."""

import errno
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from nodes.base.env import Env
from nodes.base.path import Path
from nodes.base.timers import SECOND, Callback
from nodes.ib.sa.client import SaClient
from nodes.ib.sa.groups import CREATION
from nodes.verbs.cm_interface import RDMA_UDP_QKEY, Joined
from nodes.verbs.types import address_of
from wire.layers.mad import MAD
from wire.layers.sa import JoinState, MCMemberComponent, MCMemberRecord, Method

_TIMEOUT = 3 * SECOND
_LEAVING = MCMemberComponent.MGID | MCMemberComponent.PORT_GID | MCMemberComponent.JOIN_STATE


@dataclass
class _Record:
    """A group that the port has joined, or is joining, in one state."""

    mgid: bytes
    state: JoinState
    users: dict[object, Joined] = field(default_factory=dict)
    path: Path | None = None  # once the administrator has answered
    busy: bool = False  # a request is on its way, and the next must not overtake it


class Memberships:
    def __init__(self, env: Env, client: SaClient, gid: bytes, sl: int) -> None:
        self._env, self._client, self._gid, self._sl = env, client, gid, sl
        self._records: dict[tuple[bytes, JoinState], _Record] = {}

    def join(self, mgid: bytes, send_only: bool, done: Joined) -> Callback:
        state = JoinState.SEND_ONLY_FULL if send_only else JoinState.FULL
        record, user = _Record(mgid, state), object()
        if any(mgid):  # zeros ask for a new group each time
            record = self._records.setdefault((mgid, state), record)
        record.users[user] = done
        if record.path:
            self._env.soon(partial(done, 0, record.path))
        self._settle(record)
        return partial(self._leave, record, user)

    def _leave(self, record: _Record, user: object) -> None:
        record.users.pop(user, None)
        self._settle(record)

    def _settle(self, record: _Record) -> None:
        """Brings the administrator's view into line with ours."""
        if record.busy:
            return
        if record.users and not record.path:
            self._ask(record, Method.SET, CREATION, self._joined)
        elif record.path and not record.users:
            record.path = None
            self._ask(record, Method.DELETE, _LEAVING, lambda record, mad: None)
        elif not record.users and self._records.get((record.mgid, record.state)) is record:
            del self._records[record.mgid, record.state]

    def _ask(
        self,
        record: _Record,
        method: Method,
        comp_mask: int,
        take: Callable[[_Record, MAD | None], None],
    ) -> None:
        def answered(mad: MAD | None) -> None:
            take(record, mad)
            record.busy = False
            self._settle(record)

        record.busy = True
        request = MCMemberRecord(
            mgid=record.mgid,
            port_gid=self._gid,
            qkey=RDMA_UDP_QKEY,
            sl=self._sl,
            join_state=record.state.value,
        )
        self._client.request(method, request, comp_mask, _TIMEOUT, answered)

    def _joined(self, record: _Record, mad: MAD | None) -> None:
        waiting, status = list(record.users.values()), 0
        if mad is None or mad.status:
            status = -errno.EINVAL if mad else -errno.ETIMEDOUT
            record.users.clear()
        else:
            group = mad[MCMemberRecord]
            record.mgid = group.mgid
            record.path = Path(str(address_of(group.mgid)), group.mlid, group.mgid, group.sl)
            self._records.setdefault((record.mgid, record.state), record)
        for done in waiting:
            done(status, record.path)
