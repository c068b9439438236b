"""MPA once start-up is over: FPDUs on a TCP connection, under the startup rule."""

from collections.abc import Iterator, Sequence

from nodes.base.env import Env
from nodes.iwarp.cm.negotiation import Agreement
from nodes.iwarp.settings import IwarpSettings
from nodes.tcp.connection import Connection
from wire.iwarp.fpdu import Deframer, Framer, mulpdu
from wire.iwarp.terminate import Cause, StreamError

RULE = "RFC 5044, 7.1.2: an MPA responder may send no FPDU until it has received one"
REMEDY = "let the client send first, or negotiate RTR (MPA revision 2, iwarp.rtr) at both ends"

_ACTIONS = {"hold": "held", "send": "sent", "strict": "failed"}
_OUTCOMES = {
    "held": "the server posted a send first; it waits until the client has sent",
    "sent": "the server posted a send first; it goes out all the same",
    "failed": "the server sent first, and iwarp.startup_rule is strict",
    "accepted": "the server sent first; its FPDU is accepted all the same",
}


class MpaStream:
    """`may_send` is False while the startup rule keeps this end silent."""

    def __init__(
        self,
        env: Env,
        settings: IwarpSettings,
        tcp: Connection,
        agreement: Agreement,
        startup_bytes: int,
    ) -> None:
        self.tcp = tcp
        self.may_send = agreement.initiator
        self.mulpdu = settings.max_ulpdu or mulpdu(tcp.mss, agreement.send_markers)
        crc = agreement.crc
        self.frame = Framer(crc=crc, markers=agreement.send_markers, codec=env.codec).frame
        self._deframer = Deframer(crc=crc, markers=agreement.receive_markers, codec=env.codec)
        self._env, self._settings, self._agreement = env, settings, agreement
        self._startup_bytes = startup_bytes
        self._first_fpdu_end: int | None = None
        self._heard = self._reported = False

    @property
    def mid_fpdu(self) -> bool:
        return self._deframer.held > 0

    def send(self, fpdus: Sequence[bytes]) -> None:
        """Sends what `frame` made, in the order in which it was made."""
        if self._first_fpdu_end is None:
            self._first_fpdu_end = self._startup_bytes + len(fpdus[0])
        self.tcp.write(fpdus, self._settings.align)

    def receive(self, data: memoryview) -> Iterator[memoryview | StreamError]:
        return self._deframer.feed(data) if self._heard else self._receive_first(data)

    def wants_to_send(self) -> bool:
        """Applies iwarp.startup_rule to a responder with work to do. Returns `may_send`.

        Raises StreamError if the rule is strict. To wait for an agreed RTR breaks no rule.
        """
        if self._agreement.rtr is None and not self._reported:
            action = _ACTIONS[self._settings.startup_rule]
            self.may_send = action == "sent"
            if error := self._broken(action):
                raise error
        return self.may_send

    def _receive_first(self, data: memoryview) -> Iterator[memoryview | StreamError]:
        for ulpdu in self._deframer.feed(data):
            if not self._heard and not isinstance(ulpdu, StreamError):
                self._heard = self.may_send = True
                self.tcp.sender.go_on()
                strict = self._settings.startup_rule == "strict"
                if self._peer_was_early() and (
                    error := self._broken("failed" if strict else "accepted")
                ):
                    yield error
            yield ulpdu

    def _peer_was_early(self) -> bool:
        """A responder that had our first FPDU would have acknowledged it along with its own."""
        end = self._first_fpdu_end
        return self._agreement.initiator and (end is None or self.tcp.acknowledged < end)

    def _broken(self, action: str) -> StreamError | None:
        self._reported = True
        self._env.counters["mpa_startup_rule"] += 1
        self._env.log(
            "mpa",
            "mpa-startup-rule",
            action=action,
            why=_OUTCOMES[action],
            rule=RULE,
            remedy=REMEDY,
            connection=self.tcp.name,
        )
        if action != "failed":
            return None
        return StreamError(Cause.MPA_LOCAL_CATASTROPHIC, f"{_OUTCOMES[action]} ({RULE})")
