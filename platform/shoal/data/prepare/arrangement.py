"""Arranges a source's tokens as examples: packs its records, and sets the held-out part aside."""

from dataclasses import dataclass

from shoal.data.cache.manifest import Manifest
from shoal.data.cache.reader import TokenReader
from shoal.data.cache.store import TokenCache, key_of
from shoal.data.cache.windows import open_windows
from shoal.data.prepare import tasks
from shoal.data.prepare.bin_packing import Pack, Unpacked
from shoal.data.prepare.held_out import Split, hold_out
from shoal.data.prepare.report import Report
from shoal.data.prepare.tasks import Runner
from shoal.errors import JobError

_PACKED_TOKENS_PER_S = 5e6  # roughly, on one core


@dataclass(frozen=True)
class Arrangement:
    key: str  # the job's, such as `data.train`
    about: str
    cache: TokenCache
    seq_len: int
    stride: int
    fraction: float  # that is held out
    report: Report

    def packed(self, manifest: Manifest, versions: list[str], runner: Runner | None) -> Manifest:
        inputs = [
            Unpacked(manifest.model_copy(update={"shards": [shard]}), version)
            for shard, version in zip(manifest.shards, versions, strict=True)
        ]
        done = tasks.results(
            f"Packing {self.key}",
            Pack(self.cache, self.seq_len, self.fraction),
            inputs,
            lambda given: given.manifest.tokens / _PACKED_TOKENS_PER_S,
            runner,
        )
        for each in done:
            self.report.counts.update(each.counts)
            self.report.longest = max(self.report.longest, each.longest)
        train, held_out = [each.train for each in done], [each.held_out for each in done]
        cut, rest = (sum(shard.tokens for shard in shards) for shards in (train, held_out))
        if not cut:
            raise JobError(f"{self.about}: no record has a token to score; name other files")
        if self.fraction and not rest:
            raise self._too_few("record")
        return Manifest(
            shards=[shard for shard in train + held_out if shard.tokens],
            vocab_size=manifest.vocab_size,
            row_length=self.seq_len + 1,
            train=[(0, cut)],
            held_out=[(cut, cut + rest)],
        )

    def split(self, manifest: Manifest, version: str) -> Manifest:
        reader, documents = TokenReader(manifest, self.cache), self.report.counts["documents"]
        if manifest.row_length and documents < 2:
            raise self._too_few("row")
        name = f"splits/{key_of(version, self.fraction)}.json"
        split = self.cache.memoized(name, Split, lambda: hold_out(reader, documents, self.fraction))
        self.report.holds_out_tail = split.is_tail
        return manifest.model_copy(update={"train": split.train, "held_out": split.held_out})

    def count_examples(self, manifest: Manifest, key: str) -> None:
        windows = open_windows(self.cache, key, self.seq_len, self.stride)
        train, held_out = windows.split(self.fraction) if self.fraction else (windows, ())
        self.report.counts.update(
            examples=len(train) + len(held_out), held_out_examples=len(held_out)
        )
        if not manifest.row_length and self.stride == self.seq_len:
            targets = manifest.tokens - 1
            self.report.counts["row_padding"] = max(
                0, self.report.counts["examples"] * self.stride - targets
            )

    def _too_few(self, what: str) -> JobError:
        return JobError(f"data.eval = {self.fraction}: data.train has only one {what}; add more")
