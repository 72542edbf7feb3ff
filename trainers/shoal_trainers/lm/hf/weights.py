"""Checks and reads the safetensors files of a Hugging Face checkpoint."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors import SafetensorError

from shoal.checkpoint import safetensors
from shoal.data.hub import local_path, read_json
from shoal.errors import JobError
from shoal.trainer import Model
from shoal_trainers.lm.architecture import ModelConfig
from shoal_trainers.lm.hf.config import KEY, fp8_block_size
from shoal_trainers.lm.hf.names import is_stored_indexer, layer_of, slots
from shoal_trainers.lm.roles import Roles

_SCALE = "_scale_inv"  # the suffix of an FP8 weight's scales, which multiply it
_REMEDY = "remove the job's model keys that change shapes, or fetch the checkpoint again"


class HubWeights:
    def __init__(self, pretrained: str, config: ModelConfig, roles: Roles) -> None:
        self._about, self._config, self._roles = f"{KEY} = {pretrained!r}", config, roles
        folder = local_path(KEY, pretrained, ["config.json", safetensors.INDEX])
        shards = self._shards(folder)
        folder = local_path(KEY, pretrained, shards)
        self._published = read_json(folder / "config.json")
        self._block = fp8_block_size(self._published)
        self._paths = [folder / shard for shard in shards]
        self._tensors = {
            n: tensor for path in self._paths for n, tensor in self._open(path).items()
        }
        # If the checkpoint's own model type implies an indexer, a missing one is an error.
        implied = bool(config.indexer) and "use_indexer" not in config.model_fields_set
        implied &= self._published.get("model_type") == config.model_type
        self.has_indexer = implied or any(map(is_stored_indexer, self._tensors))

    def fingerprint(self) -> str:
        """Hashes each file's two ends only, since a checkpoint may be a terabyte."""
        digest = hashlib.sha256()
        for path in self._paths:
            content = np.memmap(path, np.uint8, mode="r")
            digest.update(content[: 1 << 20].tobytes() + content[-(1 << 20) :].tobytes())
        return digest.hexdigest()[:20]

    def check(self, needed: Model) -> Iterator[str]:
        """Raises unless every tensor is either needed or known to be unused. Yields notices."""
        unused = {name for name, tensor in self._tensors.items() if math.prod(tensor.shape)}
        for path, array in needed.items():
            for slot in slots(path, self._roles[path], array.shape, self._config).flat:
                unused -= self._check_tensor(slot.tensor, slot.shape)
        for why, count in Counter(map(self._why_unused, sorted(unused))).items():
            yield f"{self._about}: skipping {why} ({count} tensor{'s' * (count > 1)})"

    def read(self, path: str, array: jax.ShapeDtypeStruct, index: tuple[slice, ...]) -> np.ndarray:
        places = slots(path, self._roles[path], array.shape, self._config)
        stacked: Any = (*index[: places.ndim], ...)
        result = np.empty([part.stop - part.start for part in index], array.dtype)
        for position, slot in np.ndenumerate(places[stacked]):
            result[position] = self._read_tensor(slot.tensor, slot.in_tensor(index[places.ndim :]))
        return result

    def _read_tensor(self, name: str, within: tuple[slice, ...]) -> np.ndarray:
        tensor = self._tensors[name]
        if not tensor.kind.startswith("F8"):
            return tensor.read(within)
        scales = self._tensors[name + _SCALE].read().astype(np.float32)
        if self._block:
            parts = zip(within, self._block, strict=True)
            scales = scales[np.ix_(*(np.arange(p.start, p.stop) // size for p, size in parts))]
        return tensor.read(within).astype(np.float32) * scales

    def _check_tensor(self, name: str, shape: tuple[int, ...]) -> set[str]:
        """Checks one weight, and returns the names that it is read from, with any FP8 scales."""
        if (tensor := self._tensors.get(name)) is None:
            raise JobError(f"{self._about}: the tensor {name} is missing; {_REMEDY}")
        is_scalar = shape == () and math.prod(tensor.shape) == 1
        if tensor.shape != shape and not is_scalar:
            found = f"{name} has shape {list(tensor.shape)}, but the model needs {list(shape)}"
            raise JobError(f"{self._about}: {found}; {_REMEDY}")
        if tensor.kind not in safetensors.DTYPES:
            found = f"{name} is stored as {tensor.kind}"
            raise JobError(
                f"{self._about}: {found}; convert it to one of {', '.join(safetensors.DTYPES)}"
            )
        if not tensor.kind.startswith("F8") or name.endswith(_SCALE):
            return {name}
        if not self._block:  # one scale for the whole tensor
            return {name} | self._check_tensor(name + _SCALE, ())
        blocks = (-(-n // size) for n, size in zip(tensor.shape, self._block, strict=False))
        return {name} | self._check_tensor(name + _SCALE, tuple(blocks))

    def _why_unused(self, name: str) -> str:
        layer, config = layer_of(name), self._config
        if layer is not None and layer >= config.num_hidden_layers:
            if layer >= self._published.get("num_hidden_layers", layer):
                return "the multi-token-prediction layers"
            return f"the layers past model.num_hidden_layers = {config.num_hidden_layers}"
        if name.startswith(("mtp.", "model.mtp")):
            return "the multi-token-prediction layers"
        if is_stored_indexer(name) and not config.indexer:
            return "the indexer, as model.use_indexer is false"
        if name == "lm_head.weight":
            return "lm_head, as model.tie_word_embeddings is true"
        if name.endswith("rotary_emb.inv_freq"):
            return "RoPE's stored frequencies"
        raise JobError(
            f"{self._about}: the model has no place for the tensor {name}, so the checkpoint uses "
            "a feature that is not implemented, or that config.json or the job switches off"
        )

    def _shards(self, folder: Path) -> list[str]:
        if not (folder / safetensors.INDEX).exists():
            return [safetensors.SINGLE]
        weight_map = read_json(folder / safetensors.INDEX).get("weight_map")
        if not (
            isinstance(weight_map, dict) and all(isinstance(f, str) for f in weight_map.values())
        ):
            raise JobError(f"{self._about}: {safetensors.INDEX} has no weight_map of file names")
        return sorted(set(weight_map.values()))

    def _open(self, path: Path) -> dict[str, safetensors.Tensor]:
        try:
            return safetensors.tensors_in(path)
        except (OSError, SafetensorError) as error:
            raise JobError(
                f"{self._about}: cannot read {path.name} ({error}); fetch the checkpoint again"
            ) from None
