"""Trainers for tests of the platform, and gates that stop a worker at a chosen step."""

import os
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from support.regression import Regression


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


class Toy(Regression):
    def stage(self, spec, layout):
        stage = super().stage(spec, layout)
        stage.examples = gated(stage.examples, spec)
        return stage


class Peeking(Regression):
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
