from shoal_trainers.moe.trainer import MoeTrainer
from support.trainers import gated


class GatedMoe(MoeTrainer):
    def stage(self, spec, layout):
        stage = super().stage(spec, layout)
        stage.examples = gated(stage.examples, spec)
        return stage
