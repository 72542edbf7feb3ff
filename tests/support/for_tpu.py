"""`for_tpu.py TARGET STAGE FOLDER` compiles a step for four TPU chips, and counts its kernels."""

import json
import os
import re
import sys
from pathlib import Path

from shoal.planning.absent_devices import absent_devices, offline_environment
from shoal.planning.hardware import target_cluster


def main(target, stage, folder):
    os.environ |= offline_environment(cluster := target_cluster(target, 4))
    from support.in_process import programs_of
    from support.jobs import moe_job

    heads = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    widths = {"hidden_size": 1280, "moe_intermediate_size": 256, "kv_lora_rank": 128}
    job = moe_job(
        Path(folder),
        model=heads | widths | {"indexer_head_dim": 128, "indexer_topk": 32, "dtype": "bfloat16"},
        objective={"indexer_sparse_training": stage == "sparse"},
        data={"seq_len": 256},
        cluster=cluster,
        mesh={"expert": 2},
    )
    program = programs_of(job, absent_devices(cluster, 1))[0].step.as_text()
    calls = "\n".join(re.findall(r".*(?:tpu_custom_call| ragged-all-to-all).*", program))
    print(json.dumps({name: calls.count(name) for name in ("ragged-all-to-all", "gmm", "splash")}))


main(*sys.argv[1:])
