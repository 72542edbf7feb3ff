"""Estimates the FLOPs that a device executes in a step, and its traffic to memory.

Unlike model FLOPs, these include remat, padding, pipeline bubbles and the kernels' own ways. An
array between two of XLA's operations is written once and read once. A fused kernel's are free.
"""

import math
from collections.abc import Iterator

from shoal.trainer import Work
from shoal_trainers.lm.architecture import IndexerSpec, MlaSpec, Stack
from shoal_trainers.lm.cost.device_share import FLOAT32, DeviceShare
from shoal_trainers.lm.cost.flops import TokenFlops, mean_keys
from shoal_trainers.lm.kernels.sparse.attention import MOST_TILE_HEADS
from shoal_trainers.lm.kernels.sparse.topk import PASSES_OVER_SCORES, RADIX_PASSES
from shoal_trainers.lm.parallel.zigzag import is_balanced

_WRITE_AND_READ = 2


def microbatch_work(share: DeviceShare, counted: TokenFlops) -> Iterator[Work]:
    layout, tokens = share.layout, share.tokens
    calls = [share.layer_calls(len(stack.layers), stack.pipelined) for stack in share.stacks]
    with_bubbles = sum(calls) / share.stacks[-1].layers.stop
    remat = share.trains_main and share.spec.memory.policy.remat != "none"

    # Dispatch and the portable kernel always recompute the experts' gate and up projections.
    always = share.trains_main and (layout.size("experts") > 1 or layout.accelerator == "cpu")
    recomputed = counted.layers_forward - counted.experts_forward if remat else 0
    recomputed += 2 / 3 * counted.experts_forward * (remat or always)
    scale = tokens * with_bubbles * (1 + recomputed / counted.weights)
    activations = counted.features * share.itemsize * _WRITE_AND_READ
    yield Work("weights' matmuls", scale * counted.weights, scale * activations)

    for number, (stack, count) in enumerate(zip(share.stacks, calls, strict=True)):
        passes = 1 + 2 * share.trains_main + remat
        yield Work("weights' matmuls", 0, count * passes * share.sharding.gathered_bytes(number))
        for name, flops, traffic in _layer_work(share, stack):
            yield Work(name, count * tokens * flops, count * tokens * traffic)


def _layer_work(share: DeviceShare, stack: Stack) -> Iterator[Work]:
    """Yields one token's work in a layer, beside the matmuls with weights."""
    keys = mean_keys(share.spec.data.seq_len, stack.sliding_window)
    if not (stack.sliding_window or is_balanced(share.padded_length, share.keys_per_query)):
        keys *= 2 - 1 / share.keys_per_query  # all ranks wait for the last
    forward = 1 + (share.trains_main and share.spec.memory.policy.remat == "full")
    if share.gathered_keys:
        yield _gathered_attention(share, forward)
    else:
        yield _flash_attention(share, keys, forward)
    if indexer := share.model.indexer:
        if share.topk and stack.indexer != "shared":
            yield from _selection(share, indexer, keys)
        if share.objective.indexer_loss_weight:
            _, flops, traffic = _indexer_loss(share, indexer, keys)
            yield Work("indexer", forward * flops, forward * traffic)


def _flash_attention(share: DeviceShare, keys: float, forward: int) -> Work:
    spec, heads = share.model.attention, share.model.num_attention_heads
    qk, v, backward = spec.qk_head_dim, spec.v_head_dim, share.trains_main
    flops = 2 * heads * keys * (forward * (qk + v) + backward * (3 * qk + 2 * v))
    is_fused = not (share.topk or share.why_portable_attention())
    tiles = 0 if is_fused else 2 * forward + 4 * backward  # logits and probabilities, and theirs
    if isinstance(spec, MlaSpec):  # each rank expands all the keys
        expansion = 2 * spec.kv_lora_rank * heads * (spec.qk_nope_head_dim + v)
        flops += (share.keys_per_query - 1) * expansion * (forward + 2 * backward)
    return Work("attention", flops, tiles * heads * keys * FLOAT32 * _WRITE_AND_READ)


def _gathered_attention(share: DeviceShare, forward: int) -> Work:
    spec, heads = share.model.attention, share.model.num_attention_heads
    assert isinstance(spec, MlaSpec)
    backward, itemsize, tensor = share.trains_main, share.itemsize, share.layout.size("tensor")
    latents = share.gathered_keys * spec.latent_dim
    if share.why_portable_gathered():
        # A gather reads and writes the keys, and two matmuls read them.
        reads, gradient, logits = 4.0, FLOAT32, (2 * forward + 4 * backward) * FLOAT32
    else:
        reads, gradient = math.ceil(heads / tensor / MOST_TILE_HEADS), itemsize
        logits = forward * FLOAT32 + 2 * backward * itemsize
    # The keys' gradient is written, read, and added in place.
    per_feature = reads * itemsize * (forward + backward) + 2 * (gradient + FLOAT32) * backward
    traffic = (
        per_feature * latents * tensor + logits * heads * share.gathered_keys * _WRITE_AND_READ
    )
    return Work("attention", 2 * heads * latents * (2 * forward + 5 * backward), traffic)


def _selection(share: DeviceShare, indexer: IndexerSpec, keys: float) -> Iterator[Work]:
    queries = share.tokens // share.layout.microbatch_size
    is_fused = share.kernels.fuses_scores(share.model.dtype, queries, share.padded_length)
    head_scores = 0 if is_fused else indexer.num_heads * keys * FLOAT32 * _WRITE_AND_READ
    yield Work("indexer", 2 * indexer.num_heads * indexer.head_dim * keys, head_scores)
    if share.gathered_keys and share.kernels.fuses_topk(share.padded_length):
        yield Work("top-k", 0, (share.padded_length + RADIX_PASSES * keys) * FLOAT32)
    else:
        yield Work("top-k", 0, PASSES_OVER_SCORES * share.padded_length * FLOAT32)


def _indexer_loss(share: DeviceShare, indexer: IndexerSpec, keys: float) -> Work:
    matmul = 2 * indexer.num_heads * indexer.head_dim
    tile = indexer.num_heads * FLOAT32 * _WRITE_AND_READ
    if gathered := share.gathered_keys:
        key = 4 * indexer.head_dim * (share.itemsize + FLOAT32)
        return Work("indexer", 3 * matmul * gathered, (2 * tile + key) * gathered)
    # The scores are computed twice, and attention's logits again. All `tensor` ranks do the former.
    heads, copies = share.model.num_attention_heads, share.layout.size("tensor")
    flops = 4 * matmul * copies + 2 * heads * share.model.attention.qk_head_dim
    traffic = 3 * tile * copies + heads * FLOAT32 * _WRITE_AND_READ
    return Work("indexer", flops * keys, traffic * keys)
