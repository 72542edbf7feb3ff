from shoal_trainers.embedding.trainer import EmbeddingTrainer
from support.gates import gated


class GatedEmbedding(EmbeddingTrainer):
    def stage(self, spec, layout):
        return gated(super().stage(spec, layout), spec)
