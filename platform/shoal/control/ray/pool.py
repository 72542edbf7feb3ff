"""The slices that a run holds or has asked Ray for, each with its placement and host actors."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import ray
from ray.exceptions import RayError

from shoal.control.policy import messages
from shoal.control.ray import internals, placement
from shoal.control.ray.host import Host, Node, WorkerSetup
from shoal.errors import JobError, RunFailed
from shoal.tracking.events import Notice
from shoal.worker.protocol import Assignment

_CALL_TIMEOUT_S = 30.0  # for calls that do no work
_HEALTH_CHECK_S = 1.0
_MAX_MISSED_CHECKS = 20  # Ray takes about a minute to give up on a machine that has vanished
_MAX_STARTUP_FAILURES = 5


@dataclass(eq=False)
class _HostHandle:
    """One host of a slice. Exactly one call to it is in flight, to the method `calling`."""

    slice: int
    actor: Any
    calling: Literal["locate", "warm_up", "poll"] = "locate"
    node: Node = Node("unknown", "")  # noqa: RUF009
    missed_checks: int = 0  # since its last reply; a clock would also count our own pauses


@dataclass
class _Slice:
    reservation: placement.Reservation
    hosts: list[_HostHandle] = field(default_factory=list)
    granted: bool = False  # from then on the state machine decides when it is released
    draining: bool = False
    rejected: bool = False


class SlicePool:
    """Carries out the state machine's commands on Ray, and turns replies into observations."""

    def __init__(self, setup: WorkerSetup) -> None:
        self._cluster, self._setup = setup.job.cluster, setup
        self._owner = placement.take_over(setup.job.run_dir)
        self._slices: dict[int, _Slice] = {}
        self._numbers = itertools.count()
        self._calls: dict[Any, _HostHandle] = {}
        self._working: list[_HostHandle] = []
        self._observations: deque[messages.Observation] = deque()
        self._wanted = self._startup_failures = 0
        self._checked_at = self._retry_at = 0.0
        self._has_started = False  # once a slice has worked, a bad host is no reason to end the run

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        hosts = [host for host in self._calls.values() if host.calling != "locate"]
        self._wanted = 0
        self._gather({host: host.actor.close.remote() for host in hosts})
        for number in list(self._slices):
            self.release(number)

    def reserve(self, count: int) -> None:
        """Asks for `count` slices in all. Those that stay pending are the autoscaler's demand."""
        self._wanted = count
        pending = [number for number, held in self._slices.items() if not held.granted]
        while pending and len(self._slices) > count:
            self.release(pending.pop())
        while len(self._slices) < count:
            self._request(placement.Reservation(self._cluster, self._owner))

    def release(self, number: int) -> None:
        if released := self._slices.pop(number, None):
            self._calls = {call: h for call, h in self._calls.items() if h.slice != number}
            with suppress(RayError):
                for host in released.hosts:
                    ray.kill(host.actor)
                released.reservation.release()

    def observe(self, timeout_s: float) -> Iterator[messages.Observation]:
        """Yields all new observations, including any that arise while the caller handles them."""
        if not self._calls:
            time.sleep(timeout_s)
        elif not self._observations:
            ray.wait(list(self._calls), timeout=timeout_s)
        for call in ray.wait(list(self._calls), num_returns=len(self._calls) or 1, timeout=0)[0]:
            if host := self._calls.pop(call, None):
                self._on_reply(host, call)
        if time.monotonic() - self._checked_at >= _HEALTH_CHECK_S:
            self._check_health()
        while self._observations:
            yield self._observations.popleft()

    def launch(
        self, slices: Sequence[int], assign: Callable[..., Assignment]
    ) -> list[dict[str, Any]]:
        """Starts a worker on each host of the slices, and returns where each one runs."""
        if not all(number in self._slices for number in slices):
            return []  # lost a moment ago, which the next observation will say
        hosts = self._working = [host for number in slices for host in self._slices[number].hosts]
        if not (ports := self._gather({hosts[0]: hosts[0].actor.free_port.remote()})):
            return []
        first = hosts[0].node.address
        rendezvous = f"{f'[{first}]' if ':' in first else first}:{ports[hosts[0]]}"
        calls, locations = {}, {}
        for rank, host in enumerate(hosts):
            index = rank // self._cluster.hosts_per_slice
            variables = placement.multislice_variables(first, len(slices), index)
            where: dict[str, Any] = {"rank": rank, "node": host.node.address}
            assignment = assign(**where, rendezvous=rendezvous, environment=variables)
            calls[host] = host.actor.launch.remote(assignment)
            locations[host] = {"slice": index, **where, "node_id": host.node.id}
        workers = self._gather(calls)
        return [locations[host] | {"pid": pid, "log": log} for host, (pid, log) in workers.items()]

    def interrupt(self) -> None:
        """Sends rank 0 a preemption notice, which it passes on to all ranks."""
        self._gather(
            {host: host.actor.interrupt.remote() for host in self._held(self._working[:1])}
        )

    def kill(self) -> None:
        self._gather({host: host.actor.kill.remote() for host in self._held(self._working)})
        self._working = []

    def _request(self, reservation: placement.Reservation) -> None:
        self._slices[number := next(self._numbers)] = _Slice(reservation)
        self._start_hosts(number)

    def _start_hosts(self, number: int) -> None:
        held = self._slices[number]
        for index, options in enumerate(held.reservation.actor_options()):
            arguments = self._setup, f"slice-{number}-host-{index}"
            actor: Any = ray.remote(Host).options(**options).remote(*arguments)
            held.hosts.append(host := _HostHandle(number, actor))
            self._calls[actor.locate.remote()] = host

    def _check_health(self) -> None:
        """Checks what no call reports: silent hosts, draining nodes and pending placements."""
        self._checked_at = time.monotonic()
        draining = internals.draining_nodes()
        for host in list(self._calls.values()):
            host.missed_checks += host.calling == "poll"
            held = self._slices.get(host.slice)
            if host.missed_checks > _MAX_MISSED_CHECKS:
                self._on_host_lost(host, TimeoutError(), ago_s=_MAX_MISSED_CHECKS * _HEALTH_CHECK_S)
            elif held and held.granted and host.node.id in draining and not held.draining:
                held.draining = True
                cause = f"Ray is draining {self._describe(host)}"
                self._observations.append(messages.SliceDraining(host.slice, cause))
        for number, held in list(self._slices.items()):
            if not held.granted and (other := held.reservation.alternative()):
                self.release(number)
                self._request(other)
            elif not held.hosts:
                self._start_hosts(number)
        if time.monotonic() >= self._retry_at:
            self.reserve(self._wanted)

    def _on_reply(self, host: _HostHandle, call: Any) -> None:
        try:
            reply = ray.get(call)
        except RayError as error:
            self._on_host_lost(host, error)
            return
        held, host.missed_checks = self._slices[host.slice], 0
        if host.calling == "poll":
            self._observations += reply
        elif host.calling == "warm_up":
            host.calling = "poll"
            if all(peer.calling == "poll" for peer in held.hosts):
                self._has_started, self._startup_failures = True, 0
                self._observations.append(messages.SliceReady(host.slice))
        elif reply is None:
            self._reject(held)
        else:
            host.calling, host.node = "warm_up", reply
            if all(peer.calling != "locate" for peer in held.hosts):
                held.granted = True
                self._observations.append(messages.SliceGranted(host.slice))
        self._calls[getattr(host.actor, host.calling).remote()] = host

    def _reject(self, held: _Slice) -> None:
        """Refuses a slice that cannot see the run directory.

        It stays reserved and keeps checking: if released, Ray would offer the same host again.
        """
        message = (
            f"run_dir = {self._setup.job.run_dir!r}: a host of the cluster cannot see it; put it "
            "on a file system that every node mounts at this path, or in a bucket that every "
            "node has the credentials for"
        )
        if not self._has_started:
            raise JobError(message)
        if not held.rejected:
            self._observations.append(Notice(message))
        held.rejected = True

    def _gather(self, calls: dict[_HostHandle, Any]) -> dict[_HostHandle, Any]:
        """Returns the replies that come in time, and reports the other hosts' slices as lost."""
        replies, deadline = {}, time.monotonic() + _CALL_TIMEOUT_S
        for host, call in calls.items():
            try:
                replies[host] = ray.get(call, timeout=max(0.1, deadline - time.monotonic()))
            except RayError as error:
                self._on_host_lost(host, error)
        return replies

    def _on_host_lost(self, host: _HostHandle, error: Exception, ago_s: float = 0.0) -> None:
        if host.slice not in self._slices:
            return
        if host.calling != "poll" and self._wanted:
            self._on_startup_failure(host, error)
        if internals.was_oom_killed(host.actor):
            cause = f"{self._describe(host)} ran out of memory"
            lost = messages.SliceLost(host.slice, cause, "failure", out_of_memory=True)
        else:
            lost = messages.SliceLost(host.slice, f"{self._describe(host)} was lost", ago_s=ago_s)
        self._observations.append(lost)
        self.release(host.slice)

    def _on_startup_failure(self, host: _HostHandle, error: Exception) -> None:
        reason = " ".join(str(getattr(error, "cause", error)).split())[:500]
        self._startup_failures += 1
        if self._has_started:  # Ray may well offer the same bad host again
            self._retry_at = time.monotonic() + min(60, 5 * (self._startup_failures - 1))
            self._observations.append(Notice(f"{self._describe(host)} did not start: {reason}"))
        elif self._startup_failures >= _MAX_STARTUP_FAILURES * self._wanted:
            raise RunFailed(f"Shoal's hosts do not start on the cluster: {reason}")

    def _describe(self, host: _HostHandle) -> str:
        rank = f" of rank {self._working.index(host)}" if host in self._working else ""
        return f"the host{rank} on node {host.node.address}"

    def _held(self, hosts: Iterable[_HostHandle]) -> list[_HostHandle]:
        return [host for host in hosts if host.slice in self._slices]
