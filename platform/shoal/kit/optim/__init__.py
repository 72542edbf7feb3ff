"""Optimizers, their learning-rate schedules, and offloading their state."""

from shoal.kit.optim.adamw import AdamW
from shoal.kit.optim.protocol import OptimizerFactory

OPTIMIZERS: dict[str, OptimizerFactory] = {"adamw": AdamW}  # by `optimizer.name`
