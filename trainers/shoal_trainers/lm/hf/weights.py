"""The weights of a checkpoint in Hugging Face format."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError

from shoal.checkpoint import safetensors
from shoal.data.hub import local_path, read_json
from shoal.errors import JobError
from shoal.trainer import Model
from shoal_trainers.lm.config import ModelConfig
from shoal_trainers.lm.hf.config import KEY, block_size
from shoal_trainers.lm.hf.names import layer_of, tensor_names

_SCALE = "_scale_inv"  # the suffix of an FP8 weight's scales, which multiply it
_REMEDY = "remove the job's model keys that change shapes, or fetch the checkpoint again"


class HubWeights:
    def __init__(self, pretrained: str, config: ModelConfig) -> None:
        self._about, self._config = f"{KEY} = {pretrained!r}", config
        folder = local_path(KEY, pretrained, ["config.json", safetensors.INDEX])
        shards = self._shards(folder)
        folder = local_path(KEY, pretrained, shards)
        self._published = read_json(folder / "config.json")
        self._block = block_size(self._published)
        self._paths = [folder / shard for shard in shards]
        self._tensors = {
            n: tensor for path in self._paths for n, tensor in self._open(path).items()
        }
        # A V3.2 checkpoint without an indexer is incomplete, unless the job asks for one.
        promised = self._published.get("model_type") == "deepseek_v32"
        promised &= "use_indexer" not in config.model_fields_set
        self.has_indexer = promised or any(".indexer." in name for name in self._tensors)

    def fingerprint(self) -> str:
        """From each file's two ends, since reading a terabyte at every launch would not do."""
        digest = hashlib.sha256()
        for path in self._paths:
            content = np.memmap(path, np.uint8, mode="r")
            digest.update(content[: 1 << 20].tobytes() + content[-(1 << 20) :].tobytes())
        return digest.hexdigest()[:20]

    def check(self, wanted: Model) -> Iterator[str]:
        """Raises unless every tensor is either wanted or known to be spare. Yields notices."""
        spare = {name for name, tensor in self._tensors.items() if math.prod(tensor.shape)}
        for path, array in wanted.items():
            names = tensor_names(path, self._config)
            for name in names.flat:
                spare -= self._check_tensor(name, array.shape[names.ndim :])
        for why, count in Counter(map(self._why_spare, sorted(spare))).items():
            yield f"{self._about}: skipping {why} ({count} tensor{'s' * (count > 1)})"

    def read(self, path: str, index: tuple[slice, ...], dtype: np.dtype) -> np.ndarray:
        names = tensor_names(path, self._config)
        stacked: Any = (*index[: names.ndim], ...)
        result = np.empty([part.stop - part.start for part in index], dtype)
        for place, name in np.ndenumerate(names[stacked]):
            result[place] = self._read_tensor(name, index[names.ndim :])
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
        """Returns the tensors that it is made from."""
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

    def _why_spare(self, name: str) -> str:
        layer, config = layer_of(name), self._config
        if layer is not None and layer >= config.num_hidden_layers:
            if layer >= self._published.get("num_hidden_layers", layer):
                return "the multi-token-prediction layers"
            return f"the layers past model.num_hidden_layers = {config.num_hidden_layers}"
        if name.startswith(("mtp.", "model.mtp")):
            return "the multi-token-prediction layers"
        if ".indexer." in name and not config.has_indexer:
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
        places = read_json(folder / safetensors.INDEX).get("weight_map")
        if not (isinstance(places, dict) and all(isinstance(f, str) for f in places.values())):
            raise JobError(f"{self._about}: {safetensors.INDEX} has no weight_map of file names")
        return sorted(set(places.values()))

    def _open(self, path: Path) -> dict[str, safetensors.Tensor]:
        try:
            return safetensors.tensors_in(path)
        except (OSError, SafetensorError) as error:
            raise JobError(
                f"{self._about}: cannot read {path.name} ({error}); fetch the checkpoint again"
            ) from None
