"""The rate and the memory of preparing a corpus through `shoal run`, against `tokenizers` alone."""

import argparse
import itertools
import json
import signal
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from harness import ShoalRun, send, small_moe
from shoal.data.ingest.files import PYTHON_STDLIB, find_files
from shoal.data.tokenizers import TextTokenizer, load_tokenizer

DOCUMENT_CHARACTERS = 4000  # as in web text
BATCH_DOCUMENTS = 1000
TURN_S = 3.0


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


class Library:
    """Times the library's fastest call, on texts in memory and with all cores."""

    def __init__(self, tokenizer: TextTokenizer) -> None:
        self._backend, self._texts = tokenizer.backend, itertools.cycle(documents())
        self.megabytes = self.seconds = 0.0

    def take_turn(self) -> None:
        batch, began = [*itertools.islice(self._texts, BATCH_DOCUMENTS)], time.time()
        self._backend.encode_batch_fast(batch, add_special_tokens=False)
        self.seconds += time.time() - began
        self.megabytes += sum(map(len, batch)) / 1e6


def measure(megabytes: int, suffix: str, tokenizer_name: str) -> None:
    """The run is paused for each of the library's turns, so that both see the machine's drift."""
    tokenizer = load_tokenizer(tokenizer_name)
    Library(tokenizer).take_turn()  # fills its cache of words
    library, peak = Library(tokenizer), 0
    with tempfile.TemporaryDirectory() as name:
        write_corpus(corpus := Path(name, f"corpus{suffix}"), megabytes * 10**6)
        settings = {"data.train": corpus, "data.tokenizer": tokenizer_name, "cluster.slices": 1}
        job = small_moe(Path(name), settings | {"model.vocab_size": tokenizer.vocab_size})
        launched_at, log = time.time(), Path(name, "console.txt")
        with ShoalRun(job, {"SHOAL_CACHE": name}) as training:
            while "Preparing" not in log.read_text():
                assert training.process.poll() is None, log.read_text()
                time.sleep(0.02)
            coordinator, began = psutil.Process(training.process.pid), time.time()
            time.sleep(TURN_S)
            while not (manifests := [*training.directory.token_cache.glob("v1/manifests/*.json")]):
                family = [coordinator, *coordinator.children(recursive=True)]
                for process in family:
                    with suppress(psutil.NoSuchProcess):
                        process.suspend()
                        peak = max(peak, process.memory_info().rss)
                library.take_turn()
                for process in family:
                    send(process.pid, signal.SIGCONT)
                time.sleep(TURN_S)
            seconds = manifests[0].stat().st_mtime - began - library.seconds
    rate, own = megabytes / seconds, library.megabytes / library.seconds
    print(
        f"{megabytes:5} MB: launch {began - launched_at:.1f} s, preparing {seconds:.1f} s, "
        f"{rate:.2f} MB/s, {rate / own:.0%} of the library's {own:.2f}; "
        f"largest process {peak / 2**20:.0f} MiB",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--suffix", choices=(".txt", ".jsonl"), default=".jsonl")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    given = parser.parse_args()
    for megabytes in given.megabytes:
        measure(megabytes, given.suffix, given.tokenizer)


if __name__ == "__main__":
    main()
