"""Estimates the bytes that a step needs on one device beside its state, from the arrays it makes.

The sum has three parts: the activations that remat saves in every layer, the gathered embedding and
head, and the peak working set of one layer. XLA's padding, its copies and its overlapping of layers
are not counted.
"""

from shoal_trainers.lm.architecture import GqaSpec, MlaSpec
from shoal_trainers.lm.cost.device_share import FLOAT32, DeviceShare
from shoal_trainers.lm.parallel.expert.rounds import CAPACITY_FACTOR
from shoal_trainers.lm.remat import SAVED_ACTIVATIONS, CheckpointName
from shoal_trainers.lm.roles import EXPERT_ROLES


class ActivationMemory:
    def __init__(self, share: DeviceShare) -> None:
        self._model, self._objective, self._layout = share.model, share.objective, share.layout
        self._sharding, self._kernels, self._share = share.sharding, share.kernels, share
        self._policy, self._seq_len = share.spec.memory.policy, share.spec.data.seq_len
        self._trains_main, self._itemsize = share.trains_main, share.itemsize
        self._copies = 1 + share.trains_main  # an array on the backward path has a gradient too
        self._tensor, self._batch = share.layout.size("tensor"), share.layout.microbatch_size
        self._tokens, self._keys_per_query = share.tokens, share.keys_per_query
        self._gathered_keys = share.gathered_keys

    def total(self) -> tuple[int, int]:
        """Returns the bytes on the device, and those offloaded to the host."""
        on_device = on_host = 0.0
        resident, transient = self._embedding_and_head()
        working_sets, offloads = [transient], self._policy.offload_activations
        names = [
            n for n in SAVED_ACTIVATIONS[self._policy.remat] if self._trains_main or n != "matmul"
        ]
        for stack, (layers, routed, _, _, pipelined, _) in enumerate(self._share.stacks):
            saved = self._saved_by_layer(routed)
            calls = self._share.layer_calls(len(layers), pipelined)
            activations = calls * sum(saved[name] for name in names)
            on_host += activations * offloads
            on_device += activations * (not offloads) + calls * saved["small"]
            on_device += calls * self._trains_main * self._sharding.saved_bytes(stack)
            layer = self._sharding.gathered_bytes(stack) + sum(saved.values())
            kernel = max(self._attention_peak(), self._dispatch_peak(stack) if routed else 0)
            working_sets.append(self._copies * layer + kernel)
        return int(on_device + resident + max(working_sets)), int(on_host)

    def _saved_by_layer(self, routed: bool) -> dict[CheckpointName, float]:
        """Returns the bytes that one layer tags with each `checkpoint_name`."""
        model, moe = self._model, self._model.moe
        projections, attention = self._saved_by_attention()
        matmuls = projections + model.hidden_size
        matmuls += 2 * (moe.shared_intermediate_size if routed else model.intermediate_size)
        if routed and self._layout.size("experts") == 1 and self._layout.accelerator != "cpu":
            matmuls += 2 * moe.top_k * moe.intermediate_size
        routing = moe.num_experts + 3 * moe.top_k if routed else 0
        bitmask = self._seq_len / 8 * bool(self._share.topk)
        per_token: dict[CheckpointName, float] = {
            "input": model.hidden_size * self._itemsize,
            "topk": (self._gathered_keys * FLOAT32 or bitmask) * self._trains_main,
            "attention": attention * self._trains_main + self._saved_by_indexer(),
            "matmul": matmuls * self._itemsize,
            "small": FLOAT32 * (model.num_attention_heads + routing) * self._trains_main,
        }
        return {name: size * self._tokens for name, size in per_token.items()}

    def _saved_by_attention(self) -> tuple[int, float]:
        """Returns, for one token, the elements of the QKV projections and the kernel's bytes."""
        heads, itemsize = self._model.num_attention_heads, self._itemsize
        match spec := self._model.attention:
            case GqaSpec():
                projections = (heads + 2 * spec.num_kv_heads) * spec.head_dim
                return projections, heads * spec.head_dim * itemsize
            case MlaSpec():
                projections = (spec.q_lora_rank or 0) + heads * spec.qk_head_dim + spec.latent_dim
                if self._gathered_keys:
                    is_portable = self._share.why_portable_gathered()
                    width = spec.latent_dim if is_portable else spec.kv_lora_rank
                    return projections, heads * width * itemsize
                expanded = heads * (spec.qk_nope_head_dim + spec.v_head_dim) * self._keys_per_query
                return projections + expanded, heads * spec.v_head_dim * itemsize

    def _saved_by_indexer(self) -> float:
        """Returns the bytes, for one token, of the gradients that the fused KL loss saves."""
        if not ((spec := self._model.indexer) and self._objective.indexer_loss_weight):
            return 0
        head = spec.head_dim * self._itemsize
        queries = spec.num_heads * (head + FLOAT32) * (1 if self._gathered_keys else self._tensor)
        return queries + head * self._keys_per_query * self._tensor

    def _attention_peak(self) -> float:
        """Counts queries, keys and values twice: as projected, and in the kernel's layout."""
        heads, all_keys = self._model.num_attention_heads, self._batch * self._seq_len
        kv: float
        match spec := self._model.attention:
            case GqaSpec():
                q = heads * spec.head_dim * self._tokens
                kv = 2 * spec.num_kv_heads * spec.head_dim * all_keys
            case MlaSpec() if self._gathered_keys:
                q = heads * spec.latent_dim * self._tokens
                chunk = self._batch * self._kernels.gather_chunk_size * self._gathered_keys
                kv = all_keys * spec.latent_dim + chunk * (
                    spec.latent_dim + 2 * heads / self._tensor
                )
            case MlaSpec():
                q = heads * spec.qk_head_dim * self._tokens
                kv = (
                    heads
                    * (spec.qk_head_dim + spec.v_head_dim)
                    * self._tokens
                    * self._keys_per_query
                )
        masked_kl_loss = self._objective.indexer_loss_weight and not self._gathered_keys
        teacher = q * (1 + self._keys_per_query) if masked_kl_loss else 0  # a third copy of q and k
        gradients = (q * self._itemsize + kv * FLOAT32) * self._trains_main
        return (2 * (q + kv) + teacher) * self._itemsize + gradients

    def _dispatch_peak(self, stack: int) -> float:
        """Counts the permuted tokens, as sent and as received, and the experts' outputs."""
        moe, hidden, itemsize = self._model.moe, self._model.hidden_size, self._itemsize
        expert_parallel = self._layout.size("experts") > 1
        if not expert_parallel and self._layout.accelerator == "cpu":
            return 0
        rows = self._tokens * moe.top_k
        local = rows * (2 * hidden + 3 * moe.intermediate_size) * itemsize * self._copies
        if not expert_parallel:
            return local
        sent = 0.0 if self._kernels.ring_of_experts else rows * hidden
        sent *= 2 * CAPACITY_FACTOR if self._share.dispatches_by_host else 1  # for either hop
        weights = self._sharding.gathered_bytes(stack, EXPERT_ROLES) / itemsize
        gradients = (sent * itemsize + weights * FLOAT32) * self._trains_main  # summed over rounds
        return CAPACITY_FACTOR * local + 2 * sent * itemsize + gradients

    def _embedding_and_head(self) -> tuple[float, float]:
        """Returns the bytes that they hold through the whole step, and those needed for a moment.

        They are gathered whole, and nothing makes XLA reduce their gradients early.
        """
        table = self._model.vocab_size * self._model.hidden_size
        resident = table * FLOAT32 * self._trains_main
        if not self._objective.uses_head:
            return resident, table * FLOAT32
        logits = min(self._tokens, self._kernels.loss_chunk_size) * self._model.vocab_size
        gradients = self._trains_main * (1 + sum(stack.mtp for stack in self._share.stacks))
        head = table * (self._itemsize + FLOAT32 * gradients)
        return resident + head, max(table * FLOAT32, logits * (FLOAT32 + self._itemsize))
