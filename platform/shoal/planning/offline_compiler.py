"""Compiles a step for TPUs or GPUs with none at hand.

python -m shoal.planning.offline_compiler

It has a process of its own, since a compiler reads its settings once and cannot be unloaded.
"""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic import BaseModel

from shoal.errors import ShoalError
from shoal.job.schema import Job
from shoal.job.spec import StageSpec
from shoal.parallel.layout import Layout
from shoal.planning.absent_devices import absent_devices, check_compiler, offline_environment
from shoal.planning.estimate import MemoryEstimate
from shoal.user_code import add_to_path

_TOO_LARGE = re.compile(r"(?:Used|temporaries \()\s*([\d.]+)([KMGT])")


class CompiledBytes(NamedTuple):
    """The memory that a compiled step needs for one device."""

    device: int
    host_temporaries: int | None  # None if the program is too large to be finished


class _Request(BaseModel):
    job: Job
    spec: StageSpec
    slices: int
    import_root: str


@dataclass(frozen=True)
class OfflineCompiler:
    job: Job
    import_root: str

    def __post_init__(self) -> None:
        check_compiler(self.job.cluster)

    def compiled(self, estimate: MemoryEstimate, spec: StageSpec, slices: int) -> MemoryEstimate:
        """Returns the estimate with the compiler's figures."""
        device, host_temporaries = self._compile(spec, slices)
        if self.job.cluster.accelerator == "gpu":  # absent GPUs take all arguments on the device
            device -= estimate.host_optimizer_state
        return estimate.as_compiled(device, host_temporaries)

    def _compile(self, spec: StageSpec, slices: int) -> CompiledBytes:
        request = _Request(job=self.job, spec=spec, slices=slices, import_root=self.import_root)
        done = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=request.model_dump_json(),
            env=os.environ | offline_environment(self.job.cluster),
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode:
            crash = re.findall(r"(?m)^F\d{4} .*", done.stderr)[:1]
            said = "\n".join(line[:1000] for line in crash or done.stderr.splitlines()[-12:])
            raise ShoalError(f"stage {spec.name} did not compile (code {done.returncode}):\n{said}")
        return CompiledBytes(*json.loads(done.stdout.splitlines()[-1]))


def _compile(request: _Request) -> CompiledBytes:
    import jax

    from shoal.compilation.abstract_stage import AbstractStage, model_shapes
    from shoal.compilation.programs import StagePrograms
    from shoal.parallel.device_mesh import make_mesh
    from shoal.parallel.memory_spaces import shard_bytes
    from shoal.trainer import build_trainer

    add_to_path(request.import_root)
    job, spec, slices = request.job, request.spec, request.slices
    trainer, layout = build_trainer(job), Layout.of(spec, job.cluster, slices)
    mesh = make_mesh(layout, absent_devices(job.cluster, slices))
    stage = AbstractStage(trainer, model_shapes(trainer), spec, layout, mesh)
    programs = StagePrograms(stage, job.cluster.compiler_options)
    try:
        used: Any = programs.step().compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        if "hbm" not in str(error).lower() or not (found := _TOO_LARGE.search(str(error))):
            raise
        size = int(float(found[1]) * 1024 ** (1 + "KMGT".index(found[2])))
        state = shard_bytes((stage.model, stage.carry), on_host=False)
        return CompiledBytes(size + state * ("temporaries" in found[0]), None)
    outputs = used.output_size_in_bytes - used.alias_size_in_bytes
    device = used.argument_size_in_bytes + outputs + used.temp_size_in_bytes
    return CompiledBytes(device, used.host_temp_size_in_bytes)


if __name__ == "__main__":
    print(json.dumps(_compile(_Request.model_validate_json(sys.stdin.read()))))
