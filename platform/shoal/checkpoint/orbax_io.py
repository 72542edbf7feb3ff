"""Saves and restores sharded arrays with Orbax. A save blocks only for the copy off the devices."""

from collections.abc import Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from shoal.checkpoint import orbax_internals
from shoal.storage.bucket import BucketPath
from shoal.storage.paths import AnyPath

_WORTH_SPLITTING_BYTES = 4 << 20
_CHUNK_BYTES = 16 << 20


class OrbaxIO:
    """A checkpoint is a folder of items, each of which is a tree of arrays."""

    def __init__(self, root: AnyPath, timeout_s: int) -> None:
        temporary_path = None
        if isinstance(root, BucketPath):
            orbax_internals.enable_buckets()
            temporary_path = ocp.path.atomicity.CommitFileTemporaryPath  # it needs no rename
        # Splitting an array between its replicas compiles a program, and the loop waits for that.
        handler = orbax_internals.saving_handler(
            temporary_path, min_slice_bytes_for_replica_parallel=_WORTH_SPLITTING_BYTES
        )
        self._checkpointer = ocp.AsyncCheckpointer(
            handler,
            temporary_path_class=temporary_path,
            async_options=ocp.options.AsyncOptions(timeout_secs=timeout_s),
            # So that clearing and making the folder happen in the background too.
            file_options=ocp.options.FileOptions(skip_sync_file_validations=True),
        )
        # The checkpointer would add a barrier that has to be compiled, and that hides who is stuck.
        # It would also have every host look at every host's list of files.
        self._restorer = orbax_internals.restoring_handler()

    def start_saving(self, folder: AnyPath, items: Mapping[str, Any]) -> None:
        arguments = {
            name: ocp.args.StandardSave(tree, save_args=jax.tree.map(_chunking, tree))
            for name, tree in items.items()
        }
        self._checkpointer.save(str(folder), args=ocp.args.Composite(**arguments), force=True)

    def wait_until_saved(self) -> None:
        """Only this call tells of a failed write."""
        self._checkpointer.wait_until_finished()

    def restore(self, item: AnyPath, abstract: Any) -> Any:
        """Restores one item onto the shardings of the abstract tree, whichever mesh saved it."""
        arguments = ocp.args.StandardRestore(abstract)
        return self._restorer.restore(epath.Path(str(item)), args=arguments)


def _chunking(array: jax.Array) -> ocp.SaveArgs:
    """Chunks are read whole, and an export or another mesh wants a layer or an expert at a time."""
    if array.nbytes <= _CHUNK_BYTES:
        return ocp.SaveArgs()
    return ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES, shard_axes=tuple(range(array.ndim - 2)))
