import itertools

import pytest

from shoal.checkpoint.timer import SaveTimer


def saves(step_times, period_s):
    """The seconds between saves, and how often the ranks had to agree."""
    now, agreements, saved_at = [0.0], [], [0.0]
    clock = SaveTimer(period_s, lambda value: agreements.append(value) or value, lambda: now[0])
    for step, seconds in enumerate(step_times, 1):
        now[0] += seconds
        if clock.is_due(step):
            saved_at.append(now[0])
            clock.restart(step)
    return [b - a for a, b in itertools.pairwise(saved_at)], len(agreements)


@pytest.mark.parametrize("step_s", [0.01, 1, 7, 100])
def test_a_save_comes_at_the_first_step_past_the_deadline(step_s):
    gaps, agreements = saves([0, *[step_s] * 20_000], period_s=60)
    assert len(gaps) > 2
    assert all(60 <= gap + 1e-6 <= 60 + step_s + 1e-3 for gap in gaps)
    assert agreements < 40 * (len(gaps) + 1)


def test_steps_that_slow_down_by_half_do_not_make_it_late():
    [gap], _ = saves([0.1] * 200 + [0.2] * 250, period_s=60)
    assert gap == pytest.approx(60, abs=0.21)


def test_without_a_period_the_ranks_never_talk():
    assert saves([1.0] * 100, period_s=None) == ([], 0)
