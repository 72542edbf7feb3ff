import numpy as np
import pytest

import shoal
from shoal.inference.sampling import Sampler

LOGITS = np.log([0.1, 0.5, 0.15, 0.25]).astype(np.float32)


def draws(count, temperature=None, top_p=None, seed=0):
    sampler = Sampler(temperature, top_p, seed)
    return [sampler(LOGITS) for _ in range(count)]


@pytest.mark.parametrize(
    ("temperature", "top_p", "weights"),
    [
        (None, None, [0.1, 0.5, 0.15, 0.25]),
        (0.5, None, [0.1**2, 0.5**2, 0.15**2, 0.25**2]),
        (1, 0.8, [0, 0.5, 0.15, 0.25]),  # the token that crosses 0.8 stays
        (0.5, 0.8, [0, 0.5**2, 0, 0.25**2]),  # the temperature applies first
        (1, 1e-9, [0, 1, 0, 0]),
        (1e-320, None, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_in_proportion(temperature, top_p, weights):
    shares = np.bincount(draws(4000, temperature, top_p), minlength=4) / 4000
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), rtol=0.12)


def test_a_seed_repeats_the_draws_and_the_default_is_greedy():
    assert draws(50, seed=1) == draws(50, seed=1) != draws(50, seed=2)
    assert draws(50, seed=None) == [1] * 50
    with pytest.warns(UserWarning, match="top_p and seed have no effect"):
        assert draws(50, temperature=0) == [1] * 50


@pytest.mark.parametrize(
    "given",
    [{"temperature": -1}, {"temperature": np.nan}, {"top_p": 0}, {"top_p": 90}, {"seed": -1}],
)
def test_a_setting_out_of_range_is_named(given):
    with pytest.raises(shoal.JobError, match=f"{next(iter(given))} = "):
        draws(1, **given)


def test_logits_that_are_not_finite_stop_the_text():
    with pytest.raises(shoal.RunFailed, match="not finite"):
        Sampler(0, None, None)(np.array([1, np.nan, 2]))
