"""A job's stages in the test's own process, on as many virtual devices as the job asks for."""

import jax
import numpy as np

from shoal.compilation.abstract_stage import AbstractStage, model_shapes, shardings
from shoal.driver.preflight import check_job
from shoal.parallel.device_mesh import make_mesh
from shoal.parallel.layout import Layout
from shoal.trainer import build_trainer
from shoal.worker.compiled_stage import CompiledStage


class InProcess(CompiledStage):
    def __init__(self, trainer, shapes, spec, layout, devices):
        self.mesh = make_mesh(layout, devices)
        super().__init__(AbstractStage(trainer, shapes, spec, layout, self.mesh))
        self.model, self.carry, self.batch = (
            self.abstract.model,
            self.abstract.carry,
            self.abstract.batch,
        )


def programs_of(job, devices=None):
    checked = check_job(job)
    checked.prepare_data()
    trainer = build_trainer(job)
    shapes = model_shapes(trainer)
    layouts = [Layout.of(spec, job.cluster, spec.cluster.slices.min) for spec in checked.specs]
    return [
        InProcess(trainer, shapes, spec, layout, devices or jax.devices()[: layout.devices])
        for spec, layout in zip(checked.specs, layouts, strict=True)
    ]


def random_model(programs, seed=0):
    """NumPy weights in which no norm or bias has a neutral value that could hide a mistake."""
    random = np.random.default_rng(seed)
    return {
        path: (path.endswith("norm.weight") + 0.3 * random.normal(size=a.shape)).astype(a.dtype)
        for path, a in programs.model.items()
    }


def on_mesh(programs, model, batch):
    def padded(rows):
        return np.pad(rows, [(0, programs.layout.rows - len(rows)), (0, 0)])

    arrays = jax.tree.map(np.array, model), jax.tree.map(padded, batch)
    return jax.device_put(arrays, shardings((programs.model, programs.batches.abstract)))


def call(programs, function, model, batch):
    with jax.set_mesh(programs.mesh):
        return jax.device_get(jax.jit(function)(*on_mesh(programs, model, batch)))


def train(programs, model, batches):
    """One step for each batch. Returns the model, the carry and each step's metrics."""
    model = jax.device_put(jax.tree.map(np.array, model), shardings(programs.model))
    carry, rows = programs.begin(model, None), []
    for step, batch in enumerate(batches, 1):
        _, batch = on_mesh(programs, model, batch)
        model, carry, metrics = programs.step(model, carry, (batch,), np.int32(step))
        rows.append(jax.device_get(metrics))
    return jax.device_get(model), carry, rows
