"""Opens the arrays in Orbax's files directly, since Orbax itself restores only whole arrays."""

import json
import re
from typing import Any

from shoal.storage.bucket import TENSORSTORE_RETRIES
from shoal.storage.paths import AnyPath, entries, files_under, kvstore

ITEMS = ("model", "carry")
CHUNK_FILES = "d/chunks-"  # begins the names of the files that hold only checksummed chunks
TEMPORARY = ".orbax-checkpoint-tmp"  # follows the name of a folder that is being written
_OF_OTHERS = re.compile(rf"({'|'.join(ITEMS)})/(ocdbt\.|array_metadatas/)process_[1-9]")
_CACHE_BYTES = 32 << 20  # a small array is one chunk, which each of its layers would read again


def files_of_host(checkpoint: AnyPath, host: int) -> dict[str, AnyPath]:
    """Returns the files that a host wrote, by relative path. Host 0 also has the shared ones."""
    if host == 0:
        return {n: file for n, file in files_under(checkpoint).items() if not _OF_OTHERS.match(n)}
    files: dict[str, AnyPath] = {}
    for item in ITEMS:
        own = f"{item}/ocdbt.process_{host}"
        files |= {f"{own}/{name}": file for name, file in files_under(checkpoint / own).items()}
        if (checkpoint / (name := f"{item}/array_metadatas/process_{host}")).exists():
            files[name] = checkpoint / name
    return files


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
