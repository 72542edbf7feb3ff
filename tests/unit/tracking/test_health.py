"""Warnings of a loss spike, a loss that does not move, and collapsed experts."""

import shlex

import numpy as np
import pytest

import shoal
from shoal.tracking import events
from shoal.tracking.health import Health
from shoal.tracking.history import History
from support.jobs import save, toy_job
from support.journals import journal, launched

FALLING = 2 + 3 * np.exp(-np.arange(100) / 30)


def warnings_of(job, *recorded):
    health, found = Health(history := History()), []
    for entry in journal(launched(job, length=100), *recorded):
        history.apply(entry)
        found += health.warnings(entry.event)
    return found


def steps(losses, first=1):
    values = ({"loss": loss, "step_time_s": 1.0} for loss in losses)
    return [events.Stepped(step, "one", each) for step, each in enumerate(values, first)]


def noise(seed):
    return np.random.default_rng(seed).normal(0, 0.1, 100)


@pytest.mark.parametrize("seed", range(5))
def test_a_noisy_loss_that_falls_gets_no_warning(tmp_path, seed):
    assert warnings_of(toy_job(tmp_path), *steps(FALLING + noise(seed))) == []


def test_a_spike_is_named_once_with_overrides_that_roll_back(tmp_path):
    job, losses = toy_job(tmp_path / "my runs", skip_batches=[3, 4]), FALLING + noise(0)
    losses[69:72] = 9, 12, 10
    first, rest = steps(losses)[:60], steps(losses)[60:]
    [warning] = warnings_of(job, *first, events.Committed(60, [40, 60]), *rest, *rest)
    assert "to 9 at step 70" in warning
    overrides = [*shlex.split(warning.partition("shoal run JOB")[2]), "stages.0.steps=100"]
    again = shoal.load_job(save(job), overrides)
    assert (again.start_from.run, again.start_from.step) == (job.run_dir, 60)
    assert (again.skip_batches, again.run_dir) == (((3, 4), (65, 70)), f"{job.run_dir}-from-60")


def test_a_spike_before_any_checkpoint_has_another_remedy(tmp_path):
    [warning] = warnings_of(toy_job(tmp_path), *steps([*FALLING[:30], 20]))
    assert warning.endswith("run again with --fresh")


@pytest.mark.parametrize("wobble", [0, 1])
def test_a_loss_that_does_not_move(tmp_path, wobble):
    [warning] = warnings_of(toy_job(tmp_path), *steps(5 + wobble * noise(0)))
    assert "has not moved" in warning
    assert "optimizer.lr = 0.05" in warning


def test_a_loss_that_rises_from_the_start(tmp_path):
    [warning] = warnings_of(toy_job(tmp_path), *steps(np.linspace(1, 5, 100)))
    assert "has risen" in warning


def test_experts_that_stay_collapsed(tmp_path):
    def warned(*layers):
        tables = [events.Tabulated(n, "moe/load", [[0] * 4, row]) for n, row in enumerate(layers)]
        return warnings_of(toy_job(tmp_path), *tables)

    even, collapsed, few_tokens = [50, 40, 60, 50], [100, 99, 1, 0], [3, 2, 0, 0]
    assert warned(collapsed, even, collapsed) == warned(few_tokens, few_tokens) == []
    [warning] = warned(collapsed, collapsed, collapsed)
    assert "2 of the 4 in layer 1" in warning
