"""XLA's options for a stage's programs."""

import os
from typing import Any, Literal

import jax

from shoal.job.memory import Memory

# How hard the CPU compiler works. On small arrays, `light` code runs as fast as `full` code and
# compiles a quarter sooner. `none` compiles in a fifth of the time, and runs four times slower.
Effort = Literal["none", "light", "full"]

_LEVEL = "xla_backend_optimization_level"
_CPU_TUNING = {
    "xla_cpu_copy_insertion_use_region_analysis": True,
    "xla_cpu_prefer_vector_width": 512,
}
# The older code generator, which later releases lack, is the quicker one.
_OLDER_EMITTERS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
_CPU: dict[Effort, dict[str, Any]] = {
    "none": {_LEVEL: 0} | _OLDER_EMITTERS,
    "light": {_LEVEL: 1} | _CPU_TUNING,
    "full": _CPU_TUNING,
}
# The most bytes that one reduction may combine.
_BUCKETS = {
    "gpu": (
        "xla_gpu_all_reduce_combine_threshold_bytes",
        "xla_gpu_reduce_scatter_combine_threshold_bytes",
    ),
    "tpu": (
        "xla_jf_crs_combiner_threshold_in_bytes",
        "xla_tpu_arf_combiner_threshold_in_bytes",
        "xla_tpu_ars_combiner_threshold_in_bytes",
        "xla_tpu_dcn_all_reduce_combiner_threshold_bytes",
    ),
}
# Later releases would all-gather each ragged all-to-all's whole buffer over the hosts, which
# multiplies expert dispatch's memory and traffic by their number.
_DIRECT_DISPATCH = (
    {
        "xla_gpu_unsupported_enable_ragged_all_to_all_multi_host_decomposer": False,
        "xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback": True,
    }
    if jax.__version_info__ >= (0, 11, 1)
    else {}
)
_TPU_PREFETCHING = (
    "xla_enable_async_all_gather",
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather",
    "xla_tpu_enable_ag_backward_pipelining",
)


def compiler_options(accelerator: str, memory: Memory, effort: Effort) -> dict[str, Any]:
    defaults = {"cpu": _CPU[effort], "gpu": _DIRECT_DISPATCH, "tpu": {}}[accelerator]
    flags = os.environ.get("XLA_FLAGS", "")  # which an option here would override
    options = {name: value for name, value in defaults.items() if name not in flags}
    if accelerator == "cpu":
        return options
    if memory.gradient_bucket_mb:
        options |= dict.fromkeys(_BUCKETS[accelerator], int(memory.gradient_bucket_mb * 2**20))
    if memory.prefetch_weights is not None:
        options |= _prefetching(accelerator, memory.prefetch_weights)
    return options


def _prefetching(accelerator: str, on: bool) -> dict[str, Any]:
    if accelerator == "tpu":
        return dict.fromkeys(_TPU_PREFETCHING, on)
    scheduler = {"xla_gpu_enable_latency_hiding_scheduler": on}
    if jax.__version_info__ < (0, 11, 1):
        return scheduler | {"xla_gpu_enable_pipelined_all_gather": on}
    mode = f"COLLECTIVE_PIPELINING_MODE_{'ON' if on else 'OFF'}"
    return scheduler | {"xla_gpu_pipeline_all_gather": mode}
