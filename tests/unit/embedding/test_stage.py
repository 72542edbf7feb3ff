"""The embedding trainer's stages, against a plain NumPy loop."""

import jax
import numpy as np
import pytest

from support.clicks import CLICKS, click_log, clicks_job, steps_of
from support.embedding_reference import PlainEmbed, PlainLogistic, PlainTable
from support.in_process import programs_of

LOG, SIZE = click_log(200), 10
FEATURES = {n: (f["table"], f.get("combiner", "sum")) for n, f in enumerate(CLICKS["features"])}
ONE_TWO_MANY = [{"name": f"of-{steps}", "steps": steps} for steps in (1, 2, 7)]
long, extended = pytest.mark.long, pytest.mark.extended


def plain_batch(step):
    batch = slice((step - 1) * SIZE, step * SIZE)

    def bags(name, filler):
        return np.array([[*bag, *[filler] * 4][:4] for bag in LOG[name][batch]])

    singles = (
        np.array([[-1 if i is None else i] for i in LOG[c][batch]]) for c in ("user", "item")
    )
    ids = [
        *((ids, np.ones(ids.shape)) for ids in singles),
        *[(bags("seen", -1), bags("seconds", 0))] * 3,
    ]
    return dict(enumerate(ids)), np.log1p(LOG["price"][batch]), np.array(LOG["clicked"][batch])


class Reference:
    def __init__(self, model, optimizer, pipelined):
        names = ("users", "items")
        tables = {
            n: PlainTable(np.array(model[f"embed.tables.{n}.weight"]), optimizer) for n in names
        }
        self.embed = PlainEmbed(tables, FEATURES, pipelined)
        self.dense = PlainLogistic(
            np.array(model["dense.0.kernel"]), np.array(model["dense.0.bias"])
        )

    def stage(self, spec, dense_trains=True):
        """Yields each step's loss and gradient norm, under a linear decay."""
        steps = [plain_batch(step) for step in range(spec.first_step, spec.last_step + 1)]
        decay = 1 - np.arange(spec.steps) / spec.steps

        def dense_step(n, activations):
            _, price, labels = steps[n]
            x = np.column_stack([*activations.values(), price])
            self.loss, by_input, own = self.dense.step(x, labels, 0.05 * decay[n] * dense_trains)
            self.own = own * dense_trains
            ends = np.cumsum([part.shape[1] for part in activations.values()])
            return np.split(by_input, ends, axis=1)

        for _ in self.embed.train([ids for ids, _, _ in steps], dense_step, 0.2 * decay):
            yield self.loss, np.sqrt(self.own + self.embed.squared_norm)

    def assert_equals(self, model):
        for name, table in self.embed.tables.items():
            expected = {f"accumulators.{key}": a for key, a in table.accumulators.items()}
            for key, array in (expected | {"weight": table.weight, "steps": table.steps}).items():
                np.testing.assert_allclose(model[f"embed.tables.{name}.{key}"], array, 1e-4, 1e-5)
        np.testing.assert_allclose(
            model["dense.0.kernel"], self.dense.parameters[:-1, None], 0, 1e-5
        )


def follow(folder, optimizer, pipelined, stages, **changes):
    job = clicks_job(
        folder,
        model={"table_optimizer": optimizer, "pipelined": pipelined},
        objective={"table_lr": 0.2},
        optimizer={"schedule": "linear"},
        stages=stages,
        **changes,
    )
    stages = programs_of(job)
    model, carry, mask = stages[0].initial_model(), None, None
    reference = Reference(model, optimizer, pipelined)
    for programs in stages:
        if mask != (mask := programs.spec.trainable_parameters_mask):
            reference.dense.restart()
        reference.embed.frozen = [n for n in reference.embed.tables if mask and n not in mask]
        expected = reference.stage(programs.spec, not mask or "dense" in mask)
        ours = steps_of(programs, model, programs.begin(model, carry))
        for (model, carry, metrics), figures in zip(ours, expected, strict=True):  # noqa: B007
            assert (metrics["loss"], metrics["grad_norm"]) == pytest.approx(figures, rel=1e-4)
            reference.assert_equals(model)
        model = programs.finish(model, carry)
        reference.embed.drain()
        reference.assert_equals(model)


@pytest.mark.parametrize(
    ("optimizer", "pipelined", "stages"),
    [
        ("adagrad", True, ONE_TWO_MANY[2:]),
        pytest.param("sgd", True, ONE_TWO_MANY, marks=extended),
        pytest.param("adagrad", True, ONE_TWO_MANY[:2], marks=extended),
        pytest.param("rowwise_adam", True, ONE_TWO_MANY, marks=long),
        pytest.param("adagrad", False, ONE_TWO_MANY[2:], marks=long),
    ],
)
def test_every_step_is_the_plain_loops(tmp_path, optimizer, pipelined, stages):
    follow(tmp_path, optimizer, pipelined, stages)


@pytest.mark.extended
def test_stages_freeze_tables_or_the_dense_part_on_a_mesh_that_divides_no_batch(tmp_path):
    masks = [["dense"], ["users"]]
    stages = [{"name": m[0], "steps": 3, "trainable_parameters_mask": m} for m in masks]
    layout = {"cluster": {"slices": 3, "devices_per_host": 2}, "data": {"microbatch_size": 1}}
    follow(tmp_path, "rowwise_adam", True, stages, **layout)


@long
def test_a_stage_that_is_extended_goes_on_as_if_it_had_been_longer(tmp_path):
    short, longer = (
        programs_of(clicks_job(tmp_path, stages=[{"name": "a", "steps": steps}]))[0]
        for steps in (2, 3)
    )

    def last_of(programs):
        model = programs.initial_model()
        return [*steps_of(programs, model, programs.begin(model, None))][-1]

    model, carry, _ = last_of(short)
    carry = longer.refill(model, carry, 3)
    metrics = longer.step(model, carry, next(longer.batches.windows(3)), np.int32(3))[2]
    assert metrics["loss"] == pytest.approx(last_of(longer)[2]["loss"], rel=1e-6)


def test_evaluation_gives_the_log_loss_and_auc_of_the_held_out_examples(tmp_path):
    data = {"eval": 0.5, "batch_size": 64, "tokenization_version": 1}  # holds out the last half
    [programs] = programs_of(clicks_job(tmp_path, data=data, cluster={"devices_per_host": 2}))
    model = programs.initial_model()
    parts = [jax.device_get(programs.evaluate(model, programs.batches.eval(n))) for n in range(3)]
    found = programs.stage.summarise(jax.tree.map(lambda *a: np.sum(a, 0, dtype=float), *parts))

    reference, logits = Reference(model, "sgd", False), []
    for ids, price, _ in map(plain_batch, range(11, 21)):
        tables = reference.embed.tables
        parts = [tables[table].lookup(*ids[n], how) for n, (table, how) in FEATURES.items()]
        logits += [*np.column_stack([*parts, price, np.ones(SIZE)]) @ reference.dense.parameters]
    logits, clicked = np.array(logits), np.array(LOG["clicked"][100:], bool)
    loss = np.mean(np.logaddexp(0, np.where(clicked, -logits, logits)))
    auc = np.mean(logits[clicked, None] > logits[~clicked])
    assert found == pytest.approx(
        {"eval/loss": loss, "eval/loss/click": loss, "eval/auc": auc}, 1e-3
    )
