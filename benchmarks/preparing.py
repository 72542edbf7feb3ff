"""The rate and the memory of preparing a corpus through `shoal run`, against `tokenizers` alone."""

import argparse
import itertools
import json
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from harness import ShoalRun, small_moe
from shoal.data.ingest.files import PYTHON_STDLIB, find_files
from shoal.data.tokenizers import TextTokenizer, load_tokenizer

DOCUMENT_CHARACTERS = 4000  # as in web text
BATCH_DOCUMENTS = 1000


def documents() -> list[str]:
    """One copy of Python's standard library."""
    text = "".join(f.read_bytes().decode(errors="replace") for f in find_files("", PYTHON_STDLIB))
    return [text[n : n + DOCUMENT_CHARACTERS] for n in range(0, len(text), DOCUMENT_CHARACTERS)]


def write_corpus(path: Path, characters: int) -> None:
    """Each document is numbered, since equal shards would be tokenized only once."""
    with path.open("w") as file:
        texts = itertools.islice(itertools.cycle(documents()), characters // DOCUMENT_CHARACTERS)
        for number, text in enumerate(texts):
            numbered = f"{number} {text}"
            file.write(
                json.dumps({"text": numbered}) + "\n" if path.suffix == ".jsonl" else numbered
            )


def library_rate(tokenizer: TextTokenizer) -> float:
    """Megabytes a second from the library's fastest call, on texts in memory, with all cores."""
    texts, began = documents() * 3, time.monotonic()
    for start in range(0, len(texts), BATCH_DOCUMENTS):
        batch = texts[start : start + BATCH_DOCUMENTS]
        tokenizer.backend.encode_batch_fast(batch, add_special_tokens=False)
    return sum(map(len, texts)) / 1e6 / (time.monotonic() - began)


def measure(megabytes: int, suffix: str, tokenizer: str) -> tuple[float, float, float]:
    """Returns the seconds before preparing and in it, and the largest process's peak in MiB."""
    with tempfile.TemporaryDirectory() as name:
        write_corpus(corpus := Path(name, f"corpus{suffix}"), megabytes * 10**6)
        settings = {"data.train": corpus, "data.tokenizer": tokenizer, "cluster.slices": 1}
        settings |= {"model.vocab_size": load_tokenizer(tokenizer).vocab_size}
        job, peak, preparing_at = small_moe(Path(name), settings), 0, None
        began, log = time.monotonic(), Path(name, "console.txt")
        with ShoalRun(job, {"SHOAL_CACHE": name}) as training:
            coordinator = psutil.Process(training.process.pid)
            while not any(training.directory.token_cache.glob("v1/manifests/*.json")):
                assert training.process.poll() is None, log.read_text()
                if not preparing_at and "Preparing" in log.read_text():
                    preparing_at = time.monotonic()
                with suppress(psutil.NoSuchProcess):
                    tasks = [p for p in coordinator.children(True) if p.name().startswith("ray::_")]
                    peak = max(peak, *(p.memory_info().rss for p in (coordinator, *tasks)))
                time.sleep(0.25)
            preparing_at = preparing_at or began
            return preparing_at - began, time.monotonic() - preparing_at, peak / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--suffix", choices=(".txt", ".jsonl"), default=".jsonl")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    given = parser.parse_args()
    tokenizer = load_tokenizer(given.tokenizer)
    for megabytes in given.megabytes:
        before = library_rate(tokenizer)
        launch_s, seconds, peak = measure(megabytes, given.suffix, given.tokenizer)
        rate, library = megabytes / seconds, (before + library_rate(tokenizer)) / 2
        print(
            f"{megabytes:5} MB: launch {launch_s:.1f} s, preparing {seconds:.1f} s, "
            f"{rate:.2f} MB/s, {rate / library:.0%} of the library's {library:.2f}; "
            f"largest process {peak:.0f} MiB",
            flush=True,
        )


if __name__ == "__main__":
    main()
