"""Checks and reads the safetensors files of a Hugging Face checkpoint."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from shoal.checkpoint import safetensors
from shoal.errors import JobError
from shoal.pretrained.repository import Repository
from shoal.trainer import Model
from shoal_trainers.lm.architecture import ModelConfig
from shoal_trainers.lm.hf import quantization
from shoal_trainers.lm.hf.names import is_stored_indexer, layer_of, mtp_copies, slots
from shoal_trainers.lm.roles import Roles

_SCALE = "_scale_inv"  # the suffix of an FP8 weight's scales, which multiply it
_REMEDY = "remove the job's model keys that change shapes, or fetch the checkpoint again"


class HubWeights:
    def __init__(
        self, repository: Repository, config: ModelConfig, roles: Roles, download: bool, layers: int
    ) -> None:
        """Without `download`, the files' headers are enough for `check`.

        `layers` counts those to load, with the MTP modules.
        """
        self._loaded_layers = layers
        self._about, self._config, self._roles = repository.about, config, roles
        self._published, self._tensors = repository.config(), repository.tensors(download)
        self._block = quantization.fp8_block_size(repository)
        # If the checkpoint's own model type implies an indexer, a missing one is an error.
        implied = bool(config.indexer) and "use_indexer" not in config.model_fields_set
        implied &= self._published.get("model_type") == config.model_type
        self.has_indexer = implied or any(map(is_stored_indexer, self._tensors))

    def check(self, needed: Model) -> Iterator[str]:
        """Raises unless every tensor is either needed or known to be unused. Yields notices."""
        self._check_layout()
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

    def _check_layout(self) -> None:
        quantization.refuse_packed(self._about, self._tensors)
        for name in self._tensors:
            if name.endswith(".experts.gate_up_proj"):
                raise JobError(
                    f"{self._about}: {name} fuses a layer's experts, as transformers 5 does with "
                    "save_original_format=False; load it with transformers, and call "
                    "save_pretrained without that argument"
                )

    def _check_tensor(self, name: str, shape: tuple[int, ...]) -> set[str]:
        """Checks one weight, and returns the names that it is read from, with any FP8 scales."""
        if (tensor := self._tensors.get(name)) is None:
            raise JobError(f"{self._about}: the tensor {name} is missing; {_REMEDY}")
        if tensor.kind not in safetensors.DTYPES:  # before the shape, which packing changes
            convert = f"convert it to one of {', '.join(safetensors.DTYPES)}"
            remedy = convert if tensor.kind == "F64" else quantization.REMEDY
            raise JobError(f"{self._about}: {name} is stored as {tensor.kind}; {remedy}")
        is_scalar = shape == () and math.prod(tensor.shape) == 1
        if tensor.shape != shape and not is_scalar:
            found = f"{name} has shape {list(tensor.shape)}, but the model needs {list(shape)}"
            raise JobError(f"{self._about}: {found}; {_REMEDY}")
        if not tensor.kind.startswith("F8") or name.endswith(_SCALE):
            return {name}
        if not self._block:  # one scale for the whole tensor
            return {name} | self._check_tensor(name + _SCALE, ())
        blocks = (-(-n // size) for n, size in zip(tensor.shape, self._block, strict=False))
        return {name} | self._check_tensor(name + _SCALE, tuple(blocks))

    def _why_unused(self, name: str) -> str:
        layer, config = layer_of(name), self._config
        if layer is not None and layer < self._loaded_layers and name in mtp_copies(layer, config):
            return "the MTP modules' copies of the embedding and the head"
        if layer is not None and layer >= self._loaded_layers:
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
