"""A stock Flax module that learns which of three spirals a point lies on."""

import jax
import numpy as np
import optax
from flax import nnx

from shoal.kit.flax_trainer import Data, FlaxTrainer, Section


class Spirals(FlaxTrainer):
    class Settings(Section):  # the keys under `model` in the job file
        width: int = 64

    def module(self, rngs: nnx.Rngs) -> nnx.Module:
        width = self.settings.width
        return nnx.Sequential(
            nnx.Linear(2, width, rngs=rngs),
            nnx.gelu,
            nnx.Linear(width, width, rngs=rngs),
            nnx.gelu,
            nnx.Dropout(0.05, rngs=rngs),
            nnx.Linear(width, 3, rngs=rngs),
        )

    def examples(self, data: Data, split: str, indices: np.ndarray) -> dict[str, np.ndarray]:
        # Each example depends only on its index, so any host can produce it after any fault.
        seeds = [(split == "eval", index) for index in indices]
        radius = np.array([np.random.default_rng(seed).uniform(0.2, 3) for seed in seeds])
        arm = indices % 3
        angle = 2 * radius + 2 * np.pi * arm / 3
        return {"point": radius[:, None] * np.c_[np.cos(angle), np.sin(angle)], "arm": arm}

    def loss(self, module: nnx.Sequential, batch: dict[str, jax.Array]) -> jax.Array:
        logits = module(batch["point"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["arm"])
