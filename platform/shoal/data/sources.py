"""Builds the source that `data.train` or `data.eval` names: files, random tokens, or a mixture."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

from shoal.data.ingest.conventions import Vocabulary
from shoal.data.ingest.documents import read_records
from shoal.data.ingest.end_tokens import EndTokens
from shoal.data.ingest.files import RANDOM_TOKENS, find_files, holds_ids
from shoal.data.ingest.formats import kind_of
from shoal.data.ingest.records import Reading, Tally, TokenRecord
from shoal.data.ingest.selection import select_files
from shoal.data.legacy.scan import kind_in_0_1
from shoal.data.legacy.source import LegacySource
from shoal.data.mixture import Mixture
from shoal.data.prepare.source import FileSource
from shoal.data.random_tokens import RandomSource
from shoal.data.tokenizer_config import load_chat_templates, with_templates
from shoal.data.tokenizers import files_of, load_tokenizer
from shoal.data.types import Source
from shoal.errors import JobError
from shoal.job.data import Data, Paths
from shoal.job.spec import Split
from shoal.storage.paths import AnyPath


def token_source(
    data: Data, split: Split, vocabulary: Vocabulary, stride: int | None = None
) -> Source | Mixture:
    """Examples start `stride` tokens apart, or else `data.seq_len`."""
    key, sources = f"data.{split}", getattr(data, split)
    if sources is None:
        raise JobError(f"{key} is missing: give files, or sample:python-stdlib to try things out")

    def single(paths: Paths) -> Source:
        if paths == RANDOM_TOKENS:
            return RandomSource(vocabulary.size)
        kind = LegacySource if data.tokenization_version == 1 else FileSource
        return kind(key, paths, data, vocabulary, stride or data.seq_len)

    return source_or_mixture(sources, single)


def source_or_mixture(sources: Any, single: Callable[[Paths], Source]) -> Source | Mixture:
    if isinstance(sources[0], str):
        return single(sources)
    return Mixture([single(part.path) for part in sources], [part.weight for part in sources])


def paths_of(given: Any) -> list[Paths]:
    """Returns the paths of each source in a value of `data.train`."""
    return [given] if isinstance(given[0], str) else [part.path for part in given]


def text_files(data: Data, split: Split) -> list[AnyPath]:
    """Returns the split's files that need a tokenizer, as judged by each source's first record."""
    given, key, found = getattr(data, split), f"data.{split}", []
    for paths in paths_of(given) if given else ():
        if paths == RANDOM_TOKENS:
            continue
        if data.tokenization_version == 1:
            found += [f for f in find_files(key, paths) if kind_in_0_1(f) not in ("npy", "bin")]
            continue
        files = [file for file in select_files(key, paths).files if not holds_ids(file)]
        found += files if files and not _has_id_records(files[0], data) else []
    return found


def _has_id_records(file: AnyPath, data: Data) -> bool:
    if kind_of(file) in ("text", "csv"):
        return False
    reading = Reading(data.column, skip_bad_records=data.skip_bad_records)
    with closing(read_records(file, reading, Tally())) as records:  # type: ignore[type-var]
        return isinstance(next(records, None), TokenRecord)


def end_token_of(tokenizer: str, data: Data, vocabulary: Vocabulary) -> int | None:
    """Returns the token that ends a document of text under the named tokenizer."""
    return EndTokens(
        data, load_tokenizer(tokenizer), vocabulary.end_tokens, vocabulary.size
    ).for_text


def tokenizer_files(tokenizer: str, data: Data, vocabulary: Vocabulary) -> dict[str, bytes]:
    """Returns the files with which other programs tokenize and render chats as the job does."""
    end_token = None if tokenizer == "bytes" else end_token_of(tokenizer, data, vocabulary)
    files = files_of(tokenizer, end_token)
    if data.chat_template:
        return with_templates(files, load_chat_templates(data.chat_template))
    return files
