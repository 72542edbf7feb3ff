"""Decoding from the KV cache gives the logits of the training forward pass, which has no cache."""

from functools import partial

import jax
import numpy as np
import pytest

import shoal
from shoal.compilation.abstract_stage import shardings
from shoal.compilation.cached import cached_jit
from shoal.data.packing import pack
from shoal_trainers.lm.inference import cached_decoder
from support.in_process import call, programs_of, random_model
from support.jobs import TINY_LLAMA, TINY_MODEL, TINY_QWEN
from support.tiers import long

LENGTH = 40
INDEXER = {"use_indexer": True, "indexer_n_heads": 8, "indexer_head_dim": 8, "indexer_topk": 6}
WINDOW = {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 9}
LORA = {"lora": {"rank": 2, "alpha": 1, "targets": "all-linear"}}
MODELS = {
    "gqa": TINY_LLAMA | {"tie_word_embeddings": True},
    "sparse-gqa": TINY_LLAMA | INDEXER,
    "sparse-mla": TINY_MODEL,
    "window-in-one-layer": TINY_LLAMA | WINDOW | {"max_window_layers": 1},
    "sparse-within-a-window": TINY_LLAMA | WINDOW | INDEXER | {"max_window_layers": 0},
    "mla": {k: v for k, v in TINY_MODEL.items() if "indexer" not in k} | {"use_indexer": False},
    "shared-topk": TINY_MODEL | {"model_type": "glm_moe_dsa", "indexer_types": ["full", "shared"]},
    "granite": TINY_LLAMA
    | {"model_type": "granitemoe", "num_local_experts": 4, "num_experts_per_tok": 2}
    | {"residual_multiplier": 0.5, "embedding_multiplier": 3, "logits_scaling": 2},
    "gqa-experts-lora": TINY_QWEN | LORA,
    "mla-lora": TINY_MODEL | LORA,
}
QUICK = ("sparse-mla",)


def both_passes(tmp_path, model, wrap=lambda jit: jit):
    """Returns random tokens, their uncached logits, and a cached decoder of the same weights."""
    data = {"train": "sample:random-tokens", "seq_len": LENGTH, "batch_size": 1}
    stages = [{"name": "only", "steps": 1, "optimizer": {"lr": 0}}]
    job = shoal.Job(name="tiny", run_dir=tmp_path, model=model, data=data, stages=stages)
    (programs,) = programs_of(job)
    weights, tokens = (
        random_model(programs),
        np.random.default_rng(0).integers(257, size=LENGTH + 1),
    )
    batch = pack(tokens[None].astype(np.int32), np.ones((1, LENGTH + 1), np.int32))
    forward = partial(programs.stage.forward, outputs={"logits"})
    uncached = call(programs, forward, weights, batch)["logits"][0, 0]
    weights = jax.device_put(weights, shardings(programs.model))
    jit = wrap(partial(cached_jit, programs.mesh, {}))
    return tokens, uncached, programs.abstract.trainer.decoder(weights, programs.layout, jit)


def fed(decoder, tokens, prompt_length):
    decoding = decoder.begin(LENGTH)
    pieces = [tokens[:prompt_length], *tokens[prompt_length:LENGTH, None]]
    return np.stack([decoding.feed(piece) for piece in pieces])


@pytest.mark.parametrize("name", [name if name in QUICK else long(name) for name in MODELS])
def test_cached_logits_equal_uncached_ones(tmp_path, monkeypatch, name):
    """The prompt is a whole chunk and a padded one, and then the cache has to grow."""
    monkeypatch.setattr(cached_decoder, "_MIN_CAPACITY", 32)
    monkeypatch.setattr(cached_decoder, "_CHUNK_SIZES", (1, 16))
    tokens, uncached, decoder = both_passes(tmp_path, MODELS[name])
    np.testing.assert_allclose(fed(decoder, tokens, 19), uncached[18:], atol=1e-4)


@pytest.mark.long
def test_bfloat16_agrees_to_its_rounding(tmp_path):
    """The median leaves out the tokens for which rounding picks another expert or key."""
    tokens, uncached, decoder = both_passes(tmp_path, TINY_MODEL | {"dtype": "bfloat16"})
    assert np.median(abs(fed(decoder, tokens, 19) - uncached[18:])) < 0.05 * uncached.std()


@pytest.mark.long
def test_a_token_copies_neither_the_cache_nor_the_experts_that_it_did_not_choose(tmp_path):
    compiled = []

    def recording(jit):
        def wrapped(name, function, donated=()):
            def run(*arguments):
                if name == "layer" and not compiled:
                    lowered = jax.jit(function, donate_argnums=donated).lower(*arguments)
                    compiled.append(lowered.compile().memory_analysis())
                return jit(name, function, donated)(*arguments)

            return run

        return wrapped

    sizes = {"num_hidden_layers": 1, "head_dim": 128, "num_attention_heads": 2}
    experts = {"model_type": "mixtral", "num_local_experts": 64, "intermediate_size": 256}
    *_, decoder = both_passes(tmp_path, TINY_LLAMA | sizes | experts, recording)
    decoder.begin(1).feed([0])
    keys = 4 * 2 * cached_decoder._MIN_CAPACITY * 128  # bytes; all experts have twelve times more
    assert compiled[0].alias_size_in_bytes == 2 * keys
    assert compiled[0].temp_size_in_bytes < keys
