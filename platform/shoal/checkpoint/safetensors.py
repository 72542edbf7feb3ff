"""Reads and writes safetensors files, a slice or a tensor at a time.

The safetensors library validates them, but it gives NumPy no FP8 and cannot stream a write.
"""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import safe_open

from shoal.errors import JobError
from shoal.storage.paths import File, read_range
from shoal.storage.progress import progress

SHARD_BYTES = 4 << 30
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
DTYPES = {
    "F32": np.dtype(np.float32),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
_WRITTEN = {dtype: kind for kind, dtype in DTYPES.items()} | {np.dtype(bool): "BOOL"}
_WRITTEN |= {np.dtype(f"{k}{n}"): f"{k.upper()}{8 * n}" for k in "iu" for n in (1, 2, 4, 8)}


class Tensor(NamedTuple):
    file: File
    offset: int
    kind: str  # safetensors' name of the type
    shape: tuple[int, ...]

    def read(self, index: tuple[Any, ...] = ()) -> np.ndarray:
        """Returns a read-only slice, given an index for every axis or for none.

        It reads only the pages that hold it, or of a remote file the rows.
        """
        dtype, size = DTYPES[self.kind], math.prod(self.shape)
        if isinstance(self.file, Path):
            flat = np.memmap(self.file, dtype, "r", self.offset, (size,))
            return np.asarray(flat.reshape(self.shape)[index])
        first, *others = index or [slice(None)]
        rows = np.arange((self.shape or [1])[0])[first]
        row_bytes = math.prod(self.shape[1:]) * dtype.itemsize
        start = self.offset + int(rows.min()) * row_bytes
        values = np.frombuffer(read_range(self.file, start, start + rows.size * row_bytes), dtype)
        return values.reshape(rows.shape + self.shape[1:] if self.shape else ())[..., *others]


def tensors_in(file: File) -> dict[str, Tensor]:
    """Reads the header alone. Raises `ValueError` or `SafetensorError` if the file is damaged."""
    if isinstance(file, Path):
        safe_open(file, framework="numpy")
    size, start = file.stat().st_size, 8
    start += int.from_bytes(read_range(file, 0, min(size, start)), "little")
    if start > min(size, _MAX_HEADER_BYTES):
        raise ValueError("it has no safetensors header")
    header = json.loads(read_range(file, 8, start))
    header.pop("__metadata__", None)
    if start + max((entry["data_offsets"][1] for entry in header.values()), default=0) != size:
        raise ValueError("its size is not the one that its header gives")
    return {
        name: Tensor(file, start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in header.items()
    }


class Pending(NamedTuple):
    """A tensor that is read only when its turn to be written comes."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], Iterable[np.ndarray]]  # in blocks of rows

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def write_shards(folder: Path, tensors: Sequence[Pending], shard_bytes: int) -> None:
    """Writes the tensors as Hugging Face does: one file, or numbered shards and an index."""
    from huggingface_hub import split_state_dict_into_shards_factory  # only an export needs it

    by_name = {tensor.name: tensor for tensor in tensors}
    split = split_state_dict_into_shards_factory(
        by_name,
        get_storage_size=lambda tensor: tensor.bytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=shard_bytes,
    )
    with progress("Exporting", sum(tensor.bytes for tensor in tensors)) as advance:
        for file, names in split.filename_to_tensors.items():
            write_file(folder / file, [by_name[name] for name in names], advance)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def write_file(
    file: Path, tensors: list[Pending], advance: Callable[[int], None] = lambda _: None
) -> None:
    tensors = sorted(tensors, key=lambda tensor: -tensor.dtype.itemsize)  # so that all are aligned
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for tensor in tensors:
        offsets = [end, end := end + tensor.bytes]
        entries[tensor.name] = {
            "dtype": _WRITTEN[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": offsets,
        }
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with file.open("wb") as out:
        out.write(len(header).to_bytes(8, "little") + header)
        for tensor in tensors:
            for block in tensor.read():
                out.write(_converted(block, tensor).ravel().view(np.uint8).data)
            advance(tensor.bytes)


def _converted(block: np.ndarray, tensor: Pending) -> np.ndarray:
    with np.errstate(over="ignore"):
        block = np.ascontiguousarray(block, tensor.dtype)
    if not np.isfinite(block).all():
        raise JobError(
            f"dtype = {tensor.dtype}: {tensor.name} has values beyond its range; export as float32"
        )
    return block
