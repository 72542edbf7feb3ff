import jax
import numpy as np
import pytest

from support.batches import packed
from support.in_process import programs_of, random_model, train
from support.jobs import moe_job
from support.tiers import extended, long

BIAS = "stacks.0.mlp.gate.e_score_correction_bias"


@pytest.mark.parametrize("stored", [extended("float32"), long("bfloat16")])
def test_bfloat16_learns_like_float32_and_keeps_the_bias_exact(tmp_path, stored):
    batches = [packed([21], [9, 12], [21], [14])] * 6
    [exact] = programs_of(moe_job(tmp_path))
    job = moe_job(
        tmp_path,
        model={"dtype": "bfloat16", "param_dtype": stored},
        optimizer={"moment_dtype": stored},
        data={"microbatch_size": 1},
        cluster={"devices_per_host": 2},
        mesh={"expert": 2},
    )
    [rounded] = programs_of(job)
    ones = {BIAS: np.ones((2, 8), np.float32)}
    _, _, wanted = train(exact, random_model(exact) | ones, batches)
    model, carry, history = train(rounded, random_model(rounded) | ones, batches)

    (first, *_, last), (exact_first, *_, exact_last) = (
        [step_metrics["loss/lm"] for step_metrics in run] for run in (history, wanted)
    )
    assert first == pytest.approx(exact_first, rel=0.01)
    assert first - last == pytest.approx(exact_first - exact_last, rel=0.15)
    assert last < first - 1
    assert {str(array.dtype) for path, array in model.items() if path != BIAS} == {stored}
    assert {str(array.dtype) for array in jax.tree.leaves(carry["adam"]["nu"])} == {stored}
    assert model[BIAS].dtype == np.float32
    assert np.abs(model[BIAS] - 1).max() == pytest.approx(6e-3, abs=1e-6)


@pytest.mark.long
def test_initial_weights_depend_on_the_seed_and_not_on_the_mesh(tmp_path):
    def initial(**changes):
        job = moe_job(tmp_path, model={"num_hidden_layers": 1}, **changes)
        return jax.device_get(programs_of(job)[0].initial_model())

    plain, sharded = initial(), initial(cluster={"devices_per_host": 4}, mesh={"expert": 2})
    jax.tree.map(np.testing.assert_array_equal, plain, sharded)
    assert plain["lm_head.weight"].std() == pytest.approx(0.3, rel=0.05)
    assert not np.array_equal(plain["lm_head.weight"], initial(seed=1)["lm_head.weight"])
