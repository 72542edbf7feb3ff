"""`for_gpu.py FOLDER` compiles a step for two absent H100s with small and large gradient buckets.

It prints the number of all-reduces in each program.
"""

import json
import re
import sys
from pathlib import Path

from jax.experimental import topologies

from support.in_process import programs_of
from support.jobs import moe_job

# An H100 SXM's published limits, as XLA's GpuTargetConfigProto.
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  device_memory_size: 84942979072
  memory_bandwidth: 3352320000000
  l2_cache_size: 52428800
  shared_memory_per_core: 233472
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  registers_per_core_limit: 65536
  registers_per_block_limit: 65536
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
}
"""


def main(folder):
    devices = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x2")
    counts = []
    for bucket, prefetch in ((0.001, False), (512, True)):
        job = moe_job(
            Path(folder),
            model={"model_type": "qwen3_moe", "num_experts": 0},
            cluster={"accelerator": "gpu", "devices_per_host": 2},
            mesh={"data": 2},
            memory={"gradient_bucket_mb": bucket, "prefetch_weights": prefetch},
        )
        program = programs_of(job, devices.devices)[0].step.as_text()
        counts.append(len(re.findall(r" all-reduce(?:-start)?\(", program)))
    print(json.dumps(counts))


main(*sys.argv[1:])
