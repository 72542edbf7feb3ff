"""Checks a job's Parquet and CSV files, and turns them into a cache of records."""

import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shoal.data.ingest.files import find_files
from shoal.errors import JobError
from shoal.job.data import Paths
from shoal.job.path_keys import SAMPLE
from shoal.storage.paths import AnyPath
from shoal.trainer import ParallelMap
from shoal_trainers.embedding.clicks import cells, records
from shoal_trainers.embedding.clicks.files import read_columns
from shoal_trainers.embedding.config import ClicksConfig

_MARKERS = ("_SUCCESS", "_metadata", "_common_metadata", "_committed_", "_started_")  # Spark's


class ClickSource:
    """Reads every file once to check and fingerprint it; writes nothing until `prepare`."""

    def __init__(self, config: ClicksConfig, key: str, min_examples: int, paths: Paths) -> None:
        if isinstance(paths, str) and paths.startswith(SAMPLE):
            raise JobError(f"{key} = {paths!r}: model.task = clicks needs Parquet or CSV files")
        self._config, self._key, self._kind = config, key, records.record_type(config)
        self._files = [
            file for file in find_files(key, paths) if not file.name.startswith(_MARKERS)
        ]
        digest, rows = hashlib.sha256(repr((records.FORMAT, self._kind.descr)).encode()), 0
        for block in self._blocks():
            digest.update(block.tobytes())
            rows += len(block)
        if rows < min_examples:
            raise JobError(f"{key} = {paths!r}: it has {rows} rows; give {min_examples} or more")
        self.fingerprint = digest.hexdigest()[:20]

    def prepare(self, folder: Path, parallel_map: ParallelMap) -> None:
        with (folder / records.FILE).open("wb") as file:
            file.writelines(block.tobytes() for block in self._blocks())
            file.flush()
            os.fsync(file.fileno())

    def corpus(self, folder: Path) -> records.Records:
        return records.Records.open(self._kind, folder)

    def _blocks(self) -> Iterator[np.ndarray]:
        names = [self._config.label, *self._config.inputs]
        for file in self._files:
            done = 0
            for columns in read_columns(self._key, file, names):
                yield self._encoded(dict(zip(names, columns, strict=True)), file, done)
                done += len(columns[0])

    def _encoded(self, columns: dict[str, pa.Array], file: AnyPath, done: int) -> np.ndarray:
        def read(name: str, convert: Callable[..., np.ndarray], *settings: Any) -> np.ndarray:
            try:
                return convert(columns[name], *settings)
            except cells.BadCell as error:
                cell = f"row {done + error.row + 1}, column {name!r}"
                raise JobError(f"{self._key} = {str(file)!r}, {cell}: {error}") from None

        config, tables = self._config, {table.name: table for table in self._config.tables}
        block = np.zeros(len(columns[config.label]), self._kind)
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
