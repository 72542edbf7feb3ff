"""Trainers for tests of the platform, and gates that stop a worker at a chosen step."""

import os
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import BaseModel

from shoal.job.section import Section
from shoal.kit.gradient_stage import GradientStage
from shoal.kit.parameters import Trained


def gated(examples, spec):
    """Obeys files called `<action>-<step>` in the folder `gates` beside the run directory."""
    gates = spec.data_root.parents[2] / "gates"

    def obeying(split, indices):
        step = spec.first_step + (indices[0] - spec.first_example) // spec.data.batch_size
        if split == "train" and jax.process_index() == jax.process_count() - 1:
            if (gates / f"raise-{step}").exists():
                raise ZeroDivisionError("told to fail")
            while (gates / f"hold-{step}").exists():
                (gates / f"held-{step}").write_text(str(os.getpid()))
                time.sleep(0.02)
        rows = examples(split, indices)
        if split == "train" and (gates / f"poison-{step}").exists():
            rows["x"][:] = np.nan
        return rows

    return obeying


class ToyModel(Section):
    width: int = 4


class ToyConfig(BaseModel):
    model: ToyModel
    objective: Section


class Toy:
    """Linear regression."""

    Config = ToyConfig

    def __init__(self, model):
        self.width = model.width

    def init(self, key):
        return {"weight": jax.random.normal(key, (self.width, self.width))}

    def partition(self, path, shape):
        return jax.P("fsdp")

    def stage(self, spec, layout):
        trained = [Trained("weight", (self.width, self.width), np.array(True))]
        stage = ToyStage(spec, layout, trained, {"squared": 1.0})
        stage.examples = gated(lambda split, indices: _toy_rows(indices, self.width), spec)
        return stage


def _toy_rows(indices, width):
    x = np.stack([np.random.default_rng(i).normal(size=width) for i in indices]).astype(np.float32)
    return {"x": x, "real": np.ones(len(x), bool)}


class ToyStage(GradientStage):
    def counts(self, batch):
        return {"squared": batch["real"].sum()}

    def totals(self, model, batch, evaluating):
        error = batch["x"] @ jax.sharding.reshard(model["weight"], jax.P()) - 2 * batch["x"]
        return {"squared": jnp.sum(error**2)}, None


class Peeking(Toy):
    """Trains nothing: shows what the platform passes to a stage that looks ahead and drains."""

    def init(self, key):
        return {"drained": jnp.zeros(())}

    def partition(self, path, shape):
        return jax.P()

    def stage(self, spec, layout):
        return PeekingStage()


class PeekingStage:
    lookahead, trainable_parameters = 1, 0

    def examples(self, split, indices):
        return {"number": indices + 1}

    def begin(self, model, previous, first):
        return {"pending": jnp.zeros(())}

    def step(self, model, carry, batches, key):
        now, later = (batch["number"].max() for batch in batches)
        metrics = {"loss": 0.0, "now": now, "later": later, "drained": model["drained"] + 0}
        return model, {"pending": carry["pending"] + 1}, metrics

    def finish(self, model, carry):
        return {"drained": model["drained"] + carry["pending"]}


def gate(job, action, step):
    path = Path(job.run_dir).parent / "gates" / f"{action}-{step}"
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
