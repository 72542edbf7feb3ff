"""Notices a change in JAX's experimental `compute_on`, without a TPU or libtpu."""

import jax
import numpy as np
import pytest

from shoal_trainers.embedding.layers.sparse_core import NO_ROW, gather, scatter_add

TABLE, ROWS = np.arange(8, dtype=np.float32).reshape(4, 2), np.array([2, NO_ROW], np.int32)
UPDATES = np.ones((2, 2), np.float32)


@pytest.mark.parametrize(
    ("function", "arguments"), [(gather, (TABLE, ROWS)), (scatter_add, (TABLE, ROWS, UPDATES))]
)
def test_only_a_tpu_program_asks_for_the_sparse_core(function, arguments):
    traced = jax.jit(function).trace(*arguments)
    assert '_xla_compute_type = "sparse' in traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "_xla_compute_type" not in traced.lower(lowering_platforms=("cpu",)).as_text()


def test_a_padding_row_is_read_safely_and_never_written():
    assert jax.jit(gather)(TABLE, ROWS)[0].tolist() == [4, 5]
    assert (jax.jit(scatter_add)(TABLE, ROWS, UPDATES) - TABLE).sum(1).tolist() == [0, 0, 2, 0]
