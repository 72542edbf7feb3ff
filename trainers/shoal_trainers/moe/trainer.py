"""A released import path for `shoal_trainers.lm.trainer`."""

from shoal_trainers.lm.trainer import LmTrainer as MoeTrainer

__all__ = ["MoeTrainer"]
