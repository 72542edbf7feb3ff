"""The FLOP count ahead_weightst XLA's, for a model in which every layer and query is written out.

XLA counts a loop's body once, and a masked matmul in full.
"""

import math

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters.partial_eval import dce_jaxpr

from support.dense_reference import by_hub_name
from support.in_process import programs_of
from support.jobs import DENSE, WARMUP, moe_job
from support.tiers import long

LENGTH, TOP_K = 12, 4
# Wide enough for matmuls to dominate, and with heads so large that attention still counts.
WIDE = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 64}
DEEPSEEK = WIDE | {
    "first_k_dense_replace": 1,
    "num_hidden_layers": 3,
    "q_lora_rank": 8,
    "kv_lora_rank": 8,
    "qk_nope_head_dim": 512,
    "v_head_dim": 64,
    "indexer_n_heads": 4,
    "indexer_head_dim": 256,
    "indexer_topk": TOP_K,
}


def matmuls_only(weights, c, objective):
    """Has the model's matmuls and gradient paths, and as little else as can be."""
    x, kl_loss = weights["model.embed_tokens.weight"][:LENGTH], 0
    for layer, routed in enumerate(c.routed_layers):

        def linear(name, x, layer=layer):
            return x @ weights[f"model.layers.{layer}.{name}.weight"].T

        def mlp(name, x):
            hidden = linear(f"{name}.gate_proj", x) * linear(f"{name}.up_proj", x)
            return linear(f"{name}.down_proj", hidden)

        latent = linear("self_attn.q_a_proj", x)
        q = linear("self_attn.q_b_proj", latent).reshape(LENGTH, c.num_attention_heads, -1)
        compressed = linear("self_attn.kv_a_proj_with_mqa", x)
        kv = linear("self_attn.kv_b_proj", compressed[:, : c.kv_lora_rank]).reshape(
            *q.shape[:2], -1
        )
        k, v = kv[..., : q.shape[-1]], kv[..., -c.v_head_dim :]
        detached, detached_latent = jax.lax.stop_gradient((x, latent))
        index_queries = linear("self_attn.indexer.wq_b", detached_latent).reshape(
            LENGTH, c.indexer_n_heads, -1
        )
        keys, head_weights = (
            linear(f"self_attn.indexer.{n}", detached) for n in ("wk", "weights_proj")
        )
        heads = []
        for t in range(LENGTH):
            first = max(0, t + 1 - TOP_K) if objective["indexer_sparse_training"] else 0
            p = jnp.einsum("hd,shd->hs", q[t], k[first : t + 1])
            heads.append(jnp.einsum("hs,shd->hd", p, v[first : t + 1]).ravel())
            if objective["indexer_loss_weight"]:
                scores = head_weights[t] @ (index_queries[t] @ keys[first : t + 1].T)
                unselected = jax.lax.stop_gradient(index_queries[t] @ keys[:first].T)
                kl_loss += jnp.sum(scores * jax.lax.stop_gradient(p)) + unselected.sum()
        x += linear("self_attn.o_proj", jnp.stack(heads))
        if routed:
            chosen = [mlp(f"mlp.experts.{n}", x) for n in range(c.num_experts_per_tok)]
            x += sum(chosen) * linear("mlp.gate", x)[:, :1] + mlp("mlp.shared_experts", x)
        else:
            x += mlp("mlp", x)
    logits = x @ weights["lm_head.weight"].T
    return kl_loss + (jnp.sum(logits**2) if objective["lm_loss_weight"] else 0)


def matmul_flops(jaxpr):
    flops = 0
    for equation in jaxpr.eqns:
        flops += sum(map(matmul_flops, jax.extend.core.jaxprs_in_params(equation.params)))
        if equation.primitive.name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
            flops += 2 * depth * equation.outvars[0].aval.size
    return flops


@pytest.mark.parametrize(
    "stage",
    [
        {},
        WARMUP,
        long({"objective": DENSE}),
        long({"trainable_parameters_mask": [r"layers\.1\.mlp", r"2\.self"]}),
    ],
    ids=["sparse", "warm-up", "dense", "partly frozen"],
)
def test_the_count_is_xlas_for_an_unrolled_model(tmp_path, stage):
    job = moe_job(tmp_path, model=DEEPSEEK, data={"seq_len": LENGTH, "batch_size": 1}, **stage)
    [programs] = programs_of(job)
    config = programs.stage.config
    zeros = {path: np.zeros(array.shape, "f") for path, array in programs.model.items()}
    weights = by_hub_name(zeros, config)
    trains = by_hub_name({part.path: part.chosen for part in programs.stage.trained}, config)
    trained = {name: weights.pop(name) for name in trains if trains[name]}

    def loss(trained, frozen):
        return matmuls_only(trained | frozen, config, programs.spec.objective)

    traced = jax.jit(jax.value_and_grad(loss)).trace(trained, weights)
    ours, xlas = programs.stage.flops_per_step, traced.lower().cost_analysis()["flops"]
    assert ours <= xlas <= 1.05 * ours  # XLA counts elementwise work too
    needed, _ = dce_jaxpr(traced.jaxpr.jaxpr, [True] * len(traced.jaxpr.out_avals))
    assert ours == pytest.approx(matmul_flops(needed), rel=1e-3)
