"""Every use of Ray's private API. `tests/unit/control/ray/test_internals.py` notices a change."""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import ray
from ray._private import ray_constants, services, state, utils, worker
from ray._private.accelerators import tpu
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from shoal import patching

# Starting Ray

LOOPBACK_VARIABLES = {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}
OPTIONAL_SERVICES = ("start_monitor", "start_api_server", "start_log_monitor")


@contextmanager
def loopback_only() -> Iterator[None]:
    """Makes Ray use the loopback address, where it would ask a public DNS server for its own."""
    with (
        patching.environment(LOOPBACK_VARIABLES),
        # Ray read the variable when it was imported.
        patching.attribute(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        yield


def detached_processes() -> AbstractContextManager[None]:
    """Starts Ray's processes in new sessions, so that Ctrl-C leaves Ray up while the run saves.

    This holds only on Linux: elsewhere, detached processes would outlive this one.
    """
    detached = partial(services.ConsolePopen, start_new_session=sys.platform == "linux")
    return patching.attribute(services, "ConsolePopen", detached)


@contextmanager
def without_optional_services() -> Iterator[None]:
    """Starts a head with no autoscaler, API server or log forwarder, each a Python process."""
    with ExitStack() as patches:
        for starter in OPTIONAL_SERVICES:
            patches.enter_context(patching.attribute(Node, starter, lambda *_, **__: None))
        yield


def without_uv_hook() -> AbstractContextManager[None]:
    """Keeps Ray from building a new environment for each worker when started by `uv run`."""
    return patching.attribute(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)


def without_error_printing() -> AbstractContextManager[None]:
    """Drops the paragraph that Ray prints about each dead node, whatever its log level."""
    return patching.attribute(worker, "print_to_stdstream", lambda *_, **__: None)


def forget_auth_token() -> None:
    """Makes Ray read its token from the environment again; it caches the first one it sees."""
    AuthenticationTokenLoader.instance().reset_cache()


def loopback_head_options(temp_dir: str) -> dict[str, Any]:
    """Returns the private arguments of `ray.init` for a head with its files in `temp_dir`."""
    return {"_node_ip_address": "127.0.0.1", "_temp_dir": temp_dir}


def cpus_of_container() -> int:
    """Returns the CPUs that Ray would offer on this machine, within its cgroup's quota."""
    return int(utils.get_num_cpus(override_docker_cpu_warning=True))


def start_node(
    gcs_address: str,
    resources: Mapping[str, float],
    object_store_bytes: int,
    address: str = "127.0.0.1",
) -> str:
    """Starts a node that lives as long as this process, and returns its id."""
    custom = dict(resources)
    settings = RayParams(
        gcs_address=gcs_address,
        node_ip_address=address,
        num_cpus=int(custom.pop("CPU", 1)),
        num_gpus=int(custom.pop("GPU", 0)),
        resources=custom,
        object_store_memory=object_store_bytes,
        dashboard_agent_listen_port=0,
        min_worker_port=0,
        max_worker_port=0,
    )
    return Node(settings, head=False).node_id


# The cluster's state


def draining_nodes() -> set[str]:
    """Returns the ids of the nodes that Ray is draining."""
    return set(state.state.get_draining_nodes())


def is_draining_here() -> bool:
    return ray.get_runtime_context().get_node_id() in draining_nodes()


def submission_id() -> str | None:
    """Returns the id of the Ray job whose entry point this process is, if it is one."""
    config = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    return config.get("metadata", {}).get("job_submission_id")


def was_oom_killed(actor: Any) -> bool:
    """Returns whether Ray's memory monitor killed this actor, as it does before the kernel."""
    record = state.state.actor_table(actor._actor_id.hex())
    return bool(record) and record["DeathCause"].HasField("oom_context")


# TPUs


def tpu_head_resource(topology: str, accelerator_type: str) -> str:
    """Returns the resource that only the first host of such a slice has: `TPU-v4-32-head`."""
    return f"TPU-{tpu.infer_tpu_pod_type_from_topology(topology, accelerator_type)}-head"


def is_tpu_topology(topology: str, accelerator_type: str) -> bool:
    return tpu.TPUAcceleratorManager.is_valid_tpu_accelerator_topology(accelerator_type, topology)


def tpu_topologies(version: str) -> set[str]:
    """Returns the topologies that Ray knows for a TPU version such as `v5p`."""
    return set(tpu.VALID_TPU_TOPOLOGY[version])


def wait_for_tpu_chips() -> None:
    """Waits until the kernel has released the chips of a killed process."""
    tpu.wait_for_tpu_vfio_ready()
