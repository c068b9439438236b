"""The structures of rdma/rdma_user_cm.h that we read and write. Fields keep the kernel's names."""

from nodes.kernel.layout import layout
from nodes.kernel.uverbs.abi import AhAttr

Number = layout("value:u32")
Id = layout("id,value:u32")
OnlyId = layout("id:u32")
Query = layout("response:u64 id,value:u32")
CreateId = layout("uid,response:u64 ps:u16 qp_type:u8")
Bind = layout("id:u32 addr_size,reserved:u16 addr:u8[128]")
ResolveAddr = layout("id,timeout_ms:u32 src_size,dst_size:u16 reserved:u32 src,dst:u8[128]")
QueryAddrResp = layout(
    "node_guid:u64 port_num,reserved:u8 pkey,src_size,dst_size:u16 src,dst:u8[128] "
    "ibdev_index,reserved1:u32"
)
QueryPathResp = layout("num_paths,reserved,flags,reserved1:u32 path_rec:u8[64]")
ConnParam = layout(
    "qp_num,qkey:u32 private_data:u8[256] private_data_len,srq,responder_resources:u8 "
    "initiator_depth,flow_control,retry_count,rnr_retry_count,valid:u8"
)
UdParam = layout(
    "qp_num,qkey:u32 ah_attr:Attr private_data:u8[256] private_data_len:u8 reserved:u8[7]",
    Attr=AhAttr,
)
Connect = layout("conn_param:Param id,reserved:u32", Param=ConnParam)
Accept = layout("uid:u64 conn_param:Param id,reserved:u32", Param=ConnParam)
Reject = layout("id:u32 private_data_len,reason:u8 reserved:u8[2] private_data:u8[256]")
GetEvent = layout("response:u64")
EventResp = layout("uid:u64 id,event:u32 status:s32 param:u8[304] reserved:u32 ece:u32[2]")
SetOption = layout("optval:u64 id,level,optname,optlen:u32")
JoinMcast = layout("response,uid:u64 id:u32 addr_size,join_flags:u16 addr:u8[128]")
WriteCmEvent = layout("id,reserved,event:u32 status:s32 arg:u8[8]")

UNSUPPORTED = {
    2: "bind_ip",
    3: "resolve_ip",
    5: "query_route",
    13: "get_option",
    16: "join_ip_mcast",
}
"""librdmacm uses these only on kernels older than 3.11."""
