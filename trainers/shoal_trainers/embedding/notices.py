"""The keys that a stage of this trainer accepts but does not use."""

from collections.abc import Iterator

from shoal.trainer import IdleSetting
from shoal_trainers.embedding.config import ClicksConfig, ModelConfig

_DENSE_OPTIMIZER_KEYS = ("b1", "b2", "eps", "weight_decay", "clip_norm", "moment_dtype", "reset")


def idle_settings(
    config: ModelConfig, trains_tables: bool, trains_dense: bool
) -> Iterator[IdleSetting]:
    for key in ("mesh.use_ring_of_experts", "mesh.expert_axes"):
        yield IdleSetting(key, "with this trainer, which has no experts")
    if not trains_tables:
        for key in ("objective.table_lr", "model.table_optimizer"):
            yield IdleSetting(key, "while the tables are frozen")
    if not trains_dense:
        for key in _DENSE_OPTIMIZER_KEYS:
            yield IdleSetting(f"optimizer.{key}", "while the dense layers are frozen")
    if not config.hidden_sizes:
        yield IdleSetting("model.activation", "without hidden layers")
    if isinstance(config, ClicksConfig):
        if all(feature.max_ids == 1 for feature in config.features):
            yield IdleSetting("model.separator", "unless a feature has max_ids above 1")
        for number, feature in enumerate(config.features):
            if feature.max_ids == 1 and feature.weights is None:
                yield IdleSetting(f"model.features.{number}.combiner", "on one unweighted id")
