"""The `objective` block of a job: the losses that a stage trains on."""

from shoal.job.limits import NonNegative
from shoal.job.section import Section


class Objective(Section):
    """`LmConfig` replaces the defaults that depend on the model."""

    lm_loss_weight: NonNegative = 1.0
    indexer_loss_weight: NonNegative = 1.0
    indexer_sparse_training: bool = True
    balance_loss_weight: NonNegative = 0.0
    router_bias_rate: NonNegative = 1e-3
    mtp_loss_weight: NonNegative = 0.0
    z_loss_weight: NonNegative = 0.0

    @property
    def loss_weights(self) -> dict[str, float]:
        """Maps each loss term that is switched on to its weight."""
        weights = {
            "lm": self.lm_loss_weight,
            "indexer": self.indexer_loss_weight,
            "balance": self.balance_loss_weight,
            "mtp": self.mtp_loss_weight,
            "z": self.z_loss_weight,
        }
        return {term: weight for term, weight in weights.items() if weight}

    @property
    def uses_head(self) -> bool:
        return bool(self.lm_loss_weight or self.z_loss_weight or self.mtp_loss_weight)
