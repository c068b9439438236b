"""The structures of rdma/ib_user_verbs.h that we read and write. Fields keep the kernel's names."""

from nodes.kernel.layout import layout

EXTENDED = 0x80000000

OnlyResponse = layout("response:u64")
Handle = layout("handle:u32")
HandleWithResponse = layout("response:u64 handle,reserved:u32")
EventsReported = layout("events_reported:u32")

GetContextResp = layout("async_fd,num_comp_vectors:u32")
QueryDeviceResp = layout(
    "fw_ver,node_guid,sys_image_guid,max_mr_size,page_size_cap:u64 "
    "vendor_id,vendor_part_id,hw_ver,max_qp,max_qp_wr,device_cap_flags,max_sge,max_sge_rd:u32 "
    "max_cq,max_cqe,max_mr,max_pd,max_qp_rd_atom,max_ee_rd_atom,max_res_rd_atom:u32 "
    "max_qp_init_rd_atom,max_ee_init_rd_atom,atomic_cap,max_ee,max_rdd,max_mw:u32 "
    "max_raw_ipv6_qp,max_raw_ethy_qp,max_mcast_grp,max_mcast_qp_attach:u32 "
    "max_total_mcast_qp_attach,max_ah,max_fmr,max_map_per_fmr,max_srq,max_srq_wr,max_srq_sge:u32 "
    "max_pkeys:u16 local_ca_ack_delay,phys_port_cnt:u8 reserved:u8[4]"
)
ExQueryDevice = layout("comp_mask,reserved:u32")
ExQueryDeviceResp = layout(
    "base:Base comp_mask,response_length:u32 odp_caps:u64[3] "
    "timestamp_mask,hca_core_clock,device_cap_flags_ex:u64 other_caps:u64[9]",
    Base=QueryDeviceResp,
)
QueryPort = layout("response:u64 port_num:u8")
QueryPortResp = layout(
    "port_cap_flags,max_msg_sz,bad_pkey_cntr,qkey_viol_cntr,gid_tbl_len:u32 "
    "pkey_tbl_len,lid,sm_lid:u16 state,max_mtu,active_mtu,lmc,max_vl_num,sm_sl,subnet_timeout:u8 "
    "init_type_reply,active_width,active_speed,phys_state,link_layer,flags,reserved:u8"
)

RegMr = layout("response,start,length,hca_va:u64 pd_handle,access_flags:u32")
RegMrResp = layout("mr_handle,lkey,rkey:u32")
ReregMr = layout(
    "response:u64 mr_handle,flags:u32 start,length,hca_va:u64 pd_handle,access_flags:u32"
)
ReregMrResp = layout("lkey,rkey:u32")
AllocMw = layout("response:u64 pd_handle:u32 mw_type:u8")
AllocMwResp = layout("mw_handle,rkey:u32")

_CQ = "user_handle:u64 cqe,comp_vector:u32 comp_channel:s32"
CreateCq = layout(f"response:u64 {_CQ} reserved:u32")
CreateCqResp = layout("cq_handle,cqe:u32")
ExCreateCq = layout(f"{_CQ} comp_mask,flags,reserved:u32")
ExCreateCqResp = layout("base:Base comp_mask,response_length:u32", Base=CreateCqResp)
ResizeCq = layout("response:u64 cq_handle,cqe:u32")
ResizeCqResp = layout("cqe,reserved:u32")
ReqNotifyCq = layout("cq_handle,solicited_only:u32")
DestroyCqResp = layout("comp_events_reported,async_events_reported:u32")

AhAttr = layout(
    "dgid:u8[16] flow_label:u32 sgid_index,hop_limit,traffic_class,pad:u8 "
    "dlid:u16 sl,src_path_bits,static_rate,is_global,port_num,reserved:u8"
)
CreateAh = layout("response,user_handle:u64 pd_handle,reserved:u32 attr:Attr", Attr=AhAttr)
Mcast = layout("gid:u8[16] qp_handle:u32 mlid,reserved:u16")

CAPS = "max_send_wr,max_recv_wr,max_send_sge,max_recv_sge,max_inline_data"
_QP = (
    f"user_handle:u64 pd_handle,send_cq_handle,recv_cq_handle,srq_handle,{CAPS}:u32 "
    "sq_sig_all,qp_type,is_srq,reserved:u8"
)
CreateQp = layout(f"response:u64 {_QP}")
CreateQpResp = layout(f"qp_handle,qpn,{CAPS},reserved:u32")
ExCreateQp = layout(f"{_QP} comp_mask,create_flags,rwq_ind_tbl_handle,source_qpn:u32")
ExCreateQpResp = layout("base:Base comp_mask,response_length:u32", Base=CreateQpResp)
QpDest = layout(
    "dgid:u8[16] flow_label:u32 dlid,reserved:u16 "
    "sgid_index,hop_limit,traffic_class,sl,src_path_bits,static_rate,is_global,port_num:u8"
)
_NUMBERS = "qkey,rq_psn,sq_psn,dest_qp_num,qp_access_flags"
_STATES = "qp_state,cur_qp_state,path_mtu,path_mig_state"
_BYTES = (
    "max_rd_atomic,max_dest_rd_atomic,min_rnr_timer,port_num,timeout,retry_cnt,rnr_retry,"
    "alt_port_num,alt_timeout"
)
ModifyQp = layout(
    f"dest,alt_dest:Dest qp_handle,attr_mask,{_NUMBERS}:u32 pkey_index,alt_pkey_index:u16 "
    f"{_STATES},en_sqd_async_notify,{_BYTES}:u8 reserved:u8[2]",
    Dest=QpDest,
)
QueryQpResp = layout(
    f"dest,alt_dest:Dest {CAPS},{_NUMBERS}:u32 pkey_index,alt_pkey_index:u16 "
    f"{_STATES},sq_draining,{_BYTES},sq_sig_all:u8 reserved:u8[5]",
    Dest=QpDest,
)
QpAttr = layout(
    f"qp_attr_mask,{_STATES},{_NUMBERS}:u32 ah_attr,alt_ah_attr:Attr {CAPS}:u32 "
    f"pkey_index,alt_pkey_index:u16 en_sqd_async_notify,sq_draining,{_BYTES}:u8 reserved:u8[5]",
    Attr=AhAttr,
)

_SRQ = "pd_handle,max_wr,max_sge,srq_limit"
CreateSrq = layout(f"response,user_handle:u64 {_SRQ}:u32")
CreateXsrq = layout(f"response,user_handle:u64 srq_type,{_SRQ},max_num_tags,xrcd,cq:u32")
CreateSrqResp = layout("srq_handle,max_wr,max_sge,srqn:u32")
ModifySrq = layout("srq_handle,attr_mask,max_wr,srq_limit:u32")
QuerySrqResp = layout("max_wr,max_sge,srq_limit,reserved:u32")

UNSUPPORTED = {
    6: "modify_ah",
    7: "query_ah",
    12: "query_mr",
    15: "bind_mw",
    22: "peek_cq",
    37: "open_xrcd",
    38: "close_xrcd",
    40: "open_qp",
    EXTENDED | 26: "modify_qp with a rate limit",
    EXTENDED | 50: "create_flow",
    EXTENDED | 51: "destroy_flow",
    EXTENDED | 52: "create_wq",
    EXTENDED | 55: "create_rwq_ind_table",
    EXTENDED | 57: "modify_cq",
}
"""Names for the report."""
