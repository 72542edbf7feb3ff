"""Scans a data file before training, to validate it and compute its fingerprint."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from shoal.data.ingest.chats import Chat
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
    has_documents: bool = False  # of text
    has_chats: bool = False
    end_tokens: Sequence[int] = ()  # those of the candidates that occur
    last_id: int | None = None
    has_unread_chats: bool = False


def cached(file: AnyPath, scan: partial[Scan]) -> Scan:
    """Returns `scan()`. A large file is scanned again only if its size or mtime has changed."""
    found = file.stat()
    if found.st_size < _CACHE_ABOVE_BYTES:
        return scan()
    key = repr((Scan._fields, found.st_size, found.st_mtime, scan.args))
    memo = machine_cache() / "surveys" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
    with suppress(OSError):
        if known := json_files.read(memo):
            return Scan(*known)
    result = scan()
    with suppress(OSError):
        json_files.write(memo, result)
    return result


def scan_text(
    file: AnyPath, column: Columns | None, with_chats: bool, tokenizer_fingerprint: str
) -> Scan:
    digest, size = hashlib.sha256(tokenizer_fingerprint.encode()), 0
    has_prompts = has_documents = has_chats = has_unread_chats = False
    between = b"" if kind_of(file) == "text" else b"\xff"  # no part of any UTF-8 text
    for record in read_documents(file, column, with_chats):
        if isinstance(record, Chat):
            digest.update(b"\xfe" + record.as_json().encode())
            size, has_chats = size + record.size, True
            continue
        blocks, prompt, beside_chat = record
        has_unread_chats |= beside_chat
        digest.update(between + prompt.encode() + between)
        size, has_prompts, has_documents = size + len(prompt), has_prompts or bool(prompt), True
        for block in blocks:
            digest.update(block.encode())
            size += len(block)
    kinds = has_prompts or has_chats, has_documents, has_chats
    return Scan(digest.hexdigest(), size, 0, 0, *kinds, has_unread_chats=has_unread_chats)


def scan_ids(stored: IdFile, vocab_size: int, end_candidates: Sequence[int]) -> Scan:
    digest, highest, last = hashlib.sha256(repr(stored.shape).encode()), 0, None
    found: list[int] = []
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
        found += [token for token in end_candidates if token not in found and np.any(ids == token)]
        last = int(ids[-1])
    size, rows = stored.size, stored.rows
    return Scan(digest.hexdigest(), size, rows, highest, end_tokens=found, last_id=last)
