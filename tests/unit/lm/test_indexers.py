"""Indexers on grouped-query attention, and those that layers share, against the dense reference."""

import math

import pytest

from shoal_trainers.lm.kernels.select import Kernels
from support.gradients import assert_equals_reference, programs_for
from support.in_process import random_model
from support.tiers import extended, long

GROUPED = {"model_type": "glm4_moe", "use_indexer": True, "indexer_head_dim": 12}
SHARED = {
    "model_type": "glm_moe_dsa",
    "num_hidden_layers": 5,
    "first_k_dense_replace": 1,
    "index_topk_pattern": "FSSFF",
}
SHARDED = {"pipeline": 2, "context": 2, "tensor": 2}


def check(tmp_path, model, mesh, sparse):
    cluster = {"devices_per_host": math.prod(mesh.values())}
    programs = programs_for(tmp_path, sparse, model=model, mesh=mesh, cluster=cluster)
    assert_equals_reference(programs, random_model(programs))


@pytest.mark.parametrize(("mesh", "sparse"), [long(SHARDED, True), extended({}, False)])
def test_grouped_query_heads_share_one_selection(tmp_path, mesh, sparse):
    check(tmp_path, GROUPED, mesh, sparse)


@pytest.mark.parametrize(
    ("mesh", "sparse", "gathers"),
    [long({}, True, True), extended(SHARDED, True, False), extended(SHARDED, False, False)],
)
def test_an_indexer_learns_from_all_the_layers_that_it_serves(
    tmp_path, monkeypatch, mesh, sparse, gathers
):
    monkeypatch.setattr(Kernels, "gathers_keys", lambda *_: gathers)
    check(tmp_path, SHARED, mesh, sparse)
