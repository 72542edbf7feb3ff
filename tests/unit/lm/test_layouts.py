"""Every layout gives each raw gradient as the reference does."""

import math
import re
from functools import partial

import jax
import numpy as np
import pytest

import shoal
from shoal.driver.preflight import check_job
from shoal.parallel.layout import Layout
from shoal.trainer import build_trainer
from shoal_trainers.lm.kernels.select import Kernels
from support.gradients import BATCH, SEQ_LEN, assert_equals_reference, assert_same, programs_for
from support.in_process import call, programs_of, random_model
from support.jobs import moe_job
from support.tiers import extended, long

# One dense layer, then three with experts: two stages need an identity layer, and three do not.
MODEL = {
    "num_hidden_layers": 4,
    "first_k_dense_replace": 1,
    "num_attention_heads": 4,
    "attention_bias": True,
    "n_routed_experts": 16,
}
FOLDED = {"fsdp": 4, "context": 4, "expert_axes": ["fsdp", "context"]}
RING = {"use_ring_of_experts": True}
EXPERTS = "stacks.1.mlp.experts.up_proj.weight"  # [3 layers, 16 experts, 8 hidden, 16 wide]


def laid_out(mesh, slices=1, model=MODEL):
    devices = math.prod(size for size in mesh.values() if type(size) is int)
    return {
        "model": model,
        "mesh": mesh,
        "cluster": {"slices": slices, "devices_per_host": devices},
    }


def shown(value):
    return " ".join(f"{k}={v}" for k, v in value.items()) if isinstance(value, dict) else None


@pytest.mark.parametrize(
    "mesh",
    [
        # With the test below, these two cover every axis and both dispatches.
        long({"pipeline": 2, "expert": 2, "context": 2, "tensor": 2}),
        long({"pipeline": 3, "expert": 2, "tensor_transpose": 2} | RING),
        extended({"fsdp": 16}),
        extended({"fsdp": 2, "expert": 8}),
        extended({"fsdp": 2, "expert": 8} | RING),
        extended({"fsdp": 4, "tensor": 4}),
        extended({"fsdp": 8, "tensor_transpose": 2}),
        extended({"data": 2, "fsdp": 2, "expert": 2, "context": 2}),
        extended(FOLDED),
        # Sequences are padded for their eight shards, and `tensor` does not split an expert.
        extended(
            {"fsdp": 2, "tensor": 4, "tensor_transpose": 2, "expert_axes": ["fsdp", "tensor"]}
        ),
    ],
    ids=shown,
)
def test_every_mesh_gives_the_same_gradients(tmp_path, mesh):
    programs = programs_for(tmp_path, **laid_out(mesh))
    assert_equals_reference(programs, random_model(programs))


@pytest.mark.long
def test_logits_come_in_the_tokens_order_under_context_parallelism(tmp_path):
    def logits(mesh):
        programs = programs_for(tmp_path, **laid_out(mesh, model={"num_hidden_layers": 1}))
        forward = partial(programs.stage.forward, outputs={"logits"})
        return call(programs, forward, random_model(programs), BATCH)["logits"]

    np.testing.assert_allclose(logits({"context": 2}), logits({"fsdp": 1}), atol=1e-4)


@pytest.mark.long
def test_replicas_and_folded_experts_under_remat_and_partial_resharding(tmp_path):
    mesh = {"data": 2, "fsdp": 2, "context": 2, "expert_axes": ["fsdp", "context"]}
    memory = {"reshard_after_forward": 2, "remat": "selective"}
    programs = programs_for(tmp_path, memory=memory, **laid_out(mesh))
    assert_equals_reference(programs, random_model(programs))


@pytest.mark.parametrize("sparse", [extended(False), long(True)])
def test_masked_attention_in_several_tiles_over_three_slices(tmp_path, monkeypatch, sparse):
    monkeypatch.setattr(Kernels, "tile_size", lambda *_: 16)
    monkeypatch.setattr(Kernels, "gathers_keys", lambda *_: False)
    mesh = {"context": 2, "tensor": 2, "across_slices": "fsdp", "expert_axes": ["fsdp", "context"]}
    programs = programs_for(tmp_path, sparse, **laid_out(mesh, slices=3))
    assert_equals_reference(programs, random_model(programs))


@pytest.mark.extended
def test_for_qwen3_with_kv_heads_that_the_devices_do_not_divide(tmp_path):
    def gradients(mesh):
        model = {"model_type": "qwen3_moe", "use_sliding_window": True, "sliding_window": 40}
        settings = {"data": {"seq_len": SEQ_LEN}, "objective": {"balance_loss_weight": 0.3}}
        [programs] = programs_of(moe_job(tmp_path, **settings, **laid_out(mesh, model=model)))
        return call(programs, programs.stage.gradients, random_model(programs), BATCH)[0]

    mesh = {"pipeline": 2, "expert": 2, "tensor": 2, "tensor_transpose": 2}
    assert_same(gradients(mesh), gradients({"fsdp": 1}))


@pytest.mark.parametrize(
    ("mesh", "share"),
    [
        ({"fsdp": 16}, (3, 1, 8, 16)),
        ({"fsdp": 2, "expert": 8}, (3, 1, 8, 16)),
        ({"fsdp": 4, "tensor": 4}, (3, 4, 2, 16)),
        ({"fsdp": 8, "tensor_transpose": 2}, (3, 2, 8, 8)),
        ({"data": 2, "fsdp": 2, "expert": 2, "context": 2}, (3, 2, 8, 16)),
        (FOLDED, (3, 1, 8, 16)),
        ({"pipeline": 3, "expert": 4}, (1, 4, 8, 16)),
        ({"pipeline": 2, "expert": 4}, (3, 2, 8, 16)),
    ],
    ids=shown,
)
def test_each_devices_share_of_the_experts_and_their_moments(tmp_path, mesh, share):
    programs = programs_for(tmp_path, **laid_out(mesh))
    copies = mesh.get("data", 1)
    for tree in (programs.model, programs.carry["adam"]["mu"], programs.carry["adam"]["nu"]):
        assert tree[EXPERTS].sharding.shard_shape(tree[EXPERTS].shape) == share
        for array in (array for path, array in tree.items() if ".experts." in path):
            held = math.prod(array.sharding.shard_shape(array.shape))
            assert held * programs.layout.devices == array.size * copies


def test_the_moments_of_a_few_experts_are_sharded_too(tmp_path):
    mask = {"trainable_parameters_mask": [r"experts\.[0-6]\.up"]}
    programs = programs_for(tmp_path, **laid_out({"pipeline": 3, "expert": 4}), **mask)
    [moment] = programs.carry["adam"]["mu"].values()
    assert (moment.shape, moment.sharding.shard_shape(moment.shape)) == ((21, 8, 16), (7, 2, 16))


@pytest.mark.parametrize("mesh", [{"expert": 96}, {"fsdp": 2048}, {"context": 16, "fsdp": 6}])
def test_no_mesh_leaves_much_of_a_trillion_parameters_on_every_device(tmp_path, mesh):
    model = {"model_type": "kimi_k2", "n_routed_experts": 384, "n_group": 1, "topk_group": 1}
    stages = [{"name": "only", "steps": 1, "optimizer": {"lr": 0}}]
    job = shoal.Job(name="k2", stages=stages, **laid_out(mesh, model=model))
    trainer, layout = build_trainer(job), Layout.of(job.stages[0], job.cluster, 1)
    whole = held = 0
    for path, array in jax.eval_shape(lambda: trainer.init(jax.random.key(0))).items():
        axes = layout.fit(tuple(trainer.partition(path, array.shape)), array.shape)
        shards = math.prod(layout.sizes[axis] for part in axes for axis in part or ())
        whole, held = whole + array.size, held + array.size / shards
    assert whole > 0.99e12
    assert held < 1.03 * whole / layout.devices


@pytest.mark.long
def test_the_compiled_step_never_gathers_experts_across_their_axis(tmp_path):
    # Only the routed experts' matrices have a dimension of 22, so they show in any array's shape.
    model = MODEL | {"moe_intermediate_size": 22, "n_shared_experts": 0, "use_indexer": False}
    [programs] = programs_of(moe_job(tmp_path, **laid_out({"fsdp": 2, "expert": 8}, model=model)))
    program = programs.step.as_text()
    shapes = {tuple(map(int, s.split(","))) for s in re.findall(r"f32\[([\d,]+)\]", program)}
    stacked = {shape for shape in shapes if 22 in shape and len(shape) > 2}
    assert (2, 22, 16) in stacked  # a device's two experts, gathered over fsdp
    assert max(map(math.prod, stacked)) <= 3 * 2 * 22 * 16  # those, of three layers
    assert " all-to-all(" in program


@pytest.mark.parametrize(
    ("mesh", "devices", "message"),
    [
        ({"tensor": 8}, 8, "model.num_attention_heads = 4; .*fit: 'mesh.fsdp=2 mesh.tensor=4' or"),
        ({"context": 3}, 12, "data.seq_len = 20; .*fit: 'mesh.fsdp=3 mesh.context=4' or"),
        (
            {"tensor_transpose": 3},
            6,
            "model.hidden_size = 16; .*'mesh.fsdp=3 mesh.tensor_transpose=2'",
        ),
        ({"expert": 3}, 16, "a multiple of 3 devices.*fit: 'mesh.fsdp=4 mesh.expert=4' or"),
        (
            {"context": 2, "expert_axes": ["fsdp", "context"]},
            12,
            "mesh.fsdp = 6 times mesh.context = 2 does not divide model.n_routed_experts = 16",
        ),
    ],
)
def test_a_mesh_that_does_not_divide_is_refused_with_some_that_do(tmp_path, mesh, devices, message):
    def job(mesh):
        return moe_job(tmp_path, model=MODEL, mesh=mesh, cluster={"devices_per_host": devices})

    with pytest.raises(shoal.JobError, match=message) as refusal:
        check_job(job(mesh))
    suggestions = re.findall(r"'(mesh.*?)'", str(refusal.value))
    assert suggestions
    for suggestion in suggestions:
        sizes = {axis: int(size) for axis, size in re.findall(r"mesh\.(\w+)=(\d+)", suggestion)}
        assert check_job(job(mesh | sizes)).specs


@pytest.mark.extended
def test_a_mask_freezes_single_layers_of_a_pipeline(tmp_path):
    mask = {"trainable_parameters_mask": [r"layers\.2\.mlp\.", r"layers\.3\.self_attn\.o_proj"]}

    def gradients(mesh):
        programs = programs_for(tmp_path, **laid_out(mesh), **mask, data={"microbatch_size": 1})
        return call(programs, programs.stage.gradients, random_model(programs), BATCH)[0]

    found = gradients({"pipeline": 2})
    assert {len(gradient) for gradient in jax.tree.leaves(found)} == {1}
    assert all(np.isfinite(gradient).all() for gradient in found.values())
    assert_same(found, gradients({"fsdp": 1}))
