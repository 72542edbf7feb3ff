"""The token files of a source, which hosts read by range as they are."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from shoal.data.cache.shards import Stored, TokenFile
from shoal.data.cache.store import TokenCache, in_threads, key_of
from shoal.data.ingest.conventions import Conventions
from shoal.data.ingest.end_tokens import EndTokens
from shoal.data.ingest.token_files import index_beside
from shoal.data.prepare import tasks
from shoal.data.prepare.survey import Copy, Survey, Surveyor
from shoal.job.data import Data
from shoal.job.path_keys import is_temporary, is_url
from shoal.storage.paths import as_path

_COPIED_BYTES_PER_S = 100e6
_PADDED_SHARE = 0.1  # of the rows; fewer that end in a repeated token may do so by chance


class TokenFiles:
    def __init__(
        self,
        files: Sequence[Stored],
        data: Data,
        conventions: Conventions,
        ends: EndTokens,
        cache: TokenCache,
    ) -> None:
        self._data, self._conventions, self._ends, self._cache = data, conventions, ends, cache
        samples = Surveyor.samples_for(files)
        self._is_small = samples is None
        surveyor = Surveyor(cache, data, ends.vocab_size, ends.candidates, samples)
        found = in_threads(lambda file: surveyor(file, index_beside(as_path(file.name))), files)
        self.surveys = [survey for survey in found if survey.file.tokens]
        self._unindexed = [s for s in self.surveys if not (s.file.index or s.file.row_length)]
        self._rows = [survey for survey in self.surveys if survey.file.row_length]

    @cached_property
    def end_tokens(self) -> tuple[int, ...]:
        if self._unindexed:
            return self._ends.in_token_files(self._unindexed)
        return () if self._ends.for_text is None else (self._ends.for_text,)

    @cached_property
    def pad_token(self) -> int | None:
        """The tokenizer's or the model's counts only if rows look padded with it."""
        token = self._conventions.pad_token
        is_used = self._data.pad_token is not None or self._padded_rows[token or 0]
        return token if self._rows and is_used else None

    def padding_in(self, survey: Survey) -> int:
        """Estimates the positions of a file of rows that hold padding."""
        if self.pad_token is None:
            return 0
        closing = survey.padded_rows.get(self.pad_token, 0) * (self.pad_token in self.end_tokens)
        sampled = max(0, survey.run_lengths.get(self.pad_token, 0) - closing)
        return sampled * survey.file.tokens // survey.sampled

    def readable(self, title: str, runner: tasks.Runner | None) -> dict[str, TokenFile]:
        """Returns the files by name, as hosts read them. It makes the copies that they need."""
        copied = [survey for survey in self.surveys if self._is_copied(survey)]
        copies = tasks.results(
            title,
            Copy(self._cache),
            copied,
            lambda survey: survey.file.file.size / _COPIED_BYTES_PER_S,
            runner,
        )
        files = {survey.file.file.name: self._in_place(survey.file) for survey in self.surveys}
        return files | {s.file.file.name: copy for s, copy in zip(copied, copies, strict=True)}

    @property
    def mtimes(self) -> tuple[str, str] | None:
        """Returns hashes of the names and of the times of the files that were only sampled."""
        sampled = [survey.file for survey in self.surveys if not survey.is_exact]
        files = [each.file for each in sampled] + [s.index.file for s in sampled if s.index]
        if not (files and self._data.check_mtime):
            return None
        return key_of([file.name for file in files]), key_of([file.mtime for file in files])

    def notices(self, about: str) -> Iterator[str]:
        if self._unindexed:
            yield from self._ends.token_file_notices(about, self._unindexed)
        rows = sum(survey.sampled // (survey.file.row_length or 1) for survey in self._rows)
        of_rows = f"of {rows:,} {'' if self._is_small else 'sampled '}rows"
        if self.pad_token is not None:
            count = self._padded_rows[self.pad_token]
            yield (
                f"{about}: the padding token {self.pad_token} is not trained on at either end of a "
                f"row; {count:,} {of_rows} have three or more there"
            )
        for token, count in self._padded_rows.most_common(1):
            if token != self.pad_token and count >= _PADDED_SHARE * rows:
                yield (
                    f"{about}: {count:,} {of_rows} begin or end in a run of the token {token}, "
                    f"which is trained on; if it is padding, set data.pad_token: {token}"
                )
        copies = any(self._is_copied(s) and not s.file.by_column for s in self.surveys)
        if copies and self._data.in_place is None and not self._is_small:
            yield (
                f"{about}: its token files are copied into the token cache, since hosts may not "
                "see this disk; if they do, set data.in_place: true"
            )

    @cached_property
    def _padded_rows(self) -> Counter[int]:
        return sum((Counter(survey.padded_rows) for survey in self._rows), Counter[int]())

    def _is_copied(self, survey: Survey) -> bool:
        name, cache = survey.file.file.name, self._cache.location
        if survey.file.by_column or self._data.in_place is not None:
            return survey.file.by_column or not self._data.in_place
        if is_url(name) or not cache:
            return False
        return self._is_small or is_url(cache) or is_temporary(Path(name))

    def _in_place(self, file: TokenFile) -> TokenFile:
        if not self._data.check_mtime:
            file = file.model_copy(deep=True)
            file.file.mtime = None
            if file.index:
                file.index.file.mtime = None
        return file
