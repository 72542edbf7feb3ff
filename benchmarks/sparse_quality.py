"""`sparse_quality.py TEXT` gives SmolLM2 sparse attention, and compares its held-out loss.

It runs configs/smollm2-sparse.yaml on all but the end of the text, and kills the worker once. The
baselines, dense attention and a sliding window, train on the same batches as the sparse stage.
"""

import argparse
import signal
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import shoal
from harness import FOLDER, ShoalRun, send

RECIPE = FOLDER.parent / "configs/smollm2-sparse.yaml"
HELD_OUT = 0.025


def split(text: Path, folder: Path) -> tuple[Path, Path]:
    lines = text.read_text().splitlines(keepends=True)
    cut, train, held_out = -int(HELD_OUT * len(lines)), folder / "train.txt", folder / "held.txt"
    train.write_text("".join(lines[:cut]))
    held_out.write_text("".join(lines[cut:]))
    return train, held_out


def train(job: shoal.Job, kill_after: int | None = None) -> None:
    (path := Path(job.run_dir).with_suffix(".yaml")).write_text(job.model_dump_json())
    with ShoalRun(path, {}) as training:
        for number in range(1, sum(stage.steps for stage in job.stages) + 1):
            training.until(lambda n=number: training.steps and training.steps[-1].number >= n)
            if number == kill_after:
                send(training.steps[-1].workers[0], signal.SIGKILL)
        training.until(lambda: training.process.poll() == 0)
    status = shoal.Run(job.run_dir).status()
    print(f"{Path(job.run_dir).name}: {len(status['incidents'])} incidents, {status['replays']}")


def main(text: Path, folder: Path) -> None:
    train_text, held_out = split(text, folder)
    common = {"data.train": train_text, "data.eval": None, "checkpoint.keep_every": 20}
    sparse = shoal.load_job(RECIPE, common | {"run_dir": folder / "sparse"})
    (warm_up, adaptation), published = sparse.stages, sparse.model["pretrained"]
    # SmolLM2's weights also fit Mistral's layout, which has a window.
    window = {"model_type": "mistral", "sliding_window": sparse.model["indexer_topk"]}

    def baseline(name: str, model: Mapping[str, Any]) -> Path:
        changes = {
            "run_dir": folder / name,
            "model": {"pretrained": published, **model},
            "stages": [
                {"name": name, "steps": adaptation.steps, "optimizer": adaptation.optimizer}
            ],
            "skip_batches": [1, warm_up.steps],
        }
        train(shoal.Job(**{"name": name, "data": sparse.data, **changes}))
        return folder / name

    def show(name: str, model: str | Path, settings: Mapping[str, Any] | None = None) -> None:
        overrides = {f"model.{key}": value for key, value in (settings or {}).items()}
        found = shoal.evaluate(model, held_out, overrides | {"data.seq_len": sparse.data.seq_len})
        print(name, found["sets"][0], flush=True)

    train(sparse, kill_after=warm_up.steps + 12)
    show("after the sparse stage", sparse.run_dir)
    show("dense, trained alike", baseline("dense", {}))
    show("sliding window, trained alike", baseline("window", window))
    show("after the warm-up", Path(sparse.run_dir, "checkpoints", str(warm_up.steps)))
    show("untrained indexer", published, {k: v for k, v in sparse.model.items() if "indexer" in k})
    show("untrained sliding window", published, window)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--folder", type=Path, help="where to keep the runs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.text, arguments.folder or Path(scratch))
