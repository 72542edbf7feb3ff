"""Every conformance case, trained in this process with the programs that a worker compiles."""

import math

import jax
import numpy as np
import pytest

import shoal
from support.conformance import assert_conforms
from support.in_process import programs_of
from support.jobs import CONFORMANCE
from support.tiers import extended

CASES = sorted(folder.name for folder in CONFORMANCE.iterdir())
# CI checks this family through `shoal run`, and with the case `deepseek-v32-options`.
SLOWEST = ("deepseek-v32", "deepseek-v32-mixed")
# The other cases train as their job files say.
OVERRIDES = {
    "deepseek-v32": "cluster.devices_per_host=4 mesh.context=2 mesh.expert_axes=[fsdp,context] "
    "memory.mode=maximum",
    "deepseek-v32-mixed": "memory.mode=balanced",
    "deepseek-v3-options": "memory.mode=aggressive data.microbatch_size=2",
    "llama-options": "cluster.devices_per_host=8 mesh.tensor=2 mesh.tensor_transpose=2 "
    "mesh.pipeline=2",
    "olmoe": "cluster.devices_per_host=6 mesh.tensor=2 mesh.expert=3",
    "glm-moe-dsa": "cluster.devices_per_host=4 mesh.pipeline=2 mesh.context=2",
}
# Between them these have every axis, in sizes that each case's shapes allow.
MESHES = ["fsdp=3 tensor=2 context=2", "pipeline=2 tensor_transpose=2 expert=2 data=2"]


def trained_rows(job):
    model = carry = before = None
    for programs in programs_of(job):
        spec = programs.spec
        model = before.finish(model, carry) if before else programs.initial_model()
        carry, before = programs.begin(model, carry), programs
        windows = programs.batches.windows(spec.first_step)
        for step in range(spec.first_step, spec.last_step + 1):
            model, carry, metrics = programs.step(model, carry, next(windows), np.int32(step))
            yield {"step": step, "stage": spec.name} | jax.device_get(metrics)


@pytest.mark.long
@pytest.mark.parametrize("case", [extended(case) if case in SLOWEST else case for case in CASES])
def test_losses_and_gradient_norms_are_pytorchs(tmp_path, case):
    overrides = [f"run_dir={tmp_path / 'run'}", *OVERRIDES.get(case, "").split()]
    assert_conforms(case, trained_rows(shoal.load_job(CONFORMANCE / case / "job.yaml", overrides)))


@pytest.mark.extended
@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("case", [case for case in CASES if not case.startswith("deepseek")])
def test_every_family_on_every_axis(tmp_path, case, mesh):
    sizes = dict(part.split("=") for part in mesh.split())
    overrides = [f"run_dir={tmp_path / 'run'}", *(f"mesh.{part}" for part in mesh.split())]
    overrides.append(f"cluster.devices_per_host={math.prod(map(int, sizes.values()))}")
    assert_conforms(case, trained_rows(shoal.load_job(CONFORMANCE / case / "job.yaml", overrides)))
