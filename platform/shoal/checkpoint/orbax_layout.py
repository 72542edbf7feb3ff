"""Opens the arrays in Orbax's files directly, since Orbax itself restores only whole arrays."""

import json
from typing import Any

from shoal.storage.bucket import TENSORSTORE_RETRIES
from shoal.storage.paths import AnyPath, entries, kvstore

TEMPORARY = ".orbax-checkpoint-tmp"  # follows the name of a folder that is being written
_CACHE_BYTES = 32 << 20  # a small array is one chunk, which each of its layers would read again


def count_hosts(checkpoint: AnyPath) -> int:
    """Returns how many hosts wrote a checkpoint that Orbax finished."""
    return len(entries(checkpoint / "model/array_metadatas"))


def open_arrays(item: AnyPath) -> dict[str, Any]:
    """Returns a TensorStore for each array in one item of a checkpoint, by dotted path."""
    import tensorstore

    metadata = json.loads((item / "_METADATA").read_bytes())
    cache = {"cache_pool": {"total_bytes_limit": _CACHE_BYTES}}
    context = tensorstore.Context(cache | TENSORSTORE_RETRIES)
    base, arrays = kvstore(item), {}
    for entry in metadata["tree_metadata"].values():
        if entry["value_metadata"]["skip_deserialize"]:  # an empty dictionary
            continue
        path = ".".join(part["key"] for part in entry["key_metadata"])
        spec = {
            "driver": "zarr3" if metadata["use_zarr3"] else "zarr",
            "kvstore": {"driver": "ocdbt", "base": base, "path": path},
            "recheck_cached_data": False,
            "fill_missing_data_reads": False,
        }
        arrays[path] = tensorstore.open(spec, read=True, context=context).result()
    return arrays
