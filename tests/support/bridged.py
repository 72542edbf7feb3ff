"""A trainer whose module wraps a Linen one, and holds an array outside any variable."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from flax import nnx

from shoal.kit.flax_trainer import FlaxTrainer, Section


class Perceptron(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(nn.tanh(nn.Dense(self.width)(x)))


class Scaled(nnx.Module):
    def __init__(self, width, rngs):
        self.inner = nnx.bridge.ToNNX(Perceptron(width), rngs=rngs).lazy_init(jnp.zeros((1, 2)))
        self.scale = jnp.array([1.0, 0.5])

    def __call__(self, x):
        return self.inner(x * self.scale)[:, 0]


class Bridged(FlaxTrainer):
    class Settings(Section):
        width: int

    def module(self, rngs):
        return Scaled(self.settings.width, rngs)

    def examples(self, data, split, indices):
        return {"x": np.c_[np.sin(indices), np.cos(indices)]}

    def loss(self, module, batch):
        return (module(batch["x"]) - batch["x"].sum(-1)) ** 2
