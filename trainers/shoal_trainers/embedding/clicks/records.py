"""The cache of a source's examples: one memory-mapped file with a fixed-size record for each."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from shoal.data.corpus import Corpus, Stratified, held_out_start
from shoal.job.data import Data
from shoal_trainers.embedding.config import ClicksConfig

FORMAT = 1  # part of every source's fingerprint
FILE = "records.bin"


def record_type(config: ClicksConfig) -> np.dtype:
    fields: list[tuple[str, str, tuple[int, ...]]] = [("label", "<f4", ())]
    fields += [("numeric", "<f4", (len(config.numeric),))] * bool(config.numeric)
    for number, feature in enumerate(config.features):
        fields += [(f"ids.{feature_name(number)}", "<i4", (feature.max_ids,))]
        if feature.weights is not None:
            fields += [(f"weights.{feature_name(number)}", "<f4", (feature.max_ids,))]
    return np.dtype(fields)


def feature_name(number: int) -> str:
    """Names a feature by number, since a column's name is any text and may be used twice."""
    return f"feature_{number}"


@dataclass(frozen=True)
class Records:
    records: np.ndarray

    def __len__(self) -> int:
        return len(self.records)

    def example(self, index: int) -> bytes:
        return self.records[index].tobytes()

    def split(self, fraction: float) -> tuple[Self, Self]:
        cut = held_out_start(len(self), fraction)
        return type(self)(self.records[:cut]), type(self)(self.records[cut:])


def open_records(kind: np.dtype, folder: Path, data: Data) -> Corpus:
    records = Records(np.asarray(np.memmap(folder / FILE, kind, mode="r")))
    return records if data.tokenization_version == 1 else Stratified(records)
