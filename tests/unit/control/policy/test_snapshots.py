"""Where a generation resumes, and how the run outlasts its storage."""

import pytest

from shoal.control.policy import fleet, state_machine
from shoal.control.policy.hosts import buddies
from shoal.control.policy.messages import (
    CommitWritten,
    Launch,
    Reported,
    Reserve,
    SliceLost,
    StopRequested,
    StorageChanged,
)
from shoal.tracking.events import Incident, Notice, Stepped
from shoal.worker.protocol import AwaitingStorage, Damaged, Exited, Raised, Snapshotting
from support.scripted_policy import Script

RARELY = {"every_steps": 1000}
FULL = Raised("the storage failed: No space left on device", False, storage=True)


def trained(run, *steps):
    for step in steps:
        run.step(step), run.snapshot(step)
    return run


def recovered(run):
    run.step(run.last(Launch).restore_step + 1)
    incident = run.last(Incident)
    return incident.restored_from, incident.steps_lost


def test_the_newest_snapshot_whose_shares_all_survive_is_restored():
    run = trained(Script(checkpoint=RARELY), 1, 2)
    run.step(3), run.snapshot(3, ranks=[0]), run.report(Exited(-9), [1])
    assert recovered(run) == ("memory", 1)


def test_no_snapshot_is_restored_whose_step_the_journal_lacks():
    run = trained(Script(checkpoint=RARELY), 1, 2)
    run.state.snapshots = type(run.state.snapshots)(latest_step=1)  # that report was lost
    run.report(Exited(-9))
    assert run.last(Launch).restore_step == 1


def test_reports_that_arrive_after_the_fault_still_count():
    run = trained(Script(checkpoint=RARELY), 1)
    run.hosts_answer = False
    run.report(Exited(-9), [1])
    late = Stepped(2, "only", {"step_time_s": 1.0})
    assert late in run.tell(Reported(1, 0, late), Reported(1, 0, Snapshotting(2)))
    run.snapshot(2), run.tell(*run.stopped())
    assert (recovered(run), run.last(Incident).step) == (("memory", 0), 2)


@pytest.mark.parametrize(("lost", "outcome"), [((0, 1), ("peer", 0)), ((1, 3), ("storage", 2))])
def test_a_buddy_stands_in_for_a_lost_host(lost, outcome):
    run = trained(Script({"min": 1, "max": 4}, ready=4), 4, 5)
    run.save(5), trained(run, 6, 7)
    run.tell(*(SliceLost(number, "gone") for number in lost), after=fleet.SETTLE_S)
    assert recovered(run) == outcome
    assert any("no whole snapshot" in str(c) for c in run.log) == (outcome[0] == "storage")


def test_a_spare_slice_takes_the_ranks_of_a_lost_one_at_once():
    run = trained(Script(3, ready=4, cluster={"spare_slices": 1}), 1)
    assert run.last(Reserve).slices == 4
    run.tell(SliceLost(0, "gone"))
    assert run.launched == (2, (3, 1, 2), 1, 20)


def test_the_other_hosts_of_a_broken_slice_keep_their_snapshots():
    run = trained(Script(1, ready=1, cluster={"hosts_per_slice": 2}), 1)
    run.tell(SliceLost(0, "gone", bundle=1)), run.arrive(0)
    assert recovered(run) == ("peer", 0)


@pytest.mark.parametrize(
    ("nodes", "hosts_per_slice", "expected"),
    [
        ("abcd", 1, (2, 3, 0, 1)),
        ("abab", 1, (1, 0, 3, 2)),
        ("abcdef", 2, (2, 3, 4, 5, 0, 1)),
        ("abcd", 4, (2, 3, 0, 1)),
    ],
)
def test_a_buddy_is_in_another_slice_and_on_another_node(nodes, hosts_per_slice, expected):
    assert buddies(nodes, hosts_per_slice) == expected


def test_a_damaged_snapshot_gives_way_to_the_checkpoint_and_uses_no_budget():
    run = trained(Script(cluster={"max_failures": 0}), 5)
    run.save(5), trained(run, 6), run.report(Exited(-9))
    run.report(Damaged(6, "flipped", in_memory=True))
    assert "snapshot 6 is damaged (flipped)" in run.last(Notice).text
    assert recovered(run) == ("storage", 1)


@pytest.mark.parametrize(("step", "last_step"), [(5, 20), (20, 20)])
def test_a_save_that_was_cut_short_is_made_again_from_its_snapshot(step, last_step):
    run = Script(checkpoints=(step - 5,) * (step > 5))
    trained(run, *range(step, min(20, step + 1) + 1))
    run.report(Exited(-9))
    assert (run.launched[2:], run.last(Launch).save_first) == ((step, last_step), True)


def test_a_stop_during_a_recovery_saves_what_only_the_memory_has():
    run = trained(Script(checkpoint=RARELY), 1, 2, 3)
    run.report(Exited(-9)), run.tell(StopRequested())
    assert (run.launched[2:], run.last(Launch).save_first) == ((3, 3), True)
    run.save(3, last=True)
    assert (run.state.published.state, run.state.checkpoints) == ("stopped", (3,))


def test_the_time_since_the_last_save_carries_over_to_the_next_generation():
    run = trained(Script(checkpoint=RARELY), 1, 2, 3)
    run.report(Exited(-9))
    assert run.last(Launch).unsaved_s == 3


def test_failing_saves_are_one_incident_that_no_budget_ends():
    run = trained(Script(cluster={"max_failures": 0}), 5)
    for _ in range(50):
        run.report(FULL), run.tell(after=state_machine.ROOT_CAUSE_WAIT_S)
        assert "No space left" in run.state.published.detail
        run.tell(after=15)
        assert run.last(Launch).save_first
    run.save(5)
    assert (recovered(run), run.state.incidents) == (("memory", 0), 1)
    assert (run.last(Incident).category, run.state.cordons.reasons) == ("storage", {})


def test_faults_are_handled_while_a_commit_waits_for_the_storage():
    run = trained(Script(), 5)
    run.storage_answers = False
    run.tell(StorageChanged("Stale file handle")), run.save(5), trained(run, 6)
    run.report(Exited(-9))
    assert (run.launched, run.state.checkpoints) == ((2, (0, 1), 6, 20), ())
    run.step(20), run.save(20, last=True)
    assert run.state.published.detail == "the storage fails: Stale file handle"
    run.tell(StorageChanged(None), CommitWritten(5), CommitWritten(20))
    assert (run.state.published.state, run.state.checkpoints) == ("finished", (5, 20))


def test_waiting_for_a_bucket_is_no_hang_and_does_not_hold_up_a_stop():
    run = trained(Script(cluster={"hang_timeout_s": 10}), 1)
    for _ in range(100):
        run.report(AwaitingStorage("timed out"), [1], after=5)
    assert (run.state.incidents, sum(isinstance(c, Notice) for c in run.log)) == (0, 1)
    run.tell(StopRequested())
    run.report(AwaitingStorage("timed out"), after=state_machine.STOP_GRACE_S + 1)
    assert run.state.published.state == "stopped"
    assert "without saving any step after 0" in run.last(Notice).text
