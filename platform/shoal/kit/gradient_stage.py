"""A stage that minimizes a weighted sum of losses, with exact gradient accumulation."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from shoal.job.spec import StageSpec
from shoal.kit.accumulation import accumulate
from shoal.kit.optim import optimizer_named
from shoal.kit.optim.clipping import global_norm
from shoal.kit.optim.protocol import Arrays, Optimizer
from shoal.kit.optim.schedules import learning_rate
from shoal.kit.parameters import Trained
from shoal.parallel.layout import Layout
from shoal.parallel.memory_spaces import shard_bytes
from shoal.trainer import Batch, Carry, Metrics, Model, StepBytes

_KEYS = "_keys"


class GradientStage(ABC):
    """Subclasses supply `examples`, and each loss term as a total and a count.

    A term is its total over the global batch divided by its count over the global batch, so
    neither the number of devices nor that of micro-batches changes it. If both are vectors, the
    term is the mean of their quotients.
    """

    lookahead = 0
    honours = frozenset({"offload_optimizer"})

    def __init__(
        self,
        spec: StageSpec,
        layout: Layout,
        trained: Sequence[Trained],
        loss_weights: Mapping[str, float],
    ) -> None:
        self.spec, self.layout, self.trained = spec, layout, trained
        self.loss_weights = loss_weights
        self.trainable_parameters = sum(part.size for part in trained)
        self._optimizer = self.make_optimizer()

    def make_optimizer(self) -> Optimizer:
        """Returns the optimizer that the job names. A subclass may return its own."""
        settings, offload = self.spec.optimizer, self.spec.memory.policy.offload_optimizer
        return optimizer_named(settings.name)(
            settings, self.trained, offload, self.layout.accelerator
        )

    @abstractmethod
    def counts(self, batch: Batch) -> Arrays:
        """Returns each loss term's denominator."""

    @abstractmethod
    def totals(self, model: Model, batch: Batch, evaluating: bool) -> tuple[Arrays, Any]:
        """Returns each term's numerator, and any statistics to add up over the micro-batches.

        If it has a further parameter called `key`, that gets a random key for this micro-batch.
        """

    def after_update(self, model: Model, statistics: Any) -> tuple[Model, Metrics]:
        """Makes a step's changes that need no gradient, and metrics from the statistics."""
        return model, {}

    def begin(self, model: Model, previous: Carry | None, first: Batch) -> Carry:
        key = self._optimizer.carry_key
        state = self._optimizer.init(self._take(model), (previous or {}).get(key))
        return {"steps_done": jnp.zeros((), jnp.int32), key: state}

    def step(
        self, model: Model, carry: Carry, batches: tuple[Batch, ...], key: jax.Array
    ) -> tuple[Model, Carry, Metrics]:
        gradients, metrics, statistics = self.gradients(model, self._with_keys(batches[0], key))
        if self.spec.memory.policy.offload_optimizer and self.layout.microbatches == 1:
            # This loses nothing, and the update's loop would hold whole float32 copies.
            gradients = optax.tree.cast_like(gradients, self._take(model))
        return self.descend(model, carry, gradients, metrics, statistics)

    def descend(
        self, model: Model, carry: Carry, gradients: Arrays, metrics: Metrics, statistics: Any
    ) -> tuple[Model, Carry, Metrics]:
        """Applies the optimizer. A `grad_norm` in `metrics` replaces that of these gradients."""
        lr = learning_rate(self.spec.optimizer, self.spec.steps, carry["steps_done"])
        metrics = {"lr": lr, "grad_norm": global_norm(gradients)} | metrics
        finite, key = is_finite(metrics), self._optimizer.carry_key
        parameters, state = self._optimizer.update(
            self._take(model), carry[key], gradients, lr, finite
        )
        model = self._put(model, parameters)
        changed, extra = self.after_update(model, statistics)
        model = jax.tree.map(
            lambda new, old: old if new is old else jnp.where(finite, new, old), changed, model
        )
        return model, {"steps_done": carry["steps_done"] + 1, key: state}, metrics | extra

    def step_bytes(self, model: Model) -> StepBytes:
        parameters = jax.eval_shape(self._take, model)
        if self.layout.microbatches == 1:
            return StepBytes(shard_bytes(parameters))
        # A micro-batch's own gradients are whole before they are added to the float32 sum.
        sums = jax.eval_shape(partial(optax.tree.cast, dtype=jnp.float32), parameters)
        return StepBytes(shard_bytes(sums), shard_bytes(parameters))

    def finish(self, model: Model, carry: Carry) -> Model:
        return model

    def evaluate(self, model: Model, batch: Batch) -> dict[str, tuple[jax.Array, jax.Array]]:
        keyed = self._with_keys(batch, jax.random.key(self.spec.seed))
        totals, _ = accumulate(
            lambda microbatch: (self._totals_of(model, microbatch, True)[0], {}), keyed, self.layout
        )
        counts = self.counts(batch)
        return {name: (total, counts[name]) for name, total in totals.items()}

    def summarise(self, sums: dict[str, tuple[float, float]]) -> dict[str, float]:
        means = {
            name: float(np.mean(total / np.maximum(count, 1) if np.ndim(count) else total / count))
            for name, (total, count) in sums.items()
            if np.any(count)
        }
        terms = {term: means.pop(term) for term in self.loss_weights if term in means}
        loss = sum(self.loss_weights[term] * value for term, value in terms.items())
        return {"eval/loss": loss} | {f"eval/loss/{t}": value for t, value in terms.items()} | means

    def gradients(self, model: Model, batch: Batch) -> tuple[Arrays, Metrics, Any]:
        """Returns the raw float32 gradients of the global batch, its losses and its statistics."""
        return self.gradients_with_inputs(model, batch, ())[0]

    def gradients_with_inputs(
        self, model: Model, batch: Batch, inputs: Sequence[str]
    ) -> tuple[tuple[Arrays, Metrics, Any], Batch]:
        """Returns the same, and the gradients of the batch's arrays that `inputs` names."""
        counts = {term: jnp.maximum(count, 1) for term, count in self.counts(batch).items()}

        def loss(parameters: Arrays, varied: Batch, microbatch: Batch) -> tuple[jax.Array, Any]:
            totals, statistics = self._totals_of(
                self._put(model, parameters), microbatch | varied, False
            )
            terms = {term: jnp.mean(totals[term] / counts[term]) for term in self.loss_weights}
            weighted = jnp.asarray(sum(self.loss_weights[term] * terms[term] for term in terms))
            metrics = {"loss": weighted} | {f"loss/{term}": terms[term] for term in terms}
            return weighted, (metrics, statistics)

        def of_microbatch(microbatch: Batch) -> tuple[Any, Batch]:
            arguments = self._take(model), {name: microbatch[name] for name in inputs}, microbatch
            (gradients, of_inputs), others = jax.grad(loss, (0, 1), has_aux=True)(*arguments)
            return (optax.tree.cast(gradients, jnp.float32), *others), of_inputs

        return accumulate(of_microbatch, batch, self.layout)

    @cached_property
    def _takes_key(self) -> bool:
        return "key" in inspect.signature(self.totals).parameters

    def _with_keys(self, batch: Batch, key: jax.Array) -> Batch:
        """Adds a key for each example. A micro-batch uses that of its first one."""
        if not self._takes_key:
            return batch
        keys = jax.vmap(partial(jax.random.fold_in, key))(jnp.arange(self.layout.rows))
        return batch | {
            _KEYS: jax.reshard(jax.random.key_data(keys), jax.P(self.layout.batch_axes))
        }

    def _totals_of(self, model: Model, batch: Batch, evaluating: bool) -> tuple[Arrays, Any]:
        if not self._takes_key:
            return self.totals(model, batch, evaluating)
        key = jax.random.wrap_key_data(jax.reshard(batch[_KEYS], jax.P())[0])
        own = {name: array for name, array in batch.items() if name != _KEYS}
        return self.totals(model, own, evaluating, key=key)  # type: ignore[call-arg]

    def _take(self, model: Model) -> Arrays:
        return {part.name: part.take(model[part.path]) for part in self.trained}

    def _put(self, model: Model, parameters: Arrays) -> Model:
        return model | {p.path: p.put(model[p.path], parameters[p.name]) for p in self.trained}


def is_finite(metrics: Metrics) -> jax.Array:
    """Returns whether the loss and gradients are finite. If not, the update is skipped."""
    return jnp.isfinite(metrics["grad_norm"]) & jnp.isfinite(metrics["loss"])
