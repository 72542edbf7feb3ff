import jax
import numpy as np
import pytest

from shoal_trainers.lm.families.deepseek import DeepseekConfig
from support.batches import packed
from support.dense_reference import by_hub_name
from support.in_process import call, programs_of, random_model, train
from support.jobs import DENSE, TINY_MODEL, WARMUP, moe_job

BATCHES = [packed([21], [9, 12], [21], [14], seed=seed) for seed in range(2)]


def changed(before, after, **model):
    before, after = (by_hub_name(m, DeepseekConfig(**TINY_MODEL | model)) for m in (before, after))
    return {name for name in before if before[name].tobytes() != after[name].tobytes()}


def trained_names(programs):
    config = DeepseekConfig(**TINY_MODEL)
    chosen = {part.path: part.chosen for part in programs.stage.trained}
    return {name for name, trains in by_hub_name(chosen, config).items() if trains}


@pytest.mark.long
def test_the_warm_up_touches_the_indexer_alone_whatever_top_k_is(tmp_path):
    losses = []
    for topk in (2, 12):
        job = moe_job(
            tmp_path,
            model={"indexer_topk": topk},
            optimizer={"weight_decay": 0.1},
            trainable_parameters_mask=WARMUP["trainable_parameters_mask"],
            objective=WARMUP["objective"] | {"router_bias_rate": 0.01},
        )
        [programs] = programs_of(job)
        model = random_model(programs)
        trained, carry, history = train(programs, model, BATCHES)
        losses.append([step_metrics["loss"] for step_metrics in history])

        names = by_hub_name(model, DeepseekConfig(**TINY_MODEL))
        assert changed(model, trained) == {name for name in names if ".indexer." in name}
        indexer = {path for path in model if ".indexer." in path}
        assert carry["adam"]["mu"].keys() == carry["adam"]["nu"].keys() == indexer
        assert "loss/lm" not in history[0]
        assert "257]" not in programs.step.as_text()  # no logits
    assert losses[0] == losses[1]


@pytest.mark.extended
@pytest.mark.parametrize("sparse", [True, False])
def test_the_indexers_weight_leaves_the_main_models_update_bit_identical(tmp_path, sparse):
    results = {}
    for weight in (0, 1, 1000):
        objective = {"indexer_loss_weight": weight, "indexer_sparse_training": sparse}
        [programs] = programs_of(moe_job(tmp_path, objective=objective, optimizer={"eps": 0.1}))
        results[weight], _, [metrics] = train(programs, random_model(programs), BATCHES[:1])
        assert metrics["grad_norm"] > 1  # so clipping acts
    for weight in (0, 1000):
        different = changed(results[1], results[weight])
        assert different
        assert all(".indexer." in name for name in different)


@pytest.mark.long
def test_a_mask_can_pick_single_layers_and_experts(tmp_path):
    mask = [
        r"layers\.1\.mlp\.gate\.",
        r"layers\.[02]\.self_attn\.o_proj",
        r"2\.mlp\.experts\.[16]\.up",
    ]
    three = {"num_hidden_layers": 3}
    job = moe_job(
        tmp_path,
        model=three,
        trainable_parameters_mask=mask,
        objective=DENSE,
        cluster={"devices_per_host": 4},
        mesh={"expert": 2},
    )
    [programs] = programs_of(job)
    model = random_model(programs)
    trained, carry, _ = train(programs, model, BATCHES)
    assert changed(model, trained, **three) == {
        "model.layers.0.self_attn.o_proj.weight",
        "model.layers.1.mlp.gate.weight",
        "model.layers.1.mlp.gate.e_score_correction_bias",  # with its router, and no other
        "model.layers.2.self_attn.o_proj.weight",
        "model.layers.2.mlp.experts.1.up_proj.weight",
        "model.layers.2.mlp.experts.6.up_proj.weight",
    }
    same = {path for path in model if np.array_equal(model[path], trained[path])}
    assert programs.stage.frozen_arrays == same
    size = 2 * 16 * 12 + 8 * 16 + 2 * 8 * 16
    assert programs.stage.trainable_parameters == size
    assert sum(moment.size for moment in carry["adam"]["mu"].values()) == size


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        ({"lm_loss_weight": 0}, lambda name: ".indexer." in name),
        (DENSE, lambda name: ".indexer." not in name and "correction_bias" not in name),
    ],
)
def test_what_no_loss_reaches_is_frozen_without_a_mask(tmp_path, objective, expected):
    [programs] = programs_of(moe_job(tmp_path, objective=objective))
    names = by_hub_name(random_model(programs), DeepseekConfig(**TINY_MODEL))
    assert trained_names(programs) == set(filter(expected, names))


@pytest.mark.long
def test_the_balance_loss_alone_trains_exactly_what_it_has_a_gradient_for(tmp_path):
    objective = DENSE | {"lm_loss_weight": 0, "balance_loss_weight": 1}
    [programs] = programs_of(moe_job(tmp_path, objective=objective))
    [everything] = programs_of(moe_job(tmp_path))
    model = random_model(programs) | {
        "stacks.0.mlp.gate.e_score_correction_bias": np.zeros((2, 8), "f")
    }
    loss = jax.grad(lambda m, b: everything.stage.forward(m, b, {"balance"})["balance"].sum())
    gradients = by_hub_name(call(everything, loss, model, BATCHES[0]), DeepseekConfig(**TINY_MODEL))
    assert trained_names(programs) == {name for name, value in gradients.items() if value.any()}
