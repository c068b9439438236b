from concurrent.futures import ThreadPoolExecutor

import pytest

from nodes.lab.explore.plan import Harm, Plan, Step, random_plan
from nodes.lab.explore.search import Space, explore
from nodes.lab.explore.shrink import shrink
from nodes.lab.explore.trial import attempt
from nodes.lab.explore.workers import dask_workers, local_workers
from nodes.lab.scenario.model import load_scenario
from nodes.lab.scenario.run import run_scenario
from tests.support.pairs import FABRICS

ONE_PING = ["nodes.client.args.count=1"]


def runs(found):
    return [level.runs for level in found.levels]


@pytest.mark.parametrize("fabric", FABRICS)
def test_depth_1_makes_one_run_for_each_frame(fabric):
    scenario = load_scenario("rping", sets=ONE_PING, fabric=fabric, virtual=True)
    frames = run_scenario(scenario).trace.count()
    found = explore(scenario)
    assert (found.ok, found.complete, found.frames, runs(found)) == (
        True,
        True,
        frames,
        [1, frames],
    )


@pytest.mark.parametrize("fabric", FABRICS)
def test_each_step_drops_the_very_frame_that_it_names(fabric):
    scenario = load_scenario("rping", sets=ONE_PING, fabric=fabric)
    frames = attempt(scenario, Plan(1), frames=True).frames
    for index, frame in enumerate(frames):
        plan = Plan(1, (Step(Harm(), frame.sender, frame.nth),))
        seen = attempt(scenario, plan, frames=True).frames
        assert seen[: index + 1] == [*frames[:index], frame._replace(lost=True)]


def test_depth_2_also_drops_what_the_first_drop_caused():
    # After a lost REQ, REP, RTU, DREQ and DREP come 5, 4, 4, 2 and 2 frames.
    assert runs(explore(load_scenario("connect"), Space(depth=2))) == [1, 5, 17]


def test_harms_orders_and_kinds_shape_the_space():
    harms = Harm(), Harm("duplicate"), Harm("delay", "5s")
    found = explore(load_scenario("connect"), Space(harms=harms, orders=2, only="cm.dre*"))
    assert found.ok
    assert runs(found) == [2, 2 * 2 * 3]


def test_a_limit_on_runs_is_reported_with_what_was_covered():
    found = explore(load_scenario("connect"), Space(depth=3, max_runs=10))
    assert [(level.runs, level.planned) for level in found.levels] == [(1, 1), (5, 5), (4, 17)]
    assert not found.complete
    assert "10 runs" in found.stopped


def test_an_interrupt_keeps_what_was_found():
    def progress(level):
        if level.failed:
            raise KeyboardInterrupt

    found = explore(load_scenario("dapl-single-req"), progress=progress)
    assert (found.ok, found.complete, runs(found)) == (False, False, [1, 1])


def test_the_single_req_hang_is_found_and_the_new_policy_is_clean():
    found = explore(load_scenario("dapl-single-req"))
    first = found.failures[0]
    assert first.faults == ["drop cm.req from=client nth=1"]
    assert "waits for a DAT CONNECTION event" in first.text
    assert first.runs == 2  # a lost REP ends in the same way
    cured = load_scenario("dapl-single-req", sets=["nodes.client.args.connect_policy=resend"])
    assert explore(cured).ok


def test_spent_retries_are_a_clean_error_and_no_failure():
    scenario = load_scenario("connect", sets=["settings.cm.max_retries=1"])
    found = explore(scenario, Space(depth=2, only="cm.req"))
    assert found.ok
    assert [(error.text, len(error.faults)) for error in found.clean_errors] == [
        ("client: RDMA_CM_EVENT_UNREACHABLE, status -110 (ETIMEDOUT)", 2)
    ]


def test_rc_retries_are_spent_by_eight_losses_and_no_fewer():
    def outcome(losses):
        steps = (Step(Harm(), "client", nth, "rc.send") for nth in range(1, losses + 1))
        return attempt(load_scenario("rping", sets=ONE_PING), Plan(1, tuple(steps)))

    assert outcome(7)[1:3] == ((), "")
    assert not outcome(8).violations
    assert "RETRY_EXC_ERR" in outcome(8).clean_error


@pytest.mark.parametrize(("pause", "excused"), [("3us", False), ("5s", True)])
def test_a_pause_excuses_giving_up_only_if_it_cost_the_tries(pause, excused):
    # A SEND that is made to fail stands for an engine that gives up at once.
    faults = [] if excused else ["fail-wr client nth=1 status=RETRY_EXC_ERR"]
    scenario = load_scenario("rping", sets=ONE_PING, faults=faults)
    outcome = attempt(scenario, Plan(1, (Step(Harm("pause", pause), "server", 1, "cm.rep"),)))
    assert len(outcome.plan.steps) == 1
    assert (bool(outcome.clean_error), bool(outcome.violations)) == (excused, not excused)


def test_a_pause_that_ends_just_too_late_excuses_giving_up():
    pause = Step(Harm("pause", "2s"), "sa", 4)
    outcome = attempt(load_scenario("connect", fabric="ib"), Plan(1, (pause,)))
    assert not outcome.violations
    assert "ADDR_ERROR" in outcome.clean_error


def test_a_scenario_that_fails_by_itself_is_not_explored():
    found = explore(load_scenario("rping", sets=["nodes.client.args.port=1"]))
    assert (runs(found), found.failures[0].faults) == ([1], [])
    assert "no fault added" in found.stopped


def test_a_heap_of_faults_shrinks_to_the_one_that_matters():
    scenario = load_scenario("dapl-single-req")
    noise = [Step(Harm("duplicate"), "client", nth) for nth in range(1, 5)]
    noise += [Step(Harm("delay", "1ms"), "server", nth) for nth in (1, 2)]
    failure = attempt(scenario, Plan(77, (*noise, Step(Harm("corrupt"), "server", 1, "cm.drep"))))
    assert len(failure.plan.steps) == 7
    assert shrink(scenario, failure, 0).plan == Plan(1, (Step(Harm(), "server", 1, "cm.drep"),))


def test_random_mixes_draw_on_all_faults_and_follow_the_seed():
    frames = attempt(load_scenario("rping"), Plan(1), frames=True).frames
    plans = [random_plan(1, number, frames) for number in range(60)]
    assert {step.harm.action for plan in plans for step in plan.steps} == {
        *("drop", "duplicate", "delay", "reorder", "corrupt", "pause", "link-down")
    }
    assert plans[5] == random_plan(1, 5, frames) != random_plan(2, 5, frames)


@pytest.mark.parametrize("fabric", FABRICS)
def test_all_operations_survive_random_mixes(fabric):
    found = explore(load_scenario("mixed-ops", fabric=fabric), Space(depth=0, random=12))
    assert (found.failures, runs(found)) == ([], [1, 12])


@pytest.mark.parametrize(
    "workers",
    [
        pytest.param(lambda: local_workers(3), id="processes"),
        pytest.param(lambda: ThreadPoolExecutor(3), id="threads"),
        pytest.param(lambda: dask_workers("local", 2), id="dask", marks=pytest.mark.slow),
    ],
)
def test_results_do_not_depend_on_the_workers(workers):
    scenario, space = load_scenario("dapl-single-req"), Space(random=10)
    alone = explore(scenario, space)
    assert alone.failures
    with workers() as executor:
        assert explore(scenario, space, executor) == alone


@pytest.mark.slow
@pytest.mark.parametrize("fabric", FABRICS)
def test_a_ping_survives_every_pair_of_losses(fabric):
    found = explore(load_scenario("rping", sets=ONE_PING, fabric=fabric), Space(depth=2))
    assert (found.failures, found.clean_errors, found.complete) == ([], [], True)
    assert runs(found)[2] > found.frames * (found.frames - 1) // 2
