from shoal_trainers.lm.trainer import MoeTrainer
from support.gates import gated


class GatedMoe(MoeTrainer):
    def stage(self, spec, layout):
        return gated(super().stage(spec, layout), spec)
