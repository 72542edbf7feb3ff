"""Each head's largest attention logit among the gathered top-k latents, for QK-clip."""

from typing import Any

import jax
import jax.numpy as jnp

from shoal_trainers.lm.kernels.sparse.attention import gather
from shoal_trainers.lm.kernels.tiles import dot, scan_queries


def gathered_max_logits(
    q: jax.Array, latents: jax.Array, indices: jax.Array, token_mask: jax.Array, chunk_size: int
) -> jax.Array:
    """The result is [batch, head], and never below 0."""

    def add_chunk(highest: jax.Array, chunk: Any) -> Any:
        q, indices, token_mask = chunk
        logits = dot("bthc,btsc->bths", q, gather(latents, indices))
        allowed = (indices >= 0) & token_mask[..., None]
        return jnp.maximum(highest, jnp.where(allowed[:, :, None], logits, 0).max((1, 3))), None

    init = jnp.zeros((len(q), q.shape[2]))
    return scan_queries(add_chunk, init, (q, indices, token_mask), chunk_size)[0]
