"""The type in which devices sum the gradients of a bfloat16 model."""

import jax
import numpy as np
import pytest

from shoal.driver.preflight import check_job
from shoal.job.overrides import merged
from support.batches import packed
from support.in_process import call, programs_of, random_model
from support.jobs import TINY_QWEN, moe_job
from support.tiers import long
from support.traced import equations, traced_step

DENSE_QWEN = TINY_QWEN | {"num_experts": 0, "mlp_only_layers": [], "num_hidden_layers": 2}
BFLOAT16 = {"dtype": "bfloat16", "param_dtype": "bfloat16"}


def stage_on(folder, devices, model, **changes):
    job = moe_job(
        folder, model=DENSE_QWEN | model, cluster={"devices_per_host": devices}, **changes
    )
    return programs_of(job)[0]


def types_sent(stage, *primitives, in_layers=True):
    """The embedding is outside the layers, and is gathered in the type in which it is stored."""
    step = list(equations(traced_step(stage).jaxpr.jaxpr))
    scans = (e.params["jaxpr"].jaxpr for e in step if e.primitive.name == "scan")
    return {
        operand.aval.dtype.name
        for equation in ([e for scan in scans for e in equations(scan)] if in_layers else step)
        if equation.primitive.name in primitives
        and any(stage.layout.sizes[axis] > 1 for axis in axes_of(equation))
        for operand in equation.invars
    }


def axes_of(equation):
    return equation.params.get("axes") or equation.params["axis_name"]


@pytest.mark.parametrize(
    ("model", "changes", "summed_in"),
    [
        (BFLOAT16, {"mesh": {"data": 2, "fsdp": 2}}, {"float32"}),
        long({"dtype": "bfloat16"}, {"memory": {"reshard_after_forward": 2}}, {"float32"}),
        long({"dtype": "bfloat16"}, {"optimizer": {"reduce_dtype": "bfloat16"}}, {"bfloat16"}),
    ],
)
def test_weights_are_gathered_in_bfloat16_and_summed_as_asked(tmp_path, model, changes, summed_in):
    stage = stage_on(tmp_path, 4, model, **changes)
    assert types_sent(stage, "all_gather") == {"bfloat16"}
    assert types_sent(stage, "reduce_scatter") == summed_in
    assert types_sent(stage, "psum", in_layers=False) == {"float32"}


@pytest.mark.parametrize("mask", [None, long([r"layers\.1\..*mlp", "norm"])])
def test_slices_sum_their_gradients_once_a_step(tmp_path, mask):
    def stage(slices, devices, **data):
        cluster = {"slices": slices, "devices_per_host": devices}
        stages = [{"name": "a", "steps": 1, "trainable_parameters_mask": mask}]
        job = moe_job(tmp_path, model=DENSE_QWEN, cluster=cluster, stages=stages, data=data)
        return programs_of(job)[0]

    sliced, whole = stage(2, 2, batch_size=8, microbatch_size=1), stage(1, 1, batch_size=8)
    step = equations(traced_step(sliced).jaxpr.jaxpr)
    loop = next(e for e in step if e.primitive.name == "scan").params["jaxpr"].jaxpr
    sums = [e for e in equations(loop) if e.primitive.name in ("psum", "reduce_scatter")]
    assert sums
    assert not [e for e in sums if "slice" in axes_of(e)]

    weights, batch = random_model(whole), packed(*[[21], [9, 12], [21], [4, 17]] * 2)
    found, wanted = (call(s, s.stage.gradients, weights, batch)[0] for s in (sliced, whole))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, wanted)


@pytest.mark.long
def test_four_devices_give_the_sum_that_one_does_over_four_micro_batches(tmp_path):
    model, batch = {"dtype": "bfloat16"}, packed([21], [9, 12], [21], [4, 17])
    stages = [
        stage_on(tmp_path, 1, model, data={"microbatch_size": 1}),
        stage_on(tmp_path, 4, model),
        stage_on(tmp_path, 4, model, optimizer={"reduce_dtype": "bfloat16"}),
    ]
    weights = random_model(stages[0])
    wanted, *found = (
        np.concatenate([g.ravel() for g in jax.tree.leaves(gradients)])
        for gradients, *_ in (call(s, s.stage.gradients, weights, batch) for s in stages)
    )
    in_float32, in_bfloat16 = (np.median(np.abs(each - wanted)) for each in found)
    assert in_float32 < in_bfloat16 / 10


@pytest.mark.parametrize(
    ("changes", "notice"),
    [
        ({"cluster": {"accelerator": "gpu"}}, "model.dtype is float32 by default"),
        ({"cluster": {"accelerator": "gpu"}, "model": {"dtype": "float32"}}, None),
        ({"optimizer": {"rounding": "stochastic"}}, "optimizer.rounding has no effect"),
        ({"optimizer": {"rounding": "stochastic"}, "model": BFLOAT16}, None),
        ({"optimizer": {"rounding": "nearest"}, "model": BFLOAT16}, "loses updates"),
        ({"optimizer": {"reduce_dtype": "bfloat16"}, "model": BFLOAT16}, "on one device"),
        (
            {"optimizer": {"reduce_dtype": "bfloat16"}, "cluster": {"slices": 2}},
            "reduce_dtype has no effect on a float32 model",
        ),
    ],
)
def test_notices_about_precision(tmp_path, changes, notice):
    every_key_acts = {"model": {"first_k_dense_replace": 1}}
    notices = check_job(moe_job(tmp_path, **merged(every_key_acts, changes))).notices
    assert [notice in each for each in notices] == [True] * bool(notice)
