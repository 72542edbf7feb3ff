"""Updates to weights and moments that are stored in bfloat16."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

from shoal.job.optimizer import Optimizer
from shoal.kit.optim.adamw import AdamW
from shoal.kit.optim.rounding import index_seeds, random_bits, round_stochastically
from shoal.kit.parameters import Trained

SHAPE = (4, 32, 64)
WEIGHTS = (0.02 * np.random.default_rng(0).normal(size=SHAPE)).astype(jnp.bfloat16)
TRAINED = [Trained("w", SHAPE, np.ones(4, bool))]


def gradient(step, noise):
    return 1e-3 * (1 + noise * jax.random.normal(jax.random.key(step), SHAPE))


def trained(weights, steps, noise, offload=False, **settings):
    adamw = AdamW(Optimizer(lr=1, weight_decay=0, clip_norm=None, **settings), TRAINED, offload)

    def update(step, state):
        gradients = {"w": jnp.zeros_like(weights, jnp.float32) + gradient(step, noise)}
        return adamw.update(*state, gradients, 2e-5)

    parameters = {"w": weights}
    return jax.lax.fori_loop(0, steps, update, (parameters, adamw.init(parameters, None)))


def trained_by_optax(steps, noise, b2=0.95):
    adam, weights = optax.adam(2e-5, b2=b2), WEIGHTS.astype(np.float32)

    def update(step, state):
        updates, moments = adam.update(gradient(step, noise), state[1])
        return state[0] + updates, moments

    return jax.lax.fori_loop(0, steps, update, (weights, adam.init(weights)))


@pytest.mark.parametrize("noise", [0, 3])
def test_small_updates_move_bfloat16_weights_as_far_as_float32_ones(noise):
    def mean_change(weights):
        return np.mean(np.float32(WEIGHTS) - np.float32(weights))

    wanted = mean_change(trained_by_optax(500, noise)[0])
    assert mean_change(trained(WEIGHTS, 500, noise)[0]["w"]) == pytest.approx(wanted, rel=0.02)
    assert mean_change(trained(WEIGHTS, 500, noise, rounding="nearest")[0]["w"]) < 0.3 * wanted


def test_a_slow_second_moment_does_not_stall_in_bfloat16():
    wanted = float(np.mean(trained_by_optax(1000, 0, b2=0.999)[1][0].nu))
    _, state = trained(np.float32(WEIGHTS), 1000, 0, b2=0.999, moment_dtype="bfloat16")
    assert np.mean(np.float32(state["nu"]["w"])) == pytest.approx(wanted, rel=0.01)


@pytest.mark.parametrize(
    ("spec", "offload"),
    [(jax.P(None, "a", "b"), False), (jax.P("a", None, "b"), True), (jax.P(), True)],
)
def test_neither_the_mesh_nor_offloading_changes_the_rounding(spec, offload):
    wanted = trained(WEIGHTS, 5, 0)[0]["w"]
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit,) * 2)):
        found = jax.jit(lambda w: trained(w, 5, 0, offload)[0]["w"])(jax.device_put(WEIGHTS, spec))
    assert (wanted != WEIGHTS).mean() > 0.3
    np.testing.assert_array_equal(found, wanted)


def test_a_value_goes_to_either_neighbour_in_proportion_and_exact_ones_stay():
    exact = [0.0, -0.0, 1.0, -3.0, np.inf, -np.inf, np.nan, np.uint32(2**31 - 1).view(np.float32)]
    values = np.repeat(np.float32([1 + 2**-9, -1 - 3 * 2**-9, *exact])[:, None], 20_000, 1)
    bits = random_bits(index_seeds(jax.random.key(0), values.shape), values)
    rounded = np.float32(round_stochastically(values, bits))
    np.testing.assert_array_equal(rounded[2:], values[2:])
    assert set(np.abs(rounded[:2]).flat) == {1, 1 + 2**-7}
    np.testing.assert_allclose((np.abs(rounded[:2]) > 1).mean(1), [0.25, 0.75], atol=0.01)
