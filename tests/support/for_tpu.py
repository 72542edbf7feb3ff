"""`for_tpu.py CHIP STAGE FOLDER` compiles a step for four TPU chips, and counts its kernels."""

import json
import os
import re
import sys
from pathlib import Path

chip, stage, folder = sys.argv[1:]
kind, topology, chip_config = {
    "v5p": ("v5p-8", "v5:2x2x1", "megacore"),
    "v6e": ("v6e-4", "v6e:2x2", "default"),
}[chip]
# Or libtpu would ask a cloud's metadata server.
os.environ |= {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": kind,
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
}


def main():
    from jax.experimental import topologies

    from support.in_process import programs_of
    from support.jobs import moe_job

    devices = topologies.get_topology_desc(
        platform="tpu",
        topology_name=topology,
        chip_config_name=chip_config,
        chips_per_host_bounds=(2, 2, 1),
        num_slices=1,
    ).devices
    heads = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    widths = {"hidden_size": 1280, "moe_intermediate_size": 256, "kv_lora_rank": 128}
    job = moe_job(
        Path(folder),
        model=heads | widths | {"indexer_head_dim": 128, "indexer_topk": 32, "dtype": "bfloat16"},
        objective={"indexer_sparse_training": stage == "sparse"},
        data={"seq_len": 256},
        cluster={"accelerator": "tpu", "devices_per_host": 4},
        mesh={"expert": 2},
    )
    program = programs_of(job, devices)[0].step.as_text()
    calls = "\n".join(re.findall(r".*(?:tpu_custom_call| ragged-all-to-all).*", program))
    print(json.dumps({name: calls.count(name) for name in ("ragged-all-to-all", "gmm", "splash")}))


main()
