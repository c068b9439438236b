"""The QPs that carry a test's messages. They share one PD and two CQs."""

from contextlib import ExitStack

from nodes.api import Connection, Node, Opcode, QueuePair, SendFlags, SendWR
from nodes.programs.perftest.plan import NUMBER, Plan


class Lanes(ExitStack):
    def __init__(self, node: Node, plan: Plan) -> None:
        super().__init__()
        self._plan = plan
        self.qps: list[QueuePair] = []
        self.send_cq = self.enter_context(node.create_cq(4 * plan.depth))
        self.recv_cq = self.enter_context(node.create_cq(4 * plan.depth))
        self.pd = self.enter_context(node.alloc_pd())

    def add(self, connection: Connection) -> None:
        self.callback(connection.close)
        size = 2 * self._plan.depth + 2
        cqs = self.send_cq, self.recv_cq
        self.qps.append(connection.create_qp(self.pd, *cqs, max_send_wr=size, max_recv_wr=size))


class Teller:
    """Sends numbers on the control connection without waiting, so that the test never pauses."""

    def __init__(self, control: Connection) -> None:
        self._qp = control.qp
        self._region = control.register(NUMBER.size)
        self._wr = SendWR(0, Opcode.SEND, [self._region.sge()], SendFlags.INLINE)

    def tell(self, number: int) -> None:
        NUMBER.pack_into(self._region.view, 0, number)
        self._qp.post_send(self._wr)
