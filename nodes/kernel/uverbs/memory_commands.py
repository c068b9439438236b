"""Protection domains, regions, windows and address handles."""

import errno
from typing import Any, ClassVar

from nodes.base.path import Path
from nodes.host.node import Node
from nodes.kernel.call import Call
from nodes.kernel.linux.memory import is_mapped
from nodes.kernel.pinning.address_space import AddressSpace
from nodes.kernel.pinning.memory import ProcessMemory
from nodes.kernel.sysfs import PORT
from nodes.kernel.uverbs import abi
from nodes.kernel.uverbs.context import Command, Context, Object, Request, busy
from nodes.kernel.uverbs.device_commands import check_port
from nodes.verbs.memory import MemoryRegion, check_rights
from nodes.verbs.memory.window import MemoryWindow
from nodes.verbs.pd import ProtectionDomain
from nodes.verbs.types import Access, MwType, VerbsError, invalid, member
from wire.codec.inet import FLOW_LABEL_MASK, Envelope

_PAGE_OFFSET = 0xFFF
_TRANSLATION, _NEW_PD, _NEW_ACCESS = 1, 2, 4


class Pd(Object[ProtectionDomain]):
    kind: ClassVar[str] = "PD"
    order = 6
    address_handles = 0

    def destroy(self) -> None:
        if self.address_handles:
            raise busy("the PD still holds an address handle; destroy that first")
        self.engine.destroy()


class Mr(Object[MemoryRegion]):
    kind: ClassVar[str] = "region"
    order = 4


class Mw(Object[MemoryWindow]):
    kind: ClassVar[str] = "window"
    order = 0


class Ah(Object[Path]):
    kind: ClassVar[str] = "address handle"
    order = 5

    def __init__(self, path: Path, pd: Pd) -> None:
        super().__init__(path)
        self._pd = pd
        pd.address_handles += 1

    def destroy(self) -> None:
        self._pd.address_handles -= 1


def alloc_pd(request: Request) -> Any:
    return abi.Handle(handle=request.context.add(Pd(request.context.device.alloc_pd())))


def _pin(context: Context, call: Call, start: int, length: int) -> ProcessMemory:
    scheduler = context.services.scheduler
    process = scheduler.processes.thread(call.tid).process
    space = process.address_space = process.address_space or AddressSpace(process, call.copier)
    if space.before_use:
        space.before_use()
    origin = scheduler.origins.of(call)
    return ProcessMemory(space, context.device, start, length, origin, scheduler.stir)


def reg_mr(request: Request) -> Any:
    context, call, fields = request.context, request.call, request.fields
    pd, access = context.get(Pd, fields.pd_handle), fields.access_flags
    if (fields.start ^ fields.hca_va) & _PAGE_OFFSET:
        raise invalid("the region's address and its iova must have the same offset in a page")
    check_rights(None, access)
    if (fields.start + fields.length) >> 64:
        raise invalid(f"cannot register {fields.length} bytes at {fields.start:#x}")
    writable = bool(access & (Access.LOCAL_WRITE | Access.MW_BIND))
    if not is_mapped(call.tid, fields.start, fields.length, writable):
        state = "writable" if writable else "readable"
        raise VerbsError(
            errno.EFAULT, f"{fields.length} bytes at {fields.start:#x} are not all {state}"
        )
    memory = _pin(context, call, fields.start, fields.length)
    try:
        region = pd.engine.reg_mr(memory, access, addr=fields.hca_va)
    except VerbsError:
        memory.release()
        raise
    return abi.RegMrResp(mr_handle=context.add(Mr(region)), lkey=region.lkey, rkey=region.rkey)


def rereg_mr(request: Request) -> Any:
    context, fields = request.context, request.fields
    region, flags = context.get(Mr, fields.mr_handle).engine, fields.flags
    if not flags or flags & ~(_TRANSLATION | _NEW_PD | _NEW_ACCESS):
        raise invalid(f"{flags:#x} is not a set of changes to a region")
    if flags & _TRANSLATION:
        raise context.services.unsupported("rereg_mr with a new address")
    region.rereg(
        pd=context.get(Pd, fields.pd_handle).engine if flags & _NEW_PD else None,
        access=fields.access_flags if flags & _NEW_ACCESS else None,
    )
    return abi.ReregMrResp(lkey=region.lkey, rkey=region.rkey)


def alloc_mw(request: Request) -> Any:
    context, fields = request.context, request.fields
    window = context.get(Pd, fields.pd_handle).engine.alloc_mw(member(MwType, fields.mw_type))
    return abi.AllocMwResp(mw_handle=context.add(Mw(window)), rkey=window.rkey)


def path_of(context: Context, attr: Any) -> Path:
    """For an ib_uverbs_ah_attr or an ib_uverbs_qp_dest, which name their fields alike."""
    check_port(attr.port_num)
    if attr.is_global:
        context.node.gids.check(attr.sgid_index)
    if not (attr.is_global or context.adapter.is_infiniband or context.adapter.is_iwarp):
        raise invalid("RoCE needs a GID, so give the program a GID index, as in -g 0")
    stack = context.device.stack
    path = stack.path_to(bytes(attr.dgid), attr.dlid, attr.sl & 0xF, bool(attr.is_global))
    if context.node.fabric == "roce":
        path = context.node.gids.route(attr.sgid_index, path)
    envelope = Envelope(attr.hop_limit, attr.traffic_class, attr.flow_label & FLOW_LABEL_MASK)
    return path._replace(envelope=envelope) if attr.is_global else path


def ah_attr(node: Node, path: Path) -> Any:
    gid = node.device.stack.peer_gid(path)
    attr = abi.AhAttr(dlid=path.lid, sl=path.sl, port_num=PORT)
    if gid:
        attr.dgid, attr.is_global, attr.sgid_index = gid, 1, node.gids.index_for(path)
        attr.hop_limit, attr.traffic_class, attr.flow_label, _ = path.envelope
    return attr


def create_ah(request: Request) -> Any:
    context, fields = request.context, request.fields
    pd = context.get(Pd, fields.pd_handle)
    context.device.begin("create_ah")
    handle = context.add(Ah(path_of(context, fields.attr), pd))
    return abi.Handle(handle=handle), bytes(abi.Handle(handle=handle))  # rxe's ah_num


def _destroying(name: str, kind: type[Object[Any]]) -> Command:
    def destroy(request: Request) -> None:
        request.context.destroy(kind, request.fields.handle)

    return Command(name, destroy, abi.Handle, destroys=True)


COMMANDS: dict[int, Command] = {
    3: Command("alloc_pd", alloc_pd, abi.OnlyResponse, abi.Handle),
    4: _destroying("dealloc_pd", Pd),
    5: Command("create_ah", create_ah, abi.CreateAh, abi.Handle),
    8: _destroying("destroy_ah", Ah),
    9: Command("reg_mr", reg_mr, abi.RegMr, abi.RegMrResp),
    11: Command("rereg_mr", rereg_mr, abi.ReregMr, abi.ReregMrResp),
    13: _destroying("dereg_mr", Mr),
    14: Command("alloc_mw", alloc_mw, abi.AllocMw, abi.AllocMwResp),
    16: _destroying("dealloc_mw", Mw),
}
