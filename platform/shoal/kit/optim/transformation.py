"""Any Optax transformation as a stage's optimizer."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from shoal.errors import JobError
from shoal.job.optimizer import Optimizer as OptimizerConfig
from shoal.kit.optim.clipping import clip_scales
from shoal.kit.optim.protocol import Arrays
from shoal.kit.optim.rounding import rounding_seeds, updated
from shoal.kit.optim.schedules import learning_rate
from shoal.kit.parameters import Trained
from shoal.parallel.memory_spaces import placed
from shoal.user_code import import_named


class OptaxOptimizer:
    """The transformation sees float32 arrays, and the compiler works out how to shard its work.

    Its state is stored flat, by dotted path, so a checkpoint depends on none of Optax's classes.
    """

    def __init__(
        self, settings: OptimizerConfig, trained: Sequence[Trained], offload: bool, accelerator: str
    ) -> None:
        self._settings, self._trained = settings, trained
        self._on_host = offload and accelerator != "cpu"
        self._make = import_named("optimizer.name", settings.name)
        self.carry_key = settings.name.replace(":", ".")

    def init(self, parameters: Arrays, previous: Any | None) -> dict[str, Any]:
        """Takes over the previous stage's state if that has the same arrays."""
        zero, wanted = jnp.zeros((), jnp.int32), _flat(self._abstract_state(parameters))
        specs = _specs(wanted, parameters)

        @jax.sharding.auto_axes(out_sharding=specs)
        def fresh(parameters: Arrays) -> Arrays:
            return _flat(self._transformation(None).init(optax.tree.cast(parameters, jnp.float32)))

        same = previous and _shapes(previous.get("optax", {})) == _shapes(wanted)
        if previous and same and not self._settings.reset:
            return self._stored(previous["count"], previous.get("optax", {}))
        return self._stored(zero, fresh(parameters))

    def update(
        self, parameters: Arrays, state: Any, gradients: Arrays, lr: jax.Array, finite: jax.Array
    ) -> tuple[Arrays, dict[str, Any]]:
        scales = clip_scales(gradients, self._trained, self._settings.clip_norm)
        clipped = {p.name: scales[p.clip_group] * gradients[p.name] for p in self._trained}
        before = {name: placed(array, False) for name, array in state.get("optax", {}).items()}
        abstract = self._abstract_state(parameters)
        specs = jax.tree.map(lambda array: jax.typeof(array).sharding.spec, (parameters, before))

        @jax.sharding.auto_axes(out_sharding=specs)
        def transformed(arrays: Any, before: Arrays, lr: jax.Array) -> tuple[Arrays, Arrays]:
            weights, gradients = optax.tree.cast(arrays, jnp.float32)
            transformation = self._transformation(lr)
            changes, after = transformation.update(gradients, _nested(before, abstract), weights)
            return optax.tree.add(weights, changes), _flat(after)

        weights, after = transformed((parameters, clipped), before, lr)
        for name, old in parameters.items():
            seeds = rounding_seeds(self._settings, name, old, state["count"])
            weights[name] = updated(old, weights[name], seeds, finite)
        after = {name: updated(old, after[name], (), finite) for name, old in before.items()}
        return weights, self._stored(state["count"] + finite, after)

    def _transformation(self, lr: jax.Array | None) -> optax.GradientTransformation:
        def schedule(count: Any) -> jax.Array:
            # A transformation's own count need not be the stage's: it may have skipped steps,
            # come from an earlier stage, or advance once in several steps.
            if lr is not None and isinstance(count, jax.core.Tracer):
                return lr
            return learning_rate(self._settings, self._settings.decay_steps or 1, count)

        made: optax.GradientTransformation = self._make(learning_rate=schedule)
        if not (hasattr(made, "init") and hasattr(made, "update")):
            raise JobError(
                f"optimizer.name = {self._settings.name!r} returned a {type(made).__name__}; "
                "return an Optax transformation, such as optax.lion(learning_rate)"
            )
        return made

    def _abstract_state(self, parameters: Arrays) -> Any:
        unsharded = {n: jax.ShapeDtypeStruct(a.shape, jnp.float32) for n, a in parameters.items()}
        return jax.eval_shape(self._transformation(None).init, unsharded)

    def _stored(self, count: jax.Array, flat: Arrays) -> dict[str, Any]:
        own = {name: placed(a, self._on_host and a.ndim > 0) for name, a in flat.items()}
        return {"count": count} | ({"optax": own} if own else {})


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".") or "state"


def _is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _flat(state: Any) -> Arrays:
    """Also takes abstract arrays. A random key is stored as its bits."""

    def flatten(state: Any) -> Arrays:
        leaves = {_name(path): jnp.asarray(a) for path, a in jax.tree.leaves_with_path(state)}
        return {name: jax.random.key_data(a) if _is_key(a) else a for name, a in leaves.items()}

    is_abstract = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(state))
    return jax.eval_shape(flatten, state) if is_abstract else flatten(state)


def _nested(flat: Arrays, abstract: Any) -> Any:
    def leaf(path: Any, like: Any) -> jax.Array:
        return jax.random.wrap_key_data(flat[_name(path)]) if _is_key(like) else flat[_name(path)]

    return jax.tree.map_with_path(leaf, abstract)


def _shapes(flat: Arrays) -> dict[str, Any]:
    return {name: (array.shape, array.dtype) for name, array in flat.items()}


def _specs(flat: Arrays, parameters: Arrays) -> dict[str, jax.sharding.PartitionSpec]:
    """An array whose shape ends in its parameter's is sharded like it. Others are replicated."""

    def spec(name: str, shape: tuple[int, ...]) -> jax.sharding.PartitionSpec:
        for owner in sorted(parameters, key=len, reverse=True):
            extra = len(shape) - parameters[owner].ndim
            if f".{owner}." in f".{name}." and shape[max(0, extra) :] == parameters[owner].shape:
                return jax.P(*[None] * extra, *jax.typeof(parameters[owner]).sharding.spec)
        return jax.P()

    return {name: spec(name, array.shape) for name, array in flat.items()}
