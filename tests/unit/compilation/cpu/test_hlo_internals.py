"""The CPU passes on real compilations, which also notices a change in XLA's HLO text."""

import re

import jax
import numpy as np
import pytest
from jax.extend import xla

from shoal.compilation.cpu.all_reduce_buckets import bucket_all_reduces
from shoal.compilation.cpu.collective_order import order_collectives
from shoal.compilation.cpu.hlo_internals import rewrite_as_text


@pytest.fixture
def with_passes():
    where = {"stage": xla.PipelineStage.POST_SCHEDULER, "platforms": "cpu"}
    xla.register_hlo_module_transformation(
        lambda module: rewrite_as_text(module, bucket_all_reduces, order_collectives),
        name="under_test",
        **where,
    )
    yield
    xla.clear_hlo_module_transformation("under_test", **where)


def all_reduced(arrays, in_loop):
    """The shapes that are all-reduced, and each array's sum over its first axis, transposed."""
    mesh = jax.sharding.Mesh(jax.devices()[:3], "x")

    @jax.shard_map(mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P(), check_vma=False)
    def sums(arrays):
        def add(totals, scale):
            parts = jax.lax.psum([scale * array[0].T for array in arrays], "x")
            return [total + part for total, part in zip(totals, parts, strict=True)], None

        zeros = [0 * array[0].T for array in arrays]
        if in_loop:
            return jax.lax.scan(add, zeros, np.int32([3, -2]))[0]
        return jax.lax.psum([array[0].T for array in arrays], "x")

    compiled = jax.jit(sums).lower(arrays).compile()
    return re.findall(r"= (\S+|\(.*\)) all-reduce\(", compiled.as_text()), compiled(arrays)


@pytest.mark.parametrize("in_loop", [False, True])
def test_small_arrays_are_summed_in_one_bucket_for_each_type(with_passes, in_loop):
    random = np.random.default_rng(0)
    shapes = {np.float32: [(), (5,), (2, 7), (3, 4, 2)], np.int32: [(2,), (3, 3)]}
    arrays = [
        random.integers(-99, 99, (3, *shape)).astype(dtype)
        for dtype in shapes
        for shape in shapes[dtype]
    ]
    reduced, sums = all_reduced(arrays, in_loop)
    assert sorted(reduced) == ["f32[44]{0}", "s32[11]{0}"]
    for array, found in zip(arrays, sums, strict=True):
        np.testing.assert_array_equal(found, array.sum(0).T)


def test_large_arrays_are_not_copied_into_a_bucket(with_passes):
    reduced, _ = all_reduced([np.ones((3, 1 << 22), "f"), np.ones((3, 5), "f")], in_loop=False)
    assert f"f32[{(1 << 22) + 5}]" not in "".join(reduced)
    assert f"f32[{1 << 22}]" in "".join(reduced)
