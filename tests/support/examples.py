"""The examples that a job's data gives."""

import numpy as np

from shoal.data.examples import TokenExamples
from shoal.driver.preflight import check_job
from support.jobs import moe_job


def specs_of(folder, stages=({},), seed=0, model=None, **data):
    stages = [{"name": str(n), "steps": 3} | stage for n, stage in enumerate(stages)]
    data = {"seq_len": 4, "shuffle": False} | data
    checked = check_job(moe_job(folder, data=data, stages=stages, seed=seed, model=model or {}))
    checked.prepare_data()
    return checked.specs


def read(folder, indices, split="train", **data):
    batch = TokenExamples(specs_of(folder, **data)[0], split)(np.array(indices))
    return {name: values.tolist() for name, values in batch.items()}
