"""Seeded histories of faults. `Simulation.obey` holds what must be true of every command."""

import pytest

from support.simulation import Simulation


def check(seed, slices, hosts_per_slice, faulty_rounds):
    world = Simulation(seed, slices, hosts_per_slice)
    try:
        world.play(faulty_rounds)
        assert world.workers is None
        if world.state.shown.state == "failed":
            assert "every checkpoint is damaged" in world.state.shown.detail
            assert set(world.committed) <= world.damaged
        else:
            assert (world.state.shown.state, world.committed[-1]) == ("finished", world.ends[-1])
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


@pytest.mark.parametrize(("slices", "hosts_per_slice"), [(1, 1), (2, 1), (3, 2), (6, 1)])
def test_small_clusters_keep_their_progress_and_finish_once_faults_cease(slices, hosts_per_slice):
    worlds = [check(seed, slices, hosts_per_slice, faulty_rounds=60) for seed in range(750)]
    assert sum(len(world.incidents) for world in worlds) > 2 * len(worlds)


@pytest.mark.parametrize(("slices", "hosts_per_slice"), [(1000, 1), (125, 8), (4, 250)])
@pytest.mark.parametrize("seeds", [range(1), pytest.param(range(1, 8), marks=pytest.mark.long)])
def test_so_do_a_thousand_hosts(slices, hosts_per_slice, seeds):
    assert any([check(seed, slices, hosts_per_slice, 40).incidents for seed in seeds])  # noqa: C419
