"""Optimizers, their learning-rate schedules, and offloading their state."""

from shoal.kit.optim.adamw import AdamW
from shoal.kit.optim.muon import Muon
from shoal.kit.optim.protocol import OptimizerFactory
from shoal.kit.optim.transformation import OptaxOptimizer

_BUILT_IN: dict[str, OptimizerFactory] = {"adamw": AdamW, "muon": Muon}


def optimizer_named(name: str) -> OptimizerFactory:
    return _BUILT_IN.get(name, OptaxOptimizer)
