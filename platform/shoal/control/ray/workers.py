"""Starts, interrupts and kills the workers of one generation after another."""

from collections.abc import Callable
from functools import partial
from typing import Any

import ray

from shoal.control.policy import messages
from shoal.control.ray import placement
from shoal.control.ray.pool import HostHandle, SlicePool
from shoal.control.ray.snapshot_server import OtherHosts
from shoal.worker.protocol import Assignment


class Workers:
    """No method waits for a host. A slow start shows as a hang, and a dead host as lost."""

    def __init__(
        self, pool: SlicePool, assign: Callable[..., Assignment], hosts_per_slice: int
    ) -> None:
        """`assign` takes what differs between assignments."""
        self._pool, self._assign, self._hosts_per_slice = pool, assign, hosts_per_slice
        self._launch: messages.Launch | None = None
        self._started: dict[int, dict[str, Any]] = {}

    def launch(self, launch: messages.Launch) -> None:
        self._launch, self._started = launch, {}
        for rank, host in self._hosts().items():
            host.rank = rank
        if first := self._pool.host(launch.hosts[0]):
            self._pool.call(first, first.actor.free_port.remote(), partial(self._start, launch))

    def interrupt(self) -> None:
        """Sends rank 0 a preemption notice, which it passes on to all ranks."""
        if self._launch and (first := self._pool.host(self._launch.hosts[0])):
            self._pool.call(first, first.actor.interrupt.remote())

    def kill(self) -> None:
        assert self._launch
        for rank, host in self._hosts().items():
            self._pool.call(host, host.actor.kill.remote(self._launch.generation, rank))
        self._launch = None

    def _hosts(self) -> dict[int, HostHandle]:
        found = map(self._pool.host, self._launch.hosts if self._launch else ())
        return {rank: host for rank, host in enumerate(found) if host}

    def _start(self, launch: messages.Launch, port: int) -> None:
        if launch is not self._launch or len(hosts := self._hosts()) < len(launch.hosts):
            return
        first, slices = hosts[0].node.address, len(hosts) // self._hosts_per_slice
        assign = partial(
            self._assign,
            generation=launch.generation,
            slices=slices,
            restore_step=launch.restore_step,
            snapshot=launch.snapshot,
            saved_step=launch.saved_step,
            save_first=launch.save_first,
            unsaved_s=launch.unsaved_s,
            last_step=launch.last_step,
            oom_retries=launch.oom_retries,
            rendezvous=f"{f'[{first}]' if ':' in first else first}:{port}",
        )
        holders = ray.put(self._holders_by_name(launch)) if launch.snapshot else None
        for (rank, host), buddy in zip(hosts.items(), launch.buddies, strict=True):
            index = rank // self._hosts_per_slice
            variables = placement.multislice_variables(first, slices, index)
            where: dict[str, Any] = {"rank": rank, "node": host.node.address}
            assignment = assign(**where, buddy=buddy, environment=variables)
            others = OtherHosts(None if buddy is None else hosts[buddy].name, holders)
            on_started = partial(
                self._on_started, launch, {"slice": index, **where, "node_id": host.node.id}
            )
            self._pool.call(host, host.actor.launch.remote(assignment, others), on_started)

    def _holders_by_name(self, launch: messages.Launch) -> dict[int, list[Any]]:
        return {
            index: [(host.name, share) for each, share in copies if (host := self._pool.host(each))]
            for index, copies in launch.holders.items()
        }

    def _on_started(
        self, launch: messages.Launch, where: dict[str, Any], worker: tuple[int, str] | None
    ) -> None:
        if worker and launch is self._launch:
            self._started[where["rank"]] = where | {"pid": worker[0], "log": worker[1]}
            if len(self._started) == len(launch.hosts):
                hosts = [self._started[rank] for rank in sorted(self._started)]
                self._pool.tell(messages.WorkersStarted(launch.generation, hosts))
