"""Model FLOPs: the matmuls that a stage needs for one token, without remat or masked work.

A matmul costs as much again for each operand that needs a gradient. Each sequence counts as one
document of full length.
"""

from collections.abc import Mapping, Sequence
from types import EllipsisType
from typing import NamedTuple

import numpy as np

from shoal.kit.parameters import Trained
from shoal.trainer import Model
from shoal_trainers.lm.architecture import GqaSpec, IndexerSpec, MlaSpec, ModelConfig, Stack
from shoal_trainers.lm.objective import Objective


class TokenFlops(NamedTuple):
    total: float
    weights: float  # the part of the total that is matmuls with weights
    layers_forward: float  # the part of that in the layers' forward passes
    experts_forward: float  # the part of that in the routed experts
    features: float  # the activations that the matmuls with weights read and write


def mean_keys(seq_len: int, limit: int | None) -> float:
    """Query n, counted from 1, sees n keys, up to the limit."""
    most = min(limit or seq_len, seq_len)
    return (most * seq_len - most * (most - 1) // 2) / seq_len


def flops_per_token(
    model: ModelConfig,
    objective: Objective,
    shapes: Model,
    trained: Sequence[Trained],
    seq_len: int,
) -> TokenFlops:
    count = _Counter(model, objective, shapes, {p.path: p.chosen for p in trained}, seq_len)
    terms = objective.loss_weights.keys()
    with_head, stacks = objective.uses_head, model.active_stacks("mtp" in terms)
    needs_grad = count.trains("embed_tokens")
    for number, stack in enumerate(stacks):
        for layer in stack.layers:
            count.prefix, count.layer = f"stacks.{number}.", layer - stack.layers.start
            output_used = with_head or layer + 1 < model.num_hidden_layers
            if stack.mtp:
                needs_grad |= count.linear("eh_proj", needs_grad)
            needs_grad |= count.attention(
                stack, needs_grad or count.trains("input_layernorm"), output_used
            )
            if output_used:
                normed = needs_grad or count.trains("post_attention_layernorm")
                needs_grad |= (
                    count.moe(normed) if stack.routed else count.feed_forward("mlp", normed)
                )
    count.prefix, count.layer, layers_forward = "", ..., count.forward
    if with_head:
        head = "embed_tokens" if model.tie_word_embeddings else "lm_head"
        times = bool(terms & {"lm", "z"}) + sum(stack.mtp for stack in stacks)
        count.linear(head, needs_grad or count.trains("norm"), times)
    total = count.weights + count.flops
    return TokenFlops(total, count.weights, layers_forward, count.experts_forward, count.features)


class _Counter:
    """Adds up FLOPs module by module, in the layer that `prefix` and `layer` point at.

    Each method takes whether its input needs a gradient, and returns whether its output does.
    """

    def __init__(
        self,
        model: ModelConfig,
        objective: Objective,
        shapes: Model,
        trained: Mapping[str, np.ndarray],
        seq_len: int,
    ) -> None:
        self._model, self._objective = model, objective
        self._shapes, self._trained, self._seq_len = shapes, trained, seq_len
        self.flops, self.prefix = 0.0, ""  # without the matmuls with weights
        self.weights = self.forward = self.experts_forward = self.features = 0.0
        self.layer: int | EllipsisType = ...

    def trains(self, name: str) -> bool:
        return self._trained_fraction(name) > 0

    def linear(self, name: str, needs_grad: bool, times: int = 1) -> bool:
        outputs, inputs = self._shapes[f"{self.prefix}{name}.weight"].shape[-2:]
        forward = 2 * times * outputs * inputs
        passes = 1 + needs_grad + self._trained_fraction(name)
        self.weights += forward * passes
        self.forward += forward
        self.experts_forward += forward * name.startswith("mlp.experts.")
        self.features += times * (outputs + inputs) * passes
        output = needs_grad or self.trains(name)
        if f"{self.prefix}{name}.lora_A.weight" in self._shapes:
            low_rank = self.linear(f"{name}.lora_A", needs_grad, times)
            output |= self.linear(f"{name}.lora_B", low_rank, times)
        return output

    def feed_forward(self, name: str, needs_grad: bool, times: int = 1) -> bool:
        gate, up = (self.linear(f"{name}.{m}_proj", needs_grad, times) for m in ("gate", "up"))
        return self.linear(f"{name}.down_proj", gate or up, times)

    def moe(self, needs_grad: bool) -> bool:
        spec = self._model.moe
        output = self.linear("mlp.gate", needs_grad)
        output |= self.feed_forward("mlp.experts", needs_grad, spec.top_k)
        if spec.shared_intermediate_size:
            output |= self.feed_forward("mlp.shared_experts", needs_grad)
        return output

    def attention(self, stack: Stack, needs_grad: bool, output_used: bool) -> bool:
        def project(*linears: str, norm: str | None = None) -> bool:
            """Counts a projection, then any norm, then any further projection."""
            first, *rest = (f"self_attn.{name}" for name in linears)
            grad = self.linear(first, needs_grad) or bool(norm and self.trains(f"self_attn.{norm}"))
            return self.linear(rest[0], grad) if rest else grad

        match spec := self._model.attention:
            case MlaSpec():
                low_rank = ("q_a_proj", "q_b_proj")
                q = (
                    project(*low_rank, norm="q_a_layernorm")
                    if spec.q_lora_rank
                    else project("q_proj")
                )
                k = v = project("kv_a_proj_with_mqa", "kv_b_proj", norm="kv_a_layernorm")
            case GqaSpec():
                q, k = project("q_proj", norm="q_norm"), project("k_proj", norm="k_norm")
                v = project("v_proj")
        heads, indexer = self._model.num_attention_heads, self._model.indexer
        keys = self._indexer(indexer, stack) if indexer else self._mean_keys(stack.sliding_window)
        self.flops += 2 * heads * keys * spec.qk_head_dim * (1 + q + k)
        if not output_used:
            return False
        self.flops += 2 * heads * keys * spec.v_head_dim * (1 + (q or k) + v)
        return self.linear("self_attn.o_proj", q or k or v)

    def _indexer(self, spec: IndexerSpec, stack: Stack) -> float:
        """Counts the indexer, and returns the mean number of keys that a query attends to."""
        sparse, in_range = self._objective.indexer_sparse_training, stack.sliding_window
        attended = self._mean_keys(min(spec.topk, in_range or spec.topk) if sparse else in_range)
        trains = bool(self._objective.indexer_loss_weight)
        if stack.indexer == "shared":  # it selects nothing, but has a loss of its own
            scores = 3 * attended * trains
        elif sparse or trains:
            names = ("wq_b", "wk", "weights_proj")
            q, k, _ = (self.linear(f"self_attn.indexer.{name}", False) for name in names)
            scores = self._mean_keys(in_range) + attended * (q + k)
        else:
            scores = 0
        self.flops += 2 * spec.num_heads * spec.head_dim * scores
        return attended

    def _trained_fraction(self, name: str) -> float:
        mask = self._trained.get(f"{self.prefix}{name}.weight")
        return 0.0 if mask is None else float(mask[self.layer].mean())

    def _mean_keys(self, limit: int | None) -> float:
        return mean_keys(self._seq_len, limit)
