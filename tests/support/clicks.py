"""A made-up click log, and small jobs of the embedding trainer."""

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet

import shoal
from shoal.job.overrides import merged

BAG = {"column": "seen", "table": "items", "max_ids": 4, "weights": "seconds"}
CLICKS = {
    "task": "clicks",
    "label": "clicked",
    "tables": [
        {"name": "users", "rows": 30, "width": 3},
        {"name": "items", "rows": 50, "width": 4},
    ],
    "features": [
        {"column": "user", "table": "users"},
        {"column": "item", "table": "items"},
        *(BAG | {"combiner": combiner} for combiner in ("sum", "mean", "sqrtn")),
    ],
    "numeric": ["price"],
    "hidden_sizes": [],
    "initializer_range": 0.3,
}


def click_log(rows):
    """Returns the columns as lists. Even users and cheap items get more clicks."""
    random = np.random.default_rng(0)
    users, prices = random.integers(30, size=rows), random.integers(1, 400, size=rows) / 4
    seen = [random.integers(50, size=count).tolist() for count in random.integers(5, size=rows)]
    odds = np.where(users % 2, 0.2, 5) * 30 / prices
    return {
        "clicked": (random.random(rows) < odds / (1 + odds)).astype(int).tolist(),
        "user": users.tolist(),
        "item": [
            None if item % 7 == 0 else item for item in random.integers(50, size=rows).tolist()
        ],
        "seen": seen,
        "seconds": [(random.integers(9, size=len(bag)) / 4).tolist() for bag in seen],
        "price": prices.tolist(),
    }


def clicks_job(folder, rows=200, **changes):
    folder.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(pa.table(click_log(rows)), folder / "clicks.parquet")
    base = {
        "name": "clicks",
        "trainer": "embedding",
        "run_dir": folder / "run",
        "model": CLICKS,
        "data": {"train": folder / "clicks.parquet", "batch_size": 10, "shuffle": False},
        "optimizer": {"lr": 0.05, "weight_decay": 0, "clip_norm": None},
        "stages": [{"name": "only", "steps": 4}],
    }
    return shoal.Job(**merged(base, changes))


def steps_of(programs, model, carry):
    """Yields each step's model, carry and metrics, as the worker's loop gets them."""
    windows = programs.batches.windows(programs.spec.first_step)
    for step in range(programs.spec.first_step, programs.spec.last_step + 1):
        model, carry, metrics = programs.step(model, carry, next(windows), np.int32(step))
        yield model, carry, jax.device_get(metrics)
