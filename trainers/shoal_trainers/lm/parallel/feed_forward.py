"""Tensor parallelism for feed-forward layers: the collectives around their matmuls."""

from dataclasses import dataclass

import jax

from shoal_trainers.lm.parallel.collectives import Group


@dataclass(frozen=True)
class TensorParallel:
    """The devices that shard a feed-forward layer's matrices, and so work on the same tokens."""

    tensor: Group  # shards the intermediate dimension
    transpose: Group  # shards the hidden dimension

    def gather_inputs(self, x: jax.Array) -> jax.Array:
        """Turns this device's tokens into its shard of the hidden dimension of all the tokens."""
        return self.tensor.all_gather(self.transpose.all_to_all(x, split_axis=2, concat_axis=1), 1)

    def gather_routing(self, per_token: jax.Array) -> jax.Array:
        """Gathers expert ids or gates, in the token order of `gather_inputs`."""
        return self.tensor.all_gather(self.transpose.all_gather(per_token, 1), 1)

    def reduce_intermediate(self, gate: jax.Array, up: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Completes the input projections, which are partial sums over the hidden dimension."""
        return self.transpose.psum((gate, up))

    def scatter_outputs(self, y: jax.Array) -> jax.Array:
        """Sums the partial outputs, and gives each device its own tokens back."""
        y = self.tensor.reduce_scatter(y, 1)
        return self.transpose.all_to_all(y, split_axis=1, concat_axis=2)
