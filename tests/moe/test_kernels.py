import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shoal_trainers.moe.context import span_of
from shoal_trainers.moe.kernels import attention
from shoal_trainers.moe.kernels.grouped_matmul import grouped_matmul
from shoal_trainers.moe.router import rebalanced


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.normal(size=shape).astype(np.float32) for shape in shapes]


def with_gradients(product):
    def run(x, weights, sizes, cotangent):
        y, pull_back = jax.vjp(lambda x, weights: product(x, weights, sizes), x, weights)
        return y, *pull_back(cotangent)

    return jax.jit(run)


def every_row_by_every_matrix(x, weights, sizes):
    group = jnp.searchsorted(jnp.cumsum(sizes), jnp.arange(len(x)), side="right")
    return jnp.einsum("rg,ri,goi->ro", jax.nn.one_hot(group, len(sizes)), x, weights)


@pytest.mark.parametrize("rows", [3, 100, 700])
def test_grouped_matmul_and_its_gradients_equal_the_dense_form(rows):
    x, weights, cotangent = normal((rows, 5), (4, 7, 5), (rows, 7))
    fast, dense = with_gradients(grouped_matmul), with_gradients(every_row_by_every_matrix)
    random = np.random.default_rng(rows)
    # The fifth share is rows that belong to no group.
    uneven = [random.multinomial(rows, random.dirichlet([0.4] * 5))[:4] for _ in range(30)]
    for sizes in [[0, 0, 0, 0], [rows, 0, 0, 0], [0, 0, 0, rows], *uneven]:
        arguments = x, weights, np.array(sizes, np.int32), cotangent
        for got, wanted in zip(fast(*arguments), dense(*arguments), strict=True):
            np.testing.assert_allclose(got, wanted, atol=2e-4)


def test_grouped_matmul_never_multiplies_more_than_a_tile_by_one_matrix():
    x, weights, cotangent = normal((4096, 24), (64, 40, 24), (4096, 40))
    program = with_gradients(grouped_matmul).lower(x, weights, np.full(64, 64), cotangent).as_text()
    products = re.findall(r"dot_general.*: \(tensor<(\w+)xf32>, tensor<(\w+)xf32>\)", program)
    assert sorted(products) == [("32x24", "40x24"), ("32x40", "32x24"), ("32x40", "40x24")]


def test_ties_go_to_the_lower_position_whatever_the_sign_of_zero():
    # Each score is weight * relu(...), so negative weights make -0.0 where others make 0.0.
    keys = np.array([[[-1.0, 0], [0, -1], [-1, 0], [0, -1], [-1, -1], [-1, -1]]], np.float32)
    queries = np.broadcast_to(np.eye(2, dtype=np.float32), (1, 6, 2, 2))
    index = attention.Index(queries, np.full((1, 6, 2), -1, np.float32), keys)
    chosen = attention.choose_keys(index, span_of(np.array([[0, 1, 2, 3, 0, 1]]), None), topk=3)
    assert chosen[0].tolist() == [
        [0, -1, -1],
        [0, 1, -1],
        [0, 1, 2],
        [0, 1, 2],
        [4, -1, -1],
        [4, 5, -1],
    ]


def test_recall_is_the_dense_mass_on_the_chosen_keys():
    q, k = normal((1, 70, 2, 4), (1, 70, 2, 4))
    chosen = np.stack([np.arange(70), np.arange(70) - 1], -1)[None]  # itself and the one before
    logits = np.where(np.tri(70), np.einsum("thd,shd->hts", q[0], k[0]), -np.inf)
    mass = np.asarray(jax.nn.softmax(logits)).mean(0)
    got = attention.recall(q, k, span_of(np.arange(70)[None], None), chosen)
    np.testing.assert_allclose(got[0], mass.diagonal() + np.r_[0, mass.diagonal(-1)], rtol=1e-5)


def test_sparse_attention_needs_no_array_of_length_by_length():
    length = 4096

    def loss(q, latents, index):
        chosen = attention.choose_keys(index, span_of(jnp.arange(length)[None], None), 32)
        return sum(map(jnp.sum, attention.sparse_attention(q, latents, chosen, index)))

    shapes = (1, length, 2, 8), (1, length, 8), (1, length, 2, 8), (1, length, 2), (1, length, 8)
    q, latents, *index = normal(*shapes)
    compiled = (
        jax.jit(jax.grad(loss, (0, 1, 2))).lower(q, latents, attention.Index(*index)).compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < length * length  # a byte an entry


@pytest.mark.parametrize(
    ("load", "signs"),
    [
        ([4, 2, 0, 2], [-1, 0, 1, 0]),
        ([3, 2, 2, 2], [-1, 1, 1, 1]),
        ([2**28 + 1, 2**28, 2**28 - 1, 2**28], [-1, 0, 1, 0]),  # beyond float32's integers
    ],
)
def test_the_bias_moves_by_the_sign_of_the_shortfall(load, signs):
    assert rebalanced(jnp.zeros(4), jnp.array(load), 0.5).tolist() == [0.5 * s for s in signs]
