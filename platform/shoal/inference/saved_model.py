"""A saved model on this machine's devices."""

import math
import warnings
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

import jax

from shoal.compilation.abstract_stage import AbstractStage, model_shapes
from shoal.compilation.cached import cached_jit, load_or_compile
from shoal.compilation.options import compiler_options
from shoal.compilation.programs import StagePrograms
from shoal.errors import JobError
from shoal.inference.protocol import Generates, Scores
from shoal.inference.request import Keys, as_job, command_terms
from shoal.job.mesh import AXES
from shoal.job.overrides import merged
from shoal.job.schema import Job
from shoal.job.spec import StageSpec
from shoal.parallel.device_mesh import make_mesh
from shoal.parallel.layout import Layout
from shoal.parallel.validate import check_mesh
from shoal.trainer import ChecksWeights, LoadsWeights, Model, Trainer, divisions_of


class SavedModel:
    def __init__(self, trainer: Trainer, job: Job) -> None:
        """`job` has one stage, and names devices that this machine has."""
        self.trainer, stage = trainer, job.stages[0]
        if isinstance(trainer, Scores | Generates) and (idle := [*trainer.idle_model_keys()]):
            raise JobError("\n".join(idle))
        check_mesh(stage.mesh, job.cluster, divisions_of(trainer, stage.data), "mesh")
        self.spec = StageSpec(
            **dict(stage),
            index=0,
            seed=job.seed,
            first_step=1,
            first_example=0,
            fingerprints={},
            data_root=Path(),
        )
        self.layout = Layout.of(stage, job.cluster, 1)
        devices = jax.local_devices(backend=job.cluster.accelerator)[: self.layout.devices]
        self.mesh = make_mesh(self.layout, devices)
        options = compiler_options(self.layout.accelerator, stage.memory, "full")
        self.jit = partial(cached_jit, self.mesh, options)

    def load(self) -> Model:
        """Reads the weights, and draws those that the overrides add, such as a fresh indexer's."""
        trainer, abstract = self.trainer, self.abstract.model
        for notice in trainer.check_weights() if isinstance(trainer, ChecksWeights) else ():
            warnings.warn(command_terms(notice), stacklevel=2)
        assert isinstance(trainer, LoadsWeights)
        model = trainer.load(abstract)
        if fresh := [path for path in abstract if path not in model]:
            model |= load_or_compile(StagePrograms(self.abstract).init(fresh))()
        return model

    @cached_property
    def abstract(self) -> AbstractStage:
        shapes = model_shapes(self.trainer)
        return AbstractStage(self.trainer, shapes, self.spec, self.layout, self.mesh)


def on_this_machine(keys: Keys) -> Keys:
    """Fills in `cluster`: all the accelerators here, or as many CPU devices as the mesh needs."""
    job, given = as_job(keys), keys.get("cluster", {})
    needed = abs(math.prod(getattr(job.mesh, axis) for axis in AXES))
    if (wanted := given.get("devices_per_host", needed)) > 1:
        with suppress(RuntimeError):  # JAX has made its devices already
            jax.config.update("jax_num_cpu_devices", wanted)
    accelerator, found = given.get("accelerator") or jax.default_backend(), 0
    with suppress(RuntimeError):  # it has no such backend
        found = jax.local_device_count(accelerator)
    if found < wanted:
        remedy = (
            f"set JAX_NUM_CPU_DEVICES={wanted} before this program uses JAX"
            if accelerator == "cpu"
            else "change them, or use a machine that has those"
        )
        raise JobError(
            f"mesh and cluster need {wanted} {accelerator} device{'s' * (wanted > 1)}, and JAX "
            f"finds {found} here; {remedy}"
        )
    takes_all = accelerator != "cpu" and "devices_per_host" not in given
    devices = found if takes_all else wanted
    return merged(keys, {"cluster": {"accelerator": accelerator, "devices_per_host": devices}})
