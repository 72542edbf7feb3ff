"""The slices that a run holds or has asked Ray for: a placement group and host actors each."""

import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from shoal.control.host import Host, WorkerSetup
from shoal.control.signals import Observation, SliceLost, SliceReady
from shoal.errors import JobError, RunFailed
from shoal.job.schema import Cluster
from shoal.messages import Assignment
from shoal.tracking.events import Notice

_ANSWER_S = 30.0  # for calls that do no work
_MAX_FALSE_STARTS = 5


@dataclass(eq=False)
class _Member:
    """One host of a slice."""

    slice: int
    actor: Any
    node: str | None = None  # known once it has answered


@dataclass
class _Slice:
    group: PlacementGroup
    hosts: list[_Member] = field(default_factory=list)

    @property
    def ready(self) -> bool:
        return all(host.node for host in self.hosts)


def host_resources(cluster: Cluster) -> dict[str, float]:
    resources = {"CPU": 1.0}
    if cluster.accelerator != "cpu":
        resources[cluster.accelerator.upper()] = cluster.devices_per_host
    if cluster.type:
        prefix = "TPU-" if cluster.accelerator == "tpu" else ""
        resources[f"accelerator_type:{prefix}{cluster.type.upper()}"] = 0.001
    return resources


class SlicePool:
    def __init__(self, cluster: Cluster, setup: WorkerSetup) -> None:
        self._cluster, self._setup = cluster, setup
        self._slices: dict[int, _Slice] = {}
        self._numbers = itertools.count()
        self._calls: dict[Any, _Member] = {}  # each host's `prepare`, and then its `poll`
        self._arrivals: list[int] = []  # ready slices, in the order that the machine knows them
        self._working: list[_Member] = []
        self._news: list[Observation] = []
        self._wanted = self._false_starts = 0
        self._proven = False  # once a slice has worked, a bad host is no reason to end the run

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._wanted = 0
        hosts = [host for held in self._slices.values() for host in held.hosts if host.node]
        self._ask({host: host.actor.close.remote() for host in hosts})
        self.reserve(0)

    def reserve(self, count: int) -> None:
        """Gives up the slices that were last to arrive, if there are too many."""
        self._wanted = count
        pending = [number for number in self._slices if number not in self._arrivals]
        for number in [*self._arrivals, *pending][count:]:
            self._release(number)
        while len(self._slices) < count:
            self._request()

    def observe(self, timeout_s: float) -> list[Observation]:
        if not self._calls:
            time.sleep(timeout_s)
        elif not self._news:
            ray.wait(list(self._calls), timeout=timeout_s)
        for call in ray.wait(list(self._calls), num_returns=len(self._calls) or 1, timeout=0)[0]:
            if host := self._calls.pop(call, None):
                self._collect(host, call)
        news, self._news = self._news, []
        return news

    def launch(
        self, generation: int, slices: Sequence[int], assign: Callable[..., Assignment]
    ) -> list[dict[str, Any]]:
        """Starts a worker on each host of the slices, and says where they are."""
        if not all(number in self._slices for number in slices):
            return []  # lost a moment ago, which the next observation will say
        hosts = self._working = [host for number in slices for host in self._slices[number].hosts]
        if not (ports := self._ask({hosts[0]: hosts[0].actor.free_port.remote()})):
            return []
        first = f"[{hosts[0].node}]" if ":" in str(hosts[0].node) else hosts[0].node
        rendezvous = f"{first}:{ports[hosts[0]]}"
        workers = self._ask(
            {
                host: host.actor.launch.remote(
                    generation, assign(rank=rank, node=host.node, rendezvous=rendezvous)
                )
                for rank, host in enumerate(hosts)
            }
        )
        return [
            {"slice": slices.index(host.slice), "rank": rank, "node": host.node}
            | dict(zip(("pid", "log"), workers[host], strict=True))
            for rank, host in enumerate(hosts)
            if host in workers
        ]

    def interrupt(self) -> None:
        """One worker's notice reaches all of them."""
        self._ask({host: host.actor.interrupt.remote() for host in self._held(self._working[:1])})

    def kill(self) -> None:
        self._ask({host: host.actor.kill.remote() for host in self._held(self._working)})
        self._working = []

    def _request(self) -> None:
        number, resources = next(self._numbers), host_resources(self._cluster)
        group = ray.util.placement_group([resources] * self._cluster.hosts_per_slice, "SPREAD")
        self._slices[number] = _Slice(group)
        for index in range(self._cluster.hosts_per_slice):
            options = {
                "num_cpus": resources["CPU"],
                "num_gpus": resources.get("GPU", 0),
                "resources": {k: v for k, v in resources.items() if k not in ("CPU", "GPU")},
                "scheduling_strategy": PlacementGroupSchedulingStrategy(group, index),
            }
            actor: Any = (
                ray.remote(Host)
                .options(**options)
                .remote(self._setup, f"slice-{number}-host-{index}")
            )
            self._slices[number].hosts.append(host := _Member(number, actor))
            self._calls[actor.prepare.remote()] = host

    def _collect(self, host: _Member, call: Any) -> None:
        try:
            answer = ray.get(call)
        except RayError as error:
            self._lose(host, error)
            return
        if host.node:
            self._news += answer
        elif answer is None:
            self._turn_away()
            return
        else:
            host.node = answer
            if self._slices[host.slice].ready:
                self._arrivals.append(host.slice)
                self._news.append(SliceReady(host.slice))
                self._proven = True
        self._calls[host.actor.poll.remote()] = host

    def _turn_away(self) -> None:
        """The slice stays reserved and unused, or Ray would offer the same host again."""
        complaint = (
            f"run_dir = {str(self._setup.logs.parent)!r}: a host of the cluster cannot see it; "
            "put it on a file system that every node mounts at this path"
        )
        if not self._proven:
            raise JobError(complaint)
        self._news.append(Notice(complaint))

    def _ask(self, calls: dict[_Member, Any]) -> dict[_Member, Any]:
        """The answers of the hosts that give one. The others' slices are lost."""
        answers, deadline = {}, time.monotonic() + _ANSWER_S
        for host, call in calls.items():
            try:
                answers[host] = ray.get(call, timeout=max(0.1, deadline - time.monotonic()))
            except RayError as error:
                self._lose(host, error)
        return answers

    def _lose(self, host: _Member, error: RayError) -> None:
        if host.slice not in self._slices:
            return
        if not (host.node or self._proven):
            self._false_starts += 1
            if self._false_starts >= _MAX_FALSE_STARTS * self._wanted:
                raise RunFailed(f"Shoal's actor does not start on the cluster: {error}")
        rank = f" of rank {self._working.index(host)}" if host in self._working else ""
        self._news.append(SliceLost(host.slice, f"the host{rank} on node {host.node} was lost"))
        self._release(host.slice)
        if len(self._slices) < self._wanted:
            self._request()

    def _release(self, number: int) -> None:
        released = self._slices.pop(number)
        self._arrivals = [arrived for arrived in self._arrivals if arrived != number]
        self._calls = {call: host for call, host in self._calls.items() if host.slice != number}
        with suppress(RayError):
            for host in released.hosts:
                ray.kill(host.actor)
            ray.util.remove_placement_group(released.group)

    def _held(self, hosts: Iterable[_Member]) -> list[_Member]:
        return [host for host in hosts if host.slice in self._slices]
