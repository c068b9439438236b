"""Pinned pages, the checks of memory, placement and failing verbs, as a C program meets them."""

import pytest

from nodes.kernel.linux import memory
from tests.support.commands import PROGRAMS, commands, compiled, succeeding
from tests.support.runs import run

CLOCKS = pytest.mark.parametrize("clock", ["virtual", "udp"])
LINES = (PROGRAMS / "memory.c").read_text().splitlines()


def case(words, faults=(), **settings):
    document = commands(node=f"{compiled('memory', debug=True)} {words}")
    return document | {"faults": list(faults), "settings": settings}


def at(mark):
    return next(f"memory.c:{n}" for n, line in enumerate(LINES, 1) if f"/* {mark} */" in line)


def only_misuse(document, clock):
    """The program itself checks where the bytes have gone, so it must succeed."""
    done = run(document, clock)
    assert done.result.nodes["node"].exit == 0, done.trace.output("node")
    assert {problem.kind for problem in done.result.problem_details} == {"misuse"}
    return done.result.problems


@CLOCKS
@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("unmapped", "munmap"),
        ("mapped_over", "mmap"),
        ("discarded", "madvise"),
        ("moved_over", "mremap"),
        ("shrunk", "mremap"),
        ("removed", "madvise"),
        ("detached", "shmdt"),
        ("trimmed", "brk"),
        ("hole", "mmap"),
    ],
)
def test_a_region_keeps_its_pages_and_using_them_is_misuse(name, call, clock):
    (problem,) = only_misuse(case(name), clock)
    assert "stale-region" in problem and f"its pages with {call} at memory.c:" in problem
    succeeding(case(f"{name} fixed"), clock)


@CLOCKS
def test_a_stale_region_is_reported_with_three_lines(clock):
    (problem,) = only_misuse(case("unmapped"), clock)
    assert f"registered it at {at('REGISTER')}" in problem and at("UNMAP") in problem
    assert at("SEND") in problem


def test_a_check_can_be_turned_off_or_expected():
    succeeding(case("unmapped", checks={"ignore": ["stale-region"]}))
    succeeding(case("unmapped") | {"expect": [{"event": "misuse"}]})
    assert only_misuse(case("unmapped", checks={"ignore": ["buffer-in-use"]}), "virtual")


def test_pages_are_pinned_where_linux_has_no_query_for_a_mapping(monkeypatch):
    monkeypatch.setattr(memory, "_PROCMAP_QUERY", 0xC06866FF)
    assert "stale-region" in only_misuse(case("hole"), "virtual")[0]
    succeeding(case("in_a_file"))


@CLOCKS
@pytest.mark.parametrize(
    "name",
    ["harmless_calls", "grown", "in_a_file", "left_behind", "receive_unused", "seen_to_arrive"],
)
def test_no_check_accuses(name, clock):
    succeeding(case(name), clock)


@CLOCKS
def test_pages_outlast_exec(clock):
    assert succeeding(case("after_exec"), clock).trace.output("node") == "old"


@pytest.mark.parametrize(
    ("name", "clock"),
    [
        *(
            (name, clock)
            for name in ("send_changed", "send_rewritten", "unsignalled_send", "read_changed")
            for clock in ("virtual", "udp")
        ),
        ("send_unmapped", "virtual"),
        ("send_unmapped", "udp"),
        ("receive_changed", "virtual"),
    ],
)
def test_a_buffer_is_the_adapters_until_it_is_done(name, clock):
    (problem,) = only_misuse(case(name), clock)
    assert "buffer-in-use" in problem and at("RECEIVE" if "receive" in name else "SEND") in problem
    succeeding(case(f"{name} fixed"), clock)


@pytest.mark.parametrize("name", ["uc_send_changed", "ud_send_changed"])
def test_so_is_that_of_a_send_which_nothing_acknowledges(name):
    (problem,) = only_misuse(case(name), "virtual")
    assert "buffer-in-use: the buffer of the SEND" in problem
    succeeding(case(f"{name} fixed"))


def test_a_thread_that_reads_in_a_loop_needs_few_calls_to_reach_a_retry():
    done = succeeding(case("reads_until_written") | {"faults": ["drop rc.write nth=1"]})
    (retry,), (note,) = done.trace.events("retry"), done.trace.events("note")
    assert retry["time_ns"] > 67_000_000 and "retry was due" in note["why"]
    assert 2000 < int(done.trace.output("node")) < 3000  # of 6,100 that would fit


def test_a_message_into_an_unmapped_receive_meets_both_checks():
    stale, in_use = only_misuse(case("receive_unmapped"), "virtual")
    assert "stale-region" in stale and "buffer-in-use" in in_use
    assert all(at("RECEIVE") in text and at("UNMAP") in text for text in (stale, in_use))


@pytest.mark.parametrize(("placement", "first"), [("in-order", "whole"), ("any-order", "torn")])
def test_the_last_byte_vouches_for_a_write_or_a_read_only_in_order(placement, first):
    done = succeeding(case("placement", adapter={"placement": placement}))
    assert done.trace.output("node").splitlines() == [f"{first}, then whole"] * 2


def test_in_real_time_too_a_message_is_whole_once_it_has_completed():
    done = succeeding(case("placement", adapter={"placement": "any-order"}), "udp")
    assert done.trace.output("node").count("then whole") == 2


def test_memlock_counts_the_pages_of_each_region():
    done = succeeding(case("memlock", adapter={"memlock": "64k"}))
    assert done.trace.output("node") == "6 ENOMEM"  # beside the four pages of the first region


@CLOCKS
def test_a_strict_receive_queue_refuses_one_too_many(clock):
    assert succeeding(case("too_many_receives"), clock).trace.output("node") == "8 ENOMEM"


@CLOCKS
def test_any_verb_can_fail_and_then_has_done_nothing(clock):
    unseen = ["post_recv", "poll_cq", "get_async_event"] if clock == "virtual" else []
    queries = [f"query_{what}" for what in ("device", "port", "gid", "pkey", "qp")]
    verbs = ["get_device_list", "open_device", *queries, *unseen]
    verbs += ["destroy_qp", "dereg_mr", "create_id"]
    # Earlier calls set the QPs up, and librdmacm makes the first id for itself.
    nth = {"get_device_list": 2, "open_device": 2, "query_gid": 3, "post_recv": 2, "create_id": 2}
    rules = [f"fail-verb node verb={verb} errno=EACCES nth={nth.get(verb, 1)}" for verb in verbs]
    printed = succeeding(case("failing_verbs", rules), clock).trace.output("node")
    assert printed.splitlines() == [f"{verb} EACCES" for verb in verbs]
