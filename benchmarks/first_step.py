"""The seconds from `shoal run` to its first step, with `--debug` and without."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from shoal.rundir.directory import RunDirectory
from shoal.tracking.events import Stepped
from shoal.tracking.journal import read_journal


def first_step_s(arguments: list[str], cache: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        directory, began = RunDirectory(Path(folder, "run")), time.time()
        command = [sys.executable, "-m", "shoal", "run", *arguments, f"run_dir={directory.root}"]
        variables = os.environ | {"SHOAL_CACHE": cache}
        subprocess.run(command, env=variables, stdout=subprocess.DEVNULL, check=True)
        entries = read_journal(directory.journal)
        return next(entry.time for entry in entries if isinstance(entry.event, Stepped)) - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arguments", nargs="+", help="the job and any overrides")
    parser.add_argument("--turns", type=int, default=2)
    given = parser.parse_args()
    ratios: dict[str, list[float]] = {"empty cache": [], "full cache": []}
    for _ in range(given.turns):
        with tempfile.TemporaryDirectory() as cache:
            for name, own in ratios.items():
                normal, debug = (
                    first_step_s(given.arguments + more, cache) for more in ([], ["--debug"])
                )
                own.append(normal / debug)
                print(f"{name}: {normal:.1f} s, and {debug:.1f} s with --debug", flush=True)
    for name, own in ratios.items():
        print(f"{name}: {statistics.median(own):.2f} times as soon")


if __name__ == "__main__":
    main()
