"""Faults at a chosen point of a worker's life, asked for by files beside the run directory.

A gate is called `<action>-<point>`. A point is a step's number (with `-<memory mode>`, only in
that mode), `any` step, `evaluate`, `stage-<index>`, `compile`, or `restore-`, `save-` or
`checksums-` and a step. Unless only rank 0 gets there, it is the last rank that obeys. With
`@<name>` appended, it is whichever runs on the node that has that `NODE_NAME`. A stage may be built
and compiled while the one before it trains, so only a step's gate says where training stands.
"""

import os
import re
import resource
import signal
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp

from support.jobs import ENDLESS

IN_WORKER = sys.argv[0].endswith("worker/__main__.py")
_POINTS = {
    "restore": re.compile(r"open (.*)/run/checkpoints/(\d+)/shoal-commit\.json r"),
    "save": re.compile(r"os\.rename (.*)/run/checkpoints/(\d+)\.orbax-checkpoint-tmp[^/]* "),
    "checksums": re.compile(r"open (.*)/run/checkpoints/(\d+)/shoal-checksums-\d+\.json w"),
}


def gate(job, action, point):
    path = Path(job.run_dir).parent / "gates" / f"{action}-{point}"
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def hold(job, *points):
    for point in points:
        gate(job, "hold", point).touch()


def await_hold(running, job, point):
    """The status once a worker waits at the gate, with the steps before it reported."""
    step = point - 1 if isinstance(point, int) else None
    held = gate(job, "held", point)
    return running.until(lambda now: held.exists() and now["hosts"] and step in (None, now["step"]))


def kill_at(running, job, point, rank, committed, how=signal.SIGKILL):
    running.until(lambda now: now["committed_step"] == committed)
    before = await_hold(running, job, point)
    os.kill(before["hosts"][rank]["pid"], how)
    running.until(lambda now: len(now["incidents"]) > len(before["incidents"]))
    gate(job, "hold", point).unlink()


def obey(folder, point, any_rank=False):
    def asked(action):
        return any((folder / "gates" / f"{action}-{point}{end}").exists() for end in endings)

    if not IN_WORKER:
        return
    endings = [f"@{os.environ.get('NODE_NAME')}"]
    endings += [""] * (any_rank or jax.process_index() == jax.process_count() - 1)
    if asked("dawdle"):
        time.sleep(0.2)
    if asked("raise"):
        raise RuntimeError("told to fail")
    if asked("exhaust"):
        jnp.zeros(1 << 50, jnp.int8).block_until_ready()
    if asked("fill"):  # from now on no file of this process can grow
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    while asked("hold") or asked("spin"):
        (folder / "gates" / f"held-{point}").touch()
        busy_until = time.thread_time() + 0.01 * asked("spin")  # enough to count as working
        while time.thread_time() < busy_until:
            pass
        time.sleep(0.05)


def gated(stage, spec):
    folder, examples = spec.data_root.parents[2], stage.examples
    obey(folder, f"stage-{spec.index}")

    def obeying(split, indices):
        step = spec.first_step + (indices[0] - spec.first_example) // spec.data.batch_size
        obey(folder, step if split == "train" else "evaluate")
        obey(folder, f"{step}-{spec.memory.mode}")
        obey(folder, "any")
        if IN_WORKER and spec.steps >= ENDLESS[0]["steps"]:
            time.sleep(0.05)  # or the journal would grow by hundreds of steps a second
        batch = examples(split, indices)
        for action, error in (("poison", float("nan")), ("nudge", 1e-3)):
            if split == "train" and (folder / "gates" / f"{action}-{step}").exists():
                batch["x"] += error
        return batch

    def tracing(*arguments, step=stage.step):
        obey(folder, "compile", any_rank=True)
        return step(*arguments)

    stage.examples, stage.step = obeying, tracing
    return stage


def _on_file_use(event, arguments):
    if event in ("open", "os.rename"):
        for point, pattern in _POINTS.items():
            if found := pattern.match(f"{event} {arguments[0]} {arguments[1]}"):
                obey(Path(found[1]), f"{point}-{found[2]}", any_rank=point == "save")


if IN_WORKER:
    sys.addaudithook(_on_file_use)
