"""Recovery from a kill with 1 GiB of state: from memory, and from storage.

python benchmarks/large_state.py [transformer | table] [--baseline OTHER_CHECKOUT]

Each kill follows a commit, so no run has many steps to train again, and the checkpoint is still in
the page cache. Both favour storage. A baseline needs `make install` first.
"""

import argparse
import json
import signal
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from harness import ShoalRun, send

# 90 million parameters, each with two moments, in float32. A step reads and writes them all.
TRANSFORMER: dict[str, Any] = {
    "name": "large-state",
    "trainer": "moe",
    "model": {
        "model_type": "qwen3_moe",
        "vocab_size": 257,
        "hidden_size": 1024,
        "num_hidden_layers": 6,
        "num_experts": 0,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
    "data": {"train": "sample:random-tokens", "seq_len": 8, "batch_size": 1},
    "optimizer": {"lr": 1e-4},
    "stages": [{"name": "only", "steps": 1_000_000}],
}
# An embedding table and Adagrad's accumulators. A step touches few rows, and takes milliseconds.
TABLE: dict[str, Any] = TRANSFORMER | {
    "trainer": "embedding",
    "model": {
        "task": "clicks",
        "label": "clicked",
        "tables": [{"name": "items", "rows": 1 << 23, "width": 16}],
        "features": [{"column": "item", "table": "items"}],
    },
    "data": {"train": "clicks.csv", "batch_size": 256},
}
CLICKS = "clicked,item\n" + "".join(f"{row % 2},{row * 1999}\n" for row in range(4096))
JOBS = {"transformer": TRANSFORMER, "table": TABLE}


class Recovery(NamedTuple):
    """Seconds that one kill took."""

    restoring: float
    to_the_next_step: float
    to_a_new_step: float  # one that the run had not finished before the kill


def recover(run: ShoalRun) -> Recovery:
    known = run.history.checkpoints
    run.until(lambda: run.history.checkpoints not in (known, []))
    old = run.next_step(lambda _: True)
    seen, began = len(run.steps), time.time()
    send(old.workers[0], signal.SIGKILL)
    first = run.next_step(lambda step: step.workers != old.workers)
    furthest = max(step.number for step in run.steps if step.workers == old.workers)
    new = run.until(lambda: next((s for s in run.steps[seen:] if s.number > furthest), None))
    run.until(lambda: run.history.incidents[-1].over)
    restoring = run.history.incidents[-1].phases_s["restore"]
    return Recovery(restoring, first.time - began, new.time - began)


def measure(
    name: str, python: Path, checkpoint: dict[str, Any], given: argparse.Namespace
) -> Recovery:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        settings = {"run_dir": f"{folder}/run", "checkpoint": {"keep": 1} | checkpoint}
        (job := Path(folder, "job.yaml")).write_text(json.dumps(JOBS[given.job] | settings))
        job.with_name("clicks.csv").write_text(CLICKS)
        with ShoalRun(job, {}, python) as run:
            trials = [recover(run) for _ in range(given.repeats)]
    print(f"{name}, with steps of {run.history.latest['step_time_s']:.2f} s")
    print(f"  steps lost: {[incident.steps_lost for incident in run.history.incidents]}")
    columns = list(zip(*trials, strict=True))
    for what, seconds in zip(Recovery._fields, columns, strict=True):
        spread = f"{min(seconds):.2f}-{max(seconds):.2f}"
        print(f"  {what.replace('_', ' ')}: {median(seconds):.2f} s ({spread})", flush=True)
    return Recovery(*map(median, columns))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", nargs="?", choices=JOBS, default="transformer")
    parser.add_argument("--baseline", type=lambda text: Path(text).absolute())
    parser.add_argument("--repeats", type=int, default=5)
    given = parser.parse_args()
    saves, here = {"every_steps": 8}, Path(sys.executable)
    memory = measure("Memory", here, saves | {"snapshot_every_steps": 1}, given)
    others = {"Storage": (here, saves | {"snapshot_every_steps": None})}
    others |= (
        {"The baseline": (given.baseline / ".venv/bin/python", saves)} if given.baseline else {}
    )
    for name, (python, checkpoint) in others.items():
        pairs = zip(measure(name, python, checkpoint, given), memory, strict=True)
        print("  over memory's:", ", ".join(f"{other / ours:.1f}" for other, ours in pairs))


if __name__ == "__main__":
    main()
