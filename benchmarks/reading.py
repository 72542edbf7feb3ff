"""What reading a corpus costs: by its size on a disk, and in bytes and waiting from a bucket."""

import argparse
import statistics
import struct
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import shoal
from harness import FOLDER, ShoalRun, small_moe
from shoal.storage.paths import as_path
from slow_bucket import SlowProxy, slow_bucket

MEAN_TOKENS = 1000  # of a document; their lengths are log-normal
DELAY_S = 0.05


def write_megatron(prefix: Path, size: float) -> None:
    """The `.bin` is a sparse file of zeros, in 16 bits."""
    count = int(size / 2 / MEAN_TOKENS)
    lengths = (np.random.default_rng(0).lognormal(-0.5, 1, count) * MEAN_TOKENS + 1).astype("<i4")
    with prefix.with_suffix(".bin").open("wb") as tokens:
        tokens.truncate(2 * int(lengths.sum()))
    with prefix.with_suffix(".idx").open("wb") as index:
        index.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count, count + 1))
        for table in (lengths, 2 * (lengths.cumsum() - lengths), np.arange(count + 1)):
            table.tofile(index)


def finished(job: Path, cache: Path) -> ShoalRun:
    with ShoalRun(job, {"SHOAL_CACHE": str(cache)}) as training:
        training.until(lambda: training.process.poll() == 0)
    return training


def by_size(folder: Path, turns: int) -> None:
    sizes, seconds = {"20 MB": 20e6, "200 GB": 200e9}, dict[str, list[float]]()
    for name, size in sizes.items():
        write_megatron(folder / name, size)
    for turn in range(-1, turns):  # the first fills the compilation cache
        for name in sizes if turn >= 0 else ["20 MB"]:
            settings = {"data.train": folder / name, "data.eval": 0.01, "stages.0.steps": 50}
            began = time.monotonic()
            run = finished(small_moe(folder / f"{name} {turn}", settings), folder / "cache")
            if turn >= 0:
                seconds.setdefault(name, []).append(time.monotonic() - began)
                files = Path(str(run.directory.root)).rglob("*")
                written = sum(file.stat().st_size for file in files) / 1e6
                print(f"{name:>7}: {seconds[name][-1]:.1f} s, {written:.1f} MB written", flush=True)
    ratios = np.divide(seconds["200 GB"], seconds["20 MB"])
    print(f"200 GB takes {np.median(ratios):.2f} times as long as 20 MB")


def from_bucket(folder: Path, steps: int) -> None:
    with slow_bucket(folder / "minio") as proxy:
        write_megatron(folder / "corpus", 1e9)
        for name in ("corpus.bin", "corpus.idx"):
            as_path(f"s3://bucket/{name}").upload(folder / name)  # type: ignore[union-attr]
        (folder / "text.txt").write_text("the ferry left " * 10**6)
        proxy.delay_s = DELAY_S
        text = {"data.train": folder / "text.txt", "data.cache": "s3://bucket/tokens"}
        for name, data in {"Megatron": {"data.train": "s3://bucket/corpus"}, "cache": text}.items():
            report_reads(folder / name, data, steps, proxy)


def report_reads(folder: Path, data: dict[str, Any], steps: int, proxy: SlowProxy) -> None:
    """The bytes of a shorter run are the fixed start."""
    fetched, job = {}, None
    for count in (2, 5, 5 + steps):  # the first fills both caches
        settings = data | {"run_dir": folder / str(count), "stages.0.steps": count}
        job = shoal.load_job(FOLDER / "shape-s.yaml", settings)
        folder.mkdir(exist_ok=True)
        (path := folder / "job.yaml").write_text(job.model_dump_json())
        proxy.replies.clear()
        rows = finished(path, folder.parent / "cache").run.metrics()[1:]
        fetched[count] = np.sum(proxy.replies, 0)
    assert job
    trained = steps * job.data.batch_size * job.data.seq_len * 2
    waited = sum(row["data_wait_s"] for row in rows) / sum(row["step_time_s"] for row in rows)
    headers, content = (fetched[5 + steps] - fetched[5]) / trained
    print(
        f"{folder.name}: {content:.2f} bytes fetched for each one trained on, "
        f"{content + headers:.2f} with HTTP's headers; {fetched[5].sum() / 1e6:.2f} MB to step 5; "
        f"waiting is {waited:.2%} of steps of "
        f"{statistics.median(row['step_time_s'] for row in rows):.2f} s",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("size", "bucket"))
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--steps", type=int, default=40)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if given.what == "size":
            by_size(Path(folder), given.turns)
        else:
            from_bucket(Path(folder), given.steps)


if __name__ == "__main__":
    main()
