"""The attention, selection and indexer-loss kernels against full matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shoal_trainers.lm.kernels.attention.flash_xla import blocked_attention
from shoal_trainers.lm.kernels.select import Kernels
from shoal_trainers.lm.kernels.sparse.attention import gathered_attention
from shoal_trainers.lm.kernels.sparse.kl_loss import blocked_divergence, gathered_divergence
from shoal_trainers.lm.kernels.sparse.topk import (
    Index,
    choose_bits,
    choose_places,
    places_by_blocks,
)
from shoal_trainers.lm.kernels.tiles import Sight
from shoal_trainers.lm.model.context import span_of
from shoal_trainers.lm.parallel.collectives import Group
from support.batches import packed

BATCH = packed([20, 3, 40], [71], seq_len=70)
SPAN, REAL = span_of(BATCH["positions"], None), BATCH["segment_ids"] > 0


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.normal(size=shape).astype(np.float32) for shape in shapes]


def visible(segments):
    return np.tril(segments[:, :, None] == segments[:, None])


def plain_attention(q, k, v, allowed):
    k, v = (jnp.repeat(array, q.shape[2] // array.shape[2], 2) for array in (k, v))
    logits = jnp.where(allowed[:, :, None], jnp.einsum("bthd,bshd->bths", q, k), -jnp.inf)
    p = jax.nn.softmax(logits)
    return jnp.einsum("bths,bshd->bthd", p, v), jax.nn.logsumexp(logits, -1), p.mean(2)


def assert_same_with_gradients(fast, plain, *arrays):
    """Only a function's first output has a gradient."""

    def run(function):
        def loss(*arrays):
            return jnp.sum(jnp.sin((outputs := function(*arrays))[0])), outputs

        return jax.jit(jax.grad(loss, range(len(arrays)), has_aux=True))(*arrays)

    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-4), run(fast), run(plain))


def as_mask(sight, length, size):
    blocks = [sight.of_block(jnp.int32(block), size) for block in range(-(-length // size))]
    return np.concatenate(blocks, -1)[..., :length]


@pytest.mark.parametrize("window", [None, 21])
def test_blocked_attention_with_shared_key_heads(window):
    allowed = visible(BATCH["segment_ids"]) & ~np.tri(70, k=-(window or 70), dtype=bool)
    sight = Sight(span_of(BATCH["positions"], window))
    assert_same_with_gradients(
        lambda *qkv: blocked_attention(*qkv, sight, 16),
        lambda *qkv: plain_attention(*qkv, allowed)[:2],
        *normal((2, 70, 4, 6), (2, 70, 2, 6), (2, 70, 2, 5)),
    )


def test_splash_attention_on_packed_documents():
    batch = packed([100, 3, 140], [257], seq_len=256)
    sight, kernels = Sight(span_of(batch["positions"], None)), Kernels("tpu", interpret=True)
    arrays = [0.3 * a for a in normal((2, 256, 2, 192), (2, 256, 1, 192), (2, 256, 1, 128))]
    assert "pallas_call" in str(
        jax.make_jaxpr(lambda *qkv: kernels.attention(*qkv, sight))(*arrays)
    )
    assert_same_with_gradients(
        lambda *qkv: kernels.attention(*qkv, sight),
        lambda *qkv: plain_attention(*qkv, visible(batch["segment_ids"]))[:2],
        *arrays,
    )


@pytest.mark.parametrize(("window", "queries"), [(None, slice(None)), (70, slice(128, None))])
def test_the_gpus_attention_on_packed_documents_and_on_a_part_of_the_row(window, queries):
    batch = packed([100, 3, 140], [257], seq_len=256)
    span = jax.tree.map(lambda ends: ends[:, queries], span_of(batch["positions"], window))
    allowed = visible(batch["segment_ids"]) & ~np.tri(256, k=-(window or 256), dtype=bool)
    q, k, v = normal((2, 256, 4, 24), (2, 256, 2, 24), (2, 256, 2, 16))
    arrays = 0.3 * q[:, queries], k, v

    def fused(*qkv):
        return Kernels("gpu", interpret=True).attention(*qkv, Sight(span))

    assert "pallas_call" in str(jax.make_jaxpr(fused)(*arrays))
    assert_same_with_gradients(
        fused, lambda *qkv: plain_attention(*qkv, allowed[:, queries])[:2], *arrays
    )


@pytest.mark.parametrize("size", [2, 16])  # with 2, a query's bits take two words
def test_both_forms_choose_the_best_keys_and_the_earliest_of_ties(size):
    # Few distinct values, and negative weights, which make -0.0 where others make 0.0.
    index = Index(*map(np.round, normal((2, 70, 2, 2), (2, 70, 2), (2, 70, 2))))
    allowed = visible(BATCH["segment_ids"])
    order = np.argsort(np.where(allowed, -index.scores(), np.inf), stable=True)
    wanted = allowed & (np.argsort(order) < 9)
    places = choose_places(index, SPAN, 9, size)
    np.testing.assert_array_equal((places[..., None] == np.arange(70)).sum(2), wanted)
    bits = choose_bits(index, SPAN, 9, size)
    np.testing.assert_array_equal(as_mask(Sight(SPAN, bits), 70, size), wanted)


@pytest.mark.parametrize("length", [7, 96, 512])
def test_the_accelerators_search_equals_searchsorted(length):
    counts, wanted = np.cumsum(normal((5, length))[0] > 1, 1), np.arange(90) + 1
    places = [np.searchsorted(row, wanted) for row in counts]
    np.testing.assert_array_equal(places_by_blocks(counts, wanted), places)


@pytest.mark.parametrize("form", ["masked", "gathered"])
def test_sparse_attention_and_the_indexers_loss(form):
    q, latents, *index = normal((2, 70, 3, 6), (2, 70, 6), (2, 70, 2, 4), (2, 70, 2), (2, 70, 4))
    chosen = choose_places(Index(*index), SPAN, 9, 16)
    sight = Sight(SPAN, choose_bits(Index(*index), SPAN, 9, 16))
    allowed = as_mask(sight, 70, 16)

    def together(mixed, log_sums, loss):
        return jnp.concatenate([mixed.ravel(), loss / 10]), log_sums

    def fast(q, latents, *index):
        if form == "gathered":
            mixed, log_sums, p = gathered_attention(q, latents, chosen, 16)
            return together(
                mixed, log_sums, gathered_divergence(Index(*index), p, chosen, REAL, 16)
            )
        k = latents[:, :, None]
        mixed, log_sums = blocked_attention(q, k, k, sight, 16)
        loss = blocked_divergence(Index(*index), (q, k, log_sums), sight, REAL, Group(), 16)
        return together(mixed, log_sums, loss)

    def plain(q, latents, *index):
        mixed, log_sums, p = plain_attention(q, latents[:, :, None], latents[:, :, None], allowed)
        p, scores = jax.lax.stop_gradient(p), jnp.where(allowed, Index(*index).scores(), -jnp.inf)
        terms = jax.scipy.special.xlogy(p, p) - p * jnp.where(
            allowed, jax.nn.log_softmax(scores), 0
        )
        return together(mixed, log_sums, terms.sum(-1).sum(-1, where=REAL))

    assert_same_with_gradients(fast, plain, q, latents, *index)
