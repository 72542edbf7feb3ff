from shoal_trainers.lm.trainer import LmTrainer
from support.gates import gated


class GatedMoe(LmTrainer):
    def stage(self, spec, layout):
        return gated(super().stage(spec, layout), spec)
