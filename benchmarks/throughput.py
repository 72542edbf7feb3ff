"""Shoal, through its real command, and its peers on the same model, on one CPU device.

`make .venv-torch/.ready smollm2` installs PyTorch and gets the published model. MaxText needs an
environment of its own; see the top of maxtext-requirements.txt.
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
    "SmolLM2": {"model.pretrained": "HuggingFaceTB/SmolLM2-135M-Instruct"},
}
DENSE = {"stages.0.objective.indexer_sparse_training": False}
STAGES: dict[str, dict[str, Any]] = {
    "sparse": {},
    "dense": DENSE | {"model.use_indexer": False, "stages.0.objective.indexer_loss_weight": 0},
    "warmup": DENSE
    | {"stages.0.objective.lm_loss_weight": 0, "stages.0.trainable_parameters_mask": ["indexer"]},
}
CASES = ("S-sparse", "S-dense", "S-warmup", "L-sparse", "SmolLM2-dense")
PEERS = ("PyTorch", "torch.compile", "MaxText")


class Result(NamedTuple):
    step_s: float
    compile_s: float
    peak_bytes: float


def job_in(folder: Path, settings: dict[str, Any]) -> shoal.Job:
    name = "full-tuning.yaml" if "model.pretrained" in settings else "shape-s.yaml"
    return shoal.load_job(FOLDER / name, {"run_dir": folder / "run"} | settings)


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
    """Over the worker's whole life, compiling included, as a peer's is."""
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{host['pid']}/status").read_text()):
            return int(found[1]) << 10
    return 0


def run_peer(peer: str, case: str, steps: int, given: argparse.Namespace) -> Result | None:
    """Returns None for a case that the peer does not have."""
    shape, stage = case.split("-")
    if peer == "MaxText":
        if shape == "SmolLM2":
            return None
        command = [sys.executable, FOLDER / "run_maxtext.py", "--python", given.maxtext]
        command += ["--shape", shape, "--stage", stage, "--steps", str(steps), *given.option]
        found = json.loads(subprocess.check_output(command))
        return Result(found["step_s"], found["compile_s"], found["peak_rss_mb"] << 20)
    if stage == "warmup":
        return None
    job = job_in(Path(), SHAPES[shape] | STAGES[stage])
    blocks = {"model": job.model, "data": job.stages[0].data.model_dump(mode="json")}
    command = [given.pytorch, FOLDER / "run_pytorch.py", "--steps", str(steps)]
    command += ["--compile"] * (peer == "torch.compile")
    return Result(**json.loads(subprocess.check_output(command, input=json.dumps(blocks).encode())))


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


def side_by_side(cases: list[str], given: argparse.Namespace) -> None:
    peak = peak_flops()
    columns = ("Step s", "Tokens/s", "Compile s", "Peak MiB", "Of peak", "Our speed", "Our memory")
    table = Table("Case", "", *columns, title=f"Matrix products peak at {peak / 1e9:.0f} GFLOP/s")
    for case in cases:
        shape, stage = case.split("-")
        settings, steps = SHAPES[shape] | STAGES[stage], 8 if shape == "S" else 3
        # In turns, and each one's best: a shared machine slows whatever runs for minutes on end.
        turns: dict[str, list[Result]] = {name: [] for name in ("Shoal", *given.peers)}
        for _ in range(given.rounds if shape == "S" else 1):
            ours, row = run_shoal(settings, steps + 2)
            turns["Shoal"].append(ours)
            for peer in given.peers:
                turns[peer] += filter(None, [run_peer(peer, case, steps, given)])
        print(
            case, {name: [round(r.step_s, 2) for r in rs] for name, rs in turns.items()}, flush=True
        )
        best = {name: min(results) for name, results in turns.items() if results}
        ours = best["Shoal"] = best["Shoal"]._replace(compile_s=compiled(settings)[0])
        tokens, flops = (row[f"{name}_per_s"] * row["step_time_s"] for name in ("tokens", "flops"))
        for name, (step_s, compile_s, peak_bytes) in best.items():
            table.add_row(
                *(case, name, f"{step_s:.2f}", f"{tokens / step_s:,.0f}", f"{compile_s:.1f}"),
                *(f"{peak_bytes / 2**20:,.0f}", f"{flops / step_s / peak:.0%}"),
                *(f"{step_s / ours.step_s:.2f}x", f"1/{peak_bytes / ours.peak_bytes:.1f}"),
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
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS[:2])
    parser.add_argument("--pytorch", default=".venv-torch/bin/python", help="its interpreter")
    parser.add_argument("--maxtext", default=".venv-maxtext/bin/python", help="its interpreter")
    parser.add_argument(
        "--only", nargs="+", choices=(*CASES, "scaling"), default=[*CASES, "scaling"]
    )
    parser.add_argument("--option", action="append", default=[], help="MaxText's key=value")
    parser.add_argument("--rounds", type=int, default=3, help="for each case of shape S")
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    if cases := [case for case in arguments.only if case in CASES]:
        for peer in arguments.peers:
            python = arguments.maxtext if peer == "MaxText" else arguments.pytorch
            if not Path(python).exists():
                parser.error(f"{python} is not there; --help says how to install {peer}")
        side_by_side(cases, arguments)
    if "scaling" in arguments.only:
        scaling()


if __name__ == "__main__":
    main()
