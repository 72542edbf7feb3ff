"""Compiles a small step for TPUs with each control at both ends, and counts what changes."""

import json
import os
import sys
from pathlib import Path

from shoal.planning.absent_devices import absent_devices, offline_environment
from shoal.planning.hardware import target_cluster


def main(folder):
    os.environ |= offline_environment(cluster := target_cluster("v5p-8", 4))
    from support.in_process import programs_of
    from support.jobs import moe_job

    devices, counts = absent_devices(cluster, 1), []
    heads = {"head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
    widths = {"hidden_size": 512, "intermediate_size": 2048, "dtype": "bfloat16"}
    model = {"model_type": "qwen3_moe", "num_experts": 0} | heads | widths
    for bucket, prefetch in ((0.01, False), (512, True)):
        memory = {"gradient_bucket_mb": bucket, "prefetch_weights": prefetch}
        job = moe_job(
            Path(folder), model=model, data={"seq_len": 256}, cluster=cluster, memory=memory
        )
        program = programs_of(job, devices)[0].step.as_text()
        counts.append([program.count(" all-reduce("), program.count("async_collective")])
    print(json.dumps(counts))


main(*sys.argv[1:])
