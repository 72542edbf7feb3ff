"""All of a data set's examples, once each."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from shoal.data.mixture import cursors_of, parts_of
from shoal.data.token_cache import RandomTokens, open_tokens
from shoal.errors import JobError
from shoal.inference.saved_model import SavedModel
from shoal.job.schema import Job
from shoal.trainer import Batch, ReadsData


class WholeSet:
    def __init__(self, saved: SavedModel, job: Job, scratch: Path) -> None:
        assert isinstance(saved.trainer, ReadsData)
        self._parts: list[tuple[Any, int]] = []
        data = job.data.model_copy(update={"shuffle": False})
        for part in parts_of(saved.trainer.source(data, "train")):
            if not (folder := scratch / part.fingerprint).exists():
                folder.mkdir()
                part.prepare(folder, map)
            if isinstance(corpus := open_tokens(folder, data.seq_len, data.seq_len), RandomTokens):
                raise JobError("DATA = 'sample:random-tokens' has no end; name files")
            changes = {"data": data, "data_root": scratch, "draws": {"eval": cursors_of(part)}}
            stage = saved.trainer.stage(saved.spec.model_copy(update=changes), saved.layout)
            self._parts.append((stage, len(corpus)))

    def __len__(self) -> int:
        return sum(length for _, length in self._parts)

    def batches(self, size: int) -> Iterator[Batch]:
        for stage, length in self._parts:
            for start in range(0, length, size):
                yield stage.examples("eval", np.arange(start, min(start + size, length)))
