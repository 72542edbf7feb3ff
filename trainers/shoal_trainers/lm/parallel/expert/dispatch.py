"""Takes tokens to their experts and back, dropping none."""

from functools import partial
from typing import Any

import jax

from shoal_trainers.lm.kernels.gmm.permute import in_expert_order
from shoal_trainers.lm.parallel.expert.all_to_all import Padded, Ragged, by_all_to_all
from shoal_trainers.lm.parallel.expert.ring import by_ring
from shoal_trainers.lm.parallel.expert.rounds import Experts


def through_experts(
    method: str,
    experts: Experts,
    matrices: Any,
    tokens: jax.Array,  # [token, width]
    choices: jax.Array,  # [token, choice]
    gates: jax.Array,  # [token, choice]
) -> jax.Array:
    """Each token's gated sum over its experts. The choice of a non-existent expert gives 0."""
    (count, per_token), devices = choices.shape, experts.holders.size
    if devices == 1:
        return experts.compute(matrices, tokens, choices, gates)
    if method == "ring":
        return by_ring(experts, matrices, tokens, choices, gates)
    worst_case = count * min(per_token, experts.local)  # from one device to one other
    transport = (Padded if method == "padded" else Ragged)(experts, choices.size, worst_case)
    return in_expert_order(partial(by_all_to_all, transport, matrices), tokens, choices, gates)
