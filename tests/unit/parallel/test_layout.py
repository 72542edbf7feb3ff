import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.parallel.layout import Layout
from support.jobs import toy_job


def layout_of(slices=1, devices=1, **changes):
    job = toy_job(Path("/"), cluster={"devices_per_host": devices}, **changes)
    return Layout.of(job.stages[0], job.cluster, slices)


@given(st.integers(1, 7), st.integers(1, 12), st.integers(1, 200), st.integers(1, 9))
def test_any_batch_fits_any_cluster_with_few_empty_rows(slices, devices, batch, micro):
    layout = layout_of(slices, devices, data={"batch_size": batch, "microbatch_size": micro})
    at_once = layout.rows / layout.devices / layout.microbatches
    assert layout.devices == slices * devices
    assert at_once.is_integer()
    assert at_once <= micro
    assert batch <= layout.rows < batch + layout.devices * layout.microbatches
    assert layout.microbatches == math.ceil(batch / layout.devices / micro)


@pytest.mark.parametrize(
    ("across", "shown"), [("data", "data=3 fsdp=4 expert=2"), ("fsdp", "data=1 fsdp=12 expert=2")]
)
def test_slices_multiply_one_axis(across, shown):
    assert str(layout_of(3, 8, mesh={"expert": 2, "across_slices": across})) == shown


def test_devices_that_share_rows_need_no_rows_of_their_own():
    mesh = {"pipeline": 2, "context": 2, "tensor": 2, "tensor_transpose": 2}
    layout = layout_of(devices=32, mesh=mesh, data={"batch_size": 8, "microbatch_size": 1})
    assert (layout.rows, layout.microbatches) == (8, 2)


def test_96_devices_can_have_96_way_experts_and_16_way_context():
    mesh = {"context": 16, "expert_axes": ["fsdp", "context"], "across_slices": "fsdp"}
    layout = layout_of(5, 96, mesh=mesh)
    assert str(layout) == "data=1 fsdp=30 expert=1 context=16 experts=96"
    experts, width = layout.fit(["experts", ("fsdp", "context")], [384, 7680])
    assert [math.prod(map(layout.sizes.get, axes)) for axes in (experts, width)] == [96, 5]


@pytest.mark.parametrize(("length", "shards"), [(48, 12), (32, 4), (9, 3), (10, 2), (7, 1)])
def test_a_parameter_is_sharded_over_the_factors_that_divide_it(length, shards):
    layout = layout_of(2, 6, mesh={"across_slices": "fsdp"})
    whole, axes = layout.fit([None, ("fsdp", "expert")], [5, length])
    assert whole is None
    assert math.prod(layout.sizes[axis] for axis in axes or ()) == shards
