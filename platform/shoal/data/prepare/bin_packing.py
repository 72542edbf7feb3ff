"""Packs whole records into rows, so that each completion sees its prompt and little is padding."""

import bisect
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from shoal.data.cache import shards
from shoal.data.cache.manifest import Manifest
from shoal.data.cache.reader import TokenReader
from shoal.data.cache.shards import Shard, ShardWriter, Tokens
from shoal.data.cache.store import TokenCache, key_of

_CHUNK_TOKENS = 1 << 22  # records are reordered within this many tokens


class Unpacked(NamedTuple):
    manifest: Manifest  # of one shard
    version: str  # of its tokens


class Packed(BaseModel):
    train: Shard
    held_out: Shard
    counts: dict[str, int]
    longest: int  # record


@dataclass(frozen=True)
class Pack:
    """A task that writes a shard's records again, as rows to train on and rows to hold out."""

    cache: TokenCache
    seq_len: int
    held_out_fraction: float

    def finished(self, given: Unpacked) -> Packed | None:
        done = self.cache.get(f"shards/{self._key(given)}.json", Packed)
        parts = (done.train, done.held_out) if done else ()
        return done if all(self.cache.holds(part.name, part.size) for part in parts) else None

    def __call__(self, given: Unpacked) -> Packed:
        key, dtype = self._key(given), shards.dtype_for(given.manifest.vocab_size)
        counts, longest = Counter[str](), 0
        with (
            shards.writing_shard(self.cache, f"{key}-train", dtype) as train,
            shards.writing_shard(self.cache, f"{key}-held-out", dtype) as held_out,
        ):
            for chunk in _chunks(TokenReader(given.manifest, self.cache)):
                bounds = np.append(np.flatnonzero(chunk.starts), len(chunk.ids))
                records = np.stack([bounds[:-1], bounds[1:]], 1)
                is_held_out = _sample(len(records), self.held_out_fraction)
                counts.update(self._write(chunk, records[~is_held_out], train))
                counts.update(self._write(chunk, records[is_held_out], held_out))
                counts["held_out_documents"] += int(is_held_out.sum())
                longest = max(longest, int(np.diff(bounds).max()))
        done = Packed(train=train.shard, held_out=held_out.shard, counts=counts, longest=longest)
        self.cache.put(f"shards/{key}.json", done)
        return done

    def _key(self, given: Unpacked) -> str:
        manifest = given.manifest
        settings = shards.dtype_for(manifest.vocab_size), manifest.end_tokens
        return key_of("packed", given.version, settings, self.seq_len, self.held_out_fraction)

    def _write(self, chunk: Tokens, records: np.ndarray, writer: ShardWriter) -> Counter[str]:
        """A record that is too long is cut into parts, which overlap by a token."""
        length, counts, parts = self.seq_len + 1, Counter[str](), []
        scored_before = np.cumsum(~chunk.starts & ~chunk.unscored)
        for start, stop in records.tolist():
            counts["cut"] += stop - start > length
            counts["without_targets"] += bool(scored_before[stop - 1] == scored_before[start])
            first_scored = int(scored_before.searchsorted(scored_before[start], "right"))
            begin = start
            if start + length <= first_scored < stop:  # keep as much of the prompt as fits
                begin = min(stop - length, first_scored - length // 2)
                counts["dropped_tokens"] += begin - start
            for low in range(begin, stop - 1, self.seq_len):
                high = min(low + length, stop)
                if scored_before[high - 1] > scored_before[low]:
                    parts.append((low, high))
                elif stop - start > length:
                    counts["dropped_tokens"] += high - low - 1
        encoded, (start_flag, _) = shards.encode(chunk, writer.dtype), shards.flags(writer.dtype)
        for members in best_fit_decreasing([high - low for low, high in parts], length):
            row, used = np.full(length, shards.padding(writer.dtype), writer.dtype), 0
            for low, high in (parts[member] for member in members):
                row[used : used + high - low] = encoded[low:high]
                row[used] |= start_flag
                used += high - low
            writer.write(row)
            counts["row_padding"] += length - used
        return counts


def best_fit_decreasing(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Returns the indices in each bin. Both the bins and their indices are in ascending order."""
    bins: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # each open bin's room and number, sorted
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if (tightest := bisect.bisect_left(rooms, (lengths[index], 0))) < len(rooms):
            room, number = rooms.pop(tightest)
        else:
            room, number = capacity, len(bins)
            bins.append([])
        bins[number].append(index)
        if room > lengths[index]:
            bisect.insort(rooms, (room - lengths[index], number))
    return sorted(map(sorted, bins))


def _chunks(reader: TokenReader) -> Iterator[Tokens]:
    """Yields whole records, unless one is longer than a chunk."""
    start, total = 0, reader.manifest.tokens
    while start < total:
        chunk = reader.read(start, start + _CHUNK_TOKENS)
        chunk.starts[0] = True
        if start + _CHUNK_TOKENS < total and (last := int(np.flatnonzero(chunk.starts)[-1])):
            chunk = chunk.part(0, last)
        yield chunk
        start += len(chunk.ids)


def _sample(records: int, fraction: float) -> np.ndarray:
    """Chooses at least one record and never all. The legacy generator's stream is frozen."""
    count = min(max(1, round(records * fraction)), records - 1) if fraction else 0
    return np.random.RandomState(0).permutation(records) < count
