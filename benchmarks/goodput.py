"""What faults cost, and what the platform costs when there are none. Steps take about a second.

Times run from the first finished step to the last, since start-up would flatter every ratio.
"""

import argparse
import itertools
import random
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from harness import PeerRun, ShoalRun, Training, send, small_moe

KILL_EVERY_S = 60


def span(run: Training) -> float:
    run.refresh()
    return run.steps[-1].time - run.steps[0].time


def under_shoal(job: Path, kills: bool = False) -> float:
    with ShoalRun(job, {}) as run:
        run.until(lambda: run.steps)
        first = random.Random(0).uniform(0, KILL_EVERY_S / 2)
        for number in itertools.count() if kills else ():
            with suppress(subprocess.TimeoutExpired):
                run.process.wait(KILL_EVERY_S if number else first)
            run.refresh()
            if not run.history.hosts:
                break
            send(run.history.hosts[number % 2]["pid"], signal.SIGKILL)
        whole = run.finish()
        lost = [incident.steps_lost for incident in run.history.incidents]
        down = [round(incident.downtime_s, 1) for incident in run.history.incidents]
        print(f"Shoal: {span(run):.1f} s of {whole:.1f} s; steps lost {lost}, downtime {down}")
        return span(run)


def in_a_bare_loop(job: Path) -> float:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    with PeerRun("bare", job, {}, "0", port) as run, PeerRun("bare", job, {}, "1", port):
        run.process.wait()
        print(f"Bare loop: {span(run):.1f} s")
        return span(run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=("faults", "overhead"))
    parser.add_argument("--batch-size", type=int, default=192, help="sets the step time")
    parser.add_argument("--steps", type=int, help="in each run; default 300, or 101 for overhead")
    arguments = parser.parse_args()
    steps = arguments.steps or (300 if arguments.measure == "faults" else 101)
    with tempfile.TemporaryDirectory() as folder:
        folders = (Path(folder, str(number)) for number in itertools.count())

        def job(every_steps: int) -> Path:
            data: dict[str, Any] = {
                "data.batch_size": arguments.batch_size,
                "data.microbatch_size": 8,
            }
            saves = {"stages.0.steps": steps, "checkpoint.every_steps": every_steps}
            return small_moe(next(folders), data | saves)

        if arguments.measure == "faults":
            calm, disturbed = under_shoal(job(5)), under_shoal(job(5), kills=True)
            print(f"Steps of {calm / (steps - 1):.2f} s: goodput {calm / disturbed:.1%}")
        else:
            order = [in_a_bare_loop, under_shoal, under_shoal, in_a_bare_loop]  # against drift
            spans = [train(job(50)) for train in order]
            bare, ours = fmean(spans[::3]), fmean(spans[1:3])
            print(f"Steps of {bare / (steps - 1):.2f} s: overhead {ours / bare - 1:+.1%}")


if __name__ == "__main__":
    main()
