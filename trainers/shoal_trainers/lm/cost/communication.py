"""Estimates what a device sends in one micro-batch, if the experts' load is even."""

from collections.abc import Collection, Iterator

from shoal.trainer import Collective
from shoal_trainers.lm.architecture import MlaSpec, Stack, stack_of
from shoal_trainers.lm.cost.device_share import FLOAT32, DeviceShare
from shoal_trainers.lm.parallel.groups import MeshGroups


def microbatch_collectives(share: DeviceShare, trained: Collection[str]) -> Iterator[Collective]:
    for path in share.sharding.at_rest:
        if (stack_of(path) or 0) < len(share.stacks):
            yield from _of_weight(share, path, path in trained)
    for stack in share.stacks:
        calls = share.layer_calls(len(stack.layers), stack.pipelined)
        for collective in _of_layer(share, stack):
            yield collective._replace(bytes=calls * share.tokens * collective.bytes)
    if (stages := MeshGroups.of(share.layout).pipeline).axes:  # in, along, out, and all back
        size = share.tokens * share.layout.size("pipeline") * share.model.hidden_size
        yield Collective("pipeline", 6 * size * share.itemsize, stages.axes)


def _of_weight(share: DeviceShare, path: str, trains: bool) -> Iterator[Collective]:
    layout, use = share.layout, share.sharding.use_of(path)
    layers = gathers = 1.0
    if (number := stack_of(path)) is not None:
        stack = share.model.stacks[number]
        stages = layout.size("pipeline") if stack.pipelined else 1
        layers = len(stack.layers) / stages
        gathers = share.layer_calls(len(stack.layers), stack.pipelined)
        gathers *= layout.microbatch_size if stages > 1 else 1  # one for each sequence
        again = gathers * share.trains_main * use.elements * use.itemsize
        yield Collective("weights", again, use.regathered_over)
    yield Collective("weights", gathers * use.elements * use.itemsize, use.gathered_over)
    if trains:
        itemsize = use.itemsize if share.spec.optimizer.reduce_dtype == "bfloat16" else FLOAT32
        yield Collective("gradients", gathers * use.elements * itemsize, use.gathered_over)
        shard = use.elements / layout.devices_along(use.gathered_over)
        once_a_step = 2 * layers * shard * itemsize / layout.microbatches
        yield Collective("gradients", once_a_step, use.replicated_over)


def _of_layer(share: DeviceShare, stack: Stack) -> Iterator[Collective]:
    """The sizes are for one of the device's tokens."""
    model, groups, along = share.model, MeshGroups.of(share.layout), share.layout.devices_along
    hidden, backward = model.hidden_size * share.itemsize, share.trains_main
    passes = 1 + 2 * backward  # the backward pass gathers again, and scatters the gradient

    spec = model.attention
    keys = spec.latent_dim if isinstance(spec, MlaSpec) else 2 * spec.num_kv_heads * spec.head_dim
    keys += model.indexer.head_dim if model.indexer else 0
    sequence = groups.sequence.axes
    yield Collective("keys", passes * keys * share.itemsize * along(sequence), sequence)

    # Attention and the feed-forward layer each gather their input and scatter their output.
    tensor, transpose = groups.tensor.axes, groups.tensor_transpose.axes
    yield Collective("activations", 2 * (passes + 1 + backward) * hidden * along(tensor), tensor)
    yield Collective("activations", 2 * passes * hidden, transpose, all_to_all=True)
    width = model.moe.top_k * model.moe.intermediate_size if stack.routed else None
    sums = 4 * passes * (width or model.intermediate_size) * share.itemsize * along(transpose)
    yield Collective("activations", sums, transpose)

    if stack.routed:
        experts, copies = groups.expert.axes, along(groups.tensor.without(groups.expert).axes)
        size = (2 + 3 * backward) * hidden * copies
        if share.kernels.ring_of_experts:
            yield Collective("dispatch", size * along(experts), experts)
        elif share.dispatches_by_host:
            on_host, hosts = groups.expert_on_host, groups.expert.without(groups.expert_on_host)
            yield Collective("dispatch", size * along(hosts.axes), hosts.axes)
            yield Collective("dispatch", size * model.moe.top_k, on_host.axes, all_to_all=True)
        else:
            yield Collective("dispatch", size * model.moe.top_k, experts, all_to_all=True)
