"""Compiles a step for a TPU topology with no TPU at hand.

python -m shoal.planning.tpu_compiler

It has a process of its own, since libtpu reads its settings once and cannot be unloaded.
"""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple

from pydantic import BaseModel

from shoal.errors import JobError, ShoalError
from shoal.job.cluster import Cluster
from shoal.job.schema import Job
from shoal.job.spec import StageSpec
from shoal.parallel.layout import Layout
from shoal.planning.hardware import CHIPS, type_of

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
class TpuCompiler:
    job: Job
    import_root: str

    def __post_init__(self) -> None:
        if not self.job.cluster.topology:
            raise JobError("compiling needs a TPU topology; give a target such as v5p-256")
        if not find_spec("libtpu"):
            raise JobError(
                "compiling for a TPU needs libtpu: pip install 'jax[tpu]', or pass --estimate"
            )

    def compile(self, spec: StageSpec, slices: int) -> CompiledBytes:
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
            said = "\n".join(crash or done.stderr.splitlines()[-12:])[-3000:]
            raise ShoalError(f"stage {spec.name} did not compile (code {done.returncode}):\n{said}")
        return CompiledBytes(*json.loads(done.stdout.splitlines()[-1]))


def offline_environment(cluster: Cluster) -> dict[str, str]:
    """Without these, libtpu would ask a cloud's metadata server."""
    kind = type_of(cluster)
    return {
        "JAX_PLATFORMS": "cpu",
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": f"{kind.replace('v5e', 'v5litepod')}-{4 * CHIPS[kind].named_by}",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_LOG_DIR": "disabled",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        "XLA_FLAGS": "",
    }


def absent_devices(cluster: Cluster, slices: int) -> list[Any]:
    from jax.experimental import topologies

    kind, sides = type_of(cluster), [int(side) for side in str(cluster.topology).split("x")]
    is_cube = CHIPS[kind].dimensions == 3
    wraps = all(side % 4 == 0 for side in sides) if is_cube else None
    return topologies.get_topology_desc(
        platform="tpu",
        topology_name=f"{kind.replace('v5p', 'v5')}:{cluster.topology}",
        chip_config_name="megacore" if is_cube else "default",
        chips_per_host_bounds=(*(min(2, side) for side in sides[:2]), 1),
        num_slices=slices,
        wrap=(wraps,) * 3 if is_cube else (*(side == 16 for side in sides), False),
    ).devices


def _compile(request: _Request) -> CompiledBytes:
    import jax

    from shoal.compilation.abstract_stage import AbstractStage, model_shapes
    from shoal.compilation.programs import StagePrograms
    from shoal.parallel.device_mesh import make_mesh
    from shoal.parallel.memory_spaces import shard_bytes
    from shoal.trainer import build_trainer

    sys.path.append(request.import_root)
    job, spec, slices = request.job, request.spec, request.slices
    trainer, layout = build_trainer(job), Layout.of(spec, job.cluster, slices)
    mesh = make_mesh(layout, absent_devices(job.cluster, slices))
    stage = AbstractStage(trainer, model_shapes(trainer), spec, layout, mesh)
    try:
        used: Any = StagePrograms(stage).step().compile().memory_analysis()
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
