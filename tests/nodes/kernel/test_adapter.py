"""The adapter's limits, strict rules and removal, as a C program meets them."""

import errno
import gc
import os
import resource

import pytest

from nodes.kernel.processes import Process
from tests.support.commands import commands, compiled, stock, succeeding
from tests.support.pairs import FABRICS


def case(name, fabric="roce", faults=(), **adapter):
    document = commands(node=f"{compiled('adapter')} {name} {{node}}")
    settings = {"adapter": adapter}
    return document | {"fabric": fabric, "faults": list(faults), "settings": settings}


def printed(document, clock="virtual"):
    return succeeding(document, clock).trace.output("node")


@pytest.mark.parametrize(
    ("name", "rule", "forgiven", "punished"),
    [
        ("send_slots", "send-slots", "0 0", f"{errno.ENOMEM} 0"),
        ("read_depth", "responder-resources", "answered", "refused"),
        ("cq_cleanup", "cq-cleanup", "0123", "13"),
    ],
)
def test_a_strict_rule_holds_for_a_command(name, rule, forgiven, punished):
    assert printed(case(name, strict=False)) == forgiven
    trace = succeeding(case(name)).trace
    assert (trace.output("node"), trace.events("strict")[0]["rule"]) == (punished, rule)


def test_a_strict_adapter_frees_a_receive_slot_as_it_is_polled():
    assert succeeding(case("one_receive", strict=True)).trace.events("strict") == []


def test_a_send_queue_ends_at_the_limit_even_if_its_ring_is_larger():
    assert printed(case("full_queue", max_qp_wr=5)) == "5"


def test_a_small_message_fits_inline_unasked():
    succeeding(case("small_inline"))


def test_queues_cost_the_node_no_descriptors():
    document, (soft, hard) = case("many_queues"), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    try:
        succeeding(document)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_a_command_leaves_no_descriptor_or_mapping_in_the_node():
    def held():
        with open("/proc/self/maps") as maps:
            return len(os.listdir("/proc/self/fd")), maps.read().count("memfd:uverbs")

    document = case("removal", faults=UNPLUG)
    succeeding(document)
    gc.collect()
    gc.disable()
    try:
        before = held()
        succeeding(document)
        assert held() == before
    finally:
        gc.enable()


@pytest.mark.parametrize("clock", ["virtual", "udp"])
def test_regions_outlast_the_main_thread(clock):
    assert printed(case("main_thread_exits"), clock) == "still here"


def test_a_write_to_a_process_that_is_dying_gets_no_nak():
    succeeding(case("write_to_the_dead"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fabric", "strict"),
    [("roce", True), ("ib", True), ("iwarp", False)],
)
def test_random_calls_on_live_connections(fabric, strict):
    document = case("", fabric, strict=strict)
    document["nodes"]["node"]["command"] = f"{compiled('random_calls')} 1 12000"
    reached = dict(map(str.split, printed(document).splitlines()))
    assert [name for name, count in reached.items() if int(count) < 5] == [] and len(reached) == 3


def test_listeners_for_ipv6_alone_and_for_ipv4_share_a_port():
    succeeding(case("both_families"))


def test_listening_by_gid_is_refused_with_the_reason():
    (refused,) = succeeding(case("by_gid", fabric="ib")).trace.events("refused")
    assert "AF_IB" in refused["why"]


UNPLUG = "change-address node at=1s", "remove-device node at=2s"


@pytest.mark.parametrize("fabric", FABRICS)
def test_removing_the_device_wakes_every_wait_and_spares_a_wildcard_listener(fabric):
    succeeding(case("removal", fabric, UNPLUG))


def test_sysfs_follows_the_port_and_the_device():
    script = "for i in 1 2 3 4; do cat /sys/class/infiniband/*/ports/1/state; sleep 2; done 2>&-"
    faults = ["link-down node at=1s for=2s", "remove-device node at=5s"]
    document = commands(node=["sh", "-c", script]) | {"faults": faults}
    assert printed(document).splitlines() == ["4: ACTIVE", "1: DOWN", "4: ACTIVE"]


@pytest.mark.parametrize("fabric", FABRICS)
def test_a_qp_may_go_while_its_connection_is_being_made(fabric):
    succeeding(case("early_destroy", fabric))


@pytest.fixture
def no_borrowing(monkeypatch):
    """As under Docker's default seccomp profile."""

    def forbidden(self, number):
        raise PermissionError(errno.EPERM, "pidfd_getfd")

    monkeypatch.setattr(Process, "borrow", forbidden)


@pytest.mark.pure
def test_a_timerfd_works_where_descriptors_cannot_be_borrowed(no_borrowing):
    succeeding(commands(node=compiled("timerfd")), "virtual")


@pytest.mark.parametrize("clock", ["virtual", "udp"])
@pytest.mark.pure
def test_commands_work_where_descriptors_cannot_be_borrowed(no_borrowing, clock):
    line = stock("ibv_rc_pingpong -g 0 -n 3")
    duplicating = f"{compiled('process')} descriptors {{third}}"
    succeeding(commands(server=line, client=f"{line} {{server}}", third=duplicating), clock)


@pytest.mark.pure
def test_datagrams_reach_localhost_where_descriptors_cannot_be_borrowed(no_borrowing):
    succeeding(commands(node=[compiled("files"), "datagrams"]), "udp")


def test_a_handle_of_nothing_is_enoent_and_one_of_another_kind_einval():
    assert printed(case("bad_handles")) == f"{errno.ENOENT} {errno.EINVAL}"


@pytest.mark.parametrize("clock", ["virtual", "processes"])
def test_a_receive_that_is_posted_after_the_error_is_flushed(clock):
    assert printed(case("drain"), clock) == "1 7 5"


@pytest.mark.pure
def test_real_time_never_stops_looking_for_such_a_receive(monkeypatch):
    monkeypatch.setattr("nodes.kernel.uverbs.qp_commands._LAST_LOOK", 100_000)  # the first is last
    assert printed(case("drain") | {"time_limit": 20}, "udp") == "1 7 5"
