"""One rank's part in saving, verifying and restoring the run's checkpoints."""

import threading
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import jax

from shoal.checkpoint import chunks, commits, frozen, leftovers, replicas
from shoal.checkpoint.orbax_io import OrbaxIO
from shoal.parallel.memory_spaces import shard_bytes
from shoal.rundir.lease import Lease
from shoal.storage.outages import as_storage_errors
from shoal.storage.paths import AnyPath
from shoal.tracking.events import Notice
from shoal.trainer import Carry, Model
from shoal.worker.channel import Channel
from shoal.worker.memory.meter import release_freed
from shoal.worker.peers import FOREVER_S, Peers
from shoal.worker.protocol import Damaged, Saved

_WORTH_SHARING = 0.1  # of the model's bytes


class CheckpointDamaged(Exception):
    """The coordinator has been told, and will start new workers from an older checkpoint."""


class Checkpointer:
    def __init__(
        self, folder: AnyPath, lease: Lease, generation: int, channel: Channel, peers: Peers
    ) -> None:
        self._folder, self._parts_folder = folder, frozen.parts_folder(folder)
        self._check_fence = partial(lease.check_generation, generation)
        self._part_name = partial(frozen.part_name, launch=lease.number, generation=generation)
        self._lease, self._channel, self._peers = lease, channel, peers
        self._orbax = OrbaxIO(folder, FOREVER_S)
        self._completion: threading.Thread | None = None
        self._failure: Exception | None = None  # of the save in the background
        self._is_saving, self._has_saved = False, False
        self._is_awaited_by_all, self._followed = True, 0
        self._frozen: set[str] = set()  # the arrays that the current stage never changes
        self._parts: list[frozen.FrozenPart] = []  # those whose arrays are still the model's

    @property
    def is_saving(self) -> bool:
        """Whether a save has begun whose `Saved` this rank has not sent, and perhaps never will."""
        return self._is_saving

    @as_storage_errors()
    def restore(self, step: int, model: Model, carry: Carry) -> tuple[Model, Carry]:
        """Restores onto the shardings of the abstract `model` and `carry`.

        If a rank finds damage, it reports `Damaged`, and all ranks raise `CheckpointDamaged`.
        """
        folder, share = self._folder / str(step), (jax.process_index(), jax.process_count())
        self._agree_on_damage(step, commits.find_file_damage(folder, *share))
        self._parts = frozen.parts_of(folder)
        wanted = {
            folder / name: tree for name, tree in _items(self._unshared(model), carry).items()
        }
        for part in self._parts:
            wanted[self._parts_folder / part.name / "model"] = {p: model[p] for p in part.arrays}
        items, damage = self._read(wanted)
        self._agree_on_damage(step, damage)  # before any collective, which would wait for all

        arrays, tree = jax.tree.flatten(items)
        items.clear()
        replicas.gather(arrays, jax.tree.leaves([*wanted.values()]))
        restored = dict(zip(wanted, jax.tree.unflatten(tree, arrays), strict=True))
        carry = restored.pop(folder / "carry", carry)
        return {path: array for item in restored.values() for path, array in item.items()}, carry

    def follow(self, step: int) -> None:
        """Call instead of `restore` if the state is a later one from a snapshot, or that step's.

        The next save then shares that checkpoint's frozen parts.
        """
        self._followed = step

    def freeze(self, arrays: Collection[str]) -> None:
        """Call before a stage's first step, with the arrays that the stage never changes."""
        self._frozen = set(arrays)
        self._parts = [part for part in self._parts if self._frozen.issuperset(part.arrays)]

    def save(
        self, step: int, model: Model, carry: Carry, last: bool, once_copied: Callable[[], None]
    ) -> None:
        """Returns once the state is off the devices, and reports `Saved` when it is written."""
        self.wait()
        self._is_saving, self._is_awaited_by_all = True, False
        self._channel.mark()
        self._start_saving(step, model, carry)
        once_copied()  # before `Saved`, after which this process may be ended
        complete = partial(self._complete, step, last, self._parts)
        self._completion = threading.Thread(target=complete, daemon=True)
        self._completion.start()
        # Orbax does not copy what is already on the host, and the next step would overwrite it.
        if shard_bytes(carry, on_host=True):
            self.wait()

    def wait(self) -> None:
        """Waits for the save in the background, and raises its error if it failed."""
        if self._completion:
            self._completion.join()
        if self._failure:
            raise self._failure

    def wait_for_all_ranks(self) -> None:
        self.wait()
        if not self._is_awaited_by_all:
            self._peers.barrier()
            self._is_awaited_by_all = True

    def _read(self, wanted: dict[AnyPath, Any]) -> tuple[list[Any], str | None]:
        """Returns the items, or else the damage in what this rank read of them."""
        items = []
        for item, abstract in wanted.items():
            try:
                items.append(self._orbax.restore(item, replicas.split(item, abstract)))
            except Exception as error:  # Orbax wraps TensorStore's errors in plain ones
                if not (damage := chunks.damage_behind(error)):
                    raise
                is_part = item.parent.parent == self._parts_folder
                return [], frozen.describe_damage(item.parent, damage) if is_part else damage
        return items, None

    def _agree_on_damage(self, step: int, found: str | None) -> None:
        if found:
            self._lease.check()  # files also seem to be missing while a mount is away
            self._channel.send(Damaged(step, found))
        if damage := self._peers.first(found):
            raise CheckpointDamaged(damage)

    @as_storage_errors()
    def _start_saving(self, step: int, model: Model, carry: Carry) -> None:
        if not self._has_saved and jax.process_index() == 0:  # a failed save ends its generation
            self._check_fence()  # the coordinator writes it after any commit that it owes
            unwanted = leftovers.find(self._folder)
            self._check_fence()  # after the listing, so that it has nothing of newer workers
            commits.delete(unwanted)
        if not self._has_saved and self._followed:
            folder = self._folder / str(self._followed)
            parts = self._peers.broadcast(
                frozen.parts_of(folder) if jax.process_index() == 0 else []
            )
            self._parts = [frozen.FrozenPart(*part) for part in parts]
            self.freeze(self._frozen)
        self._has_saved = True
        self._parts = [part for part in self._parts if self._is_intact(part)]
        self._save_frozen_part(step, model)
        self._check_fence()
        folder = self._folder / str(step)
        # A folder that is already there is unfinished or damaged, or this step would not have run.
        # Orbax fails to clear it if the coordinator takes its marker away just then.
        if jax.process_index() == 0:
            commits.unmark(folder)
        self._orbax.start_saving(folder, _items(self._unshared(model), carry))

    def _complete(self, step: int, last: bool, parts: list[frozen.FrozenPart]) -> None:
        folder = self._folder / str(step)
        with self._channel.reporting_errors(f" while saving step {step}"):
            try:
                with as_storage_errors():
                    self._orbax.wait_until_saved()
                    self._check_fence()
                    if parts and jax.process_index() == 0:
                        frozen.write_references(folder, parts)
                    checksum = commits.record_checksums(folder, jax.process_index())
            except Exception as error:
                self._failure = error
                raise
            release_freed()  # TensorStore's buffers, which are as large as the state
            self._channel.send(Saved(step, last, checksum))
            self._is_saving = False

    def _save_frozen_part(self, step: int, model: Model) -> None:
        """Writes the frozen arrays that are in no part yet, if that is worth it, and waits."""
        unshared = self._unshared(model)
        arrays = {path: array for path, array in unshared.items() if path in self._frozen}
        # Orbax refuses an empty tree, so a checkpoint must keep some array of its own.
        if _bytes(arrays) <= _WORTH_SHARING * _bytes(model) or len(arrays) == len(unshared):
            return
        self._check_fence()
        folder = self._parts_folder / self._part_name(step)
        self._orbax.start_saving(folder, {"model": arrays})
        self._orbax.wait_until_saved()
        manifests = self._peers.reduce(commits.record_checksums(folder, jax.process_index()), list)
        self._parts = [*self._parts, frozen.FrozenPart(folder.name, sorted(arrays), manifests)]

    def _is_intact(self, part: frozen.FrozenPart) -> bool:
        """Checks the sizes of a part's files, while the devices still hold what would be lost."""
        share = jax.process_index(), jax.process_count()
        found = commits.find_part_damage(self._folder, part, *share)
        damage = self._peers.first(found)
        if damage and jax.process_index() == 0:
            self._channel.send(Notice(f"{damage}, so they are written again"))
        return not damage

    def _unshared(self, model: Model) -> Model:
        shared = {path for part in self._parts for path in part.arrays}
        return {path: array for path, array in model.items() if path not in shared}


def _bytes(model: Model) -> int:
    return sum(array.nbytes for array in model.values())


def _items(model: Model, carry: Carry) -> dict[str, Any]:
    """Orbax refuses an empty tree, and a stage may have no carry."""
    return {"model": model} | ({"carry": carry} if jax.tree.leaves(carry) else {})
