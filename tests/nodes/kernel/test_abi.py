"""The structures that we read and write, against the system's headers as C sees them."""

import ctypes
import importlib
import pkgutil
import re
import struct
import subprocess
from functools import cache
from typing import NamedTuple

import pytest

from nodes.kernel import ucma, uverbs
from nodes.kernel.layout import Layout
from tests.support.commands import need_compiler

HEADERS = "".join(
    f"#include <{name}.h>\n"
    for name in ["stddef", "stdio", "rdma/ib_user_verbs", "rdma/rdma_user_cm", "rdma/rdma_user_rxe"]
)

# Each of our structures, and those of the kernel that it stands for. `ours=theirs` renames a field,
# and `<field` says that ours ends before that one. Those not listed have our name in snake case.
UVERBS = {
    "OnlyResponse": ["get_context", "query_device", "alloc_pd", "create_comp_channel"],
    "Handle": [
        "alloc_pd_resp handle=pd_handle",
        "dealloc_pd handle=pd_handle",
        "dereg_mr handle=mr_handle",
        "dealloc_mw handle=mw_handle",
        "create_ah_resp handle=ah_handle",
        "destroy_ah handle=ah_handle",
        "create_comp_channel_resp handle=fd",
    ],
    "HandleWithResponse": [
        "destroy_cq handle=cq_handle",
        "destroy_qp handle=qp_handle",
        "query_qp handle=qp_handle reserved=attr_mask",
        "destroy_srq handle=srq_handle",
        "query_srq handle=srq_handle",
    ],
    "EventsReported": ["destroy_qp_resp", "destroy_srq_resp"],
    "ExQueryDeviceResp": ["ex_query_device_resp other_caps=rss_caps..reserved"],
    "AhAttr": [
        "ah_attr dgid=grh.dgid flow_label=grh.flow_label sgid_index=grh.sgid_index "
        "hop_limit=grh.hop_limit traffic_class=grh.traffic_class pad=grh.reserved"
    ],
    "Mcast": ["attach_mcast", "detach_mcast"],
    "CreateXsrq": ["create_xsrq xrcd=xrcd_handle cq=cq_handle"],
}
UCMA = {
    "Number": [
        "create_id_resp value=id",
        "destroy_id_resp value=events_reported",
        "migrate_resp value=events_reported",
    ],
    "Id": ["resolve_route value=timeout_ms", "listen value=backlog", "notify value=event"],
    "OnlyId": ["disconnect"],
    "Query": [
        "query value=option",
        "destroy_id value=reserved",
        "init_qp_attr value=qp_state",
        "migrate_id value=fd",
    ],
    "ResolveAddr": ["resolve_addr src=src_addr dst=dst_addr"],
    "QueryAddrResp": ["query_addr_resp src=src_addr dst=dst_addr"],
    "QueryPathResp": [
        "query_path_resp flags=path_data[0].flags reserved1=path_data[0].reserved "
        "path_rec=path_data[0].path_rec <path_data[1]"
    ],
    "Connect": ["connect <ece"],
    "Accept": ["accept <ece"],
    "WriteCmEvent": ["write_cm_event arg=param.arg <param.ud.ah_attr"],
}

_WC = "wr_id status opcode vendor_err byte_len ex qp_num src_qp wc_flags pkey_index slid sl"
# Formats of the struct module: the kernel's structure, the member that the format starts at, and
# the member that each value is. In the last column, a format that ends early says where.
FORMATS = {
    "ucma.file._HEADER": ("rdma_ucm_cmd_hdr", "", "cmd in out", ""),
    "uverbs.file._HEADER": ("ib_uverbs_cmd_hdr", "", "command in_words out_words", ""),
    "uverbs.file._EXTENDED_HEADER": (
        "{ struct ib_uverbs_cmd_hdr first; struct ib_uverbs_ex_cmd_hdr ex; }",
        "",
        "ex.response ex.provider_in_words ex.provider_out_words ex.cmd_hdr_reserved",
        "",
    ),
    "uverbs.file._ADDRESS": ("ib_uverbs_get_context", "", "response", ""),
    "uverbs.context._ASYNC_EVENT": ("ib_uverbs_async_event_desc", "", "element event_type", ""),
    "uverbs.cq_commands._EVENT": ("ib_uverbs_comp_event_desc", "", "cq_handle", ""),
    "uverbs.completions._WC": ("ib_uverbs_wc", "", f"{_WC} dlid_path_bits port_num", ""),
    "uverbs.srq_commands._ADDRESS": ("rxe_modify_srq_cmd", "", "mmap_info_addr", ""),
    "uverbs.rings.MMAP_INFO": ("mminfo", "", "offset size", ""),
    "uverbs.receives.SGE": ("rxe_sge", "", "addr length lkey", ""),
    "uverbs.receives._WQE": ("rxe_recv_wqe", "", "wr_id dma.num_sge", "dma.sge"),
    "uverbs.data_path._POST": (
        "{ struct ib_uverbs_cmd_hdr first; struct ib_uverbs_post_send post; }",
        "",
        "post.qp_handle",
        "",
    ),
    "uverbs.sends.SEND_WR": (
        "rxe_send_wr",
        "",
        "wr_id reserved opcode send_flags ex wr.atomic",
        "wr.ud.av",
    ),
    "uverbs.shims._POINTER": ("{ void *pointer; }", "", "pointer", ""),
    "uverbs.sends._DMA": ("rxe_dma_info", "", "length num_sge", "sge_offset"),
    "uverbs.sends._RDMA": ("rxe_send_wr", "wr.rdma", "remote_addr rkey", "reserved"),
    "uverbs.sends._ATOMIC": (
        "rxe_send_wr",
        "wr.atomic",
        "remote_addr compare_add swap rkey",
        "reserved",
    ),
    "uverbs.sends._BIND": ("rxe_send_wr", "wr.mw", "addr length mr_lkey mw_rkey rkey access", ""),
    "uverbs.sends._RING_UD": ("rxe_send_wr", "wr.ud", "remote_qpn remote_qkey ah_num", "pad"),
    "uverbs.sends._FLUSH": ("rxe_send_wr", "wr.flush", "remote_addr length rkey type level", "-"),
}
OFFSETS = {
    "uverbs.sends._DMA_AT": "offsetof(struct rxe_send_wqe, dma)",
    "uverbs.sends._MARK_AT": "offsetof(struct rxe_send_wqe, mask)",
    "uverbs.sends.WQE_SIZE": "offsetof(struct rxe_send_wqe, dma.sge)",
    "uverbs.rings._HEADER": "offsetof(struct rxe_queue_buf, data)",
    "uverbs.rings._PRODUCER": "offsetof(struct rxe_queue_buf, producer_index) / 4",
    "uverbs.rings._CONSUMER": "offsetof(struct rxe_queue_buf, consumer_index) / 4",
    "uverbs.completions._QP_NUM": "(offsetof(struct ib_uverbs_wc, qp_num) - 4) / 4",
}
NEWER = {"uverbs.sends._FLUSH": "} flush;", "ucma.abi.WriteCmEvent": "rdma_ucm_write_cm_event"}
"""What Debian 12's headers lack, and the text by which a header shows that it has it."""

OURS = {
    f"{package.__name__.split('.')[-1]}.{module.name}.{name}": value
    for package in (ucma, uverbs)
    for module in pkgutil.iter_modules(package.__path__)
    for name, value in vars(importlib.import_module(f"{package.__name__}.{module.name}")).items()
}


class Claim(NamedTuple):
    expression: str  # in C
    value: int


def start(kind, member):
    return f"offsetof({kind}, {member})"


def end(kind, member):
    return f"{start(kind, member)} + sizeof((({kind} *)0)->{member})"


def layout_claims(name):
    package, _, short = name.split(".")
    prefix, table = ("rdma_ucm_", UCMA) if package == "ucma" else ("ib_uverbs_", UVERBS)
    ours = OURS[name]
    for line in table.get(short, [re.sub("(?<=.)([A-Z])", r"_\1", short).lower()]):
        theirs, *notes = line.split()
        kind = f"struct {prefix}{theirs}"
        renamed = dict(note.split("=") for note in notes if "=" in note)
        stops = [start(kind, note[1:]) for note in notes if note[0] == "<"]
        yield Claim(stops[0] if stops else f"sizeof({kind})", ctypes.sizeof(ours))
        for field, _ in ours._fields_:
            place, members = getattr(ours, field), renamed.get(field, field).split("..")
            yield Claim(start(kind, members[0]), place.offset)
            yield Claim(end(kind, members[-1]), place.offset + place.size)


def format_claims(name):
    theirs, base, members, stop = FORMATS[name]
    kind, so_far, places = f"struct {theirs}", "", []
    if base:
        kind = f"__typeof__((({kind} *)0)->{base})"
    for count, code in re.findall(r"(\d*)(\D)", OURS[name].format):
        for item in [count + code] if code in "sx" else [code] * int(count or 1):
            so_far += item
            if code != "x":
                places.append((struct.calcsize(so_far), struct.calcsize(item)))
    for member, (after, size) in zip(members.split(), places, strict=True):
        yield Claim(start(kind, member), after - size)
        yield Claim(end(kind, member), after)
    if stop != "-":
        yield Claim(start(kind, stop) if stop else f"sizeof({kind})", OURS[name].size)


def is_layout(name):
    ours, (package, module, _) = OURS[name], name.split(".")
    if not (module == "abi" and isinstance(ours, type) and issubclass(ours, Layout)):
        return False
    return package == "uverbs" or ours not in vars(uverbs.abi).values()


CLAIMS = {name: list(layout_claims(name)) for name in OURS if is_layout(name)}
CLAIMS |= {name: list(format_claims(name)) for name in FORMATS}
CLAIMS |= {name: [Claim(expression, OURS[name])] for name, expression in OFFSETS.items()}


@cache
def lacking():
    text = subprocess.check_output([need_compiler(), "-E", "-"], input=HEADERS, text=True)
    return {name for name, sign in NEWER.items() if sign not in text}


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    asked = [c.expression for name in CLAIMS if name not in lacking() for c in CLAIMS[name]]
    body = "".join(f'printf("%zu\\n", (size_t)({expression}));\n' for expression in asked)
    program = tmp_path_factory.mktemp("abi") / "sizes"
    source = f"{HEADERS}int main(void) {{\n{body}}}\n"
    subprocess.check_output([need_compiler(), "-xc", "-o", program, "-"], input=source, text=True)
    return dict(zip(asked, map(int, subprocess.check_output([program]).split()), strict=True))


@pytest.mark.parametrize("name", CLAIMS)
def test_it_is_laid_out_as_in_the_systems_headers(name, measured):
    if name in lacking():
        pytest.skip("the system's headers are older than this structure")
    assert [Claim(text, measured[text]) for text, _ in CLAIMS[name]] == CLAIMS[name]


def test_no_format_is_left_out():
    listed = [OURS.get(name) for name in FORMATS]
    formats = {name: ours for name, ours in OURS.items() if isinstance(ours, struct.Struct)}
    assert [name for name, ours in formats.items() if ours not in listed] == []
