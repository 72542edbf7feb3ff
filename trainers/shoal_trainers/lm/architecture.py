"""A model's architecture, in terms that belong to no family.

Each family subclasses `ModelConfig` with its own keys, and translates them into the specs here. The
layers, the sharding and the cost model read only this module.
"""

import itertools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import model_validator

from shoal.job.limits import LIMITED, Index, Length, Positive, Size
from shoal.job.optimizer import FloatType
from shoal.job.section import Section, problem
from shoal_trainers.lm.limits import MAX_EXPERTS_IN_MODEL, Heads, Layers, MtpModules, Offset, Span
from shoal_trainers.lm.model_blocks import IdleKeys, Lora, Rope

# A `config.json` spells the indexer's keys as on the left, and a job as on the right.
INDEXER_SPELLINGS = {
    "index_n_heads": "indexer_n_heads",
    "index_head_dim": "indexer_head_dim",
    "index_topk": "indexer_topk",
}


@dataclass(frozen=True)
class MlaSpec:
    """Multi-head latent attention."""

    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    rope_interleave: bool
    bias: bool  # on the two down-projections and the output

    @property
    def qk_head_dim(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    @property
    def latent_dim(self) -> int:
        """A compressed key is the KV latent, followed by the RoPE part that all heads share."""
        return self.kv_lora_rank + self.qk_rope_head_dim

    @property
    def rotary_dim(self) -> int:
        return self.qk_rope_head_dim


@dataclass(frozen=True)
class GqaSpec:
    """Grouped-query attention."""

    num_kv_heads: int
    head_dim: int
    rotary_dim: int  # RoPE turns this many of a head's features
    softmax_scale: float
    qkv_bias: bool
    output_bias: bool
    qk_norm: Literal["head", "projection"] | None = None  # what one RMSNorm of q or k spans
    clip_qkv: float | None = None

    @property
    def qk_head_dim(self) -> int:
        return self.head_dim

    @property
    def v_head_dim(self) -> int:
        return self.head_dim


@dataclass(frozen=True)
class IndexerSpec:
    """The lightning indexer of DeepSeek Sparse Attention."""

    num_heads: int
    head_dim: int
    topk: int
    rotary_dim: int
    rope_interleave: bool = False


@dataclass(frozen=True)
class MoeSpec:
    """A mixture-of-experts layer and its router."""

    num_experts: int
    top_k: int
    intermediate_size: int
    scoring: Literal["softmax", "sigmoid"]
    normalize_gates: bool
    gate_scale: float = 1.0
    router_bias: bool = False  # for auxiliary-loss-free load balancing
    num_groups: int = 1
    topk_groups: int = 1  # a token's experts come from this many groups
    shared_intermediate_size: int = 0  # of all shared experts together
    balance_loss_weight: float = 0.0  # in the family's own training recipe


NO_EXPERTS = MoeSpec(0, 0, 0, "softmax", normalize_gates=False)


class Multipliers(NamedTuple):
    """Constant factors, as in maximal update parametrization (muP)."""

    embedding: float = 1.0
    residual: float = 1.0  # on each attention and feed-forward output
    logits: float = 1.0


# A `source` layer passes its indexer's top-k keys on to the `shared` layers after it.
IndexerUse = Literal["own", "source", "shared"]


class Stack(NamedTuple):
    """Consecutive layers of one kind, whose weights are stored stacked as `stacks.N.*`."""

    layers: range
    routed: bool
    sliding_window: int | None  # the most keys that a query attends to
    indexer: IndexerUse | None
    pipelined: bool  # `mesh.pipeline` spreads its layers
    mtp: bool = False  # it is one multi-token prediction module, numbered after the main layers


class ModelConfig(Section):
    """The keys of the `model` block that all families have, under transformers' names."""

    renamed = INDEXER_SPELLINGS | {
        "use_sparse_indexer": "use_indexer",
        "num_mtp_layers": "num_nextn_predict_layers",
    }
    # These are the family's keys for the number of routed experts, and for the width of each.
    experts_key: ClassVar[str]
    expert_size_key: ClassVar[str] = "moe_intermediate_size"
    _inherited_keys: frozenset[str] = frozenset()

    pretrained: str | None = None
    model_type: str
    dtype: FloatType = "float32"
    param_dtype: FloatType = "float32"
    lora: Lora | None = None

    vocab_size: Length
    bos_token_id: Index | None = None
    eos_token_id: Index | None = None
    other_eos_token_ids: Annotated[tuple[Index, ...], LIMITED] = ()  # the rest of a list of them
    pad_token_id: Offset | None = None
    hidden_size: Size
    num_hidden_layers: Layers
    num_nextn_predict_layers: MtpModules = 0
    rms_norm_eps: Positive = 1e-6
    initializer_range: Positive = 0.02
    tie_word_embeddings: bool = False

    num_attention_heads: Heads
    max_position_embeddings: Span
    rope_parameters: Rope = Rope()

    intermediate_size: Size

    @property
    @abstractmethod
    def attention(self) -> MlaSpec | GqaSpec: ...

    @property
    def indexer(self) -> IndexerSpec | None:
        return None

    @property
    def moe(self) -> MoeSpec:
        return NO_EXPERTS

    @property
    def feed_forward_bias(self) -> bool:
        return False

    @property
    def multipliers(self) -> Multipliers:
        return Multipliers()

    @property
    def end_tokens(self) -> tuple[int, ...]:
        return () if self.eos_token_id is None else (self.eos_token_id, *self.other_eos_token_ids)

    @property
    def routed_layers(self) -> list[bool]:
        """Tells, for each layer, whether its feed-forward part is a mixture of experts."""
        return [self.moe.num_experts > 0] * self.num_hidden_layers

    @property
    def sliding_windows(self) -> list[int | None]:
        """Gives each layer's window, or None for one that attends to its whole document."""
        return [None] * self.num_hidden_layers

    @property
    def shared_indexer_layers(self) -> list[bool]:
        """Tells, for each layer, whether it reuses the top-k keys of the layer before it."""
        return [False] * self.num_hidden_layers

    @property
    def stacks(self) -> list[Stack]:
        """Lists the main model's stacks, and then one for each MTP module."""
        kind = any(self.routed_layers), self.sliding_windows[-1]
        use: IndexerUse | None = "own" if self.indexer else None
        first = self.num_hidden_layers
        return self.main_stacks + [
            Stack(range(layer, layer + 1), *kind, use, pipelined=False, mtp=True)
            for layer in range(first, first + self.num_nextn_predict_layers)
        ]

    def active_stacks(self, with_mtp: bool) -> list[Stack]:
        """Lists the stacks that a forward pass runs."""
        return self.stacks if with_mtp else self.main_stacks

    @property
    def main_stacks(self) -> list[Stack]:
        uses: list[IndexerUse | None] = [
            None if not self.indexer else "shared" if shared else "source" if serves else "own"
            for shared, serves in itertools.pairwise([*self.shared_indexer_layers, False])
        ]
        kinds = list(zip(self.routed_layers, self.sliding_windows, uses, strict=True))
        # The few dense layers before a model's experts would leave most of a pipeline idle.
        is_dense = not any(self.routed_layers)
        return [
            Stack(layers, *kinds[layers.start], pipelined=kinds[layers.start][0] or is_dense)
            for layers in equal_runs(kinds)
        ]

    def idle_keys(self) -> Iterator[IdleKeys]:
        """Yields the keys that have no effect on this model, whether or not they are set."""
        if all(self.routed_layers) and self.expert_size_key != "intermediate_size":
            yield IdleKeys(["intermediate_size"], "every layer has experts")
        if not self.indexer:
            yield IdleKeys([*INDEXER_SPELLINGS.values()], "model.use_indexer is false")
        for keys, reason in self.rope_parameters.idle_keys():
            yield IdleKeys([f"rope_parameters.{key}" for key in keys], reason)

    def is_set_by_job(self, key: str) -> bool:
        """Tells whether the job gave a dotted key a value, instead of a checkpoint or a default."""
        *block, name = key.split(".")
        section = getattr(self, block[0]) if block else self
        given = name in section.model_fields_set and getattr(section, name) is not None
        return given and key not in self._inherited_keys

    def model_post_init(self, inherited_keys: Any, /) -> None:
        """Takes pydantic's validation context: the keys that came from `model.pretrained`."""
        self._inherited_keys = frozenset(inherited_keys or ())

    @model_validator(mode="after")
    def _check_padding(self) -> Self:
        known = -self.vocab_size <= (self.pad_token_id or 0) < self.vocab_size
        self._require(
            "pad_token_id", known, f"should be below model.vocab_size = {self.vocab_size}"
        )
        return self

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if (experts := sum(self.routed_layers) * self.moe.num_experts) > MAX_EXPERTS_IN_MODEL:
            remedy = (
                f"with model.num_hidden_layers = {self.num_hidden_layers} that is {experts:,} "
                f"experts, and a model has at most {MAX_EXPERTS_IN_MODEL:,}; lower one"
            )
            raise problem(self.experts_key, self.moe.num_experts, remedy)
        return self

    def _require_one_for_each_layer(self, key: str) -> None:
        values, layers = getattr(self, key), self.num_hidden_layers
        remedy = f"should have model.num_hidden_layers = {layers} entries"
        self._require(key, not values or len(values) == layers, remedy)

    def _require(self, key: str, holds: bool, remedy: str) -> None:
        if not holds:
            raise problem(key, getattr(self, key), remedy)


def stack_of(path: str) -> int | None:
    """Returns the N of a parameter at `stacks.N.*`, and None for one outside the layers."""
    return int(path.split(".")[1]) if path.startswith("stacks.") else None


def equal_runs(values: Sequence[object]) -> list[range]:
    """Returns the index range of each run of consecutive equal values."""
    lengths = [len(list(run)) for _, run in itertools.groupby(values)]
    return [range(*ends) for ends in itertools.pairwise(itertools.accumulate(lengths, initial=0))]
