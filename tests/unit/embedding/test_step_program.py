"""What the step's program depends on, allocates, and gives to the SparseCore."""

import json
import subprocess
import sys

import jax
import pytest
from jax.interpreters import partial_eval

from support.clicks import CLICKS, clicks_job
from support.in_process import programs_of
from support.processes import WITH_LIBTPU, needs_libtpu
from support.traced import traced_step


def inputs_behind(traced, is_wanted):
    """The paths of the inputs that the wanted outputs depend on."""

    def paths(tree):
        leaves = jax.tree.leaves_with_path(tree)
        return [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in leaves]

    wanted = [*map(is_wanted, paths(traced.out_info))]
    assert any(wanted)
    _, used = partial_eval.dce_jaxpr(traced.jaxpr.jaxpr, wanted)
    inputs = paths(traced.args_info[0])
    return " ".join(path for path, is_used in zip(inputs, used, strict=True) if is_used)


@pytest.mark.parametrize("pipelined", [True, False])
def test_only_a_pipeline_frees_the_dense_part_from_the_steps_lookup_and_update(tmp_path, pipelined):
    job = clicks_job(tmp_path, model={"pipelined": pipelined}, cluster={"devices_per_host": 2})
    traced = traced_step(programs_of(job)[0])
    dense = inputs_behind(traced, lambda path: "dense." in path or path.endswith("/loss"))
    tables = inputs_behind(traced, lambda path: "embed.tables." in path)
    assert ("embed.tables." in dense) != pipelined
    assert ("embed.activations." in dense) == pipelined
    assert "embed.gradients." not in dense
    assert ("dense." in tables) != pipelined


@pytest.mark.parametrize(
    ("optimizer", "pipelined", "devices"),
    [
        pytest.param("rowwise_adam", True, 2, marks=pytest.mark.long),
        pytest.param("adagrad", True, 1, marks=pytest.mark.extended),
        pytest.param("sgd", False, 2, marks=pytest.mark.long),
    ],
)
def test_no_temporary_has_a_tables_size(tmp_path, optimizer, pipelined, devices):
    tables = [table | {"rows": 10_000_000} for table in CLICKS["tables"]]
    model = {"tables": tables, "table_optimizer": optimizer, "pipelined": pipelined}
    [programs] = programs_of(
        clicks_job(tmp_path, model=model, cluster={"devices_per_host": devices})
    )
    memory = programs.step.memory_analysis()
    assert memory.temp_size_in_bytes < 1e6
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < 1e6


@pytest.mark.extended
@needs_libtpu
def test_a_v5p_looks_up_and_updates_on_its_sparse_core(tmp_path):
    command = [sys.executable, "-m", "support.sparse_core", tmp_path]
    temporaries, on_the_table = json.loads(subprocess.check_output(command, env=WITH_LIBTPU))
    assert on_the_table == {"sparsecore": ["gather", "scatter"], "tensorcore": []}
    assert temporaries < 100e6  # a chip's rows are 1.3 GB
