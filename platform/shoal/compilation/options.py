"""XLA's options for a stage's programs."""

from typing import Any

import jax

from shoal.job.memory import Memory

_CPU_QUICK_TO_COMPILE: dict[str, Any] = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):  # the older emitters, which later releases lack, are quicker
    _CPU_QUICK_TO_COMPILE["xla_cpu_use_fusion_emitters"] = False
_CPU_QUICK_TO_RUN = {
    "xla_cpu_copy_insertion_use_region_analysis": True,
    "xla_cpu_prefer_vector_width": 512,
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
_PREFETCHING = {
    "gpu": ("xla_gpu_enable_latency_hiding_scheduler", "xla_gpu_enable_pipelined_all_gather"),
    "tpu": (
        "xla_enable_async_all_gather",
        "xla_tpu_enable_async_collective_fusion_fuse_all_gather",
        "xla_tpu_enable_ag_backward_pipelining",
    ),
}


def compiler_options(accelerator: str, memory: Memory, optimize: bool) -> dict[str, Any]:
    """Without `optimize`, a CPU program compiles several times faster and runs that much slower."""
    if accelerator == "cpu":
        return dict(_CPU_QUICK_TO_RUN if optimize else _CPU_QUICK_TO_COMPILE)
    options: dict[str, Any] = {}
    if memory.gradient_bucket_mb:
        options |= dict.fromkeys(_BUCKETS[accelerator], int(memory.gradient_bucket_mb * 2**20))
    if memory.prefetch_weights is not None:
        options |= dict.fromkeys(_PREFETCHING[accelerator], memory.prefetch_weights)
    return options
