"""The bytes that a step needs on one device beside its state, counted from the arrays it makes.

Every layer keeps something for the backward pass. On top of that come the whole embedding and head,
and the most that one layer needs while it works. The compiler's padding, its copies and its
overlapping of layers are not counted.
"""

import math

import jax.numpy as jnp

from shoal.job.spec import StageSpec
from shoal.parallel.layout import Layout
from shoal_trainers.lm.config import DeepseekConfig, MoeConfig, Qwen3Config
from shoal_trainers.lm.kernels.select import Kernels
from shoal_trainers.lm.parallel.expert.rounds import SLACK
from shoal_trainers.lm.parallel.sharding import Placement
from shoal_trainers.lm.remat import ACTIVATIONS, Kind

FLOAT = 4


class Footprint:
    def __init__(
        self,
        config: MoeConfig,
        spec: StageSpec,
        layout: Layout,
        placement: Placement,
        kernels: Kernels,
        trains_main: bool,
    ) -> None:
        self._model, self._objective, self._savings = (
            config.model,
            config.objective,
            spec.memory.policy,
        )
        self._layout, self._placement, self._kernels = layout, placement, kernels
        self._trains_main, self._length = trains_main, spec.data.seq_len
        self._passes = 1 + trains_main  # an array that is trained through has a gradient beside it
        self._item, self._tensor = jnp.dtype(config.model.dtype).itemsize, layout.size("tensor")
        sharing = layout.size("context") * layout.size("tensor_transpose") * self._tensor
        self._rows = layout.microbatch_size
        self._tokens = self._rows * math.ceil(self._length / sharing)

    def total(self) -> tuple[int, int]:
        """On the device, and on the host."""
        on_device = on_host = 0.0
        lasting, passing = self._ends()
        working = [passing]
        for number, (layers, routed) in enumerate(self._model.stacks):
            kept, prefix = self._kept(routed), f"stacks.{number}."
            count = self._passes_through(len(layers), routed)
            kinds = ACTIVATIONS[self._savings.remat]
            frozen = () if self._trains_main else ("product",)
            activations = count * sum(kept[kind] for kind in kinds if kind not in frozen)
            offloads = self._savings.offload_activations
            on_host += activations * offloads
            on_device += activations * (not offloads) + count * kept["small"]
            on_device += count * self._trains_main * self._placement.kept_bytes(prefix)
            own = self._placement.gathered_bytes(prefix) + sum(kept.values())
            inner = max(self._attention(), self._dispatch(prefix) if routed else 0)
            working.append(self._passes * own + inner)
        return int(on_device + lasting + max(working)), int(on_host)

    def _passes_through(self, layers: int, routed: bool) -> float:
        """How often a device takes as many tokens as it has through one of these layers."""
        stages = self._layout.size("pipeline") if routed else 1
        ticks = self._rows * stages + stages - 1
        return math.ceil(layers / stages) * ticks / self._rows

    def _kept(self, routed: bool) -> dict[Kind, float]:
        c, item, heads = self._model, self._item, self._model.num_attention_heads
        loss_gradient = 0.0
        attention: float
        if isinstance(c, DeepseekConfig):
            key, latent = (
                c.qk_nope_head_dim + c.qk_rope_head_dim,
                c.kv_lora_rank + c.qk_rope_head_dim,
            )
            products = (c.q_lora_rank or 0) + heads * key + latent + c.hidden_size
            if self._gathers:
                attention = heads * latent * item + c.indexer_topk * FLOAT * self._tensor
            else:
                products += heads * (c.qk_nope_head_dim + c.v_head_dim) * self._keys_per_query
                bits = self._length / 8 * self._objective.indexer_sparse_training
                attention = heads * c.v_head_dim * item + bits
            if self._objective.indexer_loss_weight:
                copies = 1 if self._gathers else self._tensor
                loss_gradient = c.indexer_n_heads * (c.indexer_head_dim * item + FLOAT) * copies
                loss_gradient += c.indexer_head_dim * item * self._keys_per_query * self._tensor
            shared = c.n_shared_experts * c.moe_intermediate_size
        else:
            assert isinstance(c, Qwen3Config)
            products = (heads + 2 * c.num_key_value_heads) * c.rope_dim + c.hidden_size
            attention, shared = heads * c.rope_dim * item, 0
        products += 2 * (shared if routed else c.intermediate_size)
        if routed and self._layout.size("experts") == 1 and self._layout.accelerator != "cpu":
            products += 2 * c.num_experts_per_tok * c.moe_intermediate_size
        small = FLOAT * (heads + routed * (c.experts + 3 * c.num_experts_per_tok))
        per_token: dict[Kind, float] = {
            "input": c.hidden_size * item,
            "attention": attention * self._trains_main + loss_gradient,
            "product": products * item,
            "small": small * self._trains_main,
        }
        return {kind: size * self._tokens for kind, size in per_token.items()}

    def _attention(self) -> float:
        """Queries, keys and values, as they are made and again in the kernel's order."""
        c, heads = self._model, self._model.num_attention_heads
        if isinstance(c, DeepseekConfig) and self._gathers:
            latent, chunk = c.kv_lora_rank + c.qk_rope_head_dim, self._kernels.gathered_queries
            chosen = self._rows * chunk * c.indexer_topk * (latent + 2 * heads / self._tensor)
            queries, keys = (
                heads * latent * self._tokens,
                self._rows * self._length * latent + chosen,
            )
        elif isinstance(c, DeepseekConfig):
            key = c.qk_nope_head_dim + c.qk_rope_head_dim
            queries = heads * key * self._tokens
            keys = heads * (key + c.v_head_dim) * self._tokens * self._keys_per_query
        else:
            assert isinstance(c, Qwen3Config)
            queries = heads * c.rope_dim * self._tokens
            keys = 2 * c.num_key_value_heads * c.rope_dim * self._rows * self._length
        teaches = self._objective.indexer_loss_weight and not self._gathers
        for_indexer = queries * (1 + self._keys_per_query) if teaches else 0  # a third copy
        gradients = (queries * self._item + keys * FLOAT) * self._trains_main
        return (2 * (queries + keys) + for_indexer) * self._item + gradients

    def _dispatch(self, prefix: str) -> float:
        """Rows in their experts' order, sent and received, with the experts' outputs."""
        c, spread = self._model, self._layout.size("experts") > 1
        if not spread and self._layout.accelerator == "cpu":
            return 0
        rows = self._tokens * c.num_experts_per_tok
        local = rows * (2 * c.hidden_size + 3 * c.moe_intermediate_size) * self._item * self._passes
        if not spread:
            return local
        sent = 0 if self._kernels.ring_of_experts else rows * c.hidden_size
        weights = self._placement.gathered_bytes(f"{prefix}mlp.experts.") / self._item
        sums = (sent * self._item + weights * FLOAT) * self._trains_main  # of the rounds' gradients
        return SLACK * local + 2 * sent * self._item + sums

    def _ends(self) -> tuple[float, float]:
        """What the embedding and the head hold throughout, and what they need for a moment.

        They are gathered whole, and nothing makes the compiler reduce their gradients early.
        """
        table = self._model.vocab_size * self._model.hidden_size
        lasting = table * FLOAT * self._trains_main
        if not self._objective.lm_loss_weight:
            return lasting, table * FLOAT
        logits = min(self._tokens, self._kernels.scored_tokens) * self._model.vocab_size
        head = table * (self._item + FLOAT * self._trains_main)
        return lasting + head, max(table * FLOAT, logits * (FLOAT + self._item))

    @property
    def _gathers(self) -> bool:
        if isinstance(self._model, DeepseekConfig) and self._objective.indexer_sparse_training:
            return self._kernels.gathers(self._length, self._model.indexer_topk)
        return False

    @property
    def _keys_per_query(self) -> int:
        """A device has a part of a row's queries, and all of its keys."""
        return self._layout.size("context") * self._layout.size("tensor_transpose")
