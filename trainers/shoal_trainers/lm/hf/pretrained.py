"""Loads `model.pretrained`: a folder or hub id in Hugging Face format, or another Shoal run."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import jax
import numpy as np

from shoal.checkpoint.reader import StoredModel
from shoal.data import tokenizers
from shoal.errors import JobError
from shoal.pretrained.pins import repository
from shoal.trainer import Model
from shoal_trainers.lm.architecture import ModelConfig, stack_of
from shoal_trainers.lm.hf.config import KEY, stored_mtp_modules, unknown_keys
from shoal_trainers.lm.hf.names import is_stored_indexer
from shoal_trainers.lm.hf.weights import HubWeights
from shoal_trainers.lm.roles import INDEXER_ROLES, Roles, adapted_weight


class Pretrained:
    def __init__(self, name: str, config: ModelConfig, roles: Roles) -> None:
        self._name, self._config, self._roles = name, config, roles
        self._repository = repository(KEY, name)

    def fingerprint(self) -> str:
        return self._repository.fingerprint()

    @property
    def folder(self) -> Path:
        """Locates the folder with the tokenizer's files, if there are any."""
        return self._repository.fetch(tokenizers.ALL_FILES)

    def check(self, abstract: Model) -> list[str]:
        """Raises if the weights do not fit, without downloading them. Returns notices."""
        if run := self._repository.run:
            run.check_is_settled()
        config, weights = self._config, self._weights(download=False)
        notices = list(weights.check(self._loaded_part(abstract, weights)))
        about, modules = f"{KEY} = {self._name!r}", config.num_nextn_predict_layers
        if fresh_indexer := config.indexer and not weights.has_indexer:
            notices.append(f"{about} has no indexer, so a fresh one is added")
        if fresh_modules := len(config.stacks) - self._loaded_stacks:
            notices.append(f"{about} lacks {fresh_modules} of the MTP modules, so they start fresh")
        elif modules and not config.is_set_by_job("num_nextn_predict_layers"):
            notices.append(
                f"{about} has multi-token prediction modules, which are kept, and train only "
                "under objective.mtp_loss_weight; model.num_nextn_predict_layers: 0 drops them"
            )
        if config.is_set_by_job("initializer_range") and not (fresh_indexer or fresh_modules):
            notices.append(f"model.initializer_range has no effect: {KEY} has every weight")
        if unknown := unknown_keys(self._name, config.model_type):
            notices.append(f"{KEY} = {self._name!r}: not using its settings {', '.join(unknown)}")
        return notices

    def load(self, abstract: Model) -> Model:
        """Each host reads the slices that its devices hold, once."""
        weights = self._weights(download=True)
        needed = self._loaded_part(abstract, weights)
        list(weights.check(needed))
        if isinstance(weights, _RunWeights):
            weights.stored.verify(jax.process_index(), jax.process_count())
        # An array exists twice on its way to a CPU device, so the largest go while there is room.
        order = sorted(needed, key=lambda path: -needed[path].size)
        return needed | {path: _load(weights, path, needed[path]) for path in order}

    def _weights(self, download: bool) -> "Weights":
        if run := self._repository.run:
            return _RunWeights(run.model(), self._config, run.launch.model["num_hidden_layers"])
        layers = self._config.stacks[self._loaded_stacks - 1].layers.stop
        return HubWeights(self._repository, self._config, self._roles, download, layers)

    @cached_property
    def _loaded_stacks(self) -> int:
        """Counts the main model's stacks, and the MTP modules that the checkpoint has for it."""
        config, stored_depth = self._config, self._repository.config().get("num_hidden_layers")
        wanted = config.num_nextn_predict_layers * (config.num_hidden_layers == stored_depth)
        return len(config.main_stacks) + min(wanted, wanted and stored_mtp_modules(self._name))

    def _loaded_part(self, abstract: Model, weights: "Weights") -> Model:
        """Returns the arrays to load: all but the indexer, adapters or MTP that the files lack."""
        fresh = frozenset() if weights.has_indexer else INDEXER_ROLES
        has_adapters = isinstance(weights, _RunWeights) and weights.has_adapters
        return {
            path: array
            for path, array in abstract.items()
            if self._roles[path] not in fresh
            and (has_adapters or not adapted_weight(path))
            and (stack_of(path) or 0) < self._loaded_stacks
        }


class _RunWeights:
    """Reads another Shoal run's checkpoint, with the same methods as `HubWeights`."""

    def __init__(self, stored: StoredModel, config: ModelConfig, depth: int) -> None:
        self.stored, self._config, self._arrays = stored, config, stored.arrays()
        self._depth = depth
        self.has_indexer = any(map(is_stored_indexer, self._arrays))
        self.has_adapters = any(map(adapted_weight, self._arrays))

    def check(self, needed: Model) -> Iterator[str]:
        def shape(model: Model, path: str) -> str:
            return str(list(model[path].shape)) if path in model else "none"

        yield from self.stored.skipped
        offered = {p for p in self._arrays if self._config.indexer or not is_stored_indexer(p)}
        stacks = len(self._config.stacks)  # the job may drop the MTP modules
        if self._config.num_hidden_layers == self._depth:
            offered = {path for path in offered if (stack_of(path) or 0) < stacks}
        for path in sorted(needed.keys() | offered):
            if (has := shape(self._arrays, path)) != (needs := shape(needed, path)):
                raise JobError(
                    f"{self.stored.about}: for {path} it has {has}, but the model needs {needs}; "
                    "remove the job's model keys that change shapes"
                )

    def read(self, path: str, array: jax.ShapeDtypeStruct, index: tuple[slice, ...]) -> np.ndarray:
        return self._arrays[path].read(index).astype(array.dtype, copy=False)


Weights = HubWeights | _RunWeights


def _load(weights: Weights, path: str, array: jax.ShapeDtypeStruct) -> jax.Array:
    replicas: dict[tuple[tuple[int, int, int], ...], list[jax.Device]] = {}
    for device, index in array.sharding.addressable_devices_indices_map(array.shape).items():
        bounds = tuple(map(slice.indices, index, array.shape))
        replicas.setdefault(bounds, []).append(device)
    shards: list[jax.Array] = []
    for bounds, devices in replicas.items():
        values = weights.read(path, array, tuple(slice(*b) for b in bounds))
        shards += jax.block_until_ready([jax.device_put(values, device) for device in devices])
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)
