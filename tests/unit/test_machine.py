import copy
import random
from pathlib import Path

import pytest

from shoal.control import machine
from shoal.control.rules import Rules
from shoal.control.signals import (
    Commit,
    Interrupt,
    Kill,
    Launch,
    Reported,
    Reserve,
    ResizeRequested,
    SliceLost,
    SliceReady,
    StopRequested,
    Tick,
)
from shoal.messages import Damaged, Exited, Progress, Raised, Saved, Vitals
from shoal.tracking.events import Incident, Stepped
from support.jobs import toy_job


class Script:
    """Plays observations into the decision function, and keeps what it commands."""

    def __init__(self, slices=2, ready=2, checkpoints=(), cluster=None, **changes):
        job = toy_job(Path("/"), cluster={"slices": slices} | (cluster or {}), **changes)
        self.state = machine.State(Rules.of(job), checkpoints)
        self.now, self.log = 0.0, []
        self.tell(Tick(), *map(SliceReady, range(ready)))

    def tell(self, *observations, after=0.0):
        self.now, start = self.now + after, len(self.log)
        for observation in observations:
            before = copy.deepcopy(self.state)
            state, commands = machine.decide(self.state, observation, self.now)
            assert self.state == before  # it is pure
            self.state = state
            self.log += commands
        return self.log[start:]

    def report(self, report, ranks=(0,), after=0.0):
        number = self.state.generation.number
        return self.tell(*(Reported(number, rank, report) for rank in ranks), after=after)

    @property
    def ranks(self):
        return range(len(self.state.generation.watchdog.ranks))

    def step(self, step, **values):
        self.report(Progress("step", step), self.ranks)
        return self.report(Stepped(step, "only", {"step_time_s": 1.0} | values), after=1)

    def save(self, step, last=False):
        return self.report(Saved(step, last), self.ranks)

    def last(self, kind):
        return [command for command in self.log if isinstance(command, kind)][-1]


def test_a_checkpoint_counts_only_when_every_rank_has_saved_it():
    run = Script()
    run.step(5)
    assert run.report(Saved(5, False), [1]) == []
    assert run.report(Saved(5, False), [0]) == [Commit(5, 2, (5,))]


def test_a_killed_worker_restarts_all_from_the_checkpoint_and_is_accounted_for():
    run = Script()
    run.step(5), run.save(5), run.step(7)
    commands = run.report(Exited(-9), [1])
    assert commands.index(Kill()) < commands.index(Launch(2, (0, 1), 5, 20))
    assert run.tell(Reported(1, 0, Exited(-6)), Reported(1, 0, Saved(7, True))) == []  # stale
    run.report(Progress("restore", 5), after=0.5)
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
        run.tell(Tick(), after=1)
    assert (run.state.shown.state, run.state.generations) == ("failed", launches)
    assert "rank 0 raised KeyError: 'x'" in run.state.shown.detail


def test_faults_with_progress_between_them_never_use_up_the_budget():
    run = Script(cluster={"max_preemptions": 1})
    for step in range(1, 15):
        run.step(step), run.report(Exited(-9))
    assert (run.state.ended, run.state.generations) == (False, 15)


def test_a_stop_saves_first_unless_there_is_nothing_to_save():
    run = Script()
    run.step(3)
    assert run.tell(StopRequested(), Tick()) == [Interrupt()]
    run.step(4), run.save(4, last=True)
    assert (run.state.shown.state, run.state.checkpoints, run.state.incidents) == (
        "stopped",
        (4,),
        0,
    )

    starting = Script()
    assert starting.tell(StopRequested())[0] == Kill()
    assert starting.state.shown.state == "stopped"


def test_the_run_shrinks_waits_below_its_minimum_and_grows_without_losing_a_step():
    run = Script({"min": 2, "max": 3}, ready=3)
    run.tell(Tick(), after=10)
    run.tell(SliceLost(1, "gone"))
    assert run.last(Launch).slices == (0, 2)
    run.tell(SliceLost(0, "gone")), run.tell(Tick(), after=10)
    assert run.state.shown.state == "waiting"
    run.tell(SliceReady(3)), run.tell(Tick(), after=machine.SETTLE_S)
    run.step(1)
    assert run.tell(SliceReady(4)) == [Interrupt()]
    run.step(2), run.save(2, last=True), run.step(3)
    assert run.last(Launch) == Launch(4, (2, 3, 4), 2, 20)
    assert (run.last(Incident).category, run.last(Incident).steps_lost) == ("resize", 0)


def test_a_resize_gives_slices_back_only_after_they_have_saved():
    run = Script({"min": 1, "max": 2})
    run.step(1)
    assert run.tell(ResizeRequested(1)) == [Interrupt()]
    commands = run.save(1, last=True)
    assert (
        commands.index(Kill()) < commands.index(Reserve(1)) < commands.index(Launch(2, (0,), 1, 20))
    )


def test_a_stage_of_another_size_gets_its_own_generation():
    stages = [{"name": n, "steps": 5} for n in "ab"]
    run = Script(stages=[*stages, {"name": "c", "steps": 5, "cluster": {"slices": 1}}])
    assert run.last(Launch).last_step == 10
    run.step(10), run.save(10, last=True)
    assert (run.last(Launch), run.state.incidents) == (Launch(2, (0,), 10, 15), 0)


def test_damage_falls_back_but_never_to_step_0():
    run = Script(checkpoints=(5, 10))
    run.report(Damaged(10, "flipped"))
    assert run.last(Launch).restore_step == 5
    run.report(Damaged(5, "flipped"))
    assert (run.state.shown.state, run.state.generations) == ("failed", 2)


def test_retention_keeps_the_newest_the_milestones_and_each_stages_last():
    stages = [{"name": "a", "steps": 7}, {"name": "b", "steps": 99}]
    run = Script(stages=stages, checkpoint={"keep": 2, "keep_every": 20})
    for step in (5, 7, 10, 15, 20, 25, 30, 35):
        run.save(step)
    assert run.last(Commit).kept == (7, 20, 30, 35)


def test_the_watchdog_names_the_laggard_but_spares_slow_work():
    run = Script(cluster={"hang_timeout_s": 10})
    run.report(Progress("compile", 0), run.ranks)
    for _ in range(100):
        assert run.report(Vitals(busy=True, suspended=False), after=5) == []
    run.step(1)
    run.report(Progress("step", 2), [0])
    run.report(Vitals(busy=True, suspended=False), after=11)  # spinning in a collective
    assert run.last(Incident).cause == "rank 1 hung in step for 10 s"


def test_a_rank_that_spins_in_an_evaluation_does_not_hide_a_stuck_one():
    run = Script(cluster={"hang_timeout_s": 10})
    run.report(Progress("evaluate", 1), run.ranks)
    run.report(Vitals(busy=True, suspended=False), after=11)
    assert "hung in evaluate" in run.last(Incident).cause


def test_a_slice_that_was_given_up_before_it_arrived_is_never_used():
    run = Script({"min": 1, "max": 2}, ready=1)
    run.tell(ResizeRequested(1), SliceReady(1), SliceLost(0, "gone"))
    assert (run.state.ready, run.state.generation) == ((), None)


def test_several_skipped_steps_in_a_row_end_the_run():
    run = Script()
    for step in range(1, 10):
        assert not run.state.ended
        run.step(step, skipped=0 if step == 4 else 1)
    assert "5 steps in a row, up to 9, were not finite" in run.state.shown.detail


@pytest.mark.parametrize("seed", range(30))
def test_any_history_of_faults_keeps_the_invariants_and_ends_once_they_cease(seed):
    dice = random.Random(seed)
    budgets = {"max_failures": 99, "max_preemptions": 99, "hosts_per_slice": dice.randint(1, 2)}
    run = Script({"min": 1, "max": 3}, ready=0, cluster=budgets)
    arrivals = iter(range(1000))
    for turn in range(400):
        state, generation = run.state, run.state.generation
        fault = dice.randrange(20) if turn < 60 else None
        if state.ended:
            break
        if fault == 0 and state.ready:
            run.tell(SliceLost(dice.choice(state.ready), "gone"))
        elif fault == 1:
            run.tell(ResizeRequested(dice.randint(1, 3)))
        elif fault in (2, 3, 4) and generation:
            report = [Exited(-9), Exited(1), Raised("flaky", False)][fault - 2]
            run.report(report, [dice.choice(run.ranks)])
        elif len(state.ready) < state.reserved and dice.random() < 0.3:
            run.tell(SliceReady(next(arrivals)))
        elif generation and not generation.suspected:
            assert set(generation.slices) <= set(state.ready)
            run.step(step := generation.step + 1)
            if (last := generation.interrupted or step == 20) or step % 5 == 0:
                run.save(step, last)
        else:
            run.tell(Tick(), after=5)

    assert run.state.shown.state == "finished"
    live, committed = False, 0
    for command in run.log:
        if isinstance(command, Launch):
            assert (live, command.restore_step) == (False, committed)
        if isinstance(command, Commit):
            assert command.step > committed
            committed = command.step
        live = isinstance(command, Launch) or (live and command != Kill())
    assert (live, committed) == (False, 20)
