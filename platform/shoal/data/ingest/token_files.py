"""Recognises files of token ids by their headers: NumPy's, Megatron's, llm.c's, or none."""

import io
import math
import posixpath
import re
import struct
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from shoal.data.cache import megatron
from shoal.data.cache.shards import MegatronIndex, Stored, TokenFile
from shoal.errors import JobError, MissingInput
from shoal.job.data import Data
from shoal.storage.paths import AnyPath, as_path, read_range

_HEAD_BYTES = 1 << 16
_NPY_HEADERS = {1: np.lib.format.read_array_header_1_0, 2: np.lib.format.read_array_header_2_0}
_LLMC_HEADER, _LLMC_HEADER_BYTES = struct.Struct("<3i"), 1024  # magic, version, tokens
_LLMC_DTYPES = {20240520: "<u2", 20240801: "<u4"}  # by magic: GPT-2's ids, and Llama 3's
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_DTYPES = {1: "|u1", 2: "|i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_NOT_TEXT, _SHORTEST_TEXT = re.compile("[\0-\x08\ufffd]"), 32
_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the file with git lfs pull",
    b"<!doctype html": "a web page; download the file again",
    b"<html": "a web page; download the file again",
    b"<?xml": "an XML reply; download the file again",
    b"pk\x03\x04": "a zip archive, as torch.save and np.savez write; save the ids with np.save",
    b"\x1f\x8b\x08\x00": "compressed with gzip; unpack it",
    b"\x1f\x8b\x08\x08": "compressed with gzip; unpack it",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it",
    b"\x80\x04\x95": "a pickle; load it, and save the ids with np.save",
    b"\x80\x05\x95": "a pickle; load it, and save the ids with np.save",
    b"par1": "Parquet; end its name with .parquet",
    b"mmididx": "Megatron's index; name the .bin beside it",
}


def as_stored(file: AnyPath) -> Stored:
    found = file.stat()
    return Stored(name=str(file), size=found.st_size, mtime=found.st_mtime)


def as_seen_here(files: Sequence[Stored]) -> list[Stored]:
    """Returns the files as this node sees them, which may not be as the coordinator does."""
    try:
        found = [as_stored(as_path(file.name)) for file in files]
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise MissingInput(f"{error.filename}: {error.strerror}") from None
    for ours, theirs in zip(found, files, strict=True):
        if ours.size != theirs.size:
            raise MissingInput(f"{ours.name}: its size is not what it was at the launch")
    return found


def index_beside(file: AnyPath) -> Stored | None:
    stem, suffix = posixpath.splitext(file.name)
    with suppress(FileNotFoundError):
        if suffix.lower() == ".bin":
            return as_stored(file.parent / f"{stem}{'.IDX' if suffix.isupper() else '.idx'}")
    return None


def open_token_file(file: Stored, index: Stored | None, data: Data, vocab_size: int) -> TokenFile:
    if index:
        return _megatron(file, index)
    head = read_range(as_path(file.name), 0, min(file.size, _HEAD_BYTES))
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return npy_file(file, head, data)
    if len(head) >= _LLMC_HEADER_BYTES and _LLMC_HEADER.unpack_from(head)[0] in _LLMC_DTYPES:
        return _llmc(file, head)
    for start, what in _IMPOSTORS.items():
        if head[: len(start)].lower() == start:
            raise JobError(f"{file.name}: it holds no token ids, but is {what}")
    text = head.decode(errors="replace")[:-1]  # the head may end within a character
    if len(text) >= _SHORTEST_TEXT and not data.token_dtype and not _NOT_TEXT.search(text):
        raise JobError(
            f"{file.name}: it holds text, not token ids; end its name with .txt or .jsonl, or set "
            "data.token_dtype if they are ids"
        )
    return raw_file(file, head, data, vocab_size)  # as nanoGPT's .bin and Dolma's .npy are


def npy_file(file: Stored, head: bytes, data: Data) -> TokenFile:
    header = io.BytesIO(head)
    try:
        shape, by_column, dtype = _NPY_HEADERS[np.lib.format.read_magic(header)[0]](header)
    except (ValueError, KeyError) as error:
        raise JobError(f"{file.name}: not a readable .npy array ({error}); use np.save") from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2):
        raise JobError(
            f"{file.name}: holds {dtype} of shape {shape}; save integers in one or two dimensions"
        )
    row_length = shape[1] if len(shape) == 2 and shape[0] else None
    if row_length not in (None, data.seq_len + 1):
        raise JobError(
            f"{file.name}: has rows of {shape[1]} tokens, but data.seq_len = {data.seq_len} "
            f"needs {data.seq_len + 1}; set data.seq_len to {shape[1] - 1}"
        )
    layout = {"offset": header.tell(), "row_length": row_length}
    layout["by_column"] = bool(by_column and row_length)
    return _whole(TokenFile(file=file, dtype=dtype.str, tokens=math.prod(shape), **layout))


def raw_file(file: Stored, head: bytes, data: Data, vocab_size: int) -> TokenFile:
    """Infers the dtype: narrow ids that are read as wider ones are far past any vocabulary.

    It tests the median, so that one bad id cannot make a wide file pass for a narrow one.
    """

    def fits(dtype: str) -> bool:
        if file.size % np.dtype(dtype).itemsize or not head:
            return False
        return bool(np.median(np.frombuffer(head, dtype)) < vocab_size)

    widest = next((dtype for dtype in ("uint64", "uint32") if fits(dtype)), "uint16")
    dtype = np.dtype(data.token_dtype or widest)
    return _whole(TokenFile(file=file, dtype=dtype.str, tokens=file.size // dtype.itemsize))


def _llmc(file: Stored, head: bytes) -> TokenFile:
    magic, _, tokens = _LLMC_HEADER.unpack_from(head)
    dtype = _LLMC_DTYPES[magic]
    return _whole(TokenFile(file=file, dtype=dtype, tokens=tokens, offset=_LLMC_HEADER_BYTES))


def _megatron(file: Stored, index: Stored) -> TokenFile:
    def number_at(offset: int, size: int) -> int:
        return int.from_bytes(read_range(as_path(index.name), offset, offset + size), "little")

    head = read_range(as_path(index.name), 0, min(index.size, megatron.HEADER.size))
    magic, _, code, sequences, bounds = megatron.HEADER.unpack(head.ljust(megatron.HEADER.size))
    if magic != _MEGATRON_MAGIC or code not in _MEGATRON_DTYPES:
        raise JobError(
            f"{index.name}: not Megatron's mmap index of integers; write it with --dataset-impl "
            f"mmap, or move it away to read {file.name} as plain ids"
        )
    if index.size < megatron.documents_offset(sequences) + 8 * bounds:
        raise JobError(f"{index.name}: it is cut short; copy it again")
    itemsize, size = np.dtype(_MEGATRON_DTYPES[code]).itemsize, 0
    if sequences:
        size = number_at(megatron.documents_offset(sequences) - 8, 8)
        size += number_at(megatron.pointers_offset(sequences) - 4, 4) * itemsize
    if size != file.size:
        raise JobError(
            f"{file.name}: it has {file.size:,} bytes, but its index describes {size:,}; "
            "copy both again"
        )
    documents = bounds - 1 if bounds > 1 else sequences
    return TokenFile(
        file=file,
        dtype=_MEGATRON_DTYPES[code],
        tokens=size // itemsize,
        index=MegatronIndex(file=index, sequences=sequences, documents=documents),
    )


def _whole(found: TokenFile) -> TokenFile:
    dtype = np.dtype(found.dtype)
    if found.offset + found.tokens * dtype.itemsize != found.file.size:
        raise JobError(f"{found.file.name}: its size fits no array of {dtype}; copy it again")
    return found
