"""One open of the device: the objects that a program has made through it, by handle."""

import ctypes
import errno
import struct
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from nodes.kernel.call import Call
from nodes.kernel.descriptors import Pipe, SharedFile
from nodes.kernel.services import Services
from nodes.kernel.stacks.history import Takes
from nodes.kernel.sysfs import PORT
from nodes.kernel.uverbs.shims import Shims
from nodes.verbs.types import AsyncEvent, AsyncEventType, VerbsError, invalid

T = TypeVar("T")
_ASYNC_EVENT = struct.Struct("QI4x")
_EVENTS = {"get_cq_event": "a completion event", "get_async_event": "an asynchronous event"}
_PORT_EVENTS = AsyncEventType.PORT_ACTIVE, AsyncEventType.PORT_ERR, AsyncEventType.GID_CHANGE


class EventFile:
    """A completion channel or the asynchronous one. Each record starts with an object's handle."""

    def __init__(self, services: Services, call: Call, record_size: int, verb: str) -> None:
        descriptors = services.descriptors
        self.pipe = Pipe(descriptors, self._release)
        self.number = self.pipe.hand_over(partial(call.give, cloexec=True))
        self._size = record_size
        self._sent: Counter[int] = Counter()
        self._takes: dict[int, Takes] = {}
        self._descriptors, self._verb = descriptors, verb
        descriptors.names[self.pipe.inode] = _EVENTS[verb]
        descriptors.readers[self.pipe.inode] = partial(self._reading, services)

    def _reading(self, services: Services, call: Any) -> None:
        services.begin(self._verb)
        call.then(partial(self._named, call))

    def _named(self, call: Call, result: int) -> int:
        """Only virtual time sees a read."""
        call.name, scheduler = self._verb, self._descriptors.scheduler
        if result == self._size:
            if takes := self._takes.get(int.from_bytes(call.read(call.args[1], 8), "little")):
                takes.add(call, scheduler.origins.of(call), "took an event")
            scheduler.history.called(scheduler.processes.thread(call.tid), self._verb)
        return result

    def _release(self) -> None:
        del self._descriptors.names[self.pipe.inode], self._descriptors.readers[self.pipe.inode]

    def put(self, user_handle: int, record: bytes, takes: Takes | None = None) -> None:
        if self.pipe.put(record):
            self._sent[user_handle] += 1
            if takes:
                self._takes[user_handle] = takes

    def withdraw(self, user_handle: int) -> int:
        """Takes back an object's unread events. The program must acknowledge the count it gives."""
        sent, handle = self._sent.pop(user_handle, 0), struct.pack("Q", user_handle)
        self._takes.pop(user_handle, None)

        def others(unread: bytes) -> bytes:
            records = (unread[at : at + self._size] for at in range(0, len(unread), self._size))
            return b"".join(record for record in records if not record.startswith(handle))

        return max(sent - self.pipe.take_back(others) // self._size, 0) if sent else 0


class Object(Generic[T]):
    """What a handle stands for. `engine` is the node's own object."""

    kind: ClassVar[str] = "object"
    order = 0  # of destruction, when the context goes
    place: Any = None
    acknowledged_at = 0  # where in its structure libibverbs counts its asynchronous events

    def __init__(self, engine: T, user_handle: int = 0) -> None:
        self.engine = engine
        self.user_handle = user_handle
        self.async_takes = Takes("asynchronous event", user_handle + self.acknowledged_at)

    def destroy(self) -> None:
        """Raises VerbsError while something else needs it."""
        engine: Any = self.engine
        engine.destroy()


ObjectType = TypeVar("ObjectType", bound=Object[Any])


class Context:
    def __init__(self, services: Services, shared: SharedFile) -> None:
        self.services = services
        self.node = services.node
        self.device = services.node.device
        self.adapter = services.adapter
        self.shared = shared
        self.events: EventFile | None = None  # from get_context on
        self.channels: dict[int, EventFile] = {}  # by inode
        self.closing = False
        self.shims = Shims(services.scheduler.virtual)
        self.objects: dict[int, Object[Any]] = {}
        self._by_engine: dict[int, Object[Any]] = {}
        self._handles = count(1)  # rxe takes an address handle of 0 for "none"
        self.device.event_observers.append(self._on_event)

    def add(self, made: Object[Any]) -> int:
        handle = next(self._handles)
        self.objects[handle] = self._by_engine[id(made.engine)] = made
        return handle

    def place(self, call: Call, made: Object[Any]) -> None:
        """So that a verb which makes no command can be matched to its object."""
        made.place = self.services.processes.thread(call.tid).process, made.user_handle
        self.services.by_address[made.place] = made

    def get(self, kind: type[ObjectType], handle: int) -> ObjectType:
        found = self.objects.get(handle)
        if not isinstance(found, kind):
            why = f"handle {handle} is no {kind.kind} of this context"
            raise VerbsError(errno.ENOENT if found is None else errno.EINVAL, why)
        return found

    def destroy(self, kind: type[ObjectType], handle: int) -> ObjectType:
        found = self.get(kind, handle)
        found.destroy()
        del self.objects[handle]
        self.services.by_address.pop(found.place, None)
        self._by_engine.pop(id(found.engine), None)
        return found

    def withdraw_events(self, call: Call, destroyed: Object[Any], *others: Takes) -> int:
        address, takes = destroyed.user_handle, destroyed.async_takes
        takes.taken = self.events.withdraw(address) if self.events else 0
        name = "the SRQ" if destroyed.kind == "SRQ" else str(destroyed.engine)
        history = self.services.scheduler.history
        history.destroying(call, name, address, self.device.misuses, *others, takes)
        return takes.taken

    def open_events(self, call: Call) -> int:
        self.events = EventFile(self.services, call, _ASYNC_EVENT.size, "get_async_event")
        return self.events.number

    def _end_channels(self) -> None:
        for file in filter(None, (self.events, *self.channels.values())):
            file.pipe.end()

    def _on_event(self, event: AsyncEvent) -> None:
        if event.type is AsyncEventType.DEVICE_FATAL and self.device.removed:
            soon = self.node.env.soon  # twice, to come after the flushes' completion events
            soon(partial(soon, self._end_channels))
        if event.element is None:
            takes, element = None, PORT if event.type in _PORT_EVENTS else 0
        elif ours := self._by_engine.get(id(event.element)):
            takes, element = ours.async_takes, ours.user_handle
        else:
            return
        if self.events:
            self.events.put(element, _ASYNC_EVENT.pack(element, event.type), takes)
            self.services.scheduler.stir()

    def release(self) -> None:
        self.closing = True
        self.device.event_observers.remove(self._on_event)
        for made in sorted(self.objects.values(), key=lambda made: made.order):
            made.destroy()
            self.services.by_address.pop(made.place, None)
        self.objects.clear()
        self._by_engine.clear()


class Request:
    """One command, as a handler sees it."""

    def __init__(
        self, context: Context, call: Call, fields: Any, provider_data: bytes, provider_room: int
    ) -> None:
        self.context, self.call, self.fields = context, call, fields
        self.provider_data = provider_data  # what follows the fields
        self.provider_room = provider_room  # for what follows the response

    def require_room(self, size: int) -> None:
        if self.provider_room < size:
            raise invalid("the response has no room for the provider's part")


class Command(NamedTuple):
    """`handle` gives the response, with the provider's part in a pair if there is one."""

    name: str
    handle: Callable[[Request], Any]
    request: Any
    response: Any = None
    only_looks: bool = False  # so that asking again and again counts as spinning
    destroys: bool = False  # and so still works once the device has been removed

    @property
    def request_size(self) -> int:
        return ctypes.sizeof(self.request)

    @property
    def response_size(self) -> int:
        return ctypes.sizeof(self.response) if self.response else 0


def busy(why: str) -> VerbsError:
    return VerbsError(errno.EBUSY, why)
