"""`for_gpu.py FOLDER` compiles a step for two absent H100s with small and large gradient buckets.

It prints the number of all-reduces in each program.
"""

import json
import re
import sys
from pathlib import Path

from shoal.planning.absent_devices import absent_devices
from shoal.planning.hardware import target_cluster
from support.in_process import programs_of
from support.jobs import moe_job


def main(folder):
    devices = absent_devices(target_cluster("h100", 2), 1)
    counts = []
    for bucket, prefetch in ((0.001, False), (512, True)):
        job = moe_job(
            Path(folder),
            model={"model_type": "qwen3_moe", "num_experts": 0},
            cluster={"accelerator": "gpu", "devices_per_host": 2},
            mesh={"data": 2},
            memory={"gradient_bucket_mb": bucket, "prefetch_weights": prefetch},
        )
        program = programs_of(job, devices)[0].step.as_text()
        counts.append(len(re.findall(r" all-reduce(?:-start)?\(", program)))
    print(json.dumps(counts))


main(*sys.argv[1:])
