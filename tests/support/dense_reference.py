"""The model in its plainest form: full score matrices, and every expert on every token."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from shoal_trainers.lm.hf.names import tensor_names
from shoal_trainers.lm.model import rope
from shoal_trainers.lm.model.abstract import AbstractDecoder


@functools.cache
def _roles(config):
    return AbstractDecoder(config).roles


def by_hub_name(model, config):
    return {
        name: array[index]
        for path, array in model.items()
        for index, name in np.ndenumerate(tensor_names(path, _roles(config)[path], config))
    }


def losses(model, batch, config, sparse):
    """Returns each term of the objective, and the routed layers' loads."""
    sequences = {name: batch[name] for name in ("inputs", "segment_ids", "positions")}
    logits, (kl, _), balance, load = jax.vmap(
        lambda sequence: forward(model, sequence, config, sparse)
    )(sequences)
    picked = jnp.take_along_axis(jax.nn.log_softmax(logits), batch["targets"][..., None], -1)
    token_mask = batch["segment_ids"] > 0
    return {
        "lm": -jnp.mean(picked[..., 0], where=batch["loss_mask"]),
        "indexer": jnp.mean(kl.mean(1), where=token_mask),
        "balance": jnp.mean(balance.mean(1), where=token_mask.any(1)),
    }, load.sum(0)


def recall(model, batch, config):
    """Returns the mean mass of dense attention on the indexer's top-k keys."""
    sequences = {name: batch[name] for name in ("inputs", "segment_ids", "positions")}
    mass = jax.vmap(lambda sequence: forward(model, sequence, config, False)[1][1])(sequences)
    return jnp.mean(mass.mean(1), where=batch["segment_ids"] > 0)


def forward(model, sequence, c, sparse):
    weights = by_hub_name(model, c)
    segments = sequence["segment_ids"]
    visible = jnp.tril(segments[:, None] == segments[None])
    cos, sin = rope.Rotary.at(sequence["positions"], c)
    x, kls, routing = weights["model.embed_tokens.weight"][sequence["inputs"]], [], []
    for layer, routed in enumerate(c.routed_layers):
        prefix = f"model.layers.{layer}."
        w = {k.removeprefix(prefix).removesuffix(".weight"): v for k, v in weights.items()}
        normed = _rms(x, w["input_layernorm"], c.rms_norm_eps)
        attended, kl_and_recall = _attention(w, normed, visible, cos + 1j * sin, c, sparse)
        x += attended
        kls.append(kl_and_recall)
        normed = _rms(x, w["post_attention_layernorm"], c.rms_norm_eps)
        if routed:
            out, *statistics = _experts(w, normed, segments > 0, c)
            routing.append(statistics)
        x += out if routed else _mlp(w, "mlp", normed)
    logits = _rms(x, weights["model.norm.weight"], c.rms_norm_eps) @ weights["lm_head.weight"].T
    return logits, tuple(jnp.stack(kls, 1)), *map(jnp.stack, zip(*routing, strict=True))


def _attention(w, x, visible, rotary, c, sparse):
    w = {name.removeprefix("self_attn."): value for name, value in w.items()}
    t, heads, nope, rank = len(x), c.num_attention_heads, c.qk_nope_head_dim, c.kv_lora_rank
    query_latent = _rms(_linear(w, "q_a_proj", x), w["q_a_layernorm"], 1e-6)
    q = (query_latent @ w["q_b_proj"].T).reshape(t, heads, -1)
    compressed = _linear(w, "kv_a_proj_with_mqa", x)
    kv = _rms(compressed[:, :rank], w["kv_a_layernorm"], 1e-6) @ w["kv_b_proj"].T
    kv = kv.reshape(t, heads, -1)
    q_rope = (q[..., nope::2] + 1j * q[..., nope + 1 :: 2]) * rotary[:, None]
    k_rope = (compressed[:, rank::2] + 1j * compressed[:, rank + 1 :: 2]) * rotary
    logits = jnp.einsum("thd,shd->hts", q[..., :nope], kv[..., :nope])
    logits += jnp.einsum("thd,sd->hts", q_rope, k_rope.conj()).real

    scores = _index_scores(w, *jax.lax.stop_gradient((x, query_latent)), rotary, c)
    order = jnp.argsort(jnp.where(visible, 0 - scores, jnp.inf), stable=True)
    best = visible & (jnp.argsort(order) < c.indexer_topk)
    visible = best if sparse else visible
    scale = (nope + c.qk_rope_head_dim) ** -0.5 * rope.softmax_mscale(c)
    p = jax.nn.softmax(jnp.where(visible, logits * scale, -jnp.inf))
    target = jax.lax.stop_gradient(p.mean(0))
    log_q = jnp.where(visible, jax.nn.log_softmax(jnp.where(visible, scores, -jnp.inf)), 0)
    kl = (jax.scipy.special.xlogy(target, target) - target * log_q).sum(-1)
    return _linear(
        w, "o_proj", jnp.einsum("hts,shd->thd", p, kv[..., nope:]).reshape(t, -1)
    ), jnp.stack([kl, (target * best).sum(-1)])


def _index_scores(w, x, query_latent, rotary, c):
    n, heads = c.qk_rope_head_dim // 2, c.indexer_n_heads
    q = (query_latent @ w["indexer.wq_b"].T).reshape(len(x), heads, -1)
    k = jax.nn.standardize(x @ w["indexer.wk"].T, epsilon=1e-6)
    k = k * w["indexer.k_norm"] + w["indexer.k_norm.bias"]
    q_rope = (q[..., :n] + 1j * q[..., n : 2 * n]) * rotary[:, None]
    k_rope = (k[:, :n] + 1j * k[:, n : 2 * n]) * rotary
    dots = jnp.einsum("tjd,sd->tjs", q_rope, k_rope.conj()).real
    dots += jnp.einsum("tjd,sd->tjs", q[..., 2 * n :], k[:, 2 * n :])
    scores = jnp.einsum("tj,tjs->ts", x @ w["indexer.weights_proj"].T, jax.nn.relu(dots))
    return scores / (heads * c.indexer_head_dim) ** 0.5


def _experts(w, x, token_mask, c):
    scores = jax.nn.sigmoid(x @ w["mlp.gate"].T)
    groups = (scores + w["mlp.gate.e_score_correction_bias"]).reshape(len(x), c.n_group, -1)
    in_best = _rank(jnp.sort(groups)[..., -2:].sum(-1)) < c.topk_group
    selection_scores = jnp.where(in_best[..., None], groups, -jnp.inf).reshape(scores.shape)
    selected = _rank(selection_scores) < c.num_experts_per_tok
    gates = c.routed_scaling_factor * selected * scores / (selected * scores).sum(-1, keepdims=True)
    y = _mlp(w, "mlp.shared_experts", x)
    for expert in range(c.n_routed_experts):
        y += gates[:, expert, None] * _mlp(w, f"mlp.experts.{expert}", x)

    load, tokens = (selected & token_mask[:, None]).sum(0), jnp.maximum(token_mask.sum(), 1)
    share = (token_mask[:, None] * scores / scores.sum(-1, keepdims=True)).sum(0) / tokens
    return y, c.n_routed_experts / c.num_experts_per_tok * (load / tokens) @ share, load


def _linear(w, name, x):
    return x @ w[name].T + w.get(f"{name}.bias", 0)


def _rank(values):
    return jnp.argsort(jnp.argsort(-jax.lax.stop_gradient(values)))


def _mlp(w, name, x):
    hidden = jax.nn.silu(x @ w[f"{name}.gate_proj"].T) * (x @ w[f"{name}.up_proj"].T)
    return hidden @ w[f"{name}.down_proj"].T


def _rms(x, weight, eps):
    return weight * x / jnp.sqrt((x * x).mean(-1, keepdims=True) + eps)
