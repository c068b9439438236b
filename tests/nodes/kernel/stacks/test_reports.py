"""A command's failure names its source lines, and only a wrong program is accused."""

import json
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
import tomli_w

from nodes.lab.explore import Space, explore
from nodes.lab.scenario.model import build_scenario
from tests.support.commands import commands, compiled, place, succeeding
from tests.support.runs import rdmalab, run, write
from tests.support.tools import need

both_clocks = pytest.mark.parametrize(
    "clock", ["virtual", pytest.param("processes", marks=pytest.mark.slow)]
)


def case(words, shell="", **top):
    """Unoptimised, so that in real time its frames need a register that we do not have."""
    line = f"{compiled('stuck', debug=True, level=0)} {words}"
    return commands(node=["sh", "-c", f"{line}; {shell}"] if shell else line) | top


def at(*marks):
    return [place("stuck", mark) for mark in marks]


def own(stack):
    return [frame.place for frame in stack.frames if not frame.system]


def problems(done, kind):
    return [problem for problem in done.result.problem_details if problem.kind == kind]


def cut_short(words, clock):
    return run(case(words, time_limit=60 if clock == "virtual" else 1.5), clock)


@both_clocks
@pytest.mark.parametrize(
    ("name", "marks"),
    [
        ("crash", ["store", "crash"]),
        ("jump", ["jump"]),
        ("asserts", ["assert"]),
        ("exits", ["exit"]),
    ],
)
def test_a_bad_end_shows_where_it_came(name, marks, clock):
    (problem,) = run(case(name), clock).result.problem_details
    assert own(problem.stacks[0])[:-1] == at(*marks)
    assert problem.stacks[0].frames[-1].function == "main"


def test_a_stall_shows_the_process_that_failed_before_it():
    _, ended = run(case("deserted")).result.nodes["node"].stacks
    assert "exited with status" in ended.what and own(ended)[:1] == at("exit")


def test_the_other_threads_stand_beside_it_and_alike_ones_are_folded():
    _, pool = run(case("crash")).result.problem_details[0].stacks
    assert pool.title == "thread 2 of stuck waits for a signal (and 2 more like it)"
    assert own(pool) == at("pause")


@both_clocks
def test_a_stack_that_has_overflowed_can_be_read(clock):
    (stack,) = run(case("recurses"), clock).result.problem_details[0].stacks
    assert stack.frame_lines()[-1].startswith(f"    descend at {at('descend')[0]} (x")


def test_a_status_that_main_returned_is_called_that():
    (stack,) = run(case("unknown")).result.problem_details[0].stacks
    assert stack.title == "stuck exited with status 9, which main returned"


@both_clocks
@pytest.mark.parametrize(
    ("name", "shell", "kind", "mark"),
    [("crash", "true", "died", "store"), ("exits", "false", "program-failed", "exit")],
)
def test_a_shell_hides_nothing(name, shell, kind, mark, clock):
    (problem,) = run(case(name, shell), clock).result.problem_details
    assert [problem.kind, problem.stacks[0].location] == [kind, *at(mark)]


def test_without_debug_information_frames_have_a_library_and_a_symbol():
    done = run(commands(node=f"{compiled('stuck')} idle"))
    (stack,) = problems(done, "waiting")[0].stacks
    called = [frame for frame in stack.frames if frame.system][-1]
    assert (called.function, called.library) == ("ibv_get_cq_event", "libibverbs.so.1")
    assert stack.location.startswith("stuck+0x")


@pytest.mark.slow
def test_frames_of_cpp_are_demangled_and_inlined_ones_are_there():
    done = run(commands(node=compiled("throws", debug=True, level=2)))
    worker, main = done.result.problem_details[0].stacks
    marks = "at", "inlined", "closure", "lambda"
    assert own(worker) == [place("throws", mark) for mark in marks]
    assert "pool::Slots<int>::take" in [frame.function for frame in worker.frames]
    assert main.location == place("throws", "join")


@pytest.mark.slow
def test_a_stack_of_rust_ends_at_its_own_main(tmp_path):
    (tmp_path / "parks.rs").write_text("fn main() { loop { std::thread::park() } }")
    subprocess.run([need("rustc"), "-g", "parks.rs"], cwd=tmp_path, check=True, timeout=120)
    (waiting,) = problems(run(commands(node=str(tmp_path / "parks"))), "waiting")
    last = waiting.stacks[0].frames[-1]
    assert (last.function, last.line) == ("parks::main", 1)


@both_clocks
def test_a_thread_that_spins_is_found_in_its_loop(clock):
    (waiting,) = problems(cut_short("spins", clock), "waiting")
    assert [waiting.stacks[0].location] == at("spin")


@both_clocks
def test_a_completion_that_an_event_loop_has_left_is_missed(clock):
    done = cut_short("undrained", clock)
    (misuse,), (waiting,) = problems(done, "misuse"), problems(done, "waiting")
    seen = ("epoll", "poll", "arm") if clock == "virtual" else ("epoll", "arm")
    assert [stack.location for stack in misuse.stacks] == at(*seen)
    assert misuse.text.startswith("node: missed-completion: ")
    assert waiting.text == (
        "node: stuck waits in epoll_wait for a completion event on CQ 1, "
        "which is armed and holds 2 completions"
    )


def test_a_cq_that_was_never_armed_misses_its_completion():
    (misuse,) = problems(run(case("unarmed")), "misuse")
    assert "is not armed and holds 1 completion" in misuse.text
    assert [stack.location for stack in misuse.stacks] == at("unarmed")


def test_a_daemon_is_checked_and_shown_only_if_the_run_is_stuck():
    daemon = {"command": case("undrained")["nodes"]["node"]["command"], "daemon": True}
    done = run(commands(server=daemon, client="sleep 1000") | {"time_limit": 60})
    assert [problem.node for problem in problems(done, "misuse")] == ["server"]
    assert [problem.node for problem in problems(done, "waiting")] == ["client", "server"]
    succeeding(commands(server=daemon, client="sleep 1"))


@both_clocks
def test_a_daemon_that_hangs_in_a_destroy_fails_a_run_that_is_otherwise_good(clock):
    def beside_a_client(words):
        daemon = case(words)["nodes"]["node"] | {"daemon": True}
        return run(commands(server=daemon, client="sleep 1"), clock)

    (misuse,) = beside_a_client("unacked_cq").result.problem_details
    assert misuse.text.startswith("server: unacked-events: ")
    assert [misuse.stacks[0].location] == at("destroy-cq")
    assert problems(beside_a_client("unacked_by_a_thread"), "misuse")
    assert beside_a_client("acked_late").result.ok and beside_a_client("handed_on").result.ok


IN_A_TEST = """
    import pytest, trio

    @pytest.mark.rdma_lab(commands=True)
    @pytest.mark.parametrize("how", {cases})
    async def test_it(rdma_lab, how):
        name, _, heed = how.partition("-")
        line = f"{program} {{name}}"
        line = ["sh", "-c", line + "; true"] if heed == "hidden" else line
        process = rdma_lab.command(*rdma_lab.add_nodes("node"), line, may_die=heed == "allowed")
        await trio.sleep(1)
        if heed == "killed":
            process.signal(9)
            await trio.sleep(1)
        elif heed in ("awaited", "hidden"):
            await process.wait()
"""


def test_a_crash_that_a_test_has_not_foreseen_fails_it_and_so_does_a_wedged_destroy(pytester):
    bad = {"crash": "died of SIGSEGV", "crash-hidden": "died of SIGSEGV", "unacked_cq": "unacked"}
    good = ["crash-awaited", "crash-allowed", "idle-killed", "idle"]
    program = compiled("stuck", debug=True, level=0)
    pytester.makepyfile(IN_A_TEST.format(cases=[*bad, *good], program=program))
    done = pytester.runpytest_subprocess("-rf", "-vv")
    done.assert_outcomes(failed=len(bad), passed=len(good))
    for name, why in bad.items():
        done.stdout.re_match_lines([rf"FAILED .*\[{name}\] - Failed: node: .*{why}"])


def test_a_kind_that_is_asked_for_hides_no_failure_at_depth_0(tmp_path):
    found = explore(build_scenario("test", case("crash"), tmp_path), Space(depth=0, only="ud.*"))
    assert found.complete and [failure.kind for failure in found.failures] == ["program"]


def test_so_does_a_process_that_a_command_leaves_behind():
    (misuse,) = run(case("unacked_cm & true", shell="true")).result.problem_details
    assert [misuse.stacks[0].location] == at("destroy-id")


def beside_background(script, client):
    server = {"command": ["sh", "-c", f"({script}) &"], "daemon": True}
    return commands(server=server, client=["sh", "-c", f"{client} # {{server}}"])


def test_a_daemon_may_put_itself_in_the_background():
    done = succeeding(beside_background("sleep 5; echo served; sleep 99", "sleep 6"))
    assert done.trace.output("server").split() == ["served"]
    assert round(done.result.duration_ns / 1e9) == 7  # it never listens, so the client waits 1 s


@both_clocks
@pytest.mark.parametrize(("script", "status"), [("exit 3", 3), ("sh -c 'exit 3'; true", 0)])
def test_its_last_process_then_gives_its_status(script, status, clock):
    result = run(beside_background(f"sleep 0.2; {script}", "sleep 0.1"), clock).result
    assert (result.nodes["server"].exit, result.ok) == (status, not status)


@both_clocks
@pytest.mark.parametrize(
    ("name", "told", "destroy", "take"),
    [
        ("unacked_cq", "3 completion events of CQ 1 and acknowledged 2", "destroy-cq", "forgets"),
        ("unacked_async", "1 asynchronous event of QP 0x11 and", "destroy-qp", "get-async"),
        ("unacked_cm", "2 rdma_cm events of the id and acknowledged 1", "destroy-id", "get-cm"),
    ],
)
def test_a_destroy_waits_for_the_event_that_was_not_acknowledged(name, told, destroy, take, clock):
    (misuse,) = problems(cut_short(name, clock), "misuse")
    assert misuse.text.startswith("node: unacked-events: ") and told in misuse.text
    waits, *took = misuse.stacks
    assert [waits.location] == at(destroy)
    if clock == "virtual" or name == "unacked_cm":  # real time does not see a read
        assert [own(stack)[-2] for stack in took] == at(take)


@pytest.mark.parametrize(
    "name", ["undrained", "unarmed", "unacked_cq", "unacked_async", "unacked_cm", "leaks"]
)
def test_the_correct_twin_passes(name):
    done = succeeding(case(f"{name} fixed"))
    assert done.result.nodes["node"].refusals == []


@both_clocks
@pytest.mark.parametrize("name", ["idle", "solicited", "lazy", "helped", "patient", "acked_late"])
def test_a_correct_program_that_is_cut_short_is_not_accused(name, clock):
    done = cut_short(name, clock)
    assert problems(done, "waiting") and not problems(done, "misuse")


@pytest.mark.parametrize("name", ["watched", "ticking", "timing_out"])
def test_a_timer_does_not_hide_a_missed_completion(name):
    (problem,) = problems(run(case(name)), "misuse")
    assert "missed-completion" in problem.text


@pytest.mark.parametrize("name", ["longest_poll", "longest_ppoll", "normal_data", "never_blocking"])
def test_any_way_of_waiting_for_ever_shows_a_missed_completion(name):
    (problem,) = problems(run(case(name)), "misuse")
    assert "missed-completion" in problem.text


def test_a_check_can_be_ignored():
    done = run(case("undrained", settings={"checks": {"ignore": ["missed-completion"]}}))
    assert problems(done, "stalled") and not problems(done, "misuse")


@pytest.mark.parametrize(("solicited", "accused"), [(False, True), (True, False)])
def test_a_python_program_can_miss_a_completion_too(tmp_path, solicited, accused):
    program = f"""
        from nodes import api
        async def main(node):
            qp = node.alloc_pd().create_qp(cq := node.create_cq())
            qp.modify(api.QpState.INIT)
            cq.req_notify()
            await cq.poll()
            qp.post_recv(api.RecvWR(1, []))
            qp.modify(api.QpState.ERR)
            await cq.get_event()
            cq.req_notify({solicited})
            await cq.get_event()
        """
    write(tmp_path / "app.py", program)
    done = run({"nodes": {"node": {"program": "app.py:main"}}}, base=tmp_path)
    found = [[stack.location for stack in one.stacks] for one in problems(done, "misuse")]
    assert found == ([["app.py:11", "app.py:6", "app.py:10"]] if accused else [])


@both_clocks
def test_a_destroy_that_is_refused_is_counted_by_line_and_fails_nothing(clock):
    cq, pd = succeeding(case("leaks"), clock).result.nodes["node"].refusals
    assert [(cq.location, cq.count), (pd.location, pd.count)] == [
        *zip(at("busy-cq", "busy-pd"), (5, 1), strict=True)
    ]
    assert cq.why.startswith("QP 0x11 still uses CQ 1")


def test_explore_lists_leaks_too(tmp_path):
    scenario = build_scenario("leaks", case("leaks", virtual=True), tmp_path)
    found = explore(scenario, Space(depth=0, orders=2))
    assert found.ok
    assert [(leak.refusal.count, leak.runs) for leak in found.leaks] == [(5, 2), (1, 2)]


def test_output_that_was_not_as_expected_is_shown():
    expect = [{"node": "node", "output": "done"}]
    (problem,) = run(commands(node="seq 100") | {"expect": expect}).result.problems
    shown = [line.removeprefix("node | ") for line in problem.splitlines()[1:]]
    assert shown[:2] == ["1", "2"] and shown[8].startswith("... 84 more") and shown[-1] == "100"


def test_verbs_are_logged_with_a_run_of_empty_polls_as_one():
    calls = [event["call"] for event in succeeding(case("flushes")).trace.events("call")]
    assert calls[calls.index("create_cq") :][:4] == [
        "create_cq",
        "poll_cq",
        "create_qp",
        "modify_qp",
    ]
    assert not succeeding(case("flushes", capture=False)).trace.events("call")


def saved(folder, document):
    (folder / "s.toml").write_text(tomli_w.dumps(document))
    return "s.toml"


@pytest.mark.slow
def test_a_flush_is_one_line_among_other_events(tmp_path):
    done = rdmalab("run", saved(tmp_path, case("overflows")), "--virtual", cwd=tmp_path)
    (line,) = [line for line in done.stdout.splitlines() if "WR_FLUSH_ERR" in line]
    assert line.endswith("(x1024)")


@pytest.mark.slow
def test_explore_gives_the_same_lines_as_text_as_json_and_as_junit(tmp_path):
    scenario = saved(tmp_path, case("undrained"))
    text = rdmalab("explore", scenario, "--out", "out", "--junit", "j.xml", cwd=tmp_path).stdout
    (failure,) = json.loads((tmp_path / "out" / "explore.json").read_text())["failures"]
    assert [stack["location"] for stack in failure["stacks"]] == at("epoll", "poll", "arm")
    suite = ElementTree.parse(tmp_path / "j.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("1", "1")
    assert f"stuck.c:{suite.find('testcase').get('line')}" == at("epoll")[0]
    for line in at("epoll", "poll", "arm"):
        assert f"one_for_each at {line}" in text
        assert f"one_for_each at {line}" in suite.findtext("testcase/failure")
    rdmalab("explore", saved(tmp_path, case("leaks fixed")), "--junit", "j.xml", cwd=tmp_path)
    suite = ElementTree.parse(tmp_path / "j.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("1", "0")


@pytest.mark.slow
def test_a_failure_under_a_preemption_shows_where_the_thread_stood():
    done = run(case("undrained", faults=["preempt node call=req_notify_cq nth=2"]))
    assert [stack.location for stack in done.result.preempted] == at("arm")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expression", "value"),
    [
        ("crash", "ticket", "4711"),
        ("asserts", "credits", "-3"),
        ("exits", "verdict", "77"),
        ("undrained", "left", "2"),
        ("spins", "cq->cqe >= 2048", "1"),
        ("worker", "job", "12"),
    ],
)
def test_gdb_reads_a_variable_in_the_failing_frame(tmp_path, monkeypatch, name, expression, value):
    monkeypatch.setenv("RDMALAB_GDB", f"{need('gdb')} -nx -batch -ex 'print {expression}'")
    shutil.copy(compiled("stuck", debug=True, level=0), tmp_path)
    # The folder must be new to the replay, although a first run has looked for the failure.
    document = commands(other="true", node=["sh", "-c", f"mkdir once && ./stuck {name}; exit $?"])
    done = rdmalab("run", saved(tmp_path, document), "--debug", "node", cwd=tmp_path)
    assert f"$1 = {value}\n" in done.stdout, done.stdout + done.stderr
    assert done.returncode == 0


@pytest.mark.slow
def test_debug_says_which_nodes_have_failed(tmp_path):
    need("gdb")
    document = case("crash")
    document["nodes"]["other"] = {"command": "true"}
    done = rdmalab("run", saved(tmp_path, document), "--debug", "other", cwd=tmp_path)
    assert done.returncode == 2
    assert "other has no failure to stop at; try node" in done.stderr
