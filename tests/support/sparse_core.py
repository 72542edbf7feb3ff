"""`sparse_core.py FOLDER` compiles an embedding step for four v5p chips.

It prints the step's temporaries, and where the gathers and scatters on its table run.
"""

import json
import os
import re
import sys
from pathlib import Path

from shoal.planning.absent_devices import absent_devices, offline_environment
from shoal.planning.hardware import target_cluster


def main(folder):
    os.environ |= offline_environment(cluster := target_cluster("v5p", 4))
    from support.clicks import clicks_job
    from support.in_process import programs_of

    model = {
        "tables": [{"name": "items", "rows": 10_000_000, "width": 128}],
        "features": [{"column": "seen", "table": "items", "max_ids": 4}],
    }
    job = clicks_job(Path(folder), model=model, cluster=cluster, data={"batch_size": 256})
    [programs] = programs_of(job, absent_devices(cluster, 1))
    [shard] = {a.sharding.shard_shape(a.shape) for a in programs.model.values() if a.size > 1e6}
    found = {"sparsecore": set(), "tensorcore": set()}
    for body, ending in re.findall(r"(?ms)^(%.*?)^(}[^\n]*)", programs.step.as_text()):
        if f"f32[{shard[0]},{shard[1]}]" in body.partition("\n")[0]:
            core = "sparsecore" if "sparsecore" in ending else "tensorcore"
            found[core].update(re.findall(r"= f32\[\d+,128\]\S* (gather|scatter)\(", body))
    temporaries = programs.step.memory_analysis().temp_size_in_bytes
    print(json.dumps([temporaries, {core: sorted(names) for core, names in found.items()}]))


main(*sys.argv[1:])
