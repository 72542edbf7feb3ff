"""Reads ranges of a manifest's tokens."""

import bisect
import functools
import itertools
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from shoal.data.cache import shards
from shoal.data.cache.manifest import Manifest
from shoal.data.cache.megatron import DocumentStarts
from shoal.data.cache.shards import Shard, Stored, TokenFile, Tokens
from shoal.data.cache.store import TokenCache
from shoal.data.padding import without_padding
from shoal.errors import JobError, MissingInput
from shoal.storage import paths
from shoal.storage.paths import AnyPath

_RECHECK_S = 60.0  # of an object in a bucket; a file on a disk is checked at every read
_BLOCK_BYTES, _KEPT_BLOCKS = 1 << 20, 1 << 11
_KEPT_TOKENS = 1 << 28  # they fit in those blocks at 64 bits each


class TokenReader:
    """With `keep_blocks`, for tiny examples, it keeps a source in memory if that fits."""

    def __init__(self, manifest: Manifest, cache: TokenCache, keep_blocks: bool = False) -> None:
        self.manifest, self._cache = manifest, cache
        keep_blocks = self._keep_blocks = keep_blocks and manifest.tokens <= _KEPT_TOKENS
        self._offsets = offsets_of([shard.tokens for shard in manifest.shards])
        self._checked_at: dict[str, float] = {}
        indices = [s.index.file for s in manifest.shards if isinstance(s, TokenFile) and s.index]
        self._keep_indices = keep_blocks or sum(file.size for file in indices) <= _BLOCK_BYTES
        self._block = functools.lru_cache(_KEPT_BLOCKS)(_read_block)

    def read(self, start: int, stop: int) -> Tokens:
        """Returns the tokens without padding. The first one's `starts` flag may be missing."""
        parts = []
        for number, low, high in overlaps(self._offsets, start, stop):
            shard = self.manifest.shards[number]
            if isinstance(shard, Shard):
                parts.append(self._of_shard(shard, low, high))
            else:
                parts.append(self._of_token_file(shard, low, high))
        return joined(parts)

    def _of_shard(self, shard: Shard, start: int, stop: int) -> Tokens:
        path, itemsize = self._cache.path(shard.name), np.dtype(shard.dtype).itemsize
        try:
            content = self._bytes(path, start * itemsize, stop * itemsize, self._keep_blocks)
        except (FileNotFoundError, EOFError):
            raise MissingInput(
                f"{path} is missing or cut short. Every host must see data.cache; if it does, "
                "run the same command again, which makes the shard anew"
            ) from None
        return shards.decode(np.frombuffer(content, shard.dtype))

    def _of_token_file(self, source: TokenFile, start: int, stop: int) -> Tokens:
        itemsize, manifest = np.dtype(source.dtype).itemsize, self.manifest
        low, high = (source.offset + token * itemsize for token in (start, stop))
        ids = np.frombuffer(
            self._unchanged(source.file, self._keep_blocks, low, high), source.dtype
        )
        check_ids(source, ids, start, manifest.vocab_size)
        starts = np.zeros(len(ids), bool)
        if source.row_length:
            kept = without_padding(ids, manifest.pad_token, manifest.end_tokens)
            return Tokens(ids, starts, np.zeros_like(starts)).part(kept.start, kept.stop or 1)
        if source.index:
            read = functools.partial(self._unchanged, source.index.file, self._keep_indices)
            documents = DocumentStarts(source.index, read, source.tokens, itemsize)
            starts[documents.within(start, stop) - start] = True
        else:
            starts[1:] = np.isin(ids[:-1], manifest.end_tokens, kind="sort")
        starts[0] = start == 0
        return Tokens(ids, starts, np.zeros_like(starts))

    def _unchanged(self, file: Stored, keep: bool, start: int, stop: int) -> bytes:
        path = self._cache.path(file.name) if file.is_copy else paths.as_path(file.name)
        now = time.monotonic()
        if isinstance(path, Path) or now - self._checked_at.get(file.name, -np.inf) > _RECHECK_S:
            self._checked_at[file.name] = now
            _check_unchanged(path, file)
        return self._bytes(path, start, stop, keep)

    def _bytes(self, path: AnyPath, start: int, stop: int, keep: bool) -> bytes:
        if not keep:
            content = paths.read_range(path, start, stop)
        else:
            first, skipped = divmod(start, _BLOCK_BYTES)
            blocks = (self._block(path, n) for n in range(first, (stop - 1) // _BLOCK_BYTES + 1))
            content = b"".join(blocks)[skipped : skipped + stop - start]
        if len(content) < stop - start:
            raise EOFError(f"{path} is cut short")
        return content


def check_ids(source: TokenFile, ids: np.ndarray, start: int, vocab_size: int) -> None:
    """`ids` are the file's from token `start` on."""
    if (lowest := int(ids.min())) < 0:
        raise JobError(f"{source.file.name}: holds the token id {lowest}; ids start at 0")
    if (highest := int(ids.max())) >= vocab_size:
        is_raw = not (source.offset or source.index)
        raise JobError(
            f"{source.file.name}: holds the token id {highest} at position "
            f"{start + int(ids.argmax())}, but model.vocab_size = {vocab_size}; raise it to "
            f"{highest + 1} or more, or tokenize for this model"
            + f". It was read as {np.dtype(source.dtype)}, which data.token_dtype sets"
            * is_raw
        )


def offsets_of(lengths: Sequence[int]) -> list[int]:
    return [*itertools.accumulate(lengths, initial=0)]


def overlaps(offsets: Sequence[int], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Yields each of some concatenated parts that the range touches, and the range within it."""
    stop = min(stop, offsets[-1])
    while start < stop:
        number = bisect.bisect_right(offsets, start) - 1
        end = min(stop, offsets[number + 1])
        yield number, start - offsets[number], end - offsets[number]
        start = end


def joined(parts: Sequence[Tokens]) -> Tokens:
    if len(parts) == 1:
        return parts[0]
    ids, starts, unscored = zip(*parts, strict=True)
    every_id = np.concatenate(ids, dtype=np.int64, casting="unsafe")
    return Tokens(every_id, np.concatenate(starts), np.concatenate(unscored))


def _read_block(path: AnyPath, number: int) -> bytes:
    return paths.read_range(path, number * _BLOCK_BYTES, (number + 1) * _BLOCK_BYTES)


def _check_unchanged(path: AnyPath, expected: Stored) -> None:
    try:
        found = path.stat()
    except FileNotFoundError:
        raise MissingInput(
            f"{path} is not on this host, and hosts read token files in place; put it where every "
            "host sees it, or set data.in_place: false"
        ) from None
    if found.st_size != expected.size or expected.mtime not in (None, found.st_mtime):
        remedy = "; if its content is the same, set data.check_mtime: false"
        raise JobError(
            f"{path} has changed since the launch" + remedy * (found.st_size == expected.size)
        )
