"""Times `shoal status` and a resume on a run of a million steps, and on a short run.

python benchmarks/long_run.py [--steps N] [--repeats N]

Both runs train five real steps. The long one's journal then gets its other steps from the real
`Recorder`, with the real steps' metrics, and its checkpoint is renumbered as the last of them.
MLflow is marked as having those steps, as it would after a real run.
"""

import argparse
import io
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import rich.console
from mlflow import MlflowClient

import shoal
from harness import small_moe
from shoal.rundir.directory import RunDirectory
from shoal.storage import json_files, paths
from shoal.tracking import events
from shoal.tracking.console import Console
from shoal.tracking.history import load_history
from shoal.tracking.journal import JournalWriter, read_journal
from shoal.tracking.mlflow.follower import Follower
from shoal.tracking.recorder import Recorder

REAL_STEPS = 5
FLUSH_EVERY, EVALUATE_EVERY, FAULT_EVERY, SAVE_EVERY = 100, 500, 1000, 10_000


def command(*arguments: object) -> float:
    began = time.perf_counter()
    words = [sys.executable, "-m", "shoal", *map(str, arguments)]
    subprocess.run(words, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began


def lengthen(directory: RunDirectory, steps: int) -> None:
    history, chance = load_history(directory.journal), random.Random(0)
    recorded = (entry.event for entry in read_journal(directory.journal))
    real = next(event for event in recorded if isinstance(event, events.Stepped))
    varying = [name for name, value in real.values.items() if value != int(value)]
    silent = Console(rich.console.Console(file=io.StringIO()))
    recorder = Recorder(JournalWriter(directory.journal, lambda: None), history, silent)
    assert history.launch
    stages = [history.launch.stages[0] | {"steps": steps}]
    recorder.record(replace(history.launch, stages=stages, restore_step=REAL_STEPS))
    for step in range(REAL_STEPS + 1, steps + 1):
        values = real.values | {name: real.values[name] * chance.gauss(1, 0.01) for name in varying}
        recorder.record(stepped := events.Stepped(step, real.stage, values))
        if step % FAULT_EVERY == 0:
            number, phases = len(history.incidents) + 1, {"detect": 0.1, "restore": 0.7}
            cause = "the worker of rank 1 was killed"
            recorder.record(events.Incident(number, "failure", cause, step, 1, 0.0, {}), stepped)
            recorder.record(events.Incident(number, "failure", cause, step, 1, 0.8, phases, True))
        if step % EVALUATE_EVERY == 0:
            recorder.record(events.Measured(step, real.stage, {"eval/loss": values["loss"]}))
            loads = [[chance.random() for _ in range(64)] for _ in range(16)]
            recorder.record(events.Tabulated(step, "moe/load", loads))
        if step % SAVE_EVERY == 0 or step == steps:
            recorder.record(events.Committed(step, [step]))
        if step % FLUSH_EVERY == 0:
            recorder.flush()
    recorder.record(events.StateChanged("finished"))
    recorder.flush()
    last = directory.checkpoints / str(steps)
    paths.move_tree(directory.checkpoints / str(REAL_STEPS), last)
    marker = last / "shoal-commit.json"
    json_files.write(marker, (json_files.read(marker) or {}) | {"step": steps})


def mark_as_sent(directory: RunDirectory) -> None:
    history = load_history(directory.journal)
    assert history.launch
    client = MlflowClient(uri := history.launch.job["tracking"]["uri"])
    for run in client.search_runs([each.experiment_id for each in client.search_experiments()]):
        client.set_tag(run.info.run_id, "shoal.journal_sent", history.latest_number)
    Follower(directory.journal, uri, history.launch).catch_up(False, lambda: None)


def resume(job: Path, directory: RunDirectory) -> tuple[float, float, float]:
    """Returns the seconds until the launch is recorded, the first step is done, and it ends."""
    history, began = load_history(directory.journal), time.time()
    whole_s = command("run", job, f"stages.0.steps={history.step + REAL_STEPS}")
    entries = read_journal(directory.journal, history.latest_number)
    launched = next(entries)
    first = next(entry for entry in entries if isinstance(entry.event, events.Stepped))
    assert isinstance(first.event, events.Stepped)
    assert first.event.step == history.step + 1
    return launched.time - began, first.time - began, whole_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        settings = {"stages.0.steps": REAL_STEPS, "cluster.slices": 1}
        jobs = {name: small_moe(Path(folder, name), settings) for name in ("short", "long")}
        runs = {name: RunDirectory(shoal.load_job(job).run_dir) for name, job in jobs.items()}
        for job in jobs.values():
            command("run", job)
        print("Writing the long journal", flush=True)
        lengthen(runs["long"], options.steps)
        mark_as_sent(runs["long"])
        files = [*Path(str(runs["long"].journal)).glob("*.json")]
        print(f"Journal: {len(files)} files, {sum(f.stat().st_size for f in files) / 1e6:.0f} MB")

        timings: dict[str, list[tuple[float, ...]]] = {name: [] for name in jobs}
        for _ in range(options.repeats):  # in turns, so that a drift in speed affects both
            for name, run in runs.items():
                timings[name].append((command("status", run.root), *resume(jobs[name], run)))
        for name, trials in timings.items():
            medians = map(statistics.median, zip(*trials, strict=True))
            figures = zip(("status", "launched", "first step", "ended"), medians, strict=True)
            print(f"{name}:", ", ".join(f"{what} {seconds:.2f} s" for what, seconds in figures))

        shutil.rmtree(str(runs["long"].journal / "summaries"))
        first, second = (command("status", runs["long"].root) for _ in range(2))
        print(f"long, with no summary: status {first:.1f} s, and then {second:.2f} s")


if __name__ == "__main__":
    main()
