import pytest

from shoal.control.policy import cordoning, stragglers
from shoal.control.policy.messages import (
    Exclude,
    HostFailedToStart,
    Launch,
    NodesListed,
    Release,
    SliceLost,
    UncordonRequested,
)
from shoal.tracking.events import Cordoned, Notice, Straggling
from shoal.worker.protocol import Exited, Pace, Progress, Raised
from support.scripted_policy import Script

ECC = Raised("XlaRuntimeError: uncorrectable ECC error", False)
VICTIM = Raised("XlaRuntimeError: Gloo all-reduce failed: Connection reset by peer", False)
ELASTIC = {"min": 1, "max": 4}


def rank_on(run, name):
    return [node.id for node in run.state.generation.nodes].index(name)


def fail(run, rank, how=ECC):
    """Ends the generation, and waits for the next. `None` is a hang."""
    others = [other for other in run.ranks if other != rank]
    if how is None:
        run.report(Progress("restore"), run.ranks), run.report(Progress("restore"), others)
        run.tell(after=61)
    else:
        run.report(VICTIM, others), run.report(how, [rank]), run.tell(after=1)
    for _ in range(60):
        run.tell(after=0 if run.state.generation else 1)


def cordoned(run):
    return [node.id for node in run.state.cordons.reasons]


@pytest.mark.parametrize(
    "how", [ECC, Exited(-11), Exited(3), Exited(-9, out_of_memory=True), None], ids=repr
)
def test_the_node_that_fails_twice_is_left_out_and_not_its_victims(how):
    run = Script(ELASTIC, ready=4, cluster={"max_failures": 1})
    fail(run, 2, how)
    assert (cordoned(run), run.launched[1]) == ([], (0, 1, 2, 3))
    fail(run, 2, how)
    assert run.launched[1] == (0, 1, 3)
    assert (run.last(Exclude).node_ids, run.last(Release).slice) == ({"node-2-0"}, 2)
    [listed] = run.last(Cordoned).nodes
    assert (listed["node_id"], "rank 2" in listed["reason"]) == ("node-2-0", True)


def test_two_nodes_that_fail_together_are_both_left_out():
    run = Script(ELASTIC, ready=4)
    for _ in range(2):
        run.report(ECC, [0, 3]), run.tell(after=1), run.tell(after=20)
    assert run.launched[1] == (1, 2)


@pytest.mark.parametrize(
    ("report", "ranks"), [(ECC, range(4)), (VICTIM, [1]), (Exited(-9), [1])], ids=repr
)
def test_no_node_is_blamed_for_an_error_of_all_ranks_a_lost_peer_or_a_preemption(report, ranks):
    run = Script(ELASTIC, ready=4)
    for step in range(1, 6):
        run.step(step), run.report(report, ranks), run.tell(after=1), run.tell(after=20)
    assert (cordoned(run), run.state.incidents) == ([], 5)


def test_a_worker_whose_node_turns_out_to_be_lost_is_not_held_against_it():
    run = Script(ELASTIC, ready=4)
    fail(run, 1)
    run.hosts_answer = False
    run.report(Exited(-11), [1]), run.tell(SliceLost(0, "gone")), run.tell(*run.stopped())
    assert cordoned(run) == []


@pytest.mark.parametrize("slices", [ELASTIC, 4], ids=str)
@pytest.mark.parametrize("max_failures", [2, 9])
def test_a_fault_that_follows_the_run_ends_it_with_no_node_cordoned(slices, max_failures):
    run = Script(slices, ready=4, cluster={"max_failures": max_failures})
    while not run.state.ended:
        fail(run, 0)
        assert len(cordoned(run)) <= 1
    assert (run.state.published.state, cordoned(run)) == ("failed", [])
    assert run.state.generations == max_failures + 1


def test_a_run_of_a_fixed_size_gives_a_node_up_once_it_has_failed_under_two_ranks():
    run = Script(2)
    fail(run, 1)
    assert rank_on(run, "node-1-0") == 0
    fail(run, 0)
    assert (cordoned(run), run.state.published.state) == (["node-1-0"], "waiting")
    assert "shoal uncordon" in run.state.published.detail
    run.arrive(2)
    assert set(run.launched[1]) == {0, 2}


def test_a_run_on_one_node_moves_only_if_there_is_another():
    for vacant, outcome in [(set(), ([], "failed")), ({"other"}, (["laptop"], "waiting"))]:
        run = Script(2, placed={0: "laptop", 1: "laptop"})
        run.vacant = vacant
        for rank in (0, 1, 0):
            if run.state.generation:
                fail(run, rank)
        assert (cordoned(run), run.state.published.state) == outcome


def test_at_most_half_of_the_cluster_is_ever_cordoned():
    run = Script(ELASTIC, ready=4)
    for step, error in enumerate("aabbccdd", 1):
        run.step(step), fail(run, 0, Raised(error, False))
    assert len(cordoned(run)) == 2


def test_a_fault_that_follows_the_run_while_it_gets_on_leaves_no_node_cordoned():
    run = Script({"min": 1, "max": 8}, ready=8)
    for step in range(1, 12):
        run.step(step), fail(run, 0, Raised(f"KeyError: <Foo at {0xABC * step:#x}>", False))
    assert (cordoned(run), run.state.ended) == ([], False)
    fail(run, 3), fail(run, 3)
    assert len(cordoned(run)) == 1


def test_a_slice_that_has_the_only_snapshot_saves_it_before_it_is_released():
    run = Script(1, ready=1, cluster={"hosts_per_slice": 4})
    run.vacant = {"spare"}
    for step in (1, 2):
        run.step(step), run.snapshot(step), fail(run, rank_on(run, "node-0-2"))
    assert (cordoned(run), run.launched[1:]) == (["node-0-2"], ((0,), 2, 2))
    assert Release(0) in run.save(2, last=True)
    run.arrive(1)
    assert run.launched[1:] == ((1,), 2, 20)


@pytest.mark.parametrize("by_user", [True, False])
def test_a_cordon_is_lifted_by_the_user_or_when_no_other_node_comes(by_user):
    run = Script(2, placed={2: "node-1-0"})
    fail(run, 1), fail(run, 0)
    if by_user:
        run.tell(UncordonRequested("node-1-0"))
    else:
        run.tell(after=cordoning.PAROLE_S)
    assert (run.last(Exclude).node_ids, run.last(Cordoned).nodes) == (set(), [])
    run.arrive(2)
    assert set(run.last(Launch).slices) == {0, 2}


def test_a_slice_that_ray_puts_on_a_cordoned_node_is_given_back():
    run = Script(ELASTIC, ready=4, placed={4: "node-2-0"})
    fail(run, 2), fail(run, 2)
    assert Release(4) in run.arrive(4)


def test_a_node_on_which_hosts_do_not_start_is_cordoned():
    run = Script(ELASTIC, ready=1)
    failed = HostFailedToStart(run.node(7), "no driver")
    run.tell(NodesListed(frozenset({"node-0-0", "node-7-0"})), failed, failed)
    assert cordoned(run) == ["node-7-0"]


@pytest.mark.parametrize(
    ("pace", "reason"),
    [
        (Pace(0.3, 0.010), "0.29 s longer than the others to read a batch"),
        (Pace(0.01, 0.025), "2.5 times as long as the others"),
    ],
)
def test_a_slow_host_is_reported_once_and_until_it_recovers(pace, reason):
    run, usual = Script(4, ready=4), Pace(0.01, 0.010)
    run.step(1), run.report(usual, run.ranks), run.report(Pace(0.05, 0.013), [1])
    for _ in range(3):
        run.report(pace, [2], after=stragglers.CHECK_EVERY_S)
    [notice] = [command for command in run.log if isinstance(command, Notice)]
    [listed] = run.last(Straggling).nodes
    assert (listed["node_id"], reason in notice.text) == ("node-2-0", True)
    run.report(usual, [2], after=stragglers.CHECK_EVERY_S)
    assert run.last(Straggling).nodes == []
