"""An open /dev/infiniband/uverbs0: checks each command's frame, and writes its response."""

import errno
import struct
from functools import partial

from nodes.kernel.call import Call
from nodes.kernel.descriptors import DeviceFile, SharedFile
from nodes.kernel.layout import parse
from nodes.kernel.services import Services
from nodes.kernel.uverbs import (
    abi,
    cq_commands,
    data_path,
    device_commands,
    memory_commands,
    qp_commands,
    srq_commands,
)
from nodes.kernel.uverbs.context import Command, Context, Request
from nodes.verbs.types import VerbsError, invalid

_HEADER = struct.Struct("IHH")  # the command, and the lengths of request and response in words
_EXTENDED_HEADER = struct.Struct("8xQHHI")
_ADDRESS = struct.Struct("Q")
_LONGEST = _EXTENDED_HEADER.size + 2 * 8 * 0xFFFF
COMMANDS = (
    device_commands.COMMANDS
    | memory_commands.COMMANDS
    | cq_commands.COMMANDS
    | srq_commands.COMMANDS
    | qp_commands.COMMANDS
)


class UverbsFile(DeviceFile):
    def __init__(self, services: Services) -> None:
        self._services = services
        self.opened = SharedFile(services.descriptors, self.release)
        self.context = Context(services, self.opened)

    def release(self) -> None:
        if self._services.descriptors.devices.pop(self.opened.inode, None):
            self.context.release()
            self.opened.close()

    def write(self, call: Call) -> None:
        _, address, count = call.args[:3]
        if not _HEADER.size <= count <= _LONGEST:
            raise invalid(f"{count} bytes are no command")
        data = call.read(address, count)
        number, in_words, _ = _HEADER.unpack_from(data)
        name = ""
        try:
            if not number & abi.EXTENDED and in_words * 4 != count:
                raise invalid("the command's header gives another length than was written")
            if number == data_path.POST_SEND:
                name = call.name = "post_send"
                data_path.post_send(self.context, call, data)
            elif command := COMMANDS.get(number):
                name = call.name = command.name
                self._carry_out(command, call, data)
            else:
                raise self._services.unsupported(abi.UNSUPPORTED.get(number) or _nameless(number))
        except OSError as error:
            self._services.refuse(call, name or _nameless(number), error)

    def _carry_out(self, command: Command, call: Call, data: bytes) -> None:
        number, in_words, out_words = _HEADER.unpack_from(data)
        context, size = self.context, command.response_size
        if context.events is None and number != 0:
            raise invalid("get_context must come first")
        if not command.destroys:
            context.device.check_present()
        self._services.begin(command.name)
        if number & abi.EXTENDED:
            response, body, extra, room, provider_room = _extended(data, in_words, out_words)
        else:
            split = _HEADER.size + command.request_size
            body, extra = data[_HEADER.size : split], data[split:]
            if len(body) < command.request_size or out_words * 4 < size:
                raise VerbsError(errno.ENOSPC, "the command or its response is cut short")
            response = _ADDRESS.unpack_from(body)[0] if size else 0
            room, provider_room = size, out_words * 4 - size
        if size:  # so that a bad pointer fails the command before it has done anything
            call.write(response, bytes(room + provider_room))
        fields = parse(command.request, body)
        answer = command.handle(Request(context, call, fields, extra, provider_room))
        if size:
            core, provider = answer if isinstance(answer, tuple) else (answer, b"")
            if number & abi.EXTENDED:
                core.response_length = min(room, size)
            call.write(response, bytes(core)[:room].ljust(room, b"\0") + provider[:provider_room])
        finish, scheduler = partial(call.answer, len(data)), self._services.scheduler
        if command.only_looks:
            scheduler.found_nothing(call, f"a change, calling {command.name} in a loop", finish)
        else:
            finish()
            if command.name == "req_notify_cq":
                scheduler.rouse()
            else:
                scheduler.stir()


def _nameless(number: int) -> str:
    return f"uverbs command {number:#x}"


def _extended(data: bytes, in_words: int, out_words: int) -> tuple[int, bytes, bytes, int, int]:
    """The response's address, both parts of the request, and the room for both of the response."""
    start = _EXTENDED_HEADER.size
    if len(data) < start:
        raise invalid("the command's header is cut short")
    response, provider_in, provider_out, reserved = _EXTENDED_HEADER.unpack_from(data)
    split = start + in_words * 8
    if reserved or split + provider_in * 8 != len(data) or not (response and out_words):
        raise invalid("the command's header does not fit the command")
    return response, data[start:split], data[split:], out_words * 8, provider_out * 8
