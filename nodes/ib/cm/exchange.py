"""What a connection and a SIDR exchange share: walking the table, and repeating a message."""

from __future__ import annotations

import errno
from typing import TYPE_CHECKING, Any

from nodes.base.events import EventName
from nodes.base.giving_up import GiveUp, log_giving_up
from nodes.base.units import format_duration
from nodes.ib.cm.states import Input, State
from nodes.ib.cm.timing import duration
from nodes.verbs.cm_interface import CmEventType, CmSettings, ConnParam, Consumer, Endpoint, Route
from nodes.verbs.types import QpState, invalid
from wire.codec.inet import packed
from wire.layers.cm import CmMessage, IpCmHeader, RejectReason

if TYPE_CHECKING:
    from nodes.ib.cm.manager import IbConnectionManager

IP_HEADER_SIZE = IpCmHeader.size()


def check_private(data: bytes, message: type[CmMessage], taken: int = 0) -> None:
    room = message.private_size() - taken
    if len(data) > room:
        raise invalid(
            f"{len(data)} bytes of private data exceed the {room} of a {message.__name__}"
        )


class Exchange:
    consumer: Consumer
    _cause: Input  # of the latest step

    def __init__(
        self, manager: IbConnectionManager, route: Route, local: Endpoint, remote: Endpoint
    ) -> None:
        self.local, self.remote = local, remote
        assert route.path
        self.route, self.path = route, route.path
        self.state = State.IDLE
        self.local_id = manager.register(self)
        self.remote_id = 0
        self.tid = manager.transaction(self.local_id)
        self._manager = manager
        self._timer = manager.env.timer("a CM response", self._on_timer)
        self._timer.is_retry = True
        self._interval = self._max_retries = self._retries = self._tries = self._timeout = 0
        self._repeated = b""
        self._repeated_name = ""

    def __repr__(self) -> str:
        return f"CM connection {self.local_id:#x} in {self.state.name}"

    @property
    def _settings(self) -> CmSettings:
        return self.consumer.settings

    def _duration(self, exponent: int) -> int:
        return duration(exponent, self._settings)

    @property
    def unanswered(self) -> bool:
        return (self.state, Input.ACCEPT) in self._manager.table

    def require(self, cause: Input) -> None:
        if (self.state, cause) not in self._manager.table:
            raise invalid(f"cannot {cause.value}: the connection is in {self.state.name}")

    def step(self, cause: Input, *arguments: object) -> None:
        self.require(cause)
        old = self.state
        self.state, action = self._manager.table[old, cause]
        self._cause = cause
        if self.state != old:
            self._log("cm-state", cause._value_, old=old._name_, new=self.state._name_)
            self._timer.stop()
            if self.state in (State.IDLE, State.TIMEWAIT):
                self._closed()
        action(self, *arguments)

    def _closed(self) -> None:
        self._repeated = b""
        self._manager.forget(self)

    def _log(self, event: EventName, why: str, **fields: object) -> None:
        self._manager.env.log("cm", event, comm_id=self.local_id, why=why, **fields)

    def _ip_header(self) -> bytes:
        source, destination = packed(self.local.address), packed(self.remote.address)
        return IpCmHeader.packed(
            ip_version=4 if len(source) == 4 else 6,
            source_port=self.local.port,
            source=source.rjust(16, b"\0"),
            destination=destination.rjust(16, b"\0"),
        )

    def _send(self, kind: type[CmMessage], **fields: Any) -> bytes:
        return self._manager.send(self.path, self.tid, kind, **fields)

    def _send_until_answered(self, kind: type[CmMessage], **fields: Any) -> None:
        self._repeated, self._repeated_name = self._send(kind, **fields), kind.__name__
        self._retries = self._max_retries
        self._await_answer(self._interval)

    def _await_answer(self, timeout: int) -> None:
        self._timeout, self._tries = timeout, self._retries + 1
        self._timer.start(timeout)

    def _on_timer(self) -> None:
        if self._retries or not self._repeated:
            self.step(Input.TIMEOUT)
            return
        fields = {"comm_id": self.local_id, "message": self._repeated_name}
        log_giving_up(self._manager.env, "cm", GiveUp.CM_RETRIES, self._tries, **fields)
        self.step(Input.RETRIES_SPENT)

    # Actions

    def nothing(self, *ignored: object) -> None:
        pass

    def drop(self, message: CmMessage) -> None:
        why = f"{self._cause.value} in {self.state.name}"
        self._manager.env.drop("cm", "stray_cm", why, comm_id=self.local_id)

    def resend(self) -> None:
        self._retries -= 1
        self._manager.env.counters["cm_retries"] += 1
        why = f"no answer to the {self._repeated_name} within {format_duration(self._timeout)}"
        self._log("retry", why, message=self._repeated_name, left=self._retries)
        self._manager.gsi.send(self.path, self._repeated)
        self._timer.start(self._timeout)

    def tell_unreachable(self) -> None:
        self.consumer.report(CmEventType.UNREACHABLE, -errno.ETIMEDOUT)

    # The calls of CmConnection that only need the table

    def defer(self, timeout: int) -> None:
        self.step(Input.DEFER, timeout)

    def establish(self) -> None:
        self.step(Input.ESTABLISH)

    def destroy(self) -> None:
        silent = self.consumer.starved and (self.state, Input.DISCARD) in self._manager.table
        self.step(Input.DISCARD if silent else Input.DESTROY)
        self._timer.stop()
        self._manager.forget(self)

    def accept(self, param: ConnParam) -> None:
        self.step(Input.ACCEPT, param)

    def reject(self, private_data: bytes, reason: int = RejectReason.CONSUMER_DEFINED) -> None:
        self.step(Input.REJECT, private_data, reason)

    def notify(self) -> None:
        self.step(Input.NOTIFY)

    def disconnect(self) -> None:
        self.step(Input.DISCONNECT)

    def qp_attributes(self) -> dict[str, object]:
        return {}

    def modify_attributes(self, state: QpState) -> dict[str, object]:
        return {}
