"""QK-clip (Kimi K2, arXiv:2507.20534): shrinks the heads whose attention logits grow too large."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shoal.trainer import Metrics, Model
from shoal_trainers.lm.architecture import GqaSpec, MlaSpec, ModelConfig


class QkClip:
    def __init__(
        self, config: ModelConfig, trained_layers: Mapping[str, np.ndarray], threshold: float
    ) -> None:
        self._config, self._trained, self.threshold = config, trained_layers, threshold

    def why_idle(self) -> str | None:
        spec = self._config.attention
        if isinstance(spec, GqaSpec) and spec.qk_norm:
            return "on a model with QK-norm, which undoes it"
        return None if any(self._exponents()) else "while the query projections are frozen"

    def clipped(self, model: Model, max_logits: jax.Array) -> tuple[Model, Metrics]:
        """Scales the logits of each [layer, head] above the threshold by threshold / logit."""
        scales, changed = self.threshold / jnp.maximum(max_logits, self.threshold), {}
        for path, layers, exponents in self._exponents():
            by_row = scales[layers.start : layers.stop, :, None] ** exponents[:, None]
            array = model[path]
            by_row = by_row.reshape(*array.shape[:2], *[1] * (array.ndim - 2))
            changed[path] = (array * by_row).astype(array.dtype)
        return changed, {"qk_clip/heads": jnp.sum(scales < 1), "qk_clip/min_scale": scales.min()}

    def _exponents(self) -> Iterator[tuple[str, range, np.ndarray]]:
        """Yields each array's power of the scale, as [layer, feature of a head].

        A head's own query and key take the square root each. Where its key is shared or frozen,
        the query takes all.
        """
        query, key, (key_features, query_features, key_rows) = self._projections()
        for number, stack in enumerate(self._config.stacks):
            q, k = (f"stacks.{number}.self_attn.{name}" for name in (query, key))
            if (clips := self._trained.get(f"{q}.weight")) is None:
                continue
            halved = 0.5 * (clips & self._trained.get(f"{k}.weight", False))[:, None]
            powers: dict[str, Any] = {
                q: clips[:, None] - halved * (np.arange(query_features) < key_features),
                k: halved * (np.arange(key_rows) < key_features),
            }
            for module, power in powers.items():
                for path in (f"{module}.weight", f"{module}.bias"):
                    if path in self._trained and power.any():
                        yield path, stack.layers, power * self._trained[path][:, None]

    def _projections(self) -> tuple[str, str, tuple[int, int, int]]:
        """Returns their names, and a head's sizes: its own key, and its rows in each of them."""
        match spec := self._config.attention:
            case MlaSpec():
                own, query = spec.qk_nope_head_dim, "q_b_proj" if spec.q_lora_rank else "q_proj"
                return query, "kv_b_proj", (own, spec.qk_head_dim, own + spec.v_head_dim)
            case GqaSpec():
                is_shared = spec.num_kv_heads < self._config.num_attention_heads
                own = 0 if is_shared else spec.head_dim
                return "q_proj", "k_proj", (own, spec.head_dim, spec.head_dim)
