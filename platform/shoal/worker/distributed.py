"""Joins the workers of a generation into one JAX program. JAX's private API stays in here."""

import itertools
import json
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax._src import distributed, xla_bridge
from jax._src.lib import _jax
from jax.experimental import mesh_utils, multihost_utils

from shoal.layout import Layout
from shoal.messages import Assignment

_PLATFORMS = {"cpu": "cpu", "gpu": "cuda,cpu", "tpu": "tpu,cpu"}
_FOREVER_S = 24 * 3600  # giving up is the coordinator's decision
_exchanges, _steps = itertools.count(), itertools.count(1)


def connect(assignment: Assignment) -> None:
    cluster = assignment.job.cluster
    jax.config.update("jax_platforms", _PLATFORMS[cluster.accelerator])
    # With the stock cache one rank may load while the others compile, which deadlocks.
    jax.config.update("jax_enable_compilation_cache", False)
    if cluster.accelerator == "cpu":
        jax.config.update("jax_num_cpu_devices", cluster.devices_per_host)
    # Or gRPC would reach rank 0 through any web proxy that the environment names.
    os.environ["no_grpc_proxy"] = assignment.rendezvous.rpartition(":")[0].strip("[]")
    jax.distributed.initialize(
        coordinator_address=assignment.rendezvous,
        coordinator_bind_address=assignment.rendezvous,  # by default it listens everywhere
        num_processes=assignment.slices * cluster.hosts_per_slice,
        process_id=assignment.rank,
        cluster_detection_method="deactivate",
        initialization_timeout=_FOREVER_S,
    )
    _bind_cpu_collectives(assignment.node)
    if (found := jax.local_device_count()) != cluster.devices_per_host:
        raise RuntimeError(f"cluster.devices_per_host = {cluster.devices_per_host}, found {found}")


def make_mesh(layout: Layout, devices: Sequence[jax.Device]) -> jax.sharding.Mesh:
    """Slices outermost, so that the inner axes stay on the fastest links."""
    devices = sorted(devices, key=lambda d: (_slice_of(d), d.process_index, d.id))
    slices = np.array(devices).reshape(layout.slices, -1)
    within = [size for axis, size in layout.sizes.items() if not axis.startswith("slice")]
    grid = np.stack([mesh_utils.create_device_mesh(within, list(one)) for one in slices])
    explicit = (jax.sharding.AxisType.Explicit,) * len(layout.sizes)
    return jax.sharding.Mesh(grid.reshape(*layout.sizes.values()), tuple(layout.sizes), explicit)


def exchange(value: Any) -> list[Any]:
    """Every rank's value, once all have given theirs. Uses no device."""
    if jax.process_count() == 1:
        return [value]
    client, name = distributed.global_state.client, f"shoal/exchange/{next(_exchanges)}"
    assert client is not None
    client.key_value_set(f"{name}/{jax.process_index():06}", json.dumps(value))
    client.wait_at_barrier(name, _FOREVER_S * 1000)
    return [json.loads(text) for _, text in sorted(client.key_value_dir_get(f"{name}/"))]


def all_stop_here() -> bool:
    """Call after every step. True on all ranks at the same step, soon after any gets SIGTERM."""
    return multihost_utils.reached_preemption_sync_point(next(_steps))


def _slice_of(device: jax.Device) -> int:
    return getattr(device, "slice_index", 0) if device.platform == "tpu" else 0


def _bind_cpu_collectives(address: str) -> None:
    """Left alone, Gloo listens on whatever the host's name resolves to."""

    def make_client() -> Any:
        client = distributed.global_state.client
        assert client is not None
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, hostname=address))

    xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)
