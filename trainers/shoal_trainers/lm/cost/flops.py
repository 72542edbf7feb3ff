"""The matrix products that a stage needs for one token, whatever its kernels repeat or mask.

A product costs as much again for each operand that needs a gradient. Rows count as full, and as one
document.
"""

from collections.abc import Mapping, Sequence
from types import EllipsisType

import numpy as np

from shoal.kit.parameters import Trained
from shoal.trainer import Model
from shoal_trainers.lm.config import DeepseekConfig, MoeConfig


def flops_per_token(
    config: MoeConfig, abstract: Model, trained: Sequence[Trained], seq_len: int
) -> float:
    walk = _Walk(config, abstract, {part.path: part.chosen for part in trained}, seq_len)
    model, with_head = config.model, "lm" in config.objective.loss_weights
    live = bool(walk.trains("embed_tokens"))
    for number, (layers, routed) in enumerate(model.stacks):
        for layer in layers:
            walk.prefix, walk.layer = f"stacks.{number}.", layer - layers.start
            is_needed = with_head or layer + 1 < model.num_hidden_layers
            live |= walk.attention(live or bool(walk.trains("input_layernorm")), is_needed)
            if is_needed:
                normed = live or bool(walk.trains("post_attention_layernorm"))
                live |= walk.experts(normed) if routed else walk.feed_forward("mlp", normed)
    walk.prefix, walk.layer = "", ...
    if with_head:
        head = "embed_tokens" if model.tie_word_embeddings else "lm_head"
        walk.linear(head, live or bool(walk.trains("norm")))
    return walk.flops


class _Walk:
    """Goes through the model. Each method takes and gives whether its values need a gradient."""

    def __init__(
        self, config: MoeConfig, abstract: Model, chosen: Mapping[str, np.ndarray], seq_len: int
    ) -> None:
        self._model, self._objective = config.model, config.objective
        self._abstract, self._chosen, self._seq_len = abstract, chosen, seq_len
        self.flops, self.prefix = 0.0, ""
        self.layer: int | EllipsisType = ...

    def trains(self, name: str) -> float:
        """The share of it that does."""
        chosen = self._chosen.get(f"{self.prefix}{name}.weight")
        return 0.0 if chosen is None else float(chosen[self.layer].mean())

    def linear(self, name: str, live: bool, times: int = 1) -> bool:
        outputs, inputs = self._abstract[f"{self.prefix}{name}.weight"].shape[-2:]
        self.flops += 2 * times * outputs * inputs * (1 + live + self.trains(name))
        return live or self.trains(name) > 0

    def feed_forward(self, name: str, live: bool, times: int = 1) -> bool:
        hidden = [self.linear(f"{name}.{matrix}_proj", live, times) for matrix in ("gate", "up")]
        return self.linear(f"{name}.down_proj", any(hidden), times)

    def experts(self, live: bool) -> bool:
        routed = self.linear("mlp.gate", live)
        mixed = self.feed_forward("mlp.experts", live, self._model.num_experts_per_tok)
        shared = isinstance(self._model, DeepseekConfig) and self._model.n_shared_experts
        return routed | mixed | bool(shared and self.feed_forward("mlp.shared_experts", live))

    def attention(self, live: bool, with_output: bool) -> bool:
        c, keys = self._model, self._keys(self._model.window)

        def chain(*names: str) -> bool:
            through = live
            for name in (f"self_attn.{name}" for name in names):
                through |= self.trains(name) > 0 if "norm" in name else self.linear(name, through)
            return through

        if isinstance(c, DeepseekConfig):
            q = chain("q_a_proj", "q_a_layernorm", "q_b_proj") if c.q_lora_rank else chain("q_proj")
            k = v = chain("kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj")
            key_size, value_size = c.qk_nope_head_dim + c.qk_rope_head_dim, c.v_head_dim
            keys = self._indexer(c) if c.use_indexer else keys
        else:
            q, k, v = chain("q_proj", "q_norm"), chain("k_proj", "k_norm"), chain("v_proj")
            key_size = value_size = c.rope_dim
        self.flops += 2 * c.num_attention_heads * keys * key_size * (1 + q + k)
        if not with_output:
            return False
        self.flops += 2 * c.num_attention_heads * keys * value_size * (1 + (q or k) + v)
        return self.linear("self_attn.o_proj", q or k or v)

    def _indexer(self, c: DeepseekConfig) -> float:
        """Returns the mean number of keys that a query attends to."""
        sparse = self._objective.indexer_sparse_training
        attended = self._keys(c.indexer_topk if sparse else None)
        if sparse or self._objective.indexer_loss_weight:
            names = ("wq_b", "wk", "weights_proj")
            q, k, _ = (self.linear(f"self_attn.indexer.{name}", False) for name in names)
            scored = self._keys(None) + attended * (q + k)
            self.flops += 2 * c.indexer_n_heads * c.indexer_head_dim * scored
        return attended

    def _keys(self, most: int | None) -> float:
        return float(np.minimum(np.arange(self._seq_len) + 1, most or self._seq_len).mean())
