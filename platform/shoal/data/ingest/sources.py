"""Builds the source that `data.train` or `data.eval` names: files, random tokens, or a mixture."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from shoal.data import token_cache
from shoal.data.chat_template import DEFAULT
from shoal.data.ingest.end_tokens import EndTokens
from shoal.data.ingest.file_source import FileSource, Vocabulary
from shoal.data.ingest.files import RANDOM_TOKENS, find_files, holds_ids
from shoal.data.mixture import Mixture
from shoal.data.tokenizer_config import TEMPLATE, load_chat_templates
from shoal.data.tokenizers import files_of, load_tokenizer
from shoal.data.types import ParallelMap, Source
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
            return _RandomSource(vocabulary.size)
        return FileSource(key, paths, data, vocabulary, stride or data.seq_len)

    return source_or_mixture(sources, single)


def source_or_mixture(sources: Any, single: Callable[[Paths], Source]) -> Source | Mixture:
    if isinstance(sources[0], str):
        return single(sources)
    return Mixture([single(part.path) for part in sources], [part.weight for part in sources])


def text_files(data: Data, split: Split) -> list[AnyPath]:
    if (given := getattr(data, split)) is None:
        return []
    sources = [given] if isinstance(given[0], str) else [part.path for part in given]
    found = (find_files(f"data.{split}", paths) for paths in sources if paths != RANDOM_TOKENS)
    return [file for files in found for file in files if not holds_ids(file)]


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
        files[TEMPLATE] = load_chat_templates(data.chat_template)[DEFAULT].encode()
    return files


class _RandomSource:
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self.fingerprint = f"random-tokens-{vocab_size}"

    def prepare(self, folder: Path, parallel_map: ParallelMap) -> None:
        token_cache.write_random(folder, self._vocab_size)
