"""Scans a data file before training, to validate it and compute its fingerprint."""

import hashlib
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from shoal.data.ingest.documents import read_documents
from shoal.data.ingest.files import kind_of
from shoal.data.ingest.id_files import IdFile
from shoal.errors import JobError
from shoal.job.data import Columns
from shoal.storage import json_files
from shoal.storage.paths import AnyPath, machine_cache

_CACHE_ABOVE_BYTES = 16 << 20


class Scan(NamedTuple):
    digest: str
    size: int  # characters or ids
    rows: int = 0
    highest_id: int = 0
    has_prompts: bool = False


def cached(file: AnyPath, scan: partial[Scan]) -> Scan:
    """Returns `scan()`. A large file is scanned again only if its size or mtime has changed."""
    found = file.stat()
    if found.st_size < _CACHE_ABOVE_BYTES:
        return scan()
    key = repr((Scan._fields, found.st_size, found.st_mtime, scan.args))
    # The folder keeps its released name, so that an upgrade rescans no corpus.
    memo = machine_cache() / "surveys" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
    with suppress(OSError):
        if known := json_files.read(memo):
            return Scan(*known)
    result = scan()
    with suppress(OSError):
        json_files.write(memo, result)
    return result


def scan_text(file: AnyPath, column: Columns | None, tokenizer_fingerprint: str) -> Scan:
    digest, size, has_prompts = hashlib.sha256(tokenizer_fingerprint.encode()), 0, False
    between = b"" if kind_of(file) == "text" else b"\xff"  # no part of any UTF-8 text
    for blocks, prompt in read_documents(file, column):
        digest.update(between + prompt.encode() + between)
        size, has_prompts = size + len(prompt), has_prompts or bool(prompt)
        for block in blocks:
            digest.update(block.encode())
            size += len(block)
    return Scan(digest.hexdigest(), size, has_prompts=has_prompts)


def scan_ids(stored: IdFile, vocab_size: int) -> Scan:
    digest, highest = hashlib.sha256(repr(stored.shape).encode()), 0
    for ids in stored.blocks():
        if (lowest := int(ids.min())) < 0:
            raise JobError(f"{stored.file}: holds the token id {lowest}; ids start at 0")
        if (highest := max(highest, int(ids.max()))) >= vocab_size:
            is_raw = kind_of(stored.file) == "bin"
            raise JobError(
                f"{stored.file}: holds the token id {highest}, but model.vocab_size = "
                f"{vocab_size}; raise it to {highest + 1} or more, or tokenize for this model"
                + f". It was read as {stored.dtype}, which data.token_dtype sets"
                * is_raw
            )
        digest.update(ids.astype("<u4").tobytes())
    return Scan(digest.hexdigest(), stored.size, stored.rows, highest)
