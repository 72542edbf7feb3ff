"""One stage of training the language model: what trains, on which losses."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shoal.errors import JobError
from shoal.job.spec import Split, StageSpec
from shoal.kit.gradient_stage import GradientStage
from shoal.kit.optimizer import Arrays
from shoal.kit.parameters import Trained, match_mask
from shoal.layout import Layout
from shoal.trainer import Batch, Metrics, Model
from shoal_trainers.moe import router
from shoal_trainers.moe.config import MoeConfig
from shoal_trainers.moe.context import Context, Readings
from shoal_trainers.moe.decoder import Decoder, stacked_layers
from shoal_trainers.moe.hub_weights import tensor_names
from shoal_trainers.moe.rope import Rotation


class MoeStage(GradientStage):
    def __init__(
        self,
        spec: StageSpec,
        layout: Layout,
        config: MoeConfig,
        abstract: Model,
        assemble: Callable[[Model], Decoder],
    ) -> None:
        trained = _trained_parameters(spec, config, abstract)
        super().__init__(spec, layout, trained, config.objective.loss_weights)
        self._config, self._objective, self._assemble = config.model, config.objective, assemble
        self._layers_trained: dict[str, Any] = {
            part.path: part.chosen.reshape(len(part.chosen), -1).any(1)
            for part in trained
            if part.chosen.ndim
        }
        self._examples: dict[Split, Callable[[np.ndarray], Batch]] = {}

    def examples(self, split: Split, indices: np.ndarray) -> Batch:
        from shoal.data.examples import TokenExamples  # checking a job need not wait for Grain

        if split not in self._examples:
            self._examples[split] = TokenExamples(self.spec, split)
        return self._examples[split](indices)

    def forward(self, model: Model, batch: Batch, wanted: set[str]) -> Readings:
        """The layers' readings, and `logits` if `lm` is wanted."""
        context = Context(
            segments=batch["segments"],
            rotation=Rotation.at(batch["positions"], self._config),
            sparse=self._objective.indexer_sparse_training,
            wanted=frozenset(wanted),
        )
        decoder = self._assemble(model)
        hidden, readings = decoder(batch["inputs"], context, self._layers_trained)
        return readings | {"logits": decoder.logits(hidden)} if "lm" in wanted else readings

    def counts(self, batch: Batch) -> Arrays:
        real = batch["segments"] > 0
        return {
            "lm": batch["scored"].sum(),
            "indexer": real.sum(),
            "indexer/recall": real.sum(),
            "balance": real.any(1).sum(),
        }

    def totals(self, model: Model, batch: Batch, evaluating: bool) -> tuple[Arrays, Any]:
        wanted = {*self.loss_weights, *["recall"] * (evaluating and self._config.use_indexer)}
        readings, real = self.forward(model, batch, wanted), batch["segments"] > 0
        totals = {}
        if "lm" in wanted:
            surprise = _cross_entropy(readings["logits"], batch["targets"])
            totals["lm"] = jnp.where(batch["scored"], surprise, 0).sum()
        if "indexer" in wanted:
            totals["indexer"] = jnp.where(real, readings["indexer"].mean(0), 0).sum()
        if "recall" in wanted:
            totals["indexer/recall"] = jnp.where(real, readings["recall"].mean(0), 0).sum()
        if "balance" in wanted:
            totals["balance"] = readings["balance"].mean(0).sum()
        return totals, readings["load"].sum(1) if "load" in readings else None

    def after_update(self, model: Model, statistics: Any) -> tuple[Model, Metrics]:
        if (load := statistics) is None:  # [routed layer, expert]
            return model, {}
        model, first = dict(model), 0
        for stack, layers in enumerate(stacked_layers(self._config)):
            if (bias := f"stacks.{stack}.mlp.gate.{router.BIAS}") not in model:
                continue
            moves = self._layers_trained.get(f"stacks.{stack}.mlp.gate.weight")
            if (rate := self._objective.router_bias_rate) and moves is not None:
                moved = router.rebalanced(model[bias], load[first : first + len(layers)], rate)
                model[bias] = jnp.where(moves[:, None], moved, model[bias])
            first += len(layers)
        relative = load / jnp.maximum(load.mean(-1, keepdims=True), 1e-9)
        return model, {
            "moe/load_max": relative.max(),
            "moe/load_min": relative.min(),
            "moe/idle_experts": jnp.mean(load == 0),
        }


def _cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    is_target = targets[..., None] == jnp.arange(logits.shape[-1])
    return jax.nn.logsumexp(logits, -1) - jnp.where(is_target, logits, 0).sum(-1)


def _trained_parameters(spec: StageSpec, config: MoeConfig, abstract: Model) -> list[Trained]:
    """Those that the mask allows and an active loss reaches."""
    names = {p: tensor_names(p, config.model) for p in abstract if not p.endswith(router.BIAS)}
    reached = np.vectorize(_reached_by_losses(config), otypes=[bool])
    trained = []
    for path, allowed in match_mask(spec, names).items():
        if (chosen := np.asarray(allowed & reached(names[path]))).any():
            group = "indexer" if ".indexer." in path else "main"
            trained.append(Trained(path, abstract[path].shape, chosen, group))
    if not trained:
        weights = config.objective.model_dump(
            exclude={"indexer_sparse_training", "router_bias_rate"}
        )
        raise JobError(
            f"{spec.key('trainable_parameters_mask')} = "
            f"{list(spec.trainable_parameters_mask or [])} with {spec.key('objective')} = "
            f"{weights} leaves nothing to train: the indexer learns from its own loss alone, and "
            "the rest from the others; widen the mask or give a loss a weight"
        )
    return trained


def _reached_by_losses(config: MoeConfig) -> Callable[[str], bool]:
    losses = config.objective.loss_weights
    last_routed = int(max(np.flatnonzero(config.model.routed_layers), default=-1))

    def reached(name: str) -> bool:
        if ".indexer." in name:
            return "indexer" in losses
        if "lm" in losses or "balance" not in losses:
            return "lm" in losses
        # The balance loss alone reaches what comes before the last router.
        if not name.startswith("model.layers."):
            return "embed_tokens" in name
        layer = int(name.split(".")[2])
        return layer < last_routed or (layer == last_routed and "experts." not in name)

    return reached
