"""Whether the worker's and the coordinator's memory stay flat, over many steps and many stages."""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from harness import ShoalRun, small_moe

SMALL = {"cluster.slices": 1, "data.batch_size": 2, "data.seq_len": 32, "data.eval": None}
WARM_UP = {
    "trainable_parameters_mask": ["indexer"],
    "objective": {"lm_loss_weight": 0, "indexer_sparse_training": False},
}


def measure(title: str, settings: dict[str, Any]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        job = small_moe(Path(folder), SMALL | settings)
        with ShoalRun(job, {}) as training:
            coordinator, own = psutil.Process(training.process.pid), {}
            while training.process.poll() is None:
                training.refresh()
                own[training.history.step] = coordinator.memory_info().rss or max(own.values())
                time.sleep(0.5)
            training.until(lambda: training.history.state == "finished")
            rows = [row for row in training.run.metrics() if "memory/host_rss_bytes" in row]
    print(f"{title}\n{'step':>6}{'worker MiB':>12}{'coordinator MiB':>17}{'active KiB':>12}  stage")
    for row in rows:
        near = own[min(own, key=lambda step: abs(step - row["step"]))]
        worker, active = row["memory/host_rss_bytes"] / 2**20, row["memory/active_bytes"] / 2**10
        print(f"{row['step']:6}{worker:12.0f}{near / 2**20:17.0f}{active:12.0f}  {row['stage']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--stage-changes", type=int, default=10)
    given = parser.parse_args()
    measure("One stage", {"stages.0.steps": given.steps, "checkpoint.every_steps": 200})
    stages = [
        {"name": f"stage-{number}", "steps": 1, "optimizer": {"lr": 1e-3}}
        | (WARM_UP if number % 2 else {})
        for number in range(given.stage_changes + 1)
    ]
    measure("Many stages", {"stages": stages})


if __name__ == "__main__":
    main()
