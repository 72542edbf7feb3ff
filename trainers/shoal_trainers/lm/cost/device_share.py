"""The part of a micro-batch that one device works on, from which its costs are estimated."""

import math
from dataclasses import dataclass
from functools import cached_property

import jax.numpy as jnp

from shoal.job.spec import StageSpec
from shoal.parallel.layout import Layout
from shoal_trainers.lm.architecture import MlaSpec, ModelConfig, Stack
from shoal_trainers.lm.kernels.select import Kernels
from shoal_trainers.lm.objective import Objective
from shoal_trainers.lm.parallel.expert.dispatch import goes_by_host
from shoal_trainers.lm.parallel.groups import MeshGroups
from shoal_trainers.lm.parallel.sharding import WeightSharding

FLOAT32 = 4


@dataclass(frozen=True)
class DeviceShare:
    model: ModelConfig
    objective: Objective
    spec: StageSpec
    layout: Layout
    sharding: WeightSharding
    kernels: Kernels
    trains_main: bool  # false if only the indexer trains

    @property
    def stacks(self) -> list[Stack]:
        return self.model.active_stacks(with_mtp=self.objective.mtp_loss_weight > 0)

    @property
    def itemsize(self) -> int:
        return jnp.dtype(self.model.dtype).itemsize

    @property
    def keys_per_query(self) -> int:
        """A device has a shard of each sequence's queries, and all of its keys."""
        return self.layout.size("context") * self.layout.size("tensor_transpose")

    @cached_property
    def tokens(self) -> int:
        shards = self.keys_per_query * self.layout.size("tensor")
        return self.layout.microbatch_size * math.ceil(self.spec.data.seq_len / shards)

    @property
    def padded_length(self) -> int:
        shards = self.keys_per_query * self.layout.size("tensor")
        return shards * self.tokens // self.layout.microbatch_size

    @property
    def topk(self) -> int:
        """The most keys that a query attends to, or 0 if attention is dense."""
        indexer, sparse = self.model.indexer, self.objective.indexer_sparse_training
        return indexer.topk if indexer and sparse and indexer.topk < self.padded_length else 0

    @property
    def gathered_keys(self) -> int:
        """The number of keys that sparse attention gathers for a query, or 0 if it masks."""
        gathers = self.kernels.gathers_keys(self.spec.data.seq_len, self.topk)
        return self.topk if gathers and isinstance(self.model.attention, MlaSpec) else 0

    @property
    def dispatches_by_host(self) -> bool:
        on_host = self.layout.devices_along(MeshGroups.of(self.layout).expert_on_host.axes)
        hosts, top_k = self.layout.size("experts") // on_host, self.model.moe.top_k
        return not self.kernels.ring_of_experts and goes_by_host(hosts, on_host, top_k)

    def layer_calls(self, layers: int, pipelined: bool) -> float:
        """Counts how often a device runs a layer of a stack, in units of its whole micro-batch."""
        stages = self.layout.size("pipeline") if pipelined else 1
        batch = self.layout.microbatch_size
        ticks = batch * stages + stages - 1
        return math.ceil(layers / stages) * ticks / batch

    def why_portable_attention(self) -> str | None:
        """Says why dense attention cannot use the accelerator's kernel, if it cannot."""
        head_dim, keys = self.model.attention.qk_head_dim, self.padded_length
        queries = keys // self.keys_per_query
        return self.kernels.why_portable_attention(self.model.dtype, queries, keys, head_dim)

    def why_portable_gathered(self) -> str | None:
        spec, heads = self.model.attention, self.model.num_attention_heads
        assert isinstance(spec, MlaSpec)
        sizes = self.gathered_keys, spec.kv_lora_rank, spec.qk_rope_head_dim
        return self.kernels.why_portable_gathered(
            self.model.dtype, heads // self.layout.size("tensor"), *sizes
        )

    def why_portable_experts(self) -> str | None:
        sharded, model = self.layout.size, self.model

        def shards(axis: str) -> int:
            return 1 if axis in self.spec.mesh.expert_axes else sharded(axis)

        widths = [
            model.hidden_size // shards("tensor_transpose"),
            model.moe.intermediate_size // shards("tensor"),
        ]
        return self.kernels.why_portable_experts(model.dtype, widths)
