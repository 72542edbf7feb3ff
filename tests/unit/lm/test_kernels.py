import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from shoal_trainers.lm.kernels.cross_entropy import cross_entropy
from shoal_trainers.lm.kernels.select import Kernels
from shoal_trainers.lm.model.router import update_bias
from support.tiers import long


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.normal(size=shape).astype(np.float32) for shape in shapes]


def expert(matmul, matrix, rows, gates):
    return jnp.tanh(matmul(rows, matrix)) * gates[:, None]


def with_gradients(experts):
    def run(matrix, x, expert_ids, gates):
        y, vjp = jax.vjp(lambda m, x, g: experts(expert, m, x, expert_ids, g), matrix, x, gates)
        return y, *vjp(jnp.cos(x))

    return jax.jit(run)


def every_expert_on_every_token(_, matrix, x, expert_ids, gates):
    weights = jnp.einsum("tk,tke->te", gates, jax.nn.one_hot(expert_ids, len(matrix)))
    return jnp.einsum("te,teo->to", weights, jnp.tanh(jnp.einsum("ti,eoi->teo", x, matrix)))


@pytest.mark.parametrize(
    ("accelerator", "tokens", "width"),
    [
        ("cpu", 3, 5),
        ("cpu", 350, 5),
        ("tpu", 50, 24),
        long("tpu", 350, 136),
        ("gpu", 150, 192),
        long("gpu", 20, 64),  # fewer rows than a tile has
    ],
)
def test_experts_and_their_gradients_equal_the_dense_form(accelerator, tokens, width):
    matrix, x, gates = normal((4, width, width), (tokens, width), (tokens, 2))
    fast = with_gradients(Kernels(accelerator, interpret=True).experts)
    dense, random = with_gradients(every_expert_on_every_token), np.random.default_rng(tokens)
    # The fifth expert does not exist.
    routings = [np.tile(pair, (tokens, 1)) for pair in ([4, 4], [0, 4], [3, 2])]
    for _ in range(20 if accelerator == "cpu" else 2):
        probs = random.dirichlet([0.6] * 5)
        routings.append(np.array([random.choice(5, 2, False, probs) for _ in range(tokens)]))
    for expert_ids in routings:
        arguments = matrix / width**0.5, x, expert_ids.astype(np.int32), gates
        for got, wanted in zip(fast(*arguments), dense(*arguments), strict=True):
            np.testing.assert_allclose(got, wanted, atol=3e-4)


def test_no_matmul_is_of_more_than_a_tile_by_one_matrix():
    matrix, x, gates = normal((64, 24, 24), (2048, 24), (2048, 2))
    lowered = with_gradients(Kernels().experts).lower(matrix, x, gates.astype(int), gates)
    matmuls = re.findall(
        r"dot_general.*: \(tensor<(\w+)xf32>, tensor<(\w+)xf32>\)", lowered.as_text()
    )
    assert set(matmuls) == {("32x24", "24x24"), ("32x24", "32x24")}


def test_the_chunked_cross_entropy_and_its_gradients_equal_the_plain_ones():
    x, head = normal((2, 650, 8), (50, 8))
    targets, loss_mask = np.arange(1300).reshape(2, -1) % 50, x[..., 0] > -1

    def plain(x, head, targets, loss_mask):
        return optax.softmax_cross_entropy_with_integer_labels(x @ head.T, targets).sum(
            where=loss_mask
        )

    got, wanted = (
        jax.value_and_grad(lambda x, head, f=f: 0.3 * f(x, head, targets, loss_mask), (0, 1))(
            x, head
        )
        for f in (partial(cross_entropy, chunk_size=512), plain)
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
    assert update_bias(jnp.zeros(4), jnp.array(load), 0.5).tolist() == [0.5 * s for s in signs]
