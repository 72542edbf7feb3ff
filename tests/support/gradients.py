"""Raw gradients against the dense reference. Loss curves would not do: Adam hides a factor."""

import functools

import jax
import numpy as np
import pytest

from support import dense_reference
from support.batches import packed
from support.in_process import on_mesh, programs_of
from support.jobs import moe_job

WEIGHTS = {"lm": 1.0, "indexer": 0.7, "balance": 0.3}
# The sequences have 3, 60, 0 and 68 tokens. That length leaves the kernels a partial chunk.
SEQ_LEN = 68
BATCH = packed([3], [25, 4, 31], [], [SEQ_LEN + 1], seq_len=SEQ_LEN)


def programs_for(tmp_path, sparse=True, **changes):
    objective = {f"{term}_loss_weight": weight for term, weight in WEIGHTS.items()}
    data = {"seq_len": SEQ_LEN} | changes.pop("data", {})
    objective["indexer_sparse_training"] = sparse
    return programs_of(moe_job(tmp_path, objective=objective, data=data, **changes))[0]


def reference(programs):
    return _reference(programs.stage.config, programs.spec.objective["indexer_sparse_training"])


@functools.cache
def _reference(config, sparse):
    def loss(model):
        terms, load = dense_reference.losses(model, BATCH, config, sparse)
        return sum(WEIGHTS[term] * terms[term] for term in terms), (terms, load)

    gradients = jax.jit(jax.grad(loss, has_aux=True))
    return lambda model: jax.device_get(gradients(model))


def assert_equals_reference(programs, model, compiler_options=None):
    program = jax.jit(programs.stage.gradients, compiler_options=compiler_options)
    with jax.set_mesh(programs.mesh):
        gradients, metrics, statistics = jax.device_get(program(*on_mesh(programs, model, BATCH)))
    wanted, (terms, wanted_load) = reference(programs)(model)
    for term, value in terms.items():
        assert metrics[f"loss/{term}"] == pytest.approx(value, rel=1e-5)
    np.testing.assert_array_equal(statistics["load"], wanted_load)
    assert_same(gradients, {p: g for p, g in wanted.items() if "correction_bias" not in p})


def assert_same(gradients, wanted):
    assert gradients.keys() == wanted.keys()
    for path, gradient in gradients.items():
        scale = np.abs(wanted[path]).max()
        assert scale > 0, path
        np.testing.assert_allclose(gradient, wanted[path], atol=1e-4 * scale, err_msg=path)
