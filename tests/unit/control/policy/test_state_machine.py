import itertools

import pytest

from shoal.control.policy import fleet, state_machine
from shoal.control.policy.messages import (
    Commit,
    Interrupt,
    Kill,
    Launch,
    Paused,
    Prune,
    Release,
    Reported,
    Reserve,
    ResizeRequested,
    SliceDraining,
    SliceLost,
    SliceReady,
    StopRequested,
    TookOver,
)
from shoal.tracking.events import Incident, Notice
from shoal.worker.protocol import (
    Attempting,
    Damaged,
    Exited,
    Noticed,
    Progress,
    Raised,
    Saved,
    Vitals,
)
from support.scripted_policy import Script


def test_a_checkpoint_counts_only_when_every_rank_has_saved_it():
    run = Script()
    run.step(5)
    assert run.report(Saved(5, False, 0), [1]) == []
    assert run.report(Saved(5, False, 0), [0])[0] == Commit(5, (0, 0))


def test_a_run_is_not_running_while_it_waits_for_its_killed_hosts_to_answer():
    run = Script()
    run.step(5)
    killed = Reported(run.state.generation.number, 1, Exited(-9))
    state, commands = state_machine.decide(run.state, [killed], run.now)
    assert Kill() in commands
    assert state.generation.awaited
    assert (run.state.published.state, state.published.state) == ("running", "starting")


def test_a_killed_worker_restarts_all_from_the_checkpoint_and_is_accounted_for():
    run = Script()
    run.step(5), run.save(5), run.step(7)
    commands = run.report(Exited(-9), [1])
    assert commands.index(Kill()) < commands.index(run.last(Launch))
    assert run.launched == (2, (0, 1), 5, 20)
    assert run.tell(Reported(1, 0, Exited(-6)), Reported(1, 0, Saved(7, True, 0))) == []  # stale
    run.report(Progress("restore"), after=0.5)
    run.step(6)
    incident = run.last(Incident)
    assert (incident.step, incident.steps_lost, incident.downtime_s) == (7, 2, 1.5)
    assert incident.cause == "the worker of rank 1 was killed by SIGKILL"


def test_a_peers_error_is_not_blamed_for_the_death_that_caused_it():
    run = Script()
    assert run.report(Raised("connection reset", False), [0]) == []
    run.report(Exited(-9), [1], after=0.3)
    assert (run.state.incidents, run.last(Incident).category) == (1, "preemption")


@pytest.mark.parametrize(("permanent", "launches"), [(True, 1), (False, 3)])
def test_an_error_that_returns_ends_the_run(permanent, launches):
    run = Script()
    while not run.state.ended:
        if run.state.generation:
            run.step(1), run.report(Raised("KeyError: 'x'", permanent))
        run.tell(after=1)
    assert (run.state.published.state, run.state.generations) == ("failed", launches)
    assert "rank 0: KeyError: 'x'" in run.state.published.detail


def test_faults_with_progress_between_them_never_use_up_the_budget():
    run = Script(cluster={"max_preemptions": 1})
    for step in range(1, 15):
        run.step(step), run.report(Exited(-9))
    assert (run.state.ended, run.state.generations) == (False, 15)


def test_a_stop_saves_first_unless_there_is_nothing_to_save():
    run = Script()
    run.step(3)
    assert run.tell(StopRequested()) == [Interrupt()]
    run.step(4), run.save(4, last=True)
    assert (run.state.published.state, run.state.checkpoints, run.state.incidents) == (
        "stopped",
        (4,),
        0,
    )

    starting = Script()
    assert starting.tell(StopRequested())[0] == Kill()
    assert starting.state.published.state == "stopped"


def test_the_run_shrinks_waits_below_its_minimum_and_grows_without_losing_a_step():
    run = Script({"min": 2, "max": 3}, ready=3)
    run.tell(after=10)
    run.tell(SliceLost(1, "gone"))
    assert run.last(Launch).slices == (0, 2)
    run.tell(SliceLost(0, "gone")), run.tell(after=10)
    assert run.state.published.state == "waiting"
    run.arrive(3), run.tell(after=fleet.SETTLE_S)
    run.step(1)
    assert run.arrive(4) == [Interrupt()]
    run.step(2), run.save(2, last=True), run.step(3)
    assert run.launched == (4, (3, 2, 4), 2, 20)
    assert (run.last(Incident).category, run.last(Incident).steps_lost) == ("resize", 0)


def test_a_resize_gives_slices_back_only_after_they_have_saved():
    run = Script({"min": 1, "max": 2})
    run.step(1)
    assert run.tell(ResizeRequested(1)) == [Interrupt()]
    commands = run.save(1, last=True)
    assert commands.index(Kill()) < commands.index(Reserve(1)) < commands.index(run.last(Launch))
    assert run.launched == (2, (0,), 1, 20)


def test_a_stage_of_another_size_gets_its_own_generation():
    stages = [{"name": n, "steps": 5} for n in "ab"]
    run = Script(stages=[*stages, {"name": "c", "steps": 5, "cluster": {"slices": 1}}])
    assert run.last(Launch).last_step == 10
    run.step(10), run.save(10, last=True)
    assert (run.launched, run.state.incidents) == ((2, (0,), 10, 15), 0)


def test_damage_falls_back_but_never_to_step_0():
    run = Script(checkpoints=(5, 10))
    run.report(Damaged(10, "flipped"))
    assert run.last(Launch).restore_step == 5
    run.report(Damaged(5, "flipped"))
    assert (run.state.published.state, run.state.generations) == ("failed", 2)


def test_retention_keeps_the_newest_the_milestones_and_each_stages_last():
    stages = [{"name": "a", "steps": 7}, {"name": "b", "steps": 99}]
    run = Script(stages=stages, checkpoint={"keep": 2, "keep_every": 20})
    for step in (5, 7, 10, 15, 20, 25, 30, 35):
        run.save(step)
    assert run.last(Prune).kept == (7, 20, 30, 35)


def test_the_watchdog_names_the_straggler_but_spares_slow_work():
    run = Script(cluster={"hang_timeout_s": 10})
    run.report(Progress("compile"), run.ranks)
    for _ in range(100):
        assert run.report(Vitals(busy=True, suspended=False), after=5) == run.tell() == []
    run.step(1)
    run.report(Progress("step"), [0])
    run.report(Vitals(busy=True, suspended=False), after=11)  # spinning in a collective
    run.tell()
    assert run.last(Incident).cause == "rank 1 hung in step for 10 s"


def test_a_rank_that_spins_in_an_evaluation_does_not_hide_a_stuck_one():
    run = Script(cluster={"hang_timeout_s": 10})
    run.report(Progress("evaluate"), run.ranks)
    run.report(Vitals(busy=True, suspended=False), after=11), run.tell()
    assert "rank 0 and 1 more hung in evaluate" in run.last(Incident).cause


def test_a_slice_that_was_given_up_before_it_arrived_is_never_used():
    run = Script({"min": 1, "max": 2}, ready=1)
    run.tell(ResizeRequested(1))
    assert run.arrive(1) == [Release(1)]
    run.tell(SliceLost(0, "gone"))
    assert run.state.generation is None


def test_several_skipped_steps_in_a_row_end_the_run():
    run = Script()
    for step in range(1, 10):
        assert not run.state.ended
        run.step(step, skipped=0 if step == 4 else 1)
    assert "5 steps in a row, up to 9, were not finite" in run.state.published.detail


def test_losing_the_host_of_a_dead_worker_or_of_its_peer_is_one_incident():
    for first_sign in (Exited(-9), Raised("connection reset", False)):
        run = Script({"min": 1, "max": 3}, ready=3, cluster={"max_failures": 0})
        run.hosts_answer = False
        run.step(1), run.report(first_sign), run.tell(after=10)
        run.tell(SliceLost(1, "the host was lost"), SliceLost(2, "so was another"))
        run.tell(*run.stopped())
        run.step(1)
        incident = run.last(Incident)
        assert (incident.number, incident.cause, incident.over) == (1, "the host was lost", True)
        assert (incident.category, run.last(Launch).slices) == ("preemption", (0,))


@pytest.mark.parametrize(
    ("death", "waits"),
    [
        (Exited(-9), [0, 0, 0, 1, 3, 7, 15, 30, 30]),
        (Exited(-9, out_of_memory=True), [0, 1, 3, 7, 15, 31, 60, 60, 60]),
    ],
)
def test_preemptions_and_failures_back_off_in_their_own_ways(death, waits):
    run = Script(cluster={"max_failures": 9, "max_preemptions": 9})
    for wait in waits:
        run.report(death)
        assert run.state.not_before - run.now == wait
        run.tell(after=wait)
    run.report(death), run.tell()
    assert "number 10 without getting past step 0" in run.state.published.detail


def test_growth_that_is_soon_undone_waits_longer_each_time():
    run = Script({"min": 1, "max": 2}, ready=1)
    run.tell(after=10)
    step, waits = itertools.count(1), []
    for number, lifetime in enumerate((5, 5, 5, 500, 5), 1):
        run.step(next(step)), run.arrive(number)
        arrived = run.now
        while not run.state.generation.interrupted:
            run.report(Progress("step"), after=1), run.tell()
        waits.append(run.now - arrived)
        run.save(run.state.generation.step, last=True)
        run.tell(SliceLost(number, "gone"), after=lifetime)
    assert waits == [0, 10, 20, 40, 0]


def test_a_start_waits_for_a_slice_that_is_still_doing_its_imports():
    run = Script({"min": 1, "max": 2}, ready=1)
    run.tell(run.granted(1)), run.tell(after=20)
    assert (run.state.generation, run.state.published.state) == (None, "starting")
    run.tell(SliceReady(1))
    assert run.launched == (1, (0, 1), 0, 20)


def test_a_draining_slice_saves_before_it_is_given_back():
    run = Script({"min": 1, "max": 2})
    run.step(1), run.tell(after=10)
    assert run.tell(SliceDraining(0, "drained")) == [Interrupt()]
    commands = run.save(1, last=True)
    assert commands.index(Kill()) < commands.index(Release(0))
    assert (run.launched, run.last(Incident).cause) == ((2, (1,), 1, 20), "drained")


@pytest.mark.parametrize(("minimum", "used"), [(1, (0,)), (2, (0, 1))])
def test_a_slice_with_notice_is_left_out_if_the_run_can_do_without_it(minimum, used):
    run = Script({"min": minimum, "max": 2})
    run.step(1), run.tell(after=10), run.report(Noticed(), [1]), run.save(1, last=True)
    assert run.last(Launch).slices == used
    assert not [command for command in run.log if isinstance(command, Release)]
    run.step(2)
    assert run.tell(after=30) == [Interrupt()] * (minimum == 1)


def test_a_busy_rank_that_is_ahead_does_not_hide_one_that_is_stuck():
    run = Script(cluster={"hang_timeout_s": 10})
    run.report(Progress("restore"), run.ranks), run.report(Progress("restore"), [0])
    run.report(Vitals(busy=True, suspended=False), after=11), run.tell()
    assert run.last(Incident).cause == "rank 1 hung in restore for 10 s"


def test_the_coordinators_own_pause_is_no_hang():
    run = Script(cluster={"hang_timeout_s": 10})
    run.step(1)
    assert run.tell(Paused(500), after=500) == []
    assert Kill() in run.tell(after=11)


def test_a_busy_rank_without_reports_hangs_after_an_hour():
    run = Script(cluster={"hang_timeout_s": 100})
    run.report(Progress("save"), run.ranks)
    while not run.state.incidents:
        run.report(Vitals(busy=True, suspended=False), after=50), run.tell()
    assert 3600 < run.now < 3800


def test_a_crash_is_blamed_even_if_a_secondary_error_arrives_first():
    run = Script()
    run.report(Raised("connection reset", False), [0]), run.report(Exited(-11), [1])
    assert run.last(Incident).cause == "the worker of rank 1 was killed by SIGSEGV"


def test_a_loss_long_after_a_failure_is_an_incident_of_its_own():
    run = Script({"min": 1, "max": 2})
    run.report(Exited(-11)), run.tell(SliceLost(0, "gone"), after=300)
    assert [fault.category for fault in run.state.retries.faults] == ["failure", "preemption"]
    assert run.state.incidents == 2


def test_a_new_coordinator_finishes_the_incident_in_which_the_last_one_died():
    run = Script(ready=0, checkpoints=(10,))
    run.tell(TookOver(14, 7.0, Incident(1, "preemption", "lost", 14, 4, 0.0, {})))
    run.arrive(0, 1), run.step(11)
    [incident] = [command for command in run.log if isinstance(command, Incident)]
    assert (incident.cause, incident.steps_lost, incident.downtime_s) == ("lost", 4, 8.0)


@pytest.mark.parametrize(
    ("accelerator", "report", "has_fallback", "outcome"),
    [
        ("gpu", Raised("full", permanent=True, exhausted="device"), True, (0,)),
        ("gpu", Raised("full", permanent=True, exhausted="device"), False, "failed"),
        ("gpu", Raised("full", permanent=True, exhausted="host"), True, "failed"),
        ("gpu", Raised("wrong", permanent=True), True, "failed"),
        ("cpu", Exited(-9, out_of_memory=True), True, (0,)),
        ("gpu", Exited(-9, out_of_memory=True), True, "failed"),  # offloads would make it worse
    ],
)
def test_only_a_full_device_gets_a_smaller_setting(accelerator, report, has_fallback, outcome):
    run = Script(cluster={"accelerator": accelerator, "max_failures": 0})
    run.report(Attempting(0, has_fallback), run.ranks)
    run.report(report, ranks=(1,))
    run.tell(after=state_machine.ROOT_CAUSE_WAIT_S)
    assert ("failed" if run.state.ended else run.last(Launch).oom_retries) == outcome
    assert run.state.ended or "ran out of memory; retrying" in run.last(Notice).text


def test_a_size_that_cannot_hold_the_job_is_passed_over():
    run = Script(slices={"min": 1, "max": 4}, ready=1, unfit={1, 3})
    run.tell(after=fleet.SETTLE_S)
    assert not run.state.generation
    run.arrive(1, 2)
    run.tell(after=fleet.SETTLE_S)
    assert run.last(Launch).slices == (0, 1)
    run.arrive(3)
    assert run.last(Launch).slices == (0, 1, 2, 3)
