"""Seeded histories of faults. `Simulation.obey` holds what must be true of every command."""

import pytest

from support.simulation import Simulation
from support.tiers import extended, long


def check(seed, slices, hosts_per_slice, faulty_rounds, default_budgets=False):
    world = Simulation(seed, slices, hosts_per_slice, default_budgets)
    try:
        world.play(faulty_rounds)
        assert world.workers is None
        if world.state.published.state == "failed":
            assert "every checkpoint is damaged" in world.state.published.detail
            assert set(world.committed) <= world.damaged
        else:
            assert (world.state.published.state, world.committed[-1]) == (
                "finished",
                world.ends[-1],
            )
            assert set(world.ends) <= world.stored
        incidents = world.incidents.values()
        assert list(world.incidents) == list(range(1, len(incidents) + 1))
        assert all(incident.over for incident in incidents)
        assert sum(incident.downtime_s for incident in incidents) <= world.now + 0.1
        if not world.fell_back:
            with_notice = ("size", "notice", "drained")
            assert not any(
                i.steps_lost for i in incidents if any(w in i.cause for w in with_notice)
            )
    except AssertionError as error:
        error.add_note(f"with the seed {seed}")
        raise
    return world


SMALL = [(1, 1), (2, 1), (3, 2), (6, 1)]
UNTIL_THE_END = 5000  # more rounds than any run lasts


@pytest.mark.parametrize(("slices", "hosts_per_slice"), SMALL)
@pytest.mark.parametrize(
    "seeds", [range(120), long(range(120, 400)), extended(range(400, 3000))], ids=str
)
def test_any_burst_of_faults_keeps_the_progress_and_the_run_finishes(
    slices, hosts_per_slice, seeds
):
    worlds = [check(seed, slices, hosts_per_slice, faulty_rounds=60) for seed in seeds]
    assert sum(len(world.incidents) for world in worlds) > 2 * len(worlds)


def check_default_budgets(slices, hosts_per_slice, seeds):
    worlds = [check(seed, slices, hosts_per_slice, UNTIL_THE_END, True) for seed in seeds]
    assert all(world.rounds < UNTIL_THE_END for world in worlds)  # the faults never ceased
    assert {world.state.published.state for world in worlds} == {"finished"}
    assert sum(len(world.incidents) for world in worlds) > 2 * len(worlds)


@pytest.mark.parametrize(("slices", "hosts_per_slice"), SMALL)
def test_small_clusters_finish_under_default_budgets_while_faults_go_on(slices, hosts_per_slice):
    check_default_budgets(slices, hosts_per_slice, range(100))


@pytest.mark.parametrize(("slices", "hosts_per_slice"), [(1000, 1), (125, 8), (4, 250)])
@pytest.mark.parametrize(
    "seeds", [range(1), pytest.param(range(1, 8), marks=pytest.mark.extended)], ids=str
)
def test_the_policy_finishes_on_a_thousand_hosts_under_default_budgets_while_faults_go_on(
    slices, hosts_per_slice, seeds
):
    check_default_budgets(slices, hosts_per_slice, seeds)
