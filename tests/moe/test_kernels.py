import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from shoal_trainers.moe.kernels.choice import Kernels
from shoal_trainers.moe.kernels.grouped_matmul import grouped_matmul
from shoal_trainers.moe.kernels.vocabulary import cross_entropy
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


@pytest.mark.parametrize("rows", [100, 700])
def test_megablox_equals_the_dense_form(rows):
    x, weights, cotangent = normal((rows, 24), (4, 136, 24), (rows, 136))
    fast = with_gradients(Kernels("tpu", interpret=True).grouped_matmul)
    dense = with_gradients(every_row_by_every_matrix)
    for sizes in [[0, 0, 0, 0], [0, rows, 0, 0], [3, 0, rows // 2, 20]]:
        arguments = x, weights, np.array(sizes, np.int32), cotangent
        for got, wanted in zip(fast(*arguments), dense(*arguments), strict=True):
            np.testing.assert_allclose(got, wanted, atol=3e-4)


def test_the_chunked_vocabulary_loss_and_its_gradients_equal_the_plain_ones():
    x, head = normal((2, 650, 8), (50, 8))
    targets, scored = np.arange(1300).reshape(2, -1) % 50, x[..., 0] > -1

    def plain(x, head, targets, scored):
        return optax.softmax_cross_entropy_with_integer_labels(x @ head.T, targets).sum(
            where=scored
        )

    got, wanted = (
        jax.value_and_grad(lambda x, head, f=f: 0.3 * f(x, head, targets, scored), (0, 1))(x, head)
        for f in (partial(cross_entropy, size=512), plain)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-4), got, wanted)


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
