"""The slices that a run holds or has asked Ray for: a reservation and host actors each."""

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
from shoal.control.ray import placement
from shoal.control.ray.host import Host, Node, WorkerSetup
from shoal.errors import JobError, RunFailed
from shoal.tracking.events import Notice
from shoal.worker.protocol import Assignment

_ANSWER_S = 30.0  # for calls that do no work
_SURVEY_S = 1.0
_SILENT_SURVEYS = 20  # Ray takes about a minute to give up on a machine that has vanished
_MAX_FALSE_STARTS = 5


@dataclass(eq=False)
class _Member:
    """One host of a slice. There is always one call to it under way, named by `doing`."""

    slice: int
    actor: Any
    doing: Literal["locate", "warm_up", "poll"] = "locate"
    node: Node = Node("unknown", "")  # noqa: RUF009
    silent: int = 0  # surveys since it answered; a clock would also count our own pauses


@dataclass
class _Slice:
    reservation: placement.Reservation
    hosts: list[_Member] = field(default_factory=list)
    granted: bool = False  # from then on the decision function knows it, and says when it goes
    draining: bool = False
    turned_away: bool = False


class SlicePool:
    def __init__(self, setup: WorkerSetup) -> None:
        self._cluster, self._setup = setup.job.cluster, setup
        self._owner = placement.take_over(setup.job.run_dir)
        self._slices: dict[int, _Slice] = {}
        self._numbers = itertools.count()
        self._calls: dict[Any, _Member] = {}
        self._working: list[_Member] = []
        self._news: deque[messages.Observation] = deque()
        self._wanted = self._false_starts = 0
        self._surveyed_at = self._retry_at = 0.0
        self._proven = False  # once a slice has worked, a bad host is no reason to end the run

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        hosts = [host for host in self._calls.values() if host.doing != "locate"]
        self._wanted = 0
        self._ask({host: host.actor.close.remote() for host in hosts})
        for number in list(self._slices):
            self.release(number)

    def reserve(self, count: int) -> None:
        """What Ray cannot grant stays pending, which is the demand that its autoscaler sees."""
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
        """All the news, including what comes up while the caller acts on it."""
        if not self._calls:
            time.sleep(timeout_s)
        elif not self._news:
            ray.wait(list(self._calls), timeout=timeout_s)
        for call in ray.wait(list(self._calls), num_returns=len(self._calls) or 1, timeout=0)[0]:
            if host := self._calls.pop(call, None):
                self._collect(host, call)
        if time.monotonic() - self._surveyed_at >= _SURVEY_S:
            self._survey()
        while self._news:
            yield self._news.popleft()

    def launch(
        self, slices: Sequence[int], assign: Callable[..., Assignment]
    ) -> list[dict[str, Any]]:
        """Starts a worker on each host of the slices, and says where they are."""
        if not all(number in self._slices for number in slices):
            return []  # lost a moment ago, which the next observation will say
        hosts = self._working = [host for number in slices for host in self._slices[number].hosts]
        if not (ports := self._ask({hosts[0]: hosts[0].actor.free_port.remote()})):
            return []
        first = hosts[0].node.address
        rendezvous = f"{f'[{first}]' if ':' in first else first}:{ports[hosts[0]]}"
        calls, places = {}, {}
        for rank, host in enumerate(hosts):
            index = rank // self._cluster.hosts_per_slice
            variables = placement.multislice_variables(first, len(slices), index)
            where: dict[str, Any] = {"rank": rank, "node": host.node.address}
            assignment = assign(**where, rendezvous=rendezvous, environment=variables)
            calls[host] = host.actor.launch.remote(assignment)
            places[host] = {"slice": index, **where, "node_id": host.node.id}
        workers = self._ask(calls)
        return [places[host] | {"pid": pid, "log": log} for host, (pid, log) in workers.items()]

    def interrupt(self) -> None:
        """One worker's notice reaches all of them."""
        self._ask({host: host.actor.interrupt.remote() for host in self._held(self._working[:1])})

    def kill(self) -> None:
        self._ask({host: host.actor.kill.remote() for host in self._held(self._working)})
        self._working = []

    def _request(self, reservation: placement.Reservation) -> None:
        self._slices[number := next(self._numbers)] = _Slice(reservation)
        self._start_hosts(number)

    def _start_hosts(self, number: int) -> None:
        held = self._slices[number]
        for index, options in enumerate(held.reservation.actor_options()):
            arguments = self._setup, f"slice-{number}-host-{index}"
            actor: Any = ray.remote(Host).options(**options).remote(*arguments)
            held.hosts.append(host := _Member(number, actor))
            self._calls[actor.locate.remote()] = host

    def _survey(self) -> None:
        """Looks for what no call reports: silence, drains, and progress in placing slices."""
        self._surveyed_at = time.monotonic()
        draining = placement.draining_nodes()
        for host in list(self._calls.values()):
            host.silent += host.doing == "poll"
            held = self._slices.get(host.slice)
            if host.silent > _SILENT_SURVEYS:
                self._lose(host, TimeoutError(), ago_s=_SILENT_SURVEYS * _SURVEY_S)
            elif held and held.granted and host.node.id in draining and not held.draining:
                held.draining = True
                cause = f"Ray is draining {self._describe(host)}"
                self._news.append(messages.SliceDraining(host.slice, cause))
        for number, held in list(self._slices.items()):
            if not held.granted and (other := held.reservation.alternative()):
                self.release(number)
                self._request(other)
            elif not held.hosts:
                self._start_hosts(number)
        if time.monotonic() >= self._retry_at:
            self.reserve(self._wanted)

    def _collect(self, host: _Member, call: Any) -> None:
        try:
            answer = ray.get(call)
        except RayError as error:
            self._lose(host, error)
            return
        held, host.silent = self._slices[host.slice], 0
        if host.doing == "poll":
            self._news += answer
        elif host.doing == "warm_up":
            host.doing = "poll"
            if all(peer.doing == "poll" for peer in held.hosts):
                self._proven, self._false_starts = True, 0
                self._news.append(messages.SliceReady(host.slice))
        elif answer is None:
            self._turn_away(held)
        else:
            host.doing, host.node = "warm_up", answer
            if all(peer.doing != "locate" for peer in held.hosts):
                held.granted = True
                self._news.append(messages.SliceGranted(host.slice))
        self._calls[getattr(host.actor, host.doing).remote()] = host

    def _turn_away(self, held: _Slice) -> None:
        """The slice stays reserved and keeps looking, or Ray would offer the same host again."""
        complaint = (
            f"run_dir = {self._setup.job.run_dir!r}: a host of the cluster cannot see it; put it "
            "on a file system that every node mounts at this path, or in a bucket that every "
            "node has the credentials for"
        )
        if not self._proven:
            raise JobError(complaint)
        if not held.turned_away:
            self._news.append(Notice(complaint))
        held.turned_away = True

    def _ask(self, calls: dict[_Member, Any]) -> dict[_Member, Any]:
        """The answers of the hosts that give one. The others' slices are lost."""
        answers, deadline = {}, time.monotonic() + _ANSWER_S
        for host, call in calls.items():
            try:
                answers[host] = ray.get(call, timeout=max(0.1, deadline - time.monotonic()))
            except RayError as error:
                self._lose(host, error)
        return answers

    def _lose(self, host: _Member, error: Exception, ago_s: float = 0.0) -> None:
        if host.slice not in self._slices:
            return
        if host.doing != "poll" and self._wanted:
            self._count_false_start(host, error)
        if placement.ran_out_of_memory(host.actor):
            cause = f"{self._describe(host)} ran out of memory"
            lost = messages.SliceLost(host.slice, cause, "failure", out_of_memory=True)
        else:
            lost = messages.SliceLost(host.slice, f"{self._describe(host)} was lost", ago_s=ago_s)
        self._news.append(lost)
        self.release(host.slice)

    def _count_false_start(self, host: _Member, error: Exception) -> None:
        reason = " ".join(str(getattr(error, "cause", error)).split())[:500]
        self._false_starts += 1
        if self._proven:  # Ray may well offer the same bad host again
            self._retry_at = time.monotonic() + min(60, 5 * (self._false_starts - 1))
            self._news.append(Notice(f"{self._describe(host)} did not start: {reason}"))
        elif self._false_starts >= _MAX_FALSE_STARTS * self._wanted:
            raise RunFailed(f"Shoal's hosts do not start on the cluster: {reason}")

    def _describe(self, host: _Member) -> str:
        rank = f" of rank {self._working.index(host)}" if host in self._working else ""
        return f"the host{rank} on node {host.node.address}"

    def _held(self, hosts: Iterable[_Member]) -> list[_Member]:
        return [host for host in hosts if host.slice in self._slices]
