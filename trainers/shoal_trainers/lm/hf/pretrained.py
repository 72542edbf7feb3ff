"""Loads `model.pretrained`: a folder or hub id in Hugging Face format, or another Shoal run."""

from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path

import jax
import numpy as np

from shoal.checkpoint.reader import StoredModel
from shoal.data import tokenizers
from shoal.data.hub import local_path
from shoal.errors import JobError
from shoal.trainer import Model
from shoal_trainers.lm.architecture import ModelConfig
from shoal_trainers.lm.hf.config import KEY, stored_run, unknown_keys
from shoal_trainers.lm.hf.names import is_stored_indexer
from shoal_trainers.lm.hf.weights import HubWeights
from shoal_trainers.lm.roles import INDEXER_ROLES, Roles, adapted_weight


class Pretrained:
    def __init__(self, name: str, config: ModelConfig, roles: Roles) -> None:
        self._name, self._config, self._roles = name, config, roles
        self._run = stored_run(name)

    def fingerprint(self) -> str:
        """Identifies the weights. It omits a run's newest step, which changes as it trains."""
        if run := self._run:
            return " step ".join(filter(None, [f"run {run.launch.run_id}", run.named_step]))
        return self._hub.fingerprint()

    @cached_property
    def folder(self) -> Path:
        """Locates the folder with the tokenizer's files, if there are any."""
        if self._run:
            return self._run.directory.download("companions")
        return local_path(KEY, self._name, tokenizers.ALL_FILES)

    def check(self, abstract: Model) -> list[str]:
        """Raises if the weights do not fit. Returns notices."""
        if self._run:
            self._run.check_is_settled()
        config, needed = self._config, self._loaded_part(abstract)
        notices = list(self._weights.check(needed))
        if config.indexer and not self._weights.has_indexer:
            notices.append(f"{KEY} = {self._name!r} has no indexer, so a fresh one is added")
        elif config.is_set_by_job("initializer_range"):
            notices.append(f"model.initializer_range has no effect: {KEY} has every weight")
        if unknown := unknown_keys(self._name, config.model_type):
            notices.append(f"{KEY} = {self._name!r}: not using its settings {', '.join(unknown)}")
        return notices

    def load(self, abstract: Model) -> Model:
        """Each host reads the slices that its devices hold, once."""
        needed = self._loaded_part(abstract)
        list(self._weights.check(needed))
        if isinstance(self._weights, _RunWeights):
            self._weights.stored.verify(jax.process_index(), jax.process_count())
        return {path: self._load(path, array) for path, array in needed.items()}

    @cached_property
    def _hub(self) -> HubWeights:
        return HubWeights(self._name, self._config, self._roles)

    @cached_property
    def _weights(self) -> "HubWeights | _RunWeights":
        return _RunWeights(self._run.model(), self._config) if self._run else self._hub

    def _load(self, path: str, array: jax.ShapeDtypeStruct) -> jax.Array:
        replicas: dict[tuple[tuple[int, int, int], ...], list[jax.Device]] = {}
        for device, index in array.sharding.addressable_devices_indices_map(array.shape).items():
            bounds = tuple(map(slice.indices, index, array.shape))
            replicas.setdefault(bounds, []).append(device)
        shards: list[jax.Array] = []
        for bounds, devices in replicas.items():
            values = self._weights.read(path, array, tuple(slice(*b) for b in bounds))
            shards += map(partial(jax.device_put, values), devices)
        return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)

    def _loaded_part(self, abstract: Model) -> Model:
        """Returns the arrays to load: all but an indexer or adapters that the checkpoint lacks."""
        fresh = frozenset() if self._weights.has_indexer else INDEXER_ROLES
        has_adapters = isinstance(self._weights, _RunWeights) and self._weights.has_adapters
        return {
            path: array
            for path, array in abstract.items()
            if self._roles[path] not in fresh and (has_adapters or not adapted_weight(path))
        }


class _RunWeights:
    """Reads another Shoal run's checkpoint, with the same methods as `HubWeights`."""

    def __init__(self, stored: StoredModel, config: ModelConfig) -> None:
        self.stored, self._config, self._arrays = stored, config, stored.arrays()
        self.has_indexer = any(map(is_stored_indexer, self._arrays))
        self.has_adapters = any(map(adapted_weight, self._arrays))

    def check(self, needed: Model) -> Iterator[str]:
        def shape(model: Model, path: str) -> str:
            return str(list(model[path].shape)) if path in model else "none"

        yield from self.stored.skipped
        offered = {p for p in self._arrays if self._config.indexer or not is_stored_indexer(p)}
        for path in sorted(needed.keys() | offered):
            if (has := shape(self._arrays, path)) != (needs := shape(needed, path)):
                raise JobError(
                    f"{self.stored.about}: for {path} it has {has}, but the model needs {needs}; "
                    "remove the job's model keys that change shapes"
                )

    def read(self, path: str, array: jax.ShapeDtypeStruct, index: tuple[slice, ...]) -> np.ndarray:
        return self._arrays[path].read(index).astype(array.dtype, copy=False)
