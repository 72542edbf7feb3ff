"""From a fault to the next finished step, under Shoal and under Ray Train's `JaxTrainer`.

Both train the same compiled step on two Ray nodes of this machine, with Orbax saving every 5
steps, and both keep their compiled programs. Ray Train's JAX coordinator listens on all addresses.
"""

import argparse
import os
import signal
import tempfile
import time
from pathlib import Path
from statistics import median
from unittest import mock

from rich.console import Console
from rich.table import Table

from harness import PeerRun, ShoalRun, Step, Training, send, small_moe
from shoal.control.ray.cluster import PrivateCluster, private_cluster

# Ray Train with its waits cut and its optional helpers off. Shoal runs on Ray's defaults.
RAY_TRAIN_TUNING = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",  # from 2
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "3",  # from 60
    "JAX_DISTRIBUTED_SHUTDOWN_TIMEOUT_S": "0",  # from 30
    "RAY_health_check_initial_delay_ms": "0",  # from 5000
    "RAY_health_check_period_ms": "200",  # from 3000
    "RAY_health_check_failure_threshold": "2",  # from 5
    "RAY_timeout_ms_task_wait_for_death_info": "0",  # from 1000, as Shoal has it
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_ENABLE_STATE_ACTOR_RECONCILIATION": "0",
    "RAY_TRAIN_ENABLE_WORKER_STRUCTURED_LOGGING": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
}
CASES = ("worker killed", "node lost", "node added")
Trials = dict[str, list[tuple[float, int]]]  # seconds and steps lost, by case


def disturb(run: Training, cluster: PrivateCluster, repeats: int) -> Trials:
    trials: Trials = {case: [] for case in CASES}

    def settle(hosts: int) -> Step:
        first = run.next_step(lambda step: step.hosts == hosts)
        run.next_step(lambda step: step.number >= first.number + 30 and step.hosts == hosts)
        return run.steps[-1]

    def record(case: str, old: Step, began: float | None) -> None:
        new = run.next_step(lambda step: step.workers != old.workers)
        last = run.steps[run.steps.index(new) - 1]
        trials[case].append((new.time - (began or last.time), last.number - new.number + 1))
        print(f"  {case}: {trials[case][-1][0]:.2f} s", flush=True)

    for trial in range(repeats):
        old, began = settle(2), time.time()
        send(old.workers[trial % 2], signal.SIGKILL)
        record("worker killed", old, began)
    for _ in range(repeats):
        old, began = settle(2), time.time()
        cluster.nodes[-1].kill()
        record("node lost", old, began)
        old = settle(1)
        cluster.add_node()
        if isinstance(run, ShoalRun):
            run.run.resize(2)  # or it would wait longer each time for this node to prove itself
        record("node added", old, None)  # the pause in training, however long it took to notice
    return trials


def measure(system: str, repeats: int, tuning: dict[str, str]) -> Trials:
    print(system, flush=True)
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        mock.patch.dict(os.environ, tuning, JAX_PLATFORMS="cpu"),
        private_cluster(cpus=1) as cluster,
    ):
        cluster.add_node()
        job = small_moe(Path(folder), {"cluster.slices": {"min": 1, "max": 2}})
        joining = cluster.client_variables()
        run = ShoalRun(job, joining) if system == "Shoal" else PeerRun("ray-train", job, joining)
        with run:
            return disturb(run, cluster, repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    ours = measure("Shoal", arguments.repeats, {})
    theirs = measure("Ray Train", arguments.repeats, RAY_TRAIN_TUNING)

    table = Table("median (range)", "Shoal", "steps lost", "Ray Train", "steps lost", "ratio")
    for case in CASES:
        cells, medians = [], []
        for seconds, lost in (zip(*trials[case], strict=True) for trials in (ours, theirs)):
            medians.append(median(seconds))
            cells.append(f"{medians[-1]:.2f} s ({min(seconds):.1f}-{max(seconds):.1f})")
            cells.append(f"{median(lost):g} ({min(lost)}-{max(lost)})")
        table.add_row(case, *cells, f"{medians[1] / medians[0]:.1f}x")
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
