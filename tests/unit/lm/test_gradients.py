"""Accumulation, skewed routing and packing, against the dense reference."""

import jax
import numpy as np
import pytest

from shoal_trainers.lm.model import dsa
from support import dense_reference
from support.batches import packed
from support.gradients import BATCH, assert_equals_reference, programs_for, reference
from support.in_process import call, programs_of, random_model, train
from support.jobs import moe_job
from support.tiers import extended, long

BIAS = "stacks.0.mlp.gate.e_score_correction_bias"


@pytest.mark.parametrize(
    ("accumulation", "sparse"),
    [extended(1, True), extended(2, True), long(4, True), extended(4, False)],
)
def test_accumulation_equals_the_single_batch(tmp_path, accumulation, sparse):
    programs = programs_for(tmp_path, sparse, data={"microbatch_size": 4 // accumulation})
    assert programs.layout.microbatches == accumulation
    assert_equals_reference(programs, random_model(programs))


@pytest.mark.extended
def test_dense_gradients_at_xlas_default_optimisation_level(tmp_path):
    """The other tests compile at level 0, which users do not."""
    programs = programs_for(tmp_path, sparse=False)
    assert_equals_reference(programs, random_model(programs), {"xla_backend_optimization_level": 3})


@pytest.mark.parametrize(
    "changes",
    [
        long({}),
        extended(
            {
                "cluster": {"devices_per_host": 2},
                "mesh": {"expert": 2},
                "data": {"microbatch_size": 1},
            }
        ),
        extended(
            {"cluster": {"devices_per_host": 8}, "mesh": {"expert": 4, "use_ring_of_experts": True}}
        ),
    ],
)
def test_no_token_is_dropped_when_all_choose_the_same_experts(tmp_path, changes):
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


@pytest.fixture
def selections(monkeypatch):
    """Collects each layer's top-k keys, as indices or as a bitmask."""
    seen = []

    def recording(select):
        def select_and_record(*arguments):
            jax.debug.callback(lambda keys: seen.append(np.array(keys)), keys := select(*arguments))
            return keys

        return select_and_record

    monkeypatch.setattr(dsa, "topk_indices", recording(dsa.topk_indices))
    monkeypatch.setattr(dsa, "topk_bitmask", recording(dsa.topk_bitmask))
    return seen


@pytest.mark.parametrize(("sparse", "seq_len"), [long(False, 20), (True, 20), long(True, 40)])
def test_a_document_is_untouched_by_the_one_before_it(tmp_path, selections, sparse, seq_len):
    job = moe_job(
        tmp_path, objective={"indexer_sparse_training": sparse}, data={"seq_len": seq_len}
    )
    [programs] = programs_of(job)
    batch = packed([15, 5], [15, 5], [5], [15, 5], seq_len=seq_len)  # top-k is 6, more than B has
    batch["inputs"][1:, 15:20] = batch["inputs"][2, :5] = batch["inputs"][0, 15:20]
    batch["segment_ids"][[1, 3], :15] = 0  # so that these two sequences' losses are B's alone

    def forward(model, batch):
        return programs.stage.forward(model, batch, {"logits", "indexer"})

    out = call(programs, forward, random_model(programs), batch)
    logits, kl = out["logits"][0], out["indexer"]
    assert not np.allclose(logits[0, :15], logits[1, :15])
    np.testing.assert_array_equal(logits[1, 15:20], logits[3, 15:20])
    np.testing.assert_array_equal(kl[:, 1], kl[:, 3])
    for sequence in (0, 1):  # as if alone
        np.testing.assert_allclose(logits[sequence, 15:20], logits[2, :5], atol=1e-5)
    np.testing.assert_allclose(kl[:, 1], kl[:, 2], rtol=1e-4)
    jax.effects_barrier()
    assert len(selections) == (len(kl) if sparse else 0)
    for keys in selections:
        np.testing.assert_array_equal(keys[0, 15:20], keys[1, 15:20])


@pytest.mark.parametrize("topk", [long(6), extended(20)])
def test_recall_is_the_dense_attentions_mass_on_the_top_k_keys(tmp_path, topk):
    programs = programs_for(tmp_path, False, model={"indexer_topk": topk})
    model = random_model(programs)
    sums = call(programs, programs.stage.evaluate, model, BATCH)
    wanted = float(
        jax.jit(lambda m: dense_reference.recall(m, BATCH, programs.stage.config))(model)
    )
    assert 0.2 < wanted < 0.95
    assert programs.stage.summarise(sums)["indexer/recall"] == pytest.approx(wanted, rel=1e-5)
