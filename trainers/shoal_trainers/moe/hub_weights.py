"""Hugging Face's tensor names, and loading a checkpoint's safetensors shard by shard."""

import hashlib
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors import SafetensorError, safe_open

from shoal.data.hub import local_path, read_json
from shoal.errors import JobError
from shoal.trainer import Model
from shoal_trainers.moe.config import ModelConfig
from shoal_trainers.moe.decoder import stacked_layers

_INDEX = "model.safetensors.index.json"
_READABLE = ("F32", "BF16", "F16")


def tensor_names(path: str, config: ModelConfig) -> np.ndarray:
    """The names of the tensors that one of the model's arrays stacks, along its leading axes."""
    if not path.startswith("stacks."):
        return np.array(path if path.startswith("lm_head.") else f"model.{path}", object)
    _, stack, rest = path.split(".", 2)
    within_layer: Any = rest
    if ".experts." in rest:
        experts = range(config.n_routed_experts)
        within_layer = [rest.replace(".experts.", f".experts.{expert}.") for expert in experts]
    layers = [f"model.layers.{layer}." for layer in stacked_layers(config)[int(stack)]]
    return np.add.outer(np.array(layers, object), np.array(within_layer, object))


class HubWeights:
    def __init__(self, pretrained: str, config: ModelConfig) -> None:
        self._about = f"model.pretrained = {pretrained!r}"
        self._config = config
        folder = local_path("model.pretrained", pretrained, ["*.safetensors", _INDEX])
        shards = ["model.safetensors"]
        if (folder / _INDEX).exists():
            shards = sorted(set(read_json(folder / _INDEX).get("weight_map", {}).values()))
        self._paths = [folder / shard for shard in shards]
        self._files = {name: file for file in map(self._open, self._paths) for name in file.keys()}  # noqa: SIM118

    def fingerprint(self) -> str:
        """From each file's two ends, since reading a terabyte at every launch would not do."""
        digest = hashlib.sha256()
        for path in self._paths:
            content = np.memmap(path, np.uint8, mode="r")
            digest.update(content[: 1 << 20].tobytes() + content[-(1 << 20) :].tobytes())
        return digest.hexdigest()[:20]

    def check(self, abstract: Model) -> Model:
        """The part of `abstract` to load: all of it, but for an indexer the checkpoint lacks."""
        if not any(".indexer." in name for name in self._files):
            abstract = {path: array for path, array in abstract.items() if ".indexer." not in path}
        for path, array in abstract.items():
            names = tensor_names(path, self._config)
            for name in names.flat:
                self._check_tensor(name, list(array.shape[names.ndim :]))
        return abstract

    def load(self, abstract: Model) -> Model:
        return {
            path: jax.make_array_from_callback(
                array.shape, array.sharding, partial(self._read, path, array)
            )
            for path, array in self.check(abstract).items()
        }

    def _read(self, path: str, array: jax.ShapeDtypeStruct, index: Any) -> np.ndarray:
        names = tensor_names(path, self._config)
        held, within = names[(*index[: names.ndim], ...)], index[names.ndim :]
        tensors = [self._files[name].get_slice(name)[within] for name in held.flat]
        return np.stack(tensors).reshape(*held.shape, *tensors[0].shape).astype(array.dtype)

    def _check_tensor(self, name: str, shape: list[int]) -> None:
        remedy = "remove the job's model keys that change shapes, or fetch the checkpoint again"
        if name not in self._files:
            raise JobError(f"{self._about}: the tensor {name} is missing; {remedy}")
        tensor = self._files[name].get_slice(name)
        if tensor.get_shape() != shape:
            found = f"{name} has shape {tensor.get_shape()}, but the model needs {shape}"
            raise JobError(f"{self._about}: {found}; {remedy}")
        if tensor.get_dtype() not in _READABLE:
            found = f"{name} is stored as {tensor.get_dtype()}"
            raise JobError(f"{self._about}: {found}; convert it to one of {', '.join(_READABLE)}")

    def _open(self, path: Path) -> Any:
        try:
            return safe_open(path, framework="numpy")
        except (OSError, SafetensorError) as error:
            raise JobError(
                f"{self._about}: cannot read {path.name} ({error}); fetch the checkpoint again"
            ) from None
