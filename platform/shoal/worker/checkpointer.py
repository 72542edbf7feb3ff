"""Saves and restores with Orbax. A save holds the step loop up only for the copy off the device."""

import threading
from collections.abc import Callable
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath
from orbax.checkpoint._src.handlers.composite_checkpoint_handler import CompositeOptions
from orbax.checkpoint._src.metadata import array_metadata_store

from shoal.checkpoint import commits
from shoal.checkpoint.orbax_s3 import use_buckets
from shoal.parallel.memory_spaces import shard_bytes
from shoal.storage.bucket import BucketPath
from shoal.storage.paths import AnyPath
from shoal.trainer import Carry, Model
from shoal.worker.channel import Channel
from shoal.worker.distributed import FOREVER_S, Peers
from shoal.worker.protocol import Damaged, Saved

_WORTH_SPLITTING_BYTES = 4 << 20
_CHUNK_BYTES = 16 << 20


class Checkpoints:
    def __init__(
        self, folder: AnyPath, check_turn: Callable[[], None], channel: Channel, peers: Peers
    ) -> None:
        self._folder, self._check_turn = folder, check_turn
        self._channel, self._peers = channel, peers
        # Splitting an array between its replicas compiles a program, and the loop waits for that.
        arrays = ocp.type_handlers.ArrayHandler(
            min_slice_bytes_for_replica_parallel=_WORTH_SPLITTING_BYTES,
            array_metadata_store=array_metadata_store.Store(),  # as in Orbax's default
        )
        ocp.type_handlers.register_type_handler(jax.Array, arrays, override=True)
        unfinished = use_buckets() if isinstance(folder, BucketPath) else None
        self._handler = ocp.CompositeCheckpointHandler(
            composite_options=CompositeOptions(temporary_path_class=unfinished)
        )
        self._orbax = ocp.AsyncCheckpointer(
            self._handler,
            temporary_path_class=unfinished,
            async_options=ocp.options.AsyncOptions(timeout_secs=FOREVER_S),
            # So that clearing and making the folder happen in the background too.
            file_options=ocp.options.FileOptions(skip_sync_file_validations=True),
        )
        self._completion: threading.Thread | None = None

    def verify(self, step: int) -> bool:
        """Each rank checks a share of the files. If one finds damage, none restores."""
        folder = self._folder / str(step)
        damage = commits.find_damage(folder, jax.process_index(), jax.process_count())
        if damage:
            self._channel.send(Damaged(step, damage))
        return not any(self._peers.exchange(damage))

    def restore(self, step: int, model: Model, carry: Carry) -> tuple[Model, Carry]:
        """Onto the shardings of the abstract `model` and `carry`, whichever mesh saved them."""
        items = {
            name: ocp.args.StandardRestore(tree) for name, tree in _items(model, carry).items()
        }
        # The checkpointer would add a barrier that has to be compiled, and hides who is stuck.
        folder = epath.Path(str(self._folder / str(step)))
        restored = self._handler.restore(folder, ocp.args.Composite(**items))
        self._peers.exchange("restored")
        return restored["model"], restored.get("carry", carry)

    def save(
        self, step: int, model: Model, carry: Carry, last: bool, once_copied: Callable[[], None]
    ) -> None:
        self.wait()
        self._check_turn()
        self._channel.mark()
        folder = self._folder / str(step)
        items = {
            name: ocp.args.StandardSave(tree, save_args=jax.tree.map(_chunking, tree))
            for name, tree in _items(model, carry).items()
        }
        # A folder that is already there is unfinished or damaged, or this step would not have run.
        # Orbax fails to clear it if the coordinator takes its marker away just then.
        if jax.process_index() == 0:
            commits.unmark(folder)
        self._orbax.save(str(folder), args=ocp.args.Composite(**items), force=True)
        once_copied()  # before `Saved`, after which this process may be ended

        def complete() -> None:
            with self._channel.reporting_errors(f" while saving step {step}"):
                self._orbax.wait_until_finished()  # only this call tells of a failed write
                self._check_turn()
                commits.record_checksums(folder, jax.process_index())
                self._channel.send(Saved(step, last))

        self._completion = threading.Thread(target=complete, daemon=True)
        self._completion.start()
        # Orbax does not copy what is already on the host, and the next step would overwrite it.
        if shard_bytes(carry, on_host=True):
            self.wait()

    def wait(self) -> None:
        if self._completion:
            self._completion.join()


def _chunking(array: jax.Array) -> ocp.SaveArgs:
    """Chunks are read whole. An export or another mesh wants a layer or an expert at a time."""
    if array.nbytes <= _CHUNK_BYTES:
        return ocp.SaveArgs()
    return ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES, shard_axes=tuple(range(array.ndim - 2)))


def _items(model: Model, carry: Carry) -> dict[str, Any]:
    """Orbax refuses an empty tree, and a stage may have no carry."""
    return {"model": model} | ({"carry": carry} if jax.tree.leaves(carry) else {})
