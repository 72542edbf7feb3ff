"""A regression on top of two large tables, which each stage either freezes or scales."""

import jax
from pydantic import BaseModel

from shoal.job.section import Section
from support.gates import gated
from support.regression import Regression, RegressionModel, RegressionStage

TABLES = ("a", "b")
TABLE_BYTES = 1 << 20


class Scaling(Section):
    scaled: tuple[str, ...] = ()


class Freezing(Regression):
    class Config(BaseModel):
        model: RegressionModel
        objective: Scaling

    def init(self, key):
        tables = jax.random.normal(key, (len(TABLES), 512, TABLE_BYTES // 4 // 512))
        return super().init(key) | dict(zip(TABLES, tables, strict=True))

    def stage(self, spec, layout):
        return gated(FreezingStage(spec, layout, self.width), spec)


class FreezingStage(RegressionStage):
    @property
    def frozen_arrays(self):
        return {*TABLES} - {*self.spec.objective["scaled"]}

    def after_update(self, model, statistics):
        model = model | {name: 1.01 * model[name] for name in self.spec.objective["scaled"]}
        return model, {name: model[name].max() for name in TABLES}
