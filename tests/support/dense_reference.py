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
    positions, scores = sequence["positions"], None
    x, kls, routing = weights["model.embed_tokens.weight"][sequence["inputs"]], [], []
    for layer, routed in enumerate(c.routed_layers):
        prefix = f"model.layers.{layer}."
        w = {k.removeprefix(prefix).removesuffix(".weight"): v for k, v in weights.items()}
        normed = _rms(x, w["input_layernorm"], c.rms_norm_eps)
        attention = {name.removeprefix("self_attn."): value for name, value in w.items()}
        project = _grouped_query if c.model_type == "glm4_moe" else _latent
        logits, v, query_latent = project(attention, normed, positions, c)
        if "indexer.wk" in attention:
            inputs = jax.lax.stop_gradient((normed, query_latent))
            scores = _index_scores(attention, *inputs, positions, c)
        attended, kl_and_recall = _attend(attention, logits, v, scores, visible, c, sparse)
        x += attended
        kls.append(kl_and_recall)
        normed = _rms(x, w["post_attention_layernorm"], c.rms_norm_eps)
        if routed:
            out, *statistics = _experts(w, normed, segments > 0, c)
            routing.append(statistics)
        x += out if routed else _mlp(w, "mlp", normed)
    logits = _rms(x, weights["model.norm.weight"], c.rms_norm_eps) @ weights["lm_head.weight"].T
    return logits, tuple(jnp.stack(kls, 1)), *map(jnp.stack, zip(*routing, strict=True))


def _rotary(positions, c):
    cos, sin = rope.Rotary.at(positions, c)
    return cos + 1j * sin


def _rotated_dots(subscripts, q, k, rotary, interleaved=False):
    """Multiplies queries by keys, of which RoPE turns the first features as complex numbers."""
    n = rotary.shape[-1]

    def turned(x):
        real, imaginary = (x[..., :n], x[..., n : 2 * n])
        if interleaved:
            real, imaginary = x[..., : 2 * n : 2], x[..., 1 : 2 * n : 2]
        return (real + 1j * imaginary) * jnp.expand_dims(rotary, range(1, x.ndim - 1))

    rest = jnp.einsum(subscripts, q[..., 2 * n :], k[..., 2 * n :])
    return jnp.einsum(subscripts, turned(q), turned(k).conj()).real + rest


def _grouped_query(w, x, positions, c):
    q, k, v = (_linear(w, f"{name}_proj", x).reshape(len(x), -1, c.head_dim) for name in "qkv")
    k, v = (jnp.repeat(a, c.num_attention_heads // c.num_key_value_heads, 1) for a in (k, v))
    return _rotated_dots("thd,shd->hts", q, k, _rotary(positions, c)) / c.head_dim**0.5, v, x


def _latent(w, x, positions, c):
    t, heads, nope, rank = len(x), c.num_attention_heads, c.qk_nope_head_dim, c.kv_lora_rank
    query_latent = _rms(_linear(w, "q_a_proj", x), w["q_a_layernorm"], 1e-6)
    q = (query_latent @ w["q_b_proj"].T).reshape(t, heads, -1)
    compressed = _linear(w, "kv_a_proj_with_mqa", x)
    kv = _rms(compressed[:, :rank], w["kv_a_layernorm"], 1e-6) @ w["kv_b_proj"].T
    kv = kv.reshape(t, heads, -1)
    logits = jnp.einsum("thd,shd->hts", q[..., :nope], kv[..., :nope])
    rotary = _rotary(positions, c)
    logits += _rotated_dots("thd,sd->hts", q[..., nope:], compressed[:, rank:], rotary, True)
    scale = (nope + c.qk_rope_head_dim) ** -0.5 * rope.softmax_mscale(c)
    return logits * scale, kv[..., nope:], query_latent


def _attend(w, logits, v, scores, visible, c, sparse):
    order = jnp.argsort(jnp.where(visible, 0 - scores, jnp.inf), stable=True)
    best = visible & (jnp.argsort(order) < c.indexer_topk)
    visible = best if sparse else visible
    p = jax.nn.softmax(jnp.where(visible, logits, -jnp.inf))
    target = jax.lax.stop_gradient(p.mean(0))
    log_q = jnp.where(visible, jax.nn.log_softmax(jnp.where(visible, scores, -jnp.inf)), 0)
    kl = (jax.scipy.special.xlogy(target, target) - target * log_q).sum(-1)
    out = _linear(w, "o_proj", jnp.einsum("hts,shd->thd", p, v).reshape(len(v), -1))
    return out, jnp.stack([kl, (target * best).sum(-1)])


def _index_scores(w, x, query_latent, positions, c):
    heads, rotary = c.indexer_n_heads, _rotary(positions, c)
    if c.model_type == "glm4_moe":  # RoPE turns the first half of an indexer's head
        pairs = c.indexer_head_dim // 4
        inv_freq = c.rope_parameters.rope_theta ** (-np.arange(pairs) / pairs)
        rotary = jnp.exp(1j * positions[:, None] * inv_freq)
    q = (query_latent @ w["indexer.wq_b"].T).reshape(len(x), heads, -1)
    k = jax.nn.standardize(x @ w["indexer.wk"].T, epsilon=1e-6)
    k = k * w["indexer.k_norm"] + w["indexer.k_norm.bias"]
    dots = _rotated_dots("tjd,sd->tjs", q, k, rotary, c.model_type == "glm_moe_dsa")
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
