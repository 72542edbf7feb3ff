"""A trainer whose tokenizer says where it runs, and waits for a permit before each file."""

import os
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from shoal.data.ingest.conventions import Vocabulary
from shoal.data.sources import token_source
from support.trainers import Summing

FIRST_RECORD = "the first record of file "


class GatedTokenizer:
    fingerprint, vocab_size, end_token = "gated", 257, 256

    def __init__(self, folder):
        self._folder = folder

    def encode(self, texts):
        for file in (text.split()[-1] for text in texts if text.startswith(FIRST_RECORD)):
            import ray

            assert ray.get_runtime_context().get_task_id(), "the coordinator must read no text"
            node = ray.get_runtime_context().get_node_id()
            (self._folder / "started" / f"{file} {node} {os.getpid()}").touch()
            while not self._take_permit():
                time.sleep(0.05)
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def _take_permit(self):
        for permit in (self._folder / "permits").iterdir():
            with suppress(FileNotFoundError):
                permit.unlink()
                return True
        return False


class Gated(Summing):
    def source(self, data, split):
        tokenizer = GatedTokenizer(Path(data.train).parent)
        return token_source(data, split, Vocabulary(257, tokenizer))
