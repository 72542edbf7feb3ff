"""The state machine, fed by hand. Hosts answer a kill, and storage a commit, unless told not to."""

import copy
import itertools
from pathlib import Path

from shoal.control.policy import messages, state_machine
from shoal.control.policy.hosts import Node
from shoal.control.policy.rules import Rules
from shoal.control.policy.state import State
from shoal.tracking.events import Stepped
from shoal.worker.protocol import Progress, Saved, Share, SnapshotId, Snapshotting, Stopped
from support.jobs import toy_job


class Script:
    """Each host has a node of its own, named as `node` does, unless `placed` says otherwise."""

    def __init__(self, slices=2, ready=2, checkpoints=(), cluster=None, unfit=(), **changes):
        self.placed, self.vacant = changes.pop("placed", {}), set()
        job = toy_job(Path("/"), cluster={"slices": slices} | (cluster or {}), **changes)
        self.state = State(Rules.of(job, [frozenset(unfit)]), checkpoints)
        self.now, self.log, self.memory = 0.0, [], {}
        self.hosts_answer = self.storage_answers = True
        self._marks, self._nodes = {}, set()
        self.tell(), self.arrive(*range(ready))

    def node(self, number, bundle=0):
        name = self.placed.get(number, f"node-{number}-{bundle}")
        return Node(name, name)

    def granted(self, number):
        bundles = range(self.state.rules.cluster.hosts_per_slice)
        nodes = tuple(self.node(number, bundle) for bundle in bundles)
        self._nodes |= {node.id for node in nodes}
        return messages.SliceGranted(number, nodes)

    def arrive(self, *slices):
        return self.tell(*map(self.granted, slices), *map(messages.SliceReady, slices))

    def tell(self, *observations, after=0.0):
        self.now, start = self.now + after, len(self.log)
        before = copy.deepcopy(self.state)
        state, commands = state_machine.decide(self.state, observations, self.now)
        assert self.state == before  # it is pure
        self.state = state
        self.log += commands
        if answers := [answer for command in commands for answer in self._answers(command)]:
            self.tell(*answers)
        return self.log[start:]

    def report(self, report, ranks=(0,), after=0.0):
        number, reports = self.state.generation.number, []
        for rank in ranks:
            if isinstance(report, Progress):
                marks = self._marks.setdefault((number, rank), itertools.count(1))
                report = Progress(report.phase, next(marks))
            reports.append(messages.Reported(number, rank, report))
        return self.tell(*reports, after=after)

    @property
    def ranks(self):
        return range(len(self.state.generation.hosts))

    def step(self, step, **values):
        self.report(Progress("step"), self.ranks)
        return self.report(Stepped(step, "only", {"step_time_s": 1.0} | values), after=1)

    def save(self, step, last=False):
        return self.report(Saved(step, last, 0), self.ranks)

    def snapshot(self, step, ranks=None):
        """Of a state that is sharded over all hosts. Only `ranks` get to take their shares."""
        launch = self.last(messages.Launch)
        self.report(Snapshotting(step))
        for rank in ranks or self.ranks:
            share = Share(SnapshotId(step, launch.generation), rank, len(launch.hosts), 0, 0, 0)
            for holder in {rank, launch.buddies[rank]} - {None}:
                self.memory.setdefault(launch.hosts[holder], []).append(share)

    def stopped(self):
        """What the surviving hosts of the killed generation say."""
        launch = self.last(messages.Launch)
        return [
            messages.Reported(launch.generation, rank, Stopped(tuple(self.memory.get(host, ()))))
            for rank, host in enumerate(launch.hosts)
            if host in (self.state.generation.awaited if self.state.generation else ())
        ]

    def last(self, kind):
        return [command for command in self.log if isinstance(command, kind)][-1]

    @property
    def launched(self):
        launch = self.last(messages.Launch)
        return launch.generation, launch.slices, launch.restore_step, launch.last_step

    def _answers(self, command):
        match command:
            case messages.Kill() if self.hosts_answer:
                yield from self.stopped()
            case messages.Commit(step) if self.storage_answers:
                yield messages.CommitWritten(step)
            case messages.ListNodes():
                yield messages.NodesListed(frozenset(self._nodes | self.vacant))
