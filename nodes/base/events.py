"""Every event, counter and drop reason, by the name that it has in a run's files.

mypy holds the engines to these lists, and a scenario's expectations are checked against them.
Released names keep their spelling. Two kinds of events take their names from elsewhere: those of
an API are the members of its enum (`CmEventType`, `AsyncEventType`, DAPL's `EventNumber`), and a
program declares its own in `EVENTS`.
"""

from collections import defaultdict
from typing import Literal, cast, get_args

FateName = Literal[
    "dropped",
    "duplicated",
    "delayed",
    "reordered",
    "corrupted",
    "changed",
    "injected",
]
"""What a rule or a hook did to a packet. Each is an event, and a counter `fault_NAME`."""

CommonEvent = Literal[
    # Faults
    FateName,
    "killed",
    "paused",
    "resumed",
    "link-down",
    "link-up",
    "link-slow",
    "cut",
    "fail-qp",
    "remove-device",
    "change-address",
    "change-gids",
    "fail-wr",
    "fail-verb",
    # Verbs
    "completion",
    "bad-completion",
    "qp-state",
    "strict",
    "misuse",
    # Transports
    "drop",
    "retry",
    "nak",
    "duplicate",
    "cnp",
    "gave-up",
    # Connection management
    "cm-state",
    "reject",
    "deadlock",
    # A timed network
    "pfc-deadlock",
    "pfc-watchdog",
    "rerouted",
    # Commands
    "refused",
    "note",
    "listening",
    "died",
    "exited",
    "call",
    "preempted",
    "delay-socket",
    "reset-socket",
    # Programs
    "started",
    "ended",
    "output",
]

InfinibandEvent = Literal[
    "sa_registered",
    "sa_retry",
    "sa_timeout",
    "sa_refused",
]

IwarpEvent = Literal[
    "no-route",
    "tcp-retransmit",
    "tcp-window-probe",
    "tcp-failed",
    "mpa-state",
    "mpa-negotiated",
    "mpa-startup-rule",
    "terminate-sent",
    "terminate-withheld",
    "terminate-received",
]

DaplEvent = Literal[
    "dapl-cm-destroy",
    "dapl-new-attempt",
    "dapl-ep-reinit",
    "dapl-remove-listener",
    "dapl-lookup-failed",
]

WinsockEvent = Literal["socket-state"]

EventName = Literal[CommonEvent, InfinibandEvent, IwarpEvent, DaplEvent, WinsockEvent]

DropReason = Literal[
    # The link
    "truncated",
    "malformed",
    "bad_length",
    "bad_version",
    "bad_icrc",
    "no_route",
    "no_gid",
    "send_error",
    # InfiniBand's link and subnet administrator
    "bad_vcrc",
    "bad_grh",
    "raw_packet",
    "wrong_lid",
    "wrong_gid",
    "wrong_mac",
    "stray_sa",
    # Finding a packet's QP
    "unknown_opcode",
    "unknown_qp",
    "wrong_service",
    "wrong_state",
    "wrong_source",
    "bad_pkey",
    "bad_qkey",
    # RC
    "bad_syndrome",
    "stray_response",
    "forgotten_duplicate",
    "out_of_sequence",
    # UC and UD, which send no NAK
    "incomplete",
    "no_receive",
    "invalid_request",
    "access",
    "operational",
    # Connection management
    "unknown_class",
    "unknown_cm",
    "stray_cm",
    "backlog",
    # iWARP
    "vni",
    "ip_checksum",
    "tcp_checksum",
    "fragment",
    "no_connection",
    "bad_startup_frame",
]
"""Why a stack discarded a packet. Each has a counter `drop_REASON`."""

CounterName = Literal[
    # A port or a QP
    "tx_packets",
    "rx_packets",
    "rx_cnps",
    # A port
    "tx_cnps",
    "rx_marks",
    "link_downs",
    "tx_bytes",
    "rx_bytes",
    "kernel_drops",
    "cm_retries",
    "bad_completions",
    "misuses",
    # Commands
    "commands",
    "device_opens",
    "deaths",
    "refused_calls",
    # An RC requester
    "timeouts",
    "sequence_naks",
    "implicit_naks",
    "rnr_naks_received",
    "retransmitted_psns",
    # An RC responder
    "sequence_naks_sent",
    "selective_naks_sent",
    "rnr_naks_sent",
    "fatal_naks_sent",
    "duplicate_requests",
    # iWARP
    "tcp_retransmits",
    "tcp_fast_retransmits",
    "tcp_timeouts",
    "rx_not_for_us",
    "mpa_startup_rule",
    "half_open_evicted",
    "terminate_sent",
    "terminate_withheld",
    "terminate_received",
]

DROP_REASONS: tuple[DropReason, ...] = get_args(DropReason)
DROP_COUNTERS = {reason: cast(CounterName, f"drop_{reason}") for reason in DROP_REASONS}
FATE_COUNTERS: dict[FateName, CounterName] = {
    fate: cast(CounterName, f"fault_{fate}") for fate in get_args(FateName)
}
COUNTERS: tuple[CounterName, ...] = (
    *get_args(CounterName),
    *FATE_COUNTERS.values(),
    *DROP_COUNTERS.values(),
)


def new_counters() -> dict[CounterName, int]:
    """Not a Counter, nor any subclass of our own, in which each count takes twice as long."""
    return defaultdict(int)
