"""A port's `counters` and `hw_counters` in sysfs, under the names of mlx5 and of rxe."""

from nodes.host.node import Node
from nodes.verbs.types import WcStatus

# Each name, with the counters of the port or of its QPs, or the completions, whose sum it is.
_PORT = {
    "port_xmit_packets": "tx_packets",
    "port_rcv_packets": "rx_packets",
    "port_rcv_errors": "drop_bad_icrc drop_bad_vcrc drop_truncated drop_malformed drop_bad_length",
    "port_rcv_constraint_errors": "drop_bad_pkey",
    "port_xmit_discards": "drop_no_route drop_send_error",
    "link_downed": "link_downs",
    # These cannot happen here, but scripts expect them.
    "symbol_error": "",
    "link_error_recovery": "",
    "local_link_integrity_errors": "",
    "excessive_buffer_overrun_errors": "",
    "port_rcv_remote_physical_errors": "",
    "port_rcv_switch_relay_errors": "",
    "port_xmit_constraint_errors": "",
    "VL15_dropped": "",
}
_HARDWARE = {
    "duplicate_request": "duplicate_requests",
    # mlx5
    "out_of_buffer": "rnr_naks_sent drop_no_receive",
    "out_of_sequence": "sequence_naks_sent selective_naks_sent",
    "packet_seq_err": "sequence_naks",
    "implied_nak_seq_err": "implicit_naks",
    "local_ack_timeout_err": "timeouts",
    "rnr_nak_retry_err": "rnr_naks_received",
    "req_remote_access_errors": "REM_ACCESS_ERR",
    "req_remote_invalid_request": "REM_INV_REQ_ERR",
    "req_transport_retries_exceeded": "RETRY_EXC_ERR",
    "req_rnr_retries_exceeded": "RNR_RETRY_EXC_ERR",
    "np_ecn_marked_roce_packets": "rx_marks",
    "np_cnp_sent": "tx_cnps",
    "rp_cnp_handled": "rx_cnps",
    "rx_icrc_encapsulated": "drop_bad_icrc",
    # rxe
    "sent_pkts": "tx_packets",
    "rcvd_pkts": "rx_packets",
    "out_of_seq_request": "sequence_naks_sent selective_naks_sent",
    "rcvd_seq_err": "sequence_naks",
    "rcvd_rnr_err": "rnr_naks_received",
    "send_rnr_err": "rnr_naks_sent",
    "completer_retry_err": "timeouts sequence_naks implicit_naks",
    "retry_exceeded_err": "RETRY_EXC_ERR",
    "retry_rnr_exceeded_err": "RNR_RETRY_EXC_ERR",
    "send_err": "drop_send_error",
    "link_downed": "link_downs",
}


def _sums(node: Node, table: dict[str, str]) -> dict[str, int]:
    """Where the port and its QPs both count a thing, the port's count holds theirs."""
    counts = {status.name: node.device.completions[status] for status in WcStatus}
    counts |= node.device.qp_totals() | {str(key): n for key, n in node.env.counters.items()}
    return {
        name: sum(counts.get(part, 0) for part in parts.split()) for name, parts in table.items()
    }


def port_counters(node: Node) -> dict[str, int]:
    """InfiniBand counts data in words of four bytes."""
    sent, received = node.env.counters["tx_bytes"], node.env.counters["rx_bytes"]
    return {"port_xmit_data": sent // 4, "port_rcv_data": received // 4} | _sums(node, _PORT)


def hardware_counters(node: Node) -> dict[str, int]:
    """`lifespan` is how many milliseconds old a value may be."""
    return {"lifespan": 0} | _sums(node, _HARDWARE)
