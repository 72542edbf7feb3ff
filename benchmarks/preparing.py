"""The time and the coordinator's memory to prepare a corpus, by its size, through `shoal run`."""

import argparse
import itertools
import json
import tempfile
import time
from pathlib import Path

import psutil

from harness import ShoalRun, small_moe
from shoal.data.ingest.files import PYTHON_STDLIB, find_files
from shoal.data.tokenizers import load_tokenizer


def write_corpus(path: Path, size: int) -> None:
    texts = [file.read_bytes().decode(errors="replace") for file in find_files("", PYTHON_STDLIB)]
    if path.suffix == ".jsonl":
        texts = [json.dumps({"text": text}) + "\n" for text in texts]
    with path.open("w") as file:
        for text in itertools.cycle(texts):
            if (size := size - file.write(text)) <= 0:
                return


def measure(megabytes: int, suffix: str, tokenizer: str) -> tuple[float, float]:
    """From the command's start until the cache is complete."""
    with tempfile.TemporaryDirectory() as name:
        write_corpus(corpus := Path(name, f"corpus{suffix}"), megabytes * 10**6)
        settings = {"data.train": corpus, "data.tokenizer": tokenizer}
        settings |= {"model.vocab_size": load_tokenizer(tokenizer).vocab_size}
        job, began, peak = small_moe(Path(name), settings), time.monotonic(), 0
        with ShoalRun(job, {"SHOAL_CACHE": name}) as training:
            coordinator = psutil.Process(training.process.pid)
            while not any(training.directory.data.glob("*/ready.json")):
                assert training.process.poll() is None, Path(name, "console.txt").read_text()
                workers = [p for p in coordinator.children(True) if p.name().startswith("ray::_")]
                peak = max(peak, *(p.memory_info().rss for p in (coordinator, *workers)))
                time.sleep(0.2)
            return time.monotonic() - began, peak / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--suffix", choices=(".txt", ".jsonl"), default=".jsonl")
    parser.add_argument("--tokenizer", default="bytes")
    given = parser.parse_args()
    for megabytes in given.megabytes:
        seconds, peak = measure(megabytes, given.suffix, given.tokenizer)
        print(
            f"{megabytes:6} MB {seconds:8.1f} s {peak:6.0f} MiB in the largest process", flush=True
        )


if __name__ == "__main__":
    main()
