"""Times a whole `shoal run` of a job with an empty compilation cache and with a full one.

python benchmarks/startup.py [--baseline OTHER_CHECKOUT] [--turns N]

With a baseline, which needs `make install` first, it also times that checkout, and all runs use
that checkout's quickstart. Every run gets a new run directory and a new MLflow database.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import shoal


class Timing(NamedTuple):
    seconds: float
    in_steps: float
    losses: list[float]
    eval_losses: list[float]


def timed(python: Path, job: Path, cache: Path) -> Timing:
    with tempfile.TemporaryDirectory() as folder:
        command = [python, "-m", "shoal", "run", job, "run_dir=run"]
        variables = os.environ | {"SHOAL_CACHE": str(cache)}
        began = time.perf_counter()
        subprocess.run(command, cwd=folder, env=variables, stdout=subprocess.DEVNULL, check=True)
        seconds, rows = time.perf_counter() - began, shoal.Run(Path(folder, "run")).metrics()
    return Timing(
        seconds,
        sum(row["step_time_s"] for row in rows),
        [row["loss"] for row in rows],
        [row["eval/loss"] for row in rows if "eval/loss" in row],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=lambda text: Path(text).absolute())
    parser.add_argument("--turns", type=int, default=3)
    given = parser.parse_args()
    job = (given.baseline or Path(__file__).absolute().parents[1]) / "configs/quickstart.yaml"
    pythons = {"baseline": given.baseline / ".venv/bin/python"} if given.baseline else {}
    pythons |= dict.fromkeys(("empty cache", "full cache"), Path(sys.executable))

    timings: dict[str, list[Timing]] = {name: [] for name in pythons}
    for _ in range(given.turns):
        with tempfile.TemporaryDirectory() as cache:
            for name, python in pythons.items():
                timings[name].append(timing := timed(python, job, Path(cache)))
                print(f"{name}: {timing.seconds:.1f} s, {timing.in_steps:.1f} in steps", flush=True)

    # Ratios are taken within a turn, since a shared machine's speed drifts between turns.
    reference = next(iter(timings))
    for name, own in timings.items():
        pairs = list(zip(timings[reference], own, strict=True))
        ratio = statistics.median(theirs.seconds / mine.seconds for theirs, mine in pairs)
        same = all(theirs.losses == mine.losses for theirs, mine in pairs)
        print(
            f"{name}: {ratio:.2f} times as fast as {reference}; "
            f"training losses {'bit-identical' if same else 'DIFFER'}"
        )
    ours = timings["empty cache"] + timings["full cache"]
    if any((t.losses, t.eval_losses) != (ours[0].losses, ours[0].eval_losses) for t in ours):
        sys.exit("the cache changed a loss")


if __name__ == "__main__":
    main()
