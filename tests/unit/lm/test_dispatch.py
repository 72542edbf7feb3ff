"""Each dispatch against every expert on every token, under even and skewed routing."""

from functools import partial

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

from shoal_trainers.lm.kernels.select import Kernels
from shoal_trainers.lm.parallel.collectives import Group
from shoal_trainers.lm.parallel.expert.dispatch import dispatch_and_combine
from shoal_trainers.lm.parallel.expert.rounds import ShardedExperts

AXES = ("outer", "inner")


def dispatch(method, mesh, on_host=()):
    def expert(matmul, matrix, rows, gates):
        return jnp.tanh(matmul(rows, matrix)) * gates[:, None]

    def on_each_device(matrix, *routed):
        compute = partial(Kernels().experts, expert)
        experts = ShardedExperts(compute, len(matrix), Group(AXES), Group(AXES), Group(on_host))
        return dispatch_and_combine(method, experts, matrix, *routed)

    specs = {"in_specs": jax.P(AXES), "out_specs": jax.P(AXES)}
    return jax.shard_map(on_each_device, mesh=mesh, check_vma=False, **specs)


def dense(matrix, tokens, expert_ids, gates):
    weights = jnp.einsum("tk,tke->te", gates, jax.nn.one_hot(expert_ids, len(matrix)))
    return jnp.einsum("te,teo->to", weights, jnp.tanh(jnp.einsum("ti,eoi->teo", tokens, matrix)))


def with_gradients(function):
    def run(matrix, tokens, expert_ids, gates):
        y, vjp = jax.vjp(lambda m, t, g: function(m, t, expert_ids, g), matrix, tokens, gates)
        return y, *vjp(jnp.cos(tokens))

    return jax.jit(run)


def ragged_all_to_all(rows, into, sources, sizes, targets, received_sizes, *, axis_name):
    """As JAX documents it, since XLA has none for the CPU."""
    me = jax.lax.axis_index(axis_name)
    rows, sources, sizes, targets = jax.lax.all_gather((rows, sources, sizes, targets), axis_name)
    for sender in range(len(rows)):
        offset = jnp.arange(len(into)) - targets[sender, me]
        size = jnp.where(sizes[sender, me] == received_sizes[sender], sizes[sender, me], 0)
        inside = ((offset >= 0) & (offset < size)).reshape(-1, *[1] * (into.ndim - 1))
        into = jnp.where(inside, rows[sender][sources[sender, me] + offset], into)
    return into


@pytest.mark.parametrize("method", ["padded", "ragged", "ring"])
def test_no_token_is_dropped_however_skewed_the_routing(method, monkeypatch):
    monkeypatch.setattr(jax.lax, "ragged_all_to_all", ragged_all_to_all)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:6], (3, 2)), AXES)
    fast, plain = with_gradients(dispatch(method, mesh)), with_gradients(dense)
    random, tokens, experts = np.random.default_rng(0), 6 * 13, 12
    shapes = (experts, 5, 5), (tokens, 5), (tokens, 2)
    matrix, x, gates = (random.normal(size=shape).astype(np.float32) for shape in shapes)

    # The expert past the last is padding's.
    routings = [np.tile(pair, (tokens, 1)) for pair in ([0, 1], [11, 10], [3, 8], [12, 12])]
    for evenness in (0.3, 0.3, 1, 1, 100):
        probs = random.dirichlet([evenness] * (experts + 1))
        routings.append(np.array([random.choice(13, 2, False, probs) for _ in range(tokens)]))
    for expert_ids in routings:
        arguments = matrix, x, expert_ids.astype(np.int32), gates
        for got, wanted in zip(fast(*arguments), plain(*arguments), strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-4)


@pytest.mark.long
def test_a_token_that_goes_once_to_each_host_meets_all_its_experts(monkeypatch):
    monkeypatch.setattr(jax.lax, "ragged_all_to_all", ragged_all_to_all)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:6], (2, 3)), AXES)
    fast, plain = with_gradients(dispatch("ragged", mesh, ("inner",))), with_gradients(dense)
    random, tokens = np.random.default_rng(0), 6 * 13
    shapes = (12, 5, 5), (tokens, 5), (tokens, 4)
    matrix, x, gates = (random.normal(size=shape).astype(np.float32) for shape in shapes)
    routings = [np.tile(ids, (tokens, 1)) for ids in ([0, 1, 2, 3], [11, 10, 5, 4], [12] * 4)]
    for evenness in (0.5, 1, 100):
        probs = random.dirichlet([evenness] * 13)
        routings.append(np.array([random.choice(13, 4, False, probs) for _ in range(tokens)]))
    for expert_ids in routings:
        arguments = matrix, x, expert_ids.astype(np.int32), gates
        for got, wanted in zip(fast(*arguments), plain(*arguments), strict=True):
            np.testing.assert_allclose(got, wanted, atol=2e-4)


@pytest.mark.parametrize("method", ["padded", "ragged", "ring"])
def test_buffers_follow_the_balanced_load_at_kimi_k2s_size(method):
    devices, tokens, top_k, width = 96, 4096, 8, 7168
    mesh = jax.sharding.AbstractMesh((6, 16), AXES)
    shapes = (384, width, width), (devices * tokens, width), *[(devices * tokens, top_k)] * 2
    kinds = jnp.bfloat16, jnp.bfloat16, jnp.int32, jnp.bfloat16
    traced = with_gradients(dispatch(method, mesh)).trace(*map(jax.ShapeDtypeStruct, shapes, kinds))

    def sizes(jaxpr, on_one_device=False):
        for equation in jaxpr.eqns:
            yield from (value.aval.size for value in equation.outvars if on_one_device)
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from sizes(inner, on_one_device or equation.primitive.name == "shard_map")

    balanced_load = tokens * top_k * width  # the worst case is 48 times that
    assert balanced_load <= max(sizes(traced.jaxpr)) <= 1.51 * balanced_load
