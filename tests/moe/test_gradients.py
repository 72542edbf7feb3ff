"""Accumulation, skewed routing and packing, against the dense reference."""

import functools

import numpy as np
import pytest

from support.batches import packed
from support.gradients import BATCH, assert_equals_reference, programs_for, reference
from support.in_process import call, programs_of, random_model, train
from support.jobs import moe_job

BIAS = "stacks.0.mlp.gate.e_score_correction_bias"
long = functools.partial(pytest.param, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("accumulation", "sparse"), [(1, True), (2, True), (4, True), long(4, False)]
)
def test_m2_accumulation_equals_the_single_batch(tmp_path, accumulation, sparse):
    programs = programs_for(tmp_path, sparse, data={"microbatch_size": 4 // accumulation})
    assert programs.layout.microbatches == accumulation
    assert_equals_reference(programs, random_model(programs))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"cluster": {"devices_per_host": 2}, "mesh": {"expert": 2}, "data": {"microbatch_size": 1}},
        long(
            {"cluster": {"devices_per_host": 8}, "mesh": {"expert": 4, "use_ring_of_experts": True}}
        ),
    ],
)
def test_m5_no_token_is_dropped_when_all_choose_the_same_experts(tmp_path, changes):
    programs = programs_for(tmp_path, **changes)
    model = random_model(programs)
    model[BIAS] = np.zeros_like(model[BIAS])
    model[BIAS][:, [5, 6]] = 8
    gradients, (terms, _) = reference(programs)(model)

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
        return programs.stage.forward(model, batch, {"logits", "chosen", "indexer", "recall"})

    out = call(programs, forward, random_model(programs), batch)
    logits, chosen, kl = out["logits"][0], out["chosen"], out["indexer"]
    assert not np.allclose(logits[0, :15], logits[1, :15])
    np.testing.assert_array_equal(logits[0, 15:], logits[1, 15:])
    np.testing.assert_array_equal(chosen[:, 0, 15:], chosen[:, 1, 15:])
    np.testing.assert_array_equal(kl[:, 0, 15:], kl[:, 1, 15:])
    assert sorted(chosen[0, 0, 19]) == [-1, 15, 16, 17, 18, 19]
    np.testing.assert_allclose(logits[0, 15:], logits[2, :5], atol=1e-5)  # as if alone
