import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from shoal.job.optimizer import Optimizer
from shoal.kit.optim.adamw import AdamW
from shoal.kit.optim.schedules import learning_rate
from shoal.kit.parameters import Trained
from support.in_process import programs_of
from support.jobs import toy_job
from support.regression import RegressionStage

ALL = np.array(True)


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({}, [1, 1, 1, 1, 1, 1]),
        ({"warmup_steps": 4}, [0.25, 0.5, 0.75, 1, 1, 1]),
        ({"schedule": "linear", "warmup_steps": 2}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"schedule": "linear", "decay_steps": 2, "final_lr_fraction": 0.2}, [1, 0.6, *[0.2] * 4]),
        ({"schedule": "cosine", "warmup_steps": 3}, [1 / 3, 2 / 3, 1, 1, 0.75, 0.25]),
        ({"schedule": "warmup-stable-decay", "decay_fraction": 0.5}, [1, 1, 1, 1, 2 / 3, 1 / 3]),
        ({"schedule": "cosine", "warmup_steps": 12}, [n / 12 for n in range(1, 7)]),
    ],
)
def test_schedules(settings, rates):
    got = learning_rate(Optimizer(lr=2, **settings), 6, jnp.arange(6))
    np.testing.assert_allclose(got, 2 * np.array(rates), rtol=1e-6)


def test_it_is_optax_adamw_with_clipping_by_group_and_no_decay_on_vectors():
    random = np.random.default_rng(0)
    trained = [
        Trained("matrix", (3, 2), ALL),
        Trained("stacked norms", (3, 2), np.ones(3, bool)),
        Trained("indexer", (3, 2), ALL, clip_group="indexer"),
    ]

    def draw():
        return {part.path: jnp.asarray(random.normal(size=(3, 2))) for part in trained}

    ours = AdamW(Optimizer(lr=0.1, eps=0.05), trained)
    theirs = optax.chain(
        optax.partition(
            {group: optax.clip_by_global_norm(1.0) for group in ("main", "indexer")},
            {part.path: part.clip_group for part in trained},
        ),
        optax.adamw(
            0.1, 0.9, 0.95, 0.05, weight_decay=0.1, mask=lambda p: {k: "norm" not in k for k in p}
        ),
    )
    got = wanted = draw()
    state, their_state = ours.init(got, None), theirs.init(wanted)
    for gradients in (draw() for _ in range(3)):
        got, state = ours.update(got, state, gradients, 0.1)
        updates, their_state = theirs.update(gradients, their_state, wanted)
        wanted = optax.apply_updates(wanted, updates)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), got, wanted)


@pytest.mark.parametrize(
    ("chosen", "reset", "count"),
    [([True, False], False, 7), ([True, False], True, 0), ([False, True], False, 0)],
)
def test_moments_carry_into_a_stage_that_trains_the_same_parameters(chosen, reset, count):
    before, now = (Trained("w", (2, 3), np.array(mask)) for mask in ([True, False], chosen))
    moments = {before.name: jnp.full((1, 3), 7.0)}
    previous = {"count": jnp.int32(7), "mu": moments, "nu": moments}
    state = AdamW(Optimizer(lr=1, reset=reset), [now]).init({now.name: jnp.ones((1, 3))}, previous)
    assert state["count"] == state["mu"][now.name].max() == state["nu"][now.name].max() == count


def test_a_step_that_is_not_finite_changes_nothing_but_the_schedule(tmp_path):
    [programs] = programs_of(toy_job(tmp_path))
    model = programs.initial_model()
    before, batch = np.array(model["weight"]), programs.batches.train(1)
    batch["x"] = batch["x"] * np.nan
    model, carry, metrics = programs.step(model, programs.begin(model, None), (batch,), np.int32(1))
    assert np.isnan(metrics["grad_norm"])
    np.testing.assert_array_equal(model["weight"], before)
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(carry["adam"]))
    assert carry["steps_done"] == 1


class Momentum:
    carry_key, _optax = "momentum", optax.trace(0.9)

    def init(self, parameters, previous):
        return previous or self._optax.init(parameters)._asdict()

    def update(self, parameters, state, gradients, lr, finite):
        directions, after = self._optax.update(gradients, optax.TraceState(**state))
        updated = optax.tree.add_scale(parameters, -lr, directions), after._asdict()
        return optax.tree.where(finite, updated, (parameters, state))


def test_a_stage_trains_with_any_optimizer_that_follows_the_protocol(tmp_path, monkeypatch):
    monkeypatch.setattr(RegressionStage, "make_optimizer", lambda _: Momentum())
    stages = [{"name": "a", "steps": 1}, {"name": "b", "steps": 1}]
    first, second = programs_of(toy_job(tmp_path, stages=stages))
    model, carry = first.initial_model(), None
    wanted, sgd = np.array(model["weight"]), optax.sgd(0.05, momentum=0.9)
    state = sgd.init(wanted)
    for step, stage in enumerate((first, second), 1):
        batch = stage.batches.train(step)
        x = np.array(batch["x"])
        updates, state = sgd.update(2 * x.T @ (x @ wanted - 2 * x) / len(x), state)
        wanted += np.array(updates)
        model, carry, _ = stage.step(model, stage.begin(model, carry), (batch,), np.int32(step))
    assert carry.keys() == {"steps_done", "momentum"}
    np.testing.assert_allclose(model["weight"], wanted, atol=1e-6)
