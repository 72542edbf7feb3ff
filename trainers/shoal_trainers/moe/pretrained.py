"""`model.pretrained`: a folder or hub id in Hugging Face format, or another Shoal run."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import jax
import numpy as np

from shoal.data import tokenizers
from shoal.data.hub import local_path
from shoal.errors import JobError
from shoal.stored_model import StoredModel, find_stored
from shoal.trainer import Model
from shoal_trainers.moe.config import ModelConfig
from shoal_trainers.moe.hub.config import unknown_keys
from shoal_trainers.moe.hub.names import tensor_names
from shoal_trainers.moe.hub.weights import HubWeights

_KEY = "model.pretrained"


class Pretrained:
    def __init__(self, name: str, config: ModelConfig) -> None:
        self._name, self._config = name, config
        self._run = find_stored(_KEY, local_path(_KEY, name, ["config.json"]))
        self._weights = _RunWeights(self._run, config) if self._run else HubWeights(name, config)

    def fingerprint(self) -> str:
        return self._weights.fingerprint()

    def check(self, abstract: Model) -> list[str]:
        """Raises if the weights do not fit. Returns notices."""
        config, wanted = self._config, self._loaded_part(abstract)
        notices = list(self._weights.check(wanted))
        if len(wanted) < len(abstract):
            notices.append(f"{_KEY} = {self._name!r} has no indexer, so a fresh one is added")
        if unknown := unknown_keys(self._name, config.model_type, type(config).model_fields):
            notices.append(f"{_KEY} = {self._name!r}: not using its settings {', '.join(unknown)}")
        return notices

    def load(self, abstract: Model) -> Model:
        """Each host reads the slices that its devices hold, once."""
        wanted = self._loaded_part(abstract)
        list(self._weights.check(wanted))
        if self._run:
            self._run.verify(jax.process_index(), jax.process_count())
        return {path: self._load(path, array) for path, array in wanted.items()}

    def _load(self, path: str, array: jax.ShapeDtypeStruct) -> jax.Array:
        holders: dict[tuple[tuple[int, int, int], ...], list[jax.Device]] = {}
        for device, index in array.sharding.addressable_devices_indices_map(array.shape).items():
            bounds = tuple(map(slice.indices, index, array.shape))
            holders.setdefault(bounds, []).append(device)
        shards: list[jax.Array] = []
        for bounds, devices in holders.items():
            values = self._weights.read(path, tuple(slice(*b) for b in bounds), array.dtype)
            shards += map(partial(jax.device_put, values), devices)
        return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)

    def _loaded_part(self, abstract: Model) -> Model:
        has_indexer = self._weights.has_indexer
        return {path: a for path, a in abstract.items() if has_indexer or ".indexer." not in path}


def tokenizer_folder(name: str) -> Path:
    folder = local_path(_KEY, name, tokenizers.ALL_FILES)
    run = find_stored(_KEY, folder)
    return run.directory.companions if run else folder


class _RunWeights:
    def __init__(self, run: StoredModel, config: ModelConfig) -> None:
        self._run, self._config, self._arrays = run, config, run.arrays()
        self.has_indexer = any(".indexer." in path for path in self._arrays)

    def fingerprint(self) -> str:
        self._run.check_is_settled()
        return f"step {self._run.step} of run {self._run.launch.run_id}"

    def check(self, wanted: Model) -> Iterator[str]:
        yield from self._run.skipped
        spare = {p for p in self._arrays if self._config.has_indexer or ".indexer." not in p}
        for path in sorted(wanted.keys() | spare):
            has, needs = (
                list(m[path].shape) if path in m else "no" for m in (self._arrays, wanted)
            )
            if has != needs:
                name = tensor_names(path, self._config).flat[0] if path in wanted else path
                raise JobError(
                    f"{self._run.about}: it has {has} weights for {name}, but the model needs "
                    f"{needs}; remove the job's model keys that change shapes"
                )

    def read(self, path: str, index: tuple[slice, ...], dtype: np.dtype) -> np.ndarray:
        return self._arrays[path].read(index).astype(dtype, copy=False)
