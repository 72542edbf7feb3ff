"""TPUs and GPUs that are not here, described so that XLA can compile for them."""

from importlib.util import find_spec
from typing import Any, NamedTuple

from shoal.errors import JobError
from shoal.job.cluster import Cluster
from shoal.planning.hardware import CHIPS, GIB, type_of
from shoal.planning.rates import RATES


class _Gpu(NamedTuple):
    """NVIDIA's published figures. A core is a streaming multiprocessor."""

    capability: tuple[int, int]
    cores: int
    clock_ghz: float
    l2_mib: int
    shared_kib_per_core: int
    threads_per_core: int = 2048
    fpus_per_core: int = 128


_A100 = _Gpu((8, 0), 108, 1.41, 40, 164, fpus_per_core=64)
_H100 = _Gpu((9, 0), 132, 1.98, 50, 228)
_GPUS = {
    "l4": _Gpu((8, 9), 58, 2.04, 48, 100, 1536),
    "a10g": _Gpu((8, 6), 80, 1.71, 6, 100, 1536),
    "l40s": _Gpu((8, 9), 142, 2.52, 96, 100, 1536),
    "a100": _A100,
    "a100-40g": _A100,
    "a100-80g": _A100,
    "h100": _H100,
    "h200": _H100,
    "b200": _Gpu((10, 0), 148, 1.965, 126, 228),
}


def check_compiler(cluster: Cluster) -> None:
    if cluster.accelerator == "gpu" and type_of(cluster) in _GPUS:
        has_compiler, extra = any(find_spec(f"jax_cuda{n}_plugin") for n in (13, 12)), "cuda13"
    elif cluster.topology:
        has_compiler, extra = bool(find_spec("libtpu")), "tpu"
    else:
        raise JobError(
            "compiling needs a TPU topology or a known type of GPU; "
            "give a target such as v5p-256 or h100-8"
        )
    if not has_compiler:
        raise JobError(
            f"compiling for a {cluster.accelerator.upper()} needs its compiler: "
            f"pip install 'jax[{extra}]', or pass --estimate"
        )


def offline_environment(cluster: Cluster) -> dict[str, str]:
    """Returns the variables of a process that compiles for these devices."""
    kind = type_of(cluster)
    variables = {"XLA_FLAGS": ""} | cluster.env | {"JAX_PLATFORMS": "cpu"}
    if cluster.accelerator == "gpu":
        return variables
    return variables | {  # without these, libtpu would ask a cloud's metadata server
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": f"{kind.replace('v5e', 'v5litepod')}-{4 * CHIPS[kind].named_by}",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_LOG_DIR": "disabled",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }


def absent_devices(cluster: Cluster, slices: int) -> list[Any]:
    from jax.experimental import topologies

    if cluster.accelerator == "gpu":
        hosts = slices * cluster.hosts_per_slice
        return topologies.get_topology_desc(
            platform="cuda",
            target_config=_target_config(type_of(cluster)),
            topology=f"{hosts}x1x{cluster.devices_per_host}",  # each host is an NVLink domain
        ).devices
    kind, sides = type_of(cluster), [int(side) for side in str(cluster.topology).split("x")]
    is_cube = CHIPS[kind].dimensions == 3
    wraps = all(side % 4 == 0 for side in sides) if is_cube else None
    return topologies.get_topology_desc(
        platform="tpu",
        topology_name=f"{kind.replace('v5p', 'v5')}:{cluster.topology}",
        chip_config_name="megacore" if is_cube else "default",
        chips_per_host_bounds=(*(min(2, side) for side in sides[:2]), 1),
        num_slices=slices,
        wrap=(wraps,) * 3 if is_cube else (*(side == 16 for side in sides), False),
    ).devices


def _target_config(kind: str) -> str:
    """Returns XLA's `GpuTargetConfigProto`, as text."""
    gpu = _GPUS[kind]
    major, minor = gpu.capability
    extension = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    return f"""
        platform_name: "CUDA"
        device_description_str: "NVIDIA {kind.upper()}"
        dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
          core_count: {gpu.cores}
          fpus_per_core: {gpu.fpus_per_core}
          clock_rate_ghz: {gpu.clock_ghz}
          device_memory_size: {int(CHIPS[kind].memory_gib * GIB)}
          memory_bandwidth: {int(RATES[kind].memory) * 10**9}
          l2_cache_size: {gpu.l2_mib << 20}
          shared_memory_per_core: {gpu.shared_kib_per_core << 10}
          shared_memory_per_block: {48 << 10}
          shared_memory_per_block_optin: {(gpu.shared_kib_per_core - 1) << 10}
          registers_per_core_limit: 65536
          registers_per_block_limit: 65536
          threads_per_warp: 32
          threads_per_block_limit: 1024
          threads_per_core_limit: {gpu.threads_per_core}
          block_dim_limit_x: {2**31 - 1}
          block_dim_limit_y: 65535
          block_dim_limit_z: 65535
        }}
    """
