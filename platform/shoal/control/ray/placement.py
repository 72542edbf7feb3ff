"""Placement groups for slices, and the environment that tells workers about their slice.

Ray's alpha API for TPUs, `ray.util.tpu`, is used only here.
"""

import hashlib
import os
import secrets
import time
from collections.abc import Mapping
from typing import Any

import ray
from ray.util import placement_group, placement_group_table, remove_placement_group, tpu
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from shoal.control.ray import internals
from shoal.errors import JobError
from shoal.job.cluster import Cluster

_SLICE_NAME, _NODE_ID = "ray.io/tpu-slice-name", "ray.io/node-id"
_ASSEMBLY_S = 120.0  # the hosts of a new TPU slice join within this of each other


class Reservation:
    """The placement groups of one slice, granted or pending. No method waits for Ray.

    A TPU slice of several hosts takes two steps: claim the first host of any such slice, which
    makes the autoscaler bring a whole one, and then the others by that slice's name.
    """

    def __init__(
        self,
        cluster: Cluster,
        owner: str,
        excluded: frozenset[str],
        avoid: frozenset[str] = frozenset(),
    ) -> None:
        """It takes no node with an id in `excluded`, and no TPU slice with a name in `avoid`."""
        self._cluster, self._owner, self._excluded, self._avoid = cluster, owner, excluded, avoid
        self._claim: PlacementGroup | None = None
        self._hosts: PlacementGroup | None = None
        self._slice: str | None = None
        self._claimed_at = 0.0
        labels = host_labels(cluster)
        if cluster.topology and cluster.hosts_per_slice > 1:
            head = internals.tpu_head_resource(cluster.topology, _ray_type(cluster))
            labels |= _not_in(_SLICE_NAME, avoid | _tpu_slices_of(excluded))
            self._claim = placement_group(
                [{head: 1}], name=self._new_name(), bundle_label_selector=[labels]
            )
        else:
            labels |= _not_in(_NODE_ID, excluded)
            self._hosts = placement_group(
                [host_resources(cluster)] * cluster.hosts_per_slice,
                "SPREAD",
                name=self._new_name(),
                bundle_label_selector=[labels] * cluster.hosts_per_slice if labels else None,
            )

    def actor_options(self) -> list[dict[str, Any]]:
        """Returns each host's actor options in slice order; none until Ray has chosen a slice."""
        if not (self._hosts or self._follow_claim()):
            return []
        assert self._hosts
        return [
            host_options(self._cluster)
            | {"scheduling_strategy": PlacementGroupSchedulingStrategy(self._hosts, index)}
            for index in range(self._cluster.hosts_per_slice)
        ]

    def alternative(self) -> "Reservation | None":
        """Returns a reservation to replace this one, if it waits for an incomplete TPU slice."""
        cluster = self._cluster
        if self._slice is None:
            complete = frozenset(filter(self._is_complete, self._avoid))
            return self._avoiding(self._avoid - complete) if complete else None
        overdue = time.monotonic() - self._claimed_at > _ASSEMBLY_S
        if not self._is_complete(self._slice) and (
            overdue or tpu.get_num_ready_tpu_slices(str(cluster.topology), _ray_type(cluster))
        ):
            return self._avoiding(self._avoid | {self._slice})
        return None

    def release(self) -> None:
        for group in filter(None, (self._hosts, self._claim)):
            remove_placement_group(group)

    def _avoiding(self, tpu_slices: frozenset[str]) -> "Reservation":
        return Reservation(self._cluster, self._owner, self._excluded, tpu_slices)

    def _is_complete(self, tpu_slice: str) -> bool:
        return len(tpu.get_tpu_nodes_for_slice(tpu_slice)) >= self._cluster.hosts_per_slice

    def _new_name(self) -> str:
        return f"{self._owner}-{secrets.token_hex(6)}"

    def _follow_claim(self) -> bool:
        claim, cluster = placement_group_table(self._claim), self._cluster
        if claim["state"] != "CREATED":
            return False
        [node] = [n for n in ray.nodes() if n["NodeID"] == claim["bundles_to_node_id"][0]]
        self._slice = str(tpu.get_tpu_slice_name_from_node(node))
        self._claimed_at = time.monotonic()
        self._hosts = tpu.SlicePlacementGroup(
            str(cluster.topology),
            _ray_type(cluster),
            host_resources(cluster),
            name=self._new_name(),
            chips_per_vm=cluster.devices_per_host,
            bundle_label_selector=[{_SLICE_NAME: self._slice}] * cluster.hosts_per_slice,
        ).slice_placement_group
        return True


def take_over(run_dir: str) -> str:
    """Removes the placement groups of a run's earlier launches, and returns their name prefix."""
    owner = f"shoal-{hashlib.sha256(os.fsencode(run_dir)).hexdigest()[:16]}"
    for identity, group in placement_group_table().items():
        if group["name"].startswith(owner) and group["state"] != "REMOVED":
            remove_placement_group(PlacementGroup(ray.PlacementGroupID(bytes.fromhex(identity))))
    return owner


def host_resources(cluster: Cluster) -> dict[str, float]:
    resources = {"CPU": 1.0}
    if cluster.accelerator != "cpu":
        resources[cluster.accelerator.upper()] = cluster.devices_per_host
    if cluster.type:
        resources[f"accelerator_type:{_ray_type(cluster)}"] = 0.001
    return resources


def host_options(cluster: Cluster) -> dict[str, Any]:
    """Returns the same needs as the options of an actor or a task."""
    others = host_resources(cluster)
    return {"num_cpus": others.pop("CPU"), "num_gpus": others.pop("GPU", 0), "resources": others}


def host_labels(cluster: Cluster) -> dict[str, str]:
    """The label keeps a job for one host off the hosts of a larger slice."""
    return {"ray.io/tpu-topology": cluster.topology} if cluster.topology else {}


def nodes_with_room(cluster: Cluster) -> frozenset[str]:
    """Returns the ids of the live nodes that are large enough for a host, whether free or not."""
    needs = host_resources(cluster).items()
    return frozenset(
        node["NodeID"]
        for node in ray.nodes()
        if node["Alive"] and all(node["Resources"].get(name, 0) >= need for name, need in needs)
    )


def check_topology(cluster: Cluster) -> None:
    if not internals.is_tpu_topology(str(cluster.topology), _ray_type(cluster)):
        known = internals.tpu_topologies(tpu.get_tpu_version_from_type(_ray_type(cluster)))
        smallest = sorted(known, key=lambda name: (tpu.get_num_chips_from_topology(name), name))
        raise JobError(
            f"cluster.topology = {cluster.topology!r}: Ray knows no such {cluster.type} slice; "
            f"the smallest are {', '.join(smallest[:6])}"
        )


def multislice_variables(first_node: str, slices: int, slice_index: int) -> dict[str, str]:
    """Returns the `MEGASCALE_*` variables by which libtpu finds the other slices."""
    return tpu.get_tpu_coordinator_env_vars(first_node, slices, slice_index) if slices > 1 else {}


def without_multislice(environment: Mapping[str, str]) -> dict[str, str]:
    """Drops inherited `MEGASCALE_*` variables: stale values make libtpu wait for ever."""
    ours = multislice_variables("", 2, 0)
    return {name: value for name, value in environment.items() if name not in ours}


def wait_for_free_devices(cluster: Cluster) -> None:
    """Waits for a killed worker's TPU chips, which stay busy for a moment."""
    if cluster.accelerator == "tpu":
        internals.wait_for_tpu_chips()


def _not_in(label: str, values: frozenset[str]) -> dict[str, str]:
    return {label: f"!in({','.join(sorted(values))})"} if values else {}


def _tpu_slices_of(node_ids: frozenset[str]) -> frozenset[str]:
    nodes = [node for node in ray.nodes() if node["NodeID"] in node_ids] if node_ids else []
    return frozenset(filter(None, map(tpu.get_tpu_slice_name_from_node, nodes)))


def _ray_type(cluster: Cluster) -> str:
    name = str(cluster.type).upper()
    if cluster.accelerator == "tpu":
        return f"TPU-{name.replace('V5E', 'V5LITEPOD')}"
    return name.removesuffix("-40G").removesuffix("-80G")  # Ray tells no A100's size
