"""The language-model trainer: what the platform calls to build, load and export a model."""

from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, ClassVar

import jax
import numpy as np
from flax import nnx

from shoal.checkpoint.reader import StoredModel
from shoal.data import tokenizers
from shoal.data.ingest.conventions import Vocabulary
from shoal.data.mixture import Mixture
from shoal.data.packing import pack
from shoal.data.sources import end_token_of, text_files, token_source, tokenizer_files
from shoal.errors import JobError
from shoal.inference.protocol import Jit
from shoal.job.data import Data
from shoal.job.spec import Split, StageSpec
from shoal.kit.nnx_state import by_path
from shoal.parallel.layout import Layout
from shoal.parallel.validate import Division
from shoal.trainer import Batch, Model, ModelSize, Source
from shoal_trainers.lm import notices
from shoal_trainers.lm.architecture import ModelConfig
from shoal_trainers.lm.config import LmConfig
from shoal_trainers.lm.hf.adapter import export_adapter
from shoal_trainers.lm.hf.export import export
from shoal_trainers.lm.hf.pretrained import Pretrained
from shoal_trainers.lm.inference.cached_decoder import CachedDecoder
from shoal_trainers.lm.inference.scorer import LossScorer
from shoal_trainers.lm.limits import USUAL_SIZES
from shoal_trainers.lm.model.abstract import AbstractDecoder
from shoal_trainers.lm.model.decoder import Decoder
from shoal_trainers.lm.parallel import sharding
from shoal_trainers.lm.roles import EXPERT_ROLES
from shoal_trainers.lm.stage import LmStage

# A worker thus finds the decoder that its fork server has traced.
_abstract_decoder = lru_cache(1)(AbstractDecoder)


class LmTrainer:
    Config = LmConfig
    earlier_defaults: ClassVar = {
        "model.num_nextn_predict_layers": 0,
        "objective.balance_loss_weight": 0.0,
        "objective.z_loss_weight": 0.0,
    }

    def __init__(self, model: ModelConfig) -> None:
        self.config, self._decoder = model, _abstract_decoder(model)

    def init(self, key: jax.Array) -> Model:
        return by_path(nnx.state(Decoder(self.config, nnx.Rngs(key))))

    def partition(self, path: str, shape: tuple[int, ...]) -> jax.sharding.PartitionSpec:
        return sharding.partition(path, self._decoder.roles[path], len(shape), self.config)

    def divisions(self, data: Data) -> list[Division]:
        return list(sharding.divisions(self.config, data))

    def stage(self, spec: StageSpec, layout: Layout) -> LmStage:
        config = LmConfig.model_validate({"model": self.config, "objective": spec.objective})
        return LmStage(spec, layout, config, self._decoder)

    @property
    def active_parameters(self) -> int:
        """Counts the parameters that one token passes through."""
        moe, roles = self.config.moe, self._decoder.roles
        return sum(
            array.size * moe.top_k // moe.num_experts if roles[path] in EXPERT_ROLES else array.size
            for path, array in self._decoder.shapes.items()
        )

    def model_sizes(self) -> list[ModelSize]:
        config = self.config
        given: dict[str, Any] = dict(config) | {"lora.rank": config.lora and config.lora.rank}
        idle = {key for keys, _ in config.idle_keys() for key in keys}
        used = (key for key in USUAL_SIZES if given.get(key) and key not in idle)
        return [ModelSize(key, given[key], USUAL_SIZES[key]) for key in used]

    def blank_example(self, data: Data) -> Batch:
        return pack(*np.zeros((2, 1, data.seq_len + 1), np.int32))

    def source(self, data: Data, split: Split) -> Source | Mixture:
        other = self._pretrained_files.keys() & tokenizers.OTHER_KINDS
        if other and not (data.tokenizer or self._tokenizer) and text_files(data, split):
            raise JobError(
                f"model.pretrained = {self.config.pretrained!r} has a tokenizer in {min(other)}, "
                "and only tokenizer.json can be read; set data.tokenizer, or give .npy tokens"
            )
        return token_source(data, split, self.vocabulary)

    def weights_fingerprint(self) -> str | None:
        return self._pretrained.fingerprint() if self._pretrained else None

    def check_weights(self) -> list[str]:
        return self._pretrained.check(self._decoder.shapes) if self._pretrained else []

    def load(self, abstract: Model) -> Model:
        return self._pretrained.load(abstract) if self._pretrained else {}

    @property
    def context_length(self) -> int:
        return self.config.max_position_embeddings

    def idle_model_keys(self) -> list[str]:
        return list(notices.idle_model_keys(self.config))

    def scorer(self, spec: StageSpec, layout: Layout) -> LossScorer:
        return LossScorer(self.stage, spec, layout)

    def decoder(self, model: Model, layout: Layout, jit: Jit) -> CachedDecoder:
        return CachedDecoder(self.config, self._decoder, model, layout, jit)

    def companions(self, data: Data) -> dict[str, bytes]:
        name = data.tokenizer or self._tokenizer or ("bytes" if text_files(data, "train") else None)
        return tokenizer_files(name, data, self.vocabulary) if name else self._pretrained_files

    def export(self, stored: StoredModel, data: Data, folder: Path, dtype: str | None) -> None:
        end_token = data.end_token
        if (folder / tokenizers.FILES[0]).exists():
            end_token = end_token_of(str(folder.absolute()), data, self.vocabulary)
        export(self.config, self._decoder.roles, stored.arrays(), end_token, folder, dtype)

    @property
    def vocabulary(self) -> Vocabulary:
        config = self.config
        start_token = config.bos_token_id if config.is_set_by_job("bos_token_id") else None
        pad_token = None if config.pad_token_id is None else config.pad_token_id % config.vocab_size
        special = config.end_tokens, start_token, pad_token
        return Vocabulary(config.vocab_size, self._tokenizer, *special)

    def export_adapter(
        self, stored: StoredModel, folder: Path, dtype: str | None, base: str | None
    ) -> None:
        export_adapter(self.config, self._decoder.roles, stored.arrays(), folder, dtype, base)

    @cached_property
    def _pretrained(self) -> Pretrained | None:
        name = self.config.pretrained
        return Pretrained(name, self.config, self._decoder.roles) if name else None

    @cached_property
    def _pretrained_files(self) -> dict[str, bytes]:
        return tokenizers.files_in(self._pretrained.folder) if self._pretrained else {}

    @property
    def _tokenizer(self) -> str | None:
        readable = tokenizers.FILES[0] in self._pretrained_files
        return str(self._pretrained.folder) if self._pretrained and readable else None
