"""Muon against AdamW on the quickstart's model and dense stage, over one grid of learning rates."""

import argparse
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import shoal

QUICKSTART = Path(__file__).parents[1] / "configs/quickstart.yaml"
RATES = (1.25e-3, 2.5e-3, 5e-3, 1e-2, 2e-2, 4e-2)


def held_out_loss(folder: Path, name: str, lr: float, seed: int) -> float:
    dense = shoal.load_job(QUICKSTART).model_dump(exclude_unset=True)["stages"][0]
    dense["optimizer"] |= {"name": name, "lr": lr}
    settings = {"run_dir": folder / f"{name}-{lr}", "seed": seed, "stages": [dense]}
    settings |= {"cluster.slices": 1, "data.eval_every_steps": 150, "data.eval_batches": 16}
    with (folder / "console.txt").open("a") as console, redirect_stdout(console):
        run = shoal.run(shoal.load_job(QUICKSTART, settings), debug=True)
    return float(run.metrics()[-1]["eval/loss/lm"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    with tempfile.TemporaryDirectory() as folder:
        for lr in RATES:
            adamw, muon = (held_out_loss(Path(folder), n, lr, seed) for n in ("adamw", "muon"))
            print(f"lr {lr:g}: AdamW {adamw:.3f}, Muon {muon:.3f}", flush=True)


if __name__ == "__main__":
    main()
