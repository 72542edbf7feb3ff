"""The data sources of a job's stages, as its trainer makes them."""

from collections.abc import Iterator

from shoal.data.mixture import Mixture, parts_of
from shoal.data.prepare.source import FileSource
from shoal.data.staging import Staging
from shoal.data.types import HasNotices, ParallelMap, Source
from shoal.driver.stage_length import steps_for_epochs
from shoal.errors import MissingInput
from shoal.job.data import Data
from shoal.job.schema import StageConfig
from shoal.job.spec import Split
from shoal.rundir.directory import RunDirectory
from shoal.trainer import ReadsData, Trainer

# No `FileSource` depends on these keys, and making one looks up each of its files.
_FOR_STEPS = {
    "batch_size",
    "microbatch_size",
    "shuffle",
    "limit",
    "eval_every_steps",
    "eval_batches",
}


class JobSources:
    """Asks the trainer about each source once, however many stages share it.

    With `defer`, a source that would take long to prepare goes into `unprepared`, and its stages
    are checked as if they had no data.
    """

    def __init__(self, trainer: Trainer, staging: Staging, with_data: bool, defer: bool) -> None:
        self._trainer, self.staging = trainer, staging
        self._with_data, self._defer = with_data, defer
        self._known: dict[tuple[Split, str], Source | Mixture] = {}
        self._uncounted: list[str] = []
        self.unprepared: list[FileSource] = []

    def of(self, data: Data) -> dict[str, Source | Mixture]:
        """Returns the sources by split, or by `eval/<name>` for a named set."""
        if not (self._with_data and isinstance(self._trainer, ReadsData)):
            return {}
        found = {"train": self._source(self._trainer, data, "train")}
        for name, own in {} if isinstance(data.eval, float) else data.eval_sets.items():
            found[name] = self._source(self._trainer, own, "eval")
        return found if all(map(self._is_ready, found.values())) else {}

    def steps_for_epochs(self, index: int, stage: StageConfig) -> int:
        """A plan needs no data, but it counts any that is here."""
        if not isinstance(self._trainer, ReadsData):
            return steps_for_epochs(index, stage, None, self.staging)
        try:
            source = self._source(self._trainer, stage.data, "train")
        except MissingInput as error:
            if self._with_data:
                raise
            return self._one_step(stage, str(error))
        if not self._is_ready(source):
            return self._one_step(stage, "its data is not tokenized yet; shoal preview counts it")
        return steps_for_epochs(index, stage, source, self.staging)

    def notices(self) -> list[str]:
        parts = [part for part in self._prepared() if isinstance(part, HasNotices)]
        found = (notice for part in parts for notice in part.notices())
        return [*self._uncounted, *dict.fromkeys(found), *dict.fromkeys(self._overlaps())]

    def summaries(self) -> list[str]:
        files = [part for part in self._prepared() if isinstance(part, FileSource)]
        return [*dict.fromkeys(source.summary() for source in files)]

    def store(self, directory: RunDirectory, parallel_map: ParallelMap) -> None:
        """Puts the prepared data where hosts read it."""
        for source in self._prepared():
            if isinstance(source, FileSource):
                source.cache.publish()
            elif not directory.has_data(source.fingerprint):
                (folder := directory.data / source.fingerprint).mkdir(parents=True, exist_ok=True)
                if not self.staging.hand_over(source, folder):
                    source.prepare(folder, parallel_map)
                directory.commit_data(source.fingerprint)

    def _source(self, trainer: ReadsData, data: Data, split: Split) -> Source | Mixture:
        own, of_files = (split, repr(data)), (split, repr(data.model_dump(exclude=_FOR_STEPS)))
        if known := self._known.get(own) or self._known.get(of_files):
            return known
        files = _file_sources(source := trainer.source(data, split))
        self._known[of_files if files == parts_of(source) else own] = source
        self.unprepared += [part for part in files if self._defer and not part.is_quick()]
        return source

    def _overlaps(self) -> Iterator[str]:
        def of(split: Split) -> list[FileSource]:
            sources = (source for (own, _), source in self._known.items() if own == split)
            return [part for source in sources for part in _file_sources(source)]

        trained = {file for source in of("train") for file in source.files}
        for source in of("eval"):
            if shared := [file for file in source.files if file in trained]:
                yield f"{source.about}: {shared[0].name} is trained on too, so it is not held out"

    def _is_ready(self, source: Source | Mixture) -> bool:
        return not any(part in self.unprepared for part in parts_of(source))

    def _one_step(self, stage: StageConfig, reason: str) -> int:
        self._uncounted.append(f"stage {stage.name} is planned as one step: {reason}")
        return 1

    def _prepared(self) -> list[Source]:
        parts = [part for source in self._known.values() for part in parts_of(source)]
        return [part for part in parts if self._with_data and self._is_ready(part)]


def _file_sources(source: Source | Mixture) -> list[FileSource]:
    return [part for part in parts_of(source) if isinstance(part, FileSource)]
