"""What faults cost, and what the platform costs when there are none. Steps take about a second.

A shared machine's speed drifts by more than either cost. So the two runs that are compared take
turns of a few seconds, the other being suspended with all its processes, and each is timed by its
own turns. Times run from the first finished step to the last: start-up would flatter the ratio.
"""

import argparse
import signal
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from harness import PeerRun, ShoalRun, Training, send, small_moe

TURN_S = 3.0
KILL_EVERY_S, SAVE_EVERY = 60.0, 100
NewJob = Callable[[str, str | None], Path]  # from a name, and `snapshot_every_steps`


class Contender:
    """The first of `runs` tells the steps. Suspended except during its turns."""

    def __init__(self, *runs: Training) -> None:
        self.run, self._runs = runs[0], runs
        self._turns: list[tuple[float, float]] = []
        self._signal(signal.SIGSTOP)

    @property
    def ended(self) -> bool:
        return self.run.process.poll() is not None

    def meddle(self) -> None:
        """Called at the start of each turn."""

    def take_turn(self) -> None:
        began = time.time()
        self._signal(signal.SIGCONT)
        self.meddle()
        time.sleep(TURN_S)
        self._signal(signal.SIGSTOP)
        self._turns.append((began, time.time()))
        self.run.refresh()

    def seconds(self, until: float | None = None) -> float:
        """Of its own turns, from its first step to its latest."""
        if not (steps := self.run.steps):
            return 0.0
        first, last = steps[0].time, until or steps[-1].time
        return sum(max(0, min(end, last) - max(start, first)) for start, end in self._turns)

    def _signal(self, number: int) -> None:
        for run in self._runs:
            send(run.process.pid, number)
            with suppress(psutil.NoSuchProcess):
                for process in psutil.Process(run.process.pid).children(recursive=True):
                    send(process.pid, number)


class Victim(Contender):
    """Loses a worker once a minute. Turns begin anywhere within a step, and so do the kills."""

    def __init__(self, run: Training, last_step: int) -> None:
        super().__init__(run)
        self.kills, self.last_step = 0, last_step

    def meddle(self) -> None:
        due = self.seconds(time.time()) >= (self.kills + 0.5) * KILL_EVERY_S
        if due and self.run.steps[-1].number + 2 < self.last_step:
            send(self.run.steps[-1].workers[self.kills % 2], signal.SIGKILL)
            self.kills += 1


def race(first: Contender, second: Contender, steps: int) -> None:
    while running := [contender for contender in (first, second) if not contender.ended]:
        for contender in running:
            contender.take_turn()
    if {first.run.steps[-1].number, second.run.steps[-1].number} != {steps}:
        raise SystemExit("a run ended early")
    print(f"{first.seconds():.1f} s and {second.seconds():.1f} s for {steps - 1} steps")


def faults(job: NewJob, steps: int) -> None:
    """The undisturbed run takes no snapshots, so their cost counts against goodput too."""
    with ShoalRun(job("calm", None), {}) as calm_run, ShoalRun(job("disturbed", "auto"), {}) as run:
        calm, disturbed = Contender(calm_run), Victim(run, steps)
        race(calm, disturbed, steps)
    incidents = run.history.incidents
    print(f"Steps lost in each kill: {[incident.steps_lost for incident in incidents]}")
    print(f"Downtime of each: {[round(incident.downtime_s, 1) for incident in incidents]}")
    print(f"Goodput over {disturbed.kills} kills: {calm.seconds() / disturbed.seconds():.1%}")


def snapshots(job: NewJob, steps: int) -> None:
    with ShoalRun(job("none", None), {}) as plain_run, ShoalRun(job("auto", "auto"), {}) as run:
        plain, auto = Contender(plain_run), Contender(run)
        race(plain, auto, steps)
    print(f"Snapshots cost {auto.seconds() / plain.seconds() - 1:+.1%}")


def overhead(job: NewJob, steps: int) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, plain = str(probe.getsockname()[1]), job("bare", None)
    with (
        PeerRun("bare", plain, {}, "0", port) as rank_0,
        PeerRun("bare", plain, {}, "1", port) as rank_1,
        ShoalRun(job("shoal", "auto"), {}) as run,
    ):
        bare, ours = Contender(rank_0, rank_1), Contender(run)
        race(bare, ours, steps)
    print(f"Overhead: {ours.seconds() / bare.seconds() - 1:+.1%}")


def main() -> None:
    measures = {"faults": (faults, 650), "snapshots": (snapshots, 151), "overhead": (overhead, 151)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--batch-size", type=int, default=168, help="sets the step time")
    parser.add_argument("--steps", type=int, help="default: 650 for faults, and otherwise 151")
    parser.add_argument("--sharded", action="store_true", help="shard the state over both hosts")
    arguments = parser.parse_args()
    measure, steps = measures[arguments.measure]
    steps = arguments.steps or steps
    with tempfile.TemporaryDirectory() as folder:

        def job(name: str, snapshot_every: str | None) -> Path:
            settings = {
                "data.batch_size": arguments.batch_size,
                "data.microbatch_size": 8,
                "mesh.across_slices": "fsdp" if arguments.sharded else "data",
                "stages.0.steps": steps,
                "checkpoint.every_steps": SAVE_EVERY,
                "checkpoint.snapshot_every_steps": snapshot_every,
            }
            return small_moe(Path(folder, name), settings)

        measure(job, steps)


if __name__ == "__main__":
    main()
