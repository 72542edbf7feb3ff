"""A complete trainer: linear regression on made-up examples."""

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import BaseModel

from shoal.job.section import Section
from shoal.kit.gradient_stage import GradientStage
from shoal.kit.parameters import Trained


class RegressionModel(Section):
    width: int = 4


class Regression:
    class Config(BaseModel):
        model: RegressionModel
        objective: Section  # takes no keys

    def __init__(self, model):
        self.width = model.width

    def init(self, key):
        return {"weight": jax.random.normal(key, (self.width, self.width))}

    def partition(self, path, shape):
        return jax.P("fsdp")

    def stage(self, spec, layout):
        return RegressionStage(spec, layout, self.width)


class RegressionStage(GradientStage):
    def __init__(self, spec, layout, width):
        trained = [Trained("weight", (width, width), chosen=np.array(True))]
        super().__init__(spec, layout, trained, loss_weights={"squared": 1.0})
        self.width = width

    def examples(self, split, indices):
        x = [np.random.default_rng(index).normal(size=self.width) for index in indices]
        return {"x": np.array(x, np.float32), "real": np.ones(len(x), bool)}

    def counts(self, batch):
        return {"squared": batch["real"].sum()}

    def totals(self, model, batch, evaluating):
        weight = jax.sharding.reshard(model["weight"], jax.P())
        return {"squared": jnp.sum((batch["x"] @ weight - 2 * batch["x"]) ** 2)}, None
