"""Raw gradients against the dense reference. Loss curves would not do: Adam hides a factor."""

import functools

import jax
import numpy as np
import pytest

from shoal_trainers.moe.config import ModelConfig
from support import dense_reference
from support.batches import packed
from support.in_process import call, programs_of, random_model, train
from support.jobs import TINY_MODEL, moe_job

WEIGHTS = {"lm": 1.0, "indexer": 0.7, "balance": 0.3}
BIAS = "stacks.0.mlp.gate.e_score_correction_bias"
# M2: rows with 3, 60 and 0 real tokens. 70 positions leave the kernels a part-filled chunk.
BATCH = packed([3], [25, 4, 31], [], [71], seq_len=70)
long = functools.partial(pytest.param, marks=pytest.mark.long)


def programs_for(tmp_path, sparse=True, **changes):
    objective = {f"{term}_loss_weight": weight for term, weight in WEIGHTS.items()}
    data = {"seq_len": 70} | changes.pop("data", {})
    objective["indexer_sparse_training"] = sparse
    return programs_of(moe_job(tmp_path, objective=objective, data=data, **changes))[0]


@functools.cache
def reference(sparse):
    def loss(model):
        terms, load = dense_reference.losses(model, BATCH, ModelConfig(**TINY_MODEL), sparse)
        return sum(WEIGHTS[term] * terms[term] for term in terms), (terms, load)

    gradients = jax.jit(jax.grad(loss, has_aux=True))
    return lambda model: jax.device_get(gradients(model))


def assert_equals_reference(programs, model, sparse=True):
    gradients, metrics, load = call(programs, programs.stage.gradients, model, BATCH)
    wanted, (terms, wanted_load) = reference(sparse)(model)
    for term, value in terms.items():
        assert metrics[f"loss/{term}"] == pytest.approx(value, rel=1e-5)
    np.testing.assert_array_equal(load, wanted_load)
    assert gradients.keys() == wanted.keys() - {BIAS}
    for path, gradient in gradients.items():
        scale = np.abs(wanted[path]).max()
        assert scale > 0, path
        np.testing.assert_allclose(gradient, wanted[path], atol=1e-4 * scale, err_msg=path)


@pytest.mark.parametrize(
    ("accumulation", "sparse"), [(1, True), (2, True), (4, True), long(4, False)]
)
def test_m2_accumulation_equals_the_single_batch(tmp_path, accumulation, sparse):
    programs = programs_for(tmp_path, sparse, data={"microbatch_size": 4 // accumulation})
    assert programs.layout.microbatches == accumulation
    assert_equals_reference(programs, random_model(programs), sparse)


@pytest.mark.parametrize(
    ("slices", "devices", "mesh"),
    [
        (3, 2, {"expert": 2, "across_slices": "fsdp"}),  # four rows on six devices
        long(1, 4, {"fsdp": 4}),
        long(1, 4, {"expert": 4}),
        long(1, 4, {"data": 2, "fsdp": 2}),
        long(1, 6, {"fsdp": 6}),
        long(2, 2, {"expert": 2}),
    ],
)
def test_every_mesh_gives_the_same_gradients(tmp_path, slices, devices, mesh):
    cluster = {"slices": slices, "devices_per_host": devices}
    programs = programs_for(tmp_path, cluster=cluster, mesh=mesh)
    assert_equals_reference(programs, random_model(programs))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"cluster": {"devices_per_host": 2}, "mesh": {"expert": 2}, "data": {"microbatch_size": 1}},
        long({"cluster": {"devices_per_host": 4}, "mesh": {"expert": 2}}),
    ],
)
def test_m5_no_token_is_dropped_when_all_choose_the_same_experts(tmp_path, changes):
    programs = programs_for(tmp_path, **changes)
    model = random_model(programs)
    model[BIAS] = np.zeros_like(model[BIAS])
    model[BIAS][:, [5, 6]] = 8
    gradients, (terms, _) = reference(True)(model)

    trained, _, [metrics] = train(programs, model, [BATCH])
    assert metrics["loss/lm"] == pytest.approx(terms["lm"], rel=1e-5)
    norm = np.sqrt(sum(np.sum(np.square(gradient)) for gradient in gradients.values()))
    assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-4)
    assert (metrics["moe/load_max"], metrics["moe/idle_experts"]) == (4, 0.75)
    one_move = np.where(model[BIAS] > 0, np.float32(-1e-3), np.float32(1e-3))
    np.testing.assert_array_equal(trained[BIAS], model[BIAS] + one_move)


@pytest.mark.parametrize("sparse", [False, True])
def test_m1_a_document_is_untouched_by_the_one_before_it(tmp_path, sparse):
    programs = programs_of(moe_job(tmp_path, objective={"indexer_sparse_training": sparse}))[0]
    batch = packed([15, 5], [15, 5], [5])  # B is shorter than top-k, which is 6
    batch["inputs"][1, 15:] = batch["inputs"][2, :5] = batch["inputs"][0, 15:]

    def forward(model, batch):
        return programs.stage.forward(model, batch, {"lm", "indexer", "recall"})

    out = call(programs, forward, random_model(programs), batch)
    logits, chosen, kl = out["logits"], out["chosen"], out["indexer"]
    assert not np.allclose(logits[0, :15], logits[1, :15])
    np.testing.assert_array_equal(logits[0, 15:], logits[1, 15:])
    np.testing.assert_array_equal(chosen[:, 0, 15:], chosen[:, 1, 15:])
    np.testing.assert_array_equal(kl[:, 0, 15:], kl[:, 1, 15:])
    assert sorted(chosen[0, 0, 19]) == [-1, 15, 16, 17, 18, 19]
    np.testing.assert_allclose(logits[0, 15:], logits[2, :5], atol=1e-5)  # as if alone
