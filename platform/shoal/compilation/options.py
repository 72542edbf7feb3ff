"""What XLA is told when it compiles a stage's programs."""

from typing import Any

from shoal.job.memory import Memory

# Optimising a program that runs once takes far longer than it saves.
_CPU_ONCE = {"xla_backend_optimization_level": 0}
_CPU_OFTEN = {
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


def compiler_options(accelerator: str, memory: Memory, runs_once: bool) -> dict[str, Any]:
    if accelerator == "cpu":
        return dict(_CPU_ONCE if runs_once else _CPU_OFTEN)
    options: dict[str, Any] = {}
    if memory.gradient_bucket_mb:
        options |= dict.fromkeys(_BUCKETS[accelerator], int(memory.gradient_bucket_mb * 2**20))
    if memory.prefetch_weights is not None:
        options |= dict.fromkeys(_PREFETCHING[accelerator], memory.prefetch_weights)
    return options
