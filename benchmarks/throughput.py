"""Shoal, through its real command, and MaxText on the same model, on one CPU device.

MaxText needs an environment of its own; see the top of maxtext-requirements.txt.
"""

import argparse
import json
import math
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from rich.console import Console
from rich.table import Table

import shoal
from harness import FOLDER, ShoalRun
from shoal.compilation.abstract_stage import AbstractStage, model_shapes
from shoal.compilation.programs import StagePrograms
from shoal.driver.preflight import check_job
from shoal.parallel.device_mesh import make_mesh
from shoal.parallel.layout import Layout
from shoal.trainer import build_trainer

SHAPES: dict[str, dict[str, Any]] = {
    "S": {},
    "L": {"data.seq_len": 4096, "data.batch_size": 1, "model.indexer_topk": 256},
}
DENSE = {"stages.0.objective.indexer_sparse_training": False}
STAGES: dict[str, dict[str, Any]] = {
    "sparse": {},
    "dense": DENSE | {"model.use_indexer": False, "stages.0.objective.indexer_loss_weight": 0},
    "warmup": DENSE
    | {"stages.0.objective.lm_loss_weight": 0, "stages.0.trainable_parameters_mask": ["indexer"]},
}
CASES = ("S-sparse", "S-dense", "S-warmup", "L-sparse")


class Result(NamedTuple):
    step_s: float
    compile_s: float
    peak_bytes: float


def job_in(folder: Path, settings: dict[str, Any]) -> shoal.Job:
    return shoal.load_job(FOLDER / "shape-s.yaml", {"run_dir": folder / "run"} | settings)


def run_shoal(settings: dict[str, Any], steps: int) -> tuple[Result, dict[str, Any]]:
    """Without the compile time. Also gives the last step's metrics."""
    with tempfile.TemporaryDirectory() as folder:
        job = job_in(Path(folder), settings | {"stages.0.steps": steps})
        (path := Path(folder, "job.yaml")).write_text(job.model_dump_json())
        with ShoalRun(path, {}) as training:
            peak_bytes = 0
            while training.process.poll() is None:
                time.sleep(0.25)
                training.refresh()
                peak_bytes = max([peak_bytes, *map(high_water_mark, training.history.hosts)])
            training.until(lambda: training.history.state == "finished")
            rows = training.run.metrics()
    step_s = statistics.median(row["step_time_s"] for row in rows[1:])
    return Result(step_s, math.nan, peak_bytes), rows[-1]


def high_water_mark(host: dict[str, Any]) -> int:
    """Over the worker's whole life, compiling included, as MaxText's is."""
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{host['pid']}/status").read_text()):
            return int(found[1]) << 10
    return 0


def run_maxtext(python: str, shape: str, stage: str, steps: int, *options: str) -> Result:
    command = [sys.executable, FOLDER / "run_maxtext.py", "--python", python]
    command += ["--shape", shape, "--stage", stage, "--steps", str(steps), *options]
    found = json.loads(subprocess.check_output(command))
    return Result(found["step_s"], found["compile_s"], found["peak_rss_mb"] << 20)


def compiled(settings: dict[str, Any]) -> tuple[float, int]:
    """The seconds to trace and compile the step, and the bytes of its temporaries."""
    with tempfile.TemporaryDirectory() as folder:
        checked = check_job(job := job_in(Path(folder), settings))
        checked.prepare_data()
        trainer, spec = build_trainer(job), checked.specs[0]
        layout = Layout.of(spec, job.cluster, 1)
        mesh = make_mesh(layout, jax.devices())
        stage = AbstractStage(trainer, model_shapes(trainer), spec, layout, mesh)
        jax.clear_caches()
        began = time.perf_counter()
        memory = StagePrograms(stage).step().compile().memory_analysis()
    return time.perf_counter() - began, memory.temp_size_in_bytes


def peak_flops() -> float:
    """The best that XLA does on one large float32 matmul."""
    matrix, product, seconds = jax.device_put(np.ones((2048, 2048), "f")), jax.jit(jax.lax.dot), []
    for _ in range(10):
        began = time.perf_counter()
        product(matrix, matrix).block_until_ready()
        seconds.append(time.perf_counter() - began)
    return 2 * len(matrix) ** 3 / min(seconds)


def side_by_side(python: str, cases: list[str], options: list[str], rounds: int) -> None:
    peak = peak_flops()
    columns = ("Step s", "Tokens/s", "Compile s", "Peak MiB", "Of peak", "Speed", "Memory")
    table = Table("Case", "", *columns, title=f"Matrix products peak at {peak / 1e9:.0f} GFLOP/s")
    for case in cases:
        shape, stage = case.split("-")
        settings, steps = SHAPES[shape] | STAGES[stage], 8 if shape == "S" else 3
        # In turns, and each one's best: a shared machine slows whatever runs for minutes on end.
        turns = [
            (run_shoal(settings, 8), run_maxtext(python, shape, stage, steps, *options))
            for _ in range(rounds if shape == "S" else 1)
        ]
        (ours, row), theirs = (
            min((t[0] for t in turns), key=itemgetter(0)),
            min(t[1] for t in turns),
        )
        ours = ours._replace(compile_s=compiled(settings)[0])
        print(case, *(f"{us.step_s:.2f}/{them.step_s:.2f}" for (us, _), them in turns), flush=True)
        tokens, flops = (row[f"{name}_per_s"] * row["step_time_s"] for name in ("tokens", "flops"))
        for name, (step_s, compile_s, peak_bytes) in {"MaxText": theirs, "Shoal": ours}.items():
            table.add_row(
                *(case, name, f"{step_s:.2f}", f"{tokens / step_s:,.0f}", f"{compile_s:.1f}"),
                *(f"{peak_bytes / 2**20:,.0f}", f"{flops / step_s / peak:.0%}"),
                *(f"{theirs.step_s / step_s:.1f}x", f"1/{theirs.peak_bytes / peak_bytes:.1f}"),
            )
    Console(width=120).print(table)


def scaling() -> None:
    def compare(what: str, small: float, large: float) -> None:
        print(f"{what}: {large:.2f} over {small:.2f} is {large / small:.2f}x", flush=True)

    steps = (run_shoal({"model.n_routed_experts": count}, 8)[0].step_s for count in (32, 128))
    compare("Step seconds at 128 experts and at 32", *steps)
    sizes = (compiled(SHAPES["L"] | {"data.seq_len": n})[1] / 2**30 for n in (4096, 40_960))
    compare("GiB of temporaries at length 40,960 and at 4,096", *sizes)
    seconds = (compiled({"model.num_hidden_layers": count})[0] for count in (4, 32))
    compare("Compile seconds at 32 layers and at 4", *seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--maxtext", default=".venv-maxtext/bin/python", help="its interpreter")
    parser.add_argument(
        "--only", nargs="+", choices=(*CASES, "scaling"), default=[*CASES, "scaling"]
    )
    parser.add_argument("--option", action="append", default=[], help="MaxText's key=value")
    parser.add_argument("--rounds", type=int, default=3, help="for each case of shape S")
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    if cases := [case for case in arguments.only if case in CASES]:
        if not Path(arguments.maxtext).exists():
            parser.error(f"{arguments.maxtext} is not there; see maxtext-requirements.txt")
        side_by_side(arguments.maxtext, cases, arguments.option, arguments.rounds)
    if "scaling" in arguments.only:
        scaling()


if __name__ == "__main__":
    main()
