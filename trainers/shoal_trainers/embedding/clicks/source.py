"""Checks a job's Parquet, Arrow and CSV files, and turns them into a cache of records."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shoal.data.corpus import Corpus
from shoal.data.ingest.files import find_files
from shoal.data.ingest.selection import select_files
from shoal.errors import JobError
from shoal.job.data import Data, Paths
from shoal.job.path_keys import SAMPLE
from shoal.storage.paths import AnyPath
from shoal.trainer import ParallelMap
from shoal_trainers.embedding.clicks import cells, records
from shoal_trainers.embedding.clicks.decimals import AmbiguousNumber, Decimals
from shoal_trainers.embedding.clicks.files import Rows, read_columns
from shoal_trainers.embedding.config import ClicksConfig

_MARKERS = ("_SUCCESS", "_metadata", "_common_metadata", "_committed_", "_started_")  # Spark's
_COLUMNS_SHOWN = 5


class ClickSource:
    """Reads every file once to check and fingerprint it; writes nothing until `prepare`."""

    def __init__(
        self, config: ClicksConfig, data: Data, key: str, min_examples: int, paths: Paths
    ) -> None:
        if isinstance(paths, str) and paths.startswith(SAMPLE):
            raise JobError(f"{key} = {paths!r}: model.task = clicks needs Parquet or CSV files")
        self._config, self._data, self._kind = config, data, records.record_type(config)
        self._key, self._file_notices = key, list[str]()
        if data.tokenization_version == 1:
            self._files = [f for f in find_files(key, paths) if not f.name.startswith(_MARKERS)]
        else:
            self._files, self._file_notices = select_files(key, paths)
        digest, self.rows = hashlib.sha256(repr((records.FORMAT, self._kind.descr)).encode()), 0
        for block in self._blocks():
            digest.update(block.tobytes())
            self.rows += len(block)
        if self.rows < min_examples:
            problem = f"{key} = {paths!r}: it has {self.rows} rows; give {min_examples} or more"
            raise JobError("\n".join([problem, *self.notices()]))
        self.fingerprint = digest.hexdigest()[:20]

    def notices(self) -> Iterator[str]:
        """Yields what is left out of the data, or filled in."""
        yield from self._file_notices
        if self._titles:
            count, first = sum(self._titles.values()), next(iter(self._titles))
            yield f"{self._key}: left out {_rows(count)} above a header, first in {first}"
        if self._skipped:
            counts = f"{_rows(self._skipped)} of {self._skipped + self.rows:,}"
            yield f"{self._key}: skipped {counts} as bad. The first found is {self._first_skipped}"
        if gaps := [f"{name!r} in {count:,}" for name, count in (+self._gaps).most_common()]:
            shown = ", ".join(gaps[:_COLUMNS_SHOWN]) + ", ..." * (len(gaps) > _COLUMNS_SHOWN)
            yield (
                f"{self._key}: values are missing from its {_rows(self.rows)}: {shown}. A missing "
                "number is read as 0, and a missing id as padding"
            )

    def counts(self) -> dict[str, int]:
        """A row counts as a document of one token, as it does for a stage's `tokens`."""
        rows = dict.fromkeys(("documents", "tokens", "scored_tokens"), self.rows)
        return rows | {"skipped_records": self._skipped}

    def prepare(self, folder: Path, parallel_map: ParallelMap) -> None:
        with (folder / records.FILE).open("wb") as file:
            file.writelines(block.tobytes() for block in self._blocks())
            file.flush()
            os.fsync(file.fileno())

    def corpus(self, folder: Path) -> Corpus:
        return records.open_records(self._kind, folder, self._data)

    def _blocks(self) -> Iterator[np.ndarray]:
        self._skipped, self._first_skipped, self._titles = 0, "", dict[AnyPath, int]()
        self._gaps = Counter[str]()
        names = [self._config.label, *self._config.inputs]
        for file in self._files:
            decimals = Decimals(self._config.decimal)
            for rows in read_columns(file, names, self._data, self._reject):
                if rows.title_rows:
                    self._titles[file] = rows.title_rows
                columns = dict(zip(names, rows.columns, strict=True))
                if self._data.tokenization_version != 1:
                    columns |= self._plain_numbers(columns, decimals, file, rows)
                yield self._filled(self._sound_records(columns, file, rows))

    def _filled(self, block: np.ndarray) -> np.ndarray:
        """Counts each column's rows that have no value, and makes missing numbers 0."""
        gaps = {}
        for number, feature in enumerate(self._config.features):
            ids = block[f"ids.{records.feature_name(number)}"]
            gaps[feature.column] = int((ids < 0).all(1).sum())
        for number, name in enumerate(self._config.numeric):
            is_missing = np.isnan(block["numeric"][:, number])
            block["numeric"][is_missing, number] = 0
            gaps[name] = int(is_missing.sum())
        self._gaps.update(gaps)
        return block

    def _reject(self, where: str, reason: str, count: int = 1) -> None:
        if not self._data.skip_bad_records:
            raise JobError(
                f"{self._key}: {where}: {reason}. To leave such rows out, set "
                "data.skip_bad_records: true"
            )
        self._first_skipped = self._first_skipped or f"{where}: {reason}"
        self._skipped += count

    def _plain_numbers(
        self, columns: dict[str, pa.Array], decimals: Decimals, file: AnyPath, rows: Rows
    ) -> dict[str, pa.Array]:
        config = self._config
        hashed = {table.name for table in config.tables if table.hashed}
        kept = {f.column for f in config.features if f.table in hashed or f.max_ids > 1}
        numbers = {name: column for name, column in columns.items() if name not in kept}
        lists = [f.weights for f in config.features if f.weights and f.max_ids > 1]
        try:
            return decimals.plain(numbers, dict.fromkeys(lists, config.separator), rows.delimiter)
        except AmbiguousNumber as error:  # skipping these would drop a whole range of values
            where = _place(file, rows, error.row, error.column)
            raise JobError(f"{self._key}: {where}: {error}") from None

    def _sound_records(self, columns: dict[str, pa.Array], file: AnyPath, rows: Rows) -> np.ndarray:
        kept = np.arange(len(rows.places))
        while True:
            try:
                return _encoded(self._config, columns)
            except _BadColumn as error:
                name, fault = error.args
                is_sound = np.ones(len(kept), bool)
                is_sound[fault.rows] = False
                where = _place(file, rows, kept[fault.row], name)
                self._reject(where, str(fault), int((~is_sound).sum()))
                columns = {name: column.filter(is_sound) for name, column in columns.items()}
                kept = kept[is_sound]


class _BadColumn(Exception):
    """Its arguments are the column's name and a `BadCell`."""


def _encoded(config: ClicksConfig, columns: dict[str, pa.Array]) -> np.ndarray:
    def read(name: str, convert: Callable[..., np.ndarray], *settings: Any) -> np.ndarray:
        try:
            return convert(columns[name], *settings)
        except cells.BadCell as error:
            raise _BadColumn(name, error) from None

    tables = {table.name: table for table in config.tables}
    block = np.zeros(len(columns[config.label]), records.record_type(config))
    block["label"] = read(config.label, cells.labels)
    for number, name in enumerate(config.numeric):
        block["numeric"][:, number] = read(name, cells.numbers)
    for number, feature in enumerate(config.features):
        name, table = records.feature_name(number), tables[feature.table]
        ids = read(feature.column, cells.ids, feature, table, config.separator)
        block[f"ids.{name}"] = ids
        if feature.weights is not None:
            settings = feature, config.separator, ids
            block[f"weights.{name}"] = read(feature.weights, cells.weights, *settings)
    return block


def _place(file: AnyPath, rows: Rows, row: int, column: str) -> str:
    return f"{file}, {rows.unit} {rows.places[row]}, column {column!r}"


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"
