"""What one command and all that it starts find in place of Linux's RDMA stack."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from nodes.base.timers import Callback
from nodes.host.node import Node
from nodes.kernel.call import Call, Rows
from nodes.kernel.descriptors import Descriptors, DeviceFile
from nodes.kernel.hosts.identity import SSH_DEVICE, Identity
from nodes.kernel.hosts.netlink import RouteSocket
from nodes.kernel.hosts.ssh import RemoteShell
from nodes.kernel.linux.seccomp import NOTIFY, TRACE
from nodes.kernel.linux.stand_ins import StandIns
from nodes.kernel.linux.syscalls import signed
from nodes.kernel.output import Output
from nodes.kernel.scheduler import Scheduler
from nodes.kernel.services import Services
from nodes.kernel.stacks.waits import Waits
from nodes.kernel.syscalls.files import Files, Opener
from nodes.kernel.syscalls.sockets import Sockets
from nodes.kernel.syscalls.table import table
from nodes.kernel.ucma.file import UcmaFile
from nodes.kernel.ucma.ids import Table
from nodes.kernel.uverbs.file import UverbsFile


class Kernel:
    def __init__(
        self,
        node: Node,
        scheduler: Scheduler,
        shell: RemoteShell,
        stand_ins: StandIns,
        output: Output | None,
        on_listen: Callback,
    ) -> None:
        self.node, self.scheduler, self.stand_ins, self.output = node, scheduler, stand_ins, output
        self.identity, self.shell = node.part(Identity), shell
        self.adapter = self.identity.adapters[0]
        self.descriptors = Descriptors(scheduler)
        self.waits = Waits(self.descriptors)
        scheduler.endings.others = self.waits.beside
        scheduler.endings.before_watchdog = self.waits.check
        self.cleanups = ExitStack()
        """For when every process is dead. What they left open is torn down, as a kernel would."""
        self.identity.tree.keep(self.cleanups)
        self.cleanups.callback(self.descriptors.close)
        self.services = services = Services(
            node, self.adapter, self.descriptors, scheduler, on_listen
        )
        devices: dict[bytes, Opener] = {
            SSH_DEVICE: shell.open,
            b"/dev/infiniband/rdma_cm": partial(self._open, partial(UcmaFile, services, Table())),
        }
        for adapter in self.identity.adapters:
            uverbs = partial(UverbsFile, replace(services, node=adapter.node, adapter=adapter))
            devices[b"/dev/infiniband/" + adapter.file.encode()] = partial(self._open, uverbs)
        self.files = Files(
            self.identity.tree, self.descriptors, devices, scheduler.real_path, services.begin
        )
        self.sockets = Sockets(node, scheduler, on_listen)
        scheduler.table = Rows(list(table(self)), TRACE if scheduler.virtual else NOTIFY)

    def describe_threads(self) -> list[str]:
        """One line for each, as in "thread 2 of rping waits for an rdma_cm event"."""
        doings, lines = list(self.scheduler.doings(self.descriptors.names)), []
        for thread, what in doings:
            process, name = thread.process, thread.process.name
            alone = sum(other.process is process for other, _ in doings) == 1
            lines.append(f"{name} {what}" if alone else f"thread {thread.number} of {name} {what}")
        return lines

    def _open(self, make: Callable[[], DeviceFile], call: Call, flags: int) -> int:
        file = make()
        if not isinstance(file, RouteSocket):
            self.scheduler.processes.thread(call.tid).process.opens_device()
        self.descriptors.devices[file.opened.inode] = file

        def give(descriptor: int) -> int:
            os.set_blocking(descriptor, not flags & os.O_NONBLOCK)
            return self.descriptors.give_reserved(call, bool(flags & os.O_CLOEXEC), descriptor)

        try:
            return file.opened.hand_over(give)
        except OSError:
            file.release()
            raise

    def open_netlink(self, call: Call) -> None:
        """SOCK_NONBLOCK and SOCK_CLOEXEC have the values of open's flags."""
        make = partial(RouteSocket, self.node, self.descriptors)
        call.answer(self._open(make, call, call.args[1]))

    def write(self, call: Call) -> None:
        """A write to an ordinary file goes on even while the node is paused."""
        if file := self.descriptors.device(call.tid, signed(call.args[0])):
            write = partial(self._logged, file) if self.scheduler.history.calls_left else file.write
            self.scheduler.in_turn(partial(call.attempt, partial(write, call)))
        else:
            call.proceed()

    def _logged(self, file: DeviceFile, call: Call) -> None:
        thread = self.scheduler.processes.thread(call.tid)
        file.write(call)
        self.scheduler.history.called(thread, call.name)
