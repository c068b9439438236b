"""What a device file is lent by the kernel around it."""

import errno
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar, get_args

from nodes.base.timers import Callback
from nodes.host.node import Node
from nodes.kernel.call import Call
from nodes.kernel.descriptors import Descriptors
from nodes.kernel.processes import Process, ProcessTable
from nodes.kernel.scheduler import Scheduler
from nodes.kernel.stacks.origins import Origin
from nodes.kernel.sysfs import SysfsDevice
from nodes.verbs.provider import CommandVerb
from nodes.verbs.strict import Strictness
from nodes.verbs.types import VerbsError

_DESTROYS = "destroy_", "dealloc_", "dereg_"
T = TypeVar("T")
_LOGGED_REFUSALS = 200  # later ones are only counted, since a program may retry without end
_ALIASES = {"get_context": "open_device", "query_device_ex": "query_device"}
_OURS = frozenset(get_args(CommandVerb))


@dataclass
class Services:
    node: Node
    adapter: SysfsDevice
    descriptors: Descriptors
    scheduler: Scheduler
    on_listen: Callback
    by_address: dict[tuple[Process, int], object] = field(default_factory=dict)
    """CQs, QPs and SRQs, by where libibverbs keeps them."""
    _noted: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        device, virtual = self.node.device, self.scheduler.virtual
        if device.adapter.strict is None and not device.strict:  # a command is bound for hardware
            device.strict = Strictness(self.node.env, virtual)
        if virtual:
            device.buffers.thorough = True
            device.buffers.start()

    @property
    def processes(self) -> ProcessTable:
        return self.scheduler.processes

    def post_for(self, call: Call, pull: Callable[[], T]) -> T:
        """Takes in what a call has posted, in such a way that the checks can say where that was."""
        return self.post_from(partial(self.scheduler.origins.of, call), pull)

    def post_from(self, locate: Callable[[], Origin], pull: Callable[[], T]) -> T:
        buffers = self.node.device.buffers
        usual, buffers.locate = buffers.locate, locate
        try:
            return pull()
        finally:
            buffers.locate = usual

    def begin(self, verb: str) -> None:
        """Lets a rule fail a verb that no engine begins."""
        if (faults := self.node.device.faults) and (verb := _ALIASES.get(verb, verb)) in _OURS:
            faults.verb(verb)

    def refused(self, command: str, error: OSError, **fields: bool) -> None:
        """Linux gives a program only the errno. The log also says why."""
        env = self.node.env
        env.counters["refused_calls"] += 1
        if env.counters["refused_calls"] <= _LOGGED_REFUSALS:
            name = errno.errorcode.get(error.errno or 0, "")
            env.log("kernel", "refused", call=command, errno=name, why=error.strerror, **fields)

    def refuse(self, call: Call, command: str, error: OSError) -> None:
        """Trying the same again and again, as with a full queue, counts as spinning."""
        if error.errno == errno.EBUSY and command.startswith(_DESTROYS) and not call.answered:
            self.scheduler.history.busy(call, error.strerror or "")
            self.refused(command, error, leak=True)
        else:
            self.refused(command, error)
        if not call.answered:
            fail = partial(call.fail, error.errno or errno.EINVAL)
            self.scheduler.found_nothing(call, f"{command} to succeed, calling it in a loop", fail)

    def note(self, why: str) -> None:
        """For the report, once."""
        if why not in self._noted and len(self._noted) < _LOGGED_REFUSALS:
            self._noted.add(why)
            self.node.env.log("kernel", "note", why=why)

    def unsupported(self, command: str) -> VerbsError:
        why = f"{command} is not supported, so the program got EOPNOTSUPP"
        self.note(why)
        return VerbsError(errno.EOPNOTSUPP, why)
