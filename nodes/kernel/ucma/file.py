"""An open /dev/infiniband/rdma_cm, which is one event channel."""

import errno
import os
import socket
import struct
from functools import partial

from nodes.api.cm_id import CmEvent, EventChannel
from nodes.kernel.call import Call
from nodes.kernel.descriptors import DeviceFile, Pipe
from nodes.kernel.layout import parse
from nodes.kernel.linux import procfs
from nodes.kernel.scheduler import Wait
from nodes.kernel.services import Services
from nodes.kernel.ucma import abi
from nodes.kernel.ucma.commands import COMMANDS, WRITTEN_EVENTS, Request
from nodes.kernel.ucma.ids import Id, Join, Table
from nodes.kernel.uverbs.memory_commands import ah_attr
from nodes.verbs.cm_interface import CmEventType
from nodes.verbs.types import QpType, VerbsError, invalid

_HEADER = struct.Struct("IHH")  # the command, and the lengths of request and response
_GET_EVENT, _OLDEST_EVENT_SIZE = 12, 324
_LONGEST = _HEADER.size + 0xFFFF
_MOST_PRIVATE = 255
# Where librdmacm counts the acknowledged events, in cma_id_private and cma_multicast.
_ID_ACKNOWLEDGED_AT, _JOIN_ACKNOWLEDGED_AT = 440, 24
_WHAT = "an rdma_cm event"


class UcmaFile(DeviceFile):
    def __init__(self, services: Services, table: Table) -> None:
        self.services = services
        self.node = services.node
        self.table = table
        self.channel = EventChannel()
        self.channel.on_ready = self._on_event
        self.opened = self._pipe = Pipe(services.descriptors, self.release)
        self._readable = self._fresh = False
        self._blocked: list[Wait] = []

    def release(self) -> None:
        if self.services.descriptors.devices.pop(self.opened.inode, None):
            for left in [held for held in self.table.ids.values() if held.file is self]:
                self.table.remove(left)
            self.opened.close()

    def find(self, number: int) -> Id:
        found = self.table.ids.get(number)
        if found is None:
            raise VerbsError(errno.ENOENT, f"there is no id {number}; has it been destroyed?")
        if found.file is not self:
            raise invalid(f"{number} is no id of this channel")
        return found

    def write(self, call: Call) -> None:
        _, address, count = call.args[:3]
        if not _HEADER.size <= count <= _LONGEST:
            raise invalid(f"{count} bytes are no command")
        data = call.read(address, count)
        number, length, room = _HEADER.unpack_from(data)
        name, body = f"rdma_cm command {number}", data[_HEADER.size :]
        try:
            if length > len(body):
                raise invalid("the command's header gives more than was written")
            if number == _GET_EVENT:
                name = call.name = "get_cm_event"
                self.services.begin(name)
                response = parse(abi.GetEvent, body).response
                _make_room(call, response, room, _OLDEST_EVENT_SIZE)
                self._get_event(call, response, room)
                return
            if (command := COMMANDS.get(number)) is None:
                raise self.services.unsupported(f"rdma_cm's {abi.UNSUPPORTED.get(number, number)}")
            name, fields = command.name, parse(command.request, body)
            call.name = name
            self.services.begin(name)
            if command.least_room:
                _make_room(call, fields.response, room, command.least_room)
            answer = command.handle(Request(self, call, fields))
            if command.least_room:
                call.write(fields.response, bytes(answer)[:room])
        except OSError as error:
            self.services.refuse(call, name, error)
            return
        self.show_readiness()
        call.answer(count)
        self.services.scheduler.stir()

    # Events

    def _next_event(self) -> CmEvent | None:
        """Linux drops the events of a request that has not been accepted, as accept will fail."""
        while event := self.channel.peek():
            if event.listen_id or event.id.context.uid:
                return event
            self.channel.get_nowait()
        return None

    def _on_event(self) -> None:
        self._fresh = True
        self.node.env.soon(self._announce)

    def _announce(self) -> None:
        self.show_readiness()
        if self._readable:
            blocked, self._blocked = self._blocked, []
            for wait in blocked:
                self.services.scheduler.wake(wait)
            self.services.scheduler.stir()

    def show_readiness(self) -> None:
        """The descriptor is a pipe, which holds bytes for as long as an event waits.

        Each new event adds one, since that is what gives edge-triggered epoll an edge.
        """
        readable = self._next_event() is not None
        if readable and (self._fresh or not self._readable):
            if not self._pipe.put(b"e"):
                self._pipe.take_back()
                self._pipe.put(b"e")
        elif self._readable and not readable:
            self._pipe.take_back()
        self._readable, self._fresh = readable, False

    def _get_event(self, call: Call, response: int, room: int) -> None:
        scheduler = self.services.scheduler
        if event := self._next_event():
            self.channel.get_nowait()
            self.show_readiness()
            call.write(response, self._describe(call, event)[:room])
            call.answer(call.args[2])
        elif procfs.descriptor_flags(call.tid, call.args[0]) & os.O_NONBLOCK:
            scheduler.found_nothing(
                call, f"{_WHAT}, asking in a loop", partial(call.fail, errno.EAGAIN)
            )
        else:
            self._blocked = [wait for wait in self._blocked if not wait.call.answered]
            retry = partial(self._get_event, call, response, room)
            self._blocked.append(scheduler.block(call, _WHAT, retry))

    def _describe(self, call: Call, event: CmEvent) -> bytes:
        owner: Id = (event.listen_id or event.id).context
        took = self.services.scheduler.origins.of(call), f"took {event.type.name}"
        owner.takes.counter = owner.uid + _ID_ACKNOWLEDGED_AT
        owner.takes.add(call, *took)
        subject, uid = owner, owner.uid
        if event.type == CmEventType.CONNECT_REQUEST:
            subject = self.table.add(event.id, self)
            subject.family = socket.AF_INET6 if ":" in self.node.address else socket.AF_INET
        elif event.membership:
            join: Join = event.membership.context
            join.takes.counter = join.uid + _JOIN_ACKNOWLEDGED_AT
            join.takes.add(call, *took)
            uid = join.uid
        given = event.param
        response = abi.EventResp(uid=uid, id=subject.number, event=event.type, status=event.status)
        if event.type in WRITTEN_EVENTS:
            response.param = given.private_data
            return bytes(response)
        if event.id.qp_type == QpType.UD:
            param = abi.UdParam(qp_num=given.qp_num, qkey=given.qkey)
            if given.ah:
                param.ah_attr = ah_attr(event.id.node, given.ah)
        else:
            param = abi.ConnParam(
                qp_num=given.qp_num,
                srq=given.srq,
                responder_resources=min(given.responder_resources, 0xFF),
                initiator_depth=min(given.initiator_depth, 0xFF),
                flow_control=given.flow_control,
                retry_count=given.retry_count,
                rnr_retry_count=given.rnr_retry_count,
            )
        private_data = given.private_data[:_MOST_PRIVATE]
        param.private_data, param.private_data_len = private_data, len(private_data)
        response.param = bytes(param)
        return bytes(response)


def _make_room(call: Call, response: int, room: int, least: int) -> None:
    """A bad pointer must fail the command before it has done anything."""
    if room < least:
        raise VerbsError(errno.ENOSPC, "the response has too little room")
    call.write(response, bytes(least))
