"""A simulated cluster for the state machine: it checks and runs commands, and injects faults."""

import itertools
import random
from collections import Counter, deque
from dataclasses import dataclass
from pathlib import Path

from shoal.control.policy import messages
from shoal.control.policy.hosts import HostId, Node
from shoal.control.policy.rules import Rules
from shoal.control.policy.state import State
from shoal.control.policy.state_machine import decide
from shoal.tracking import events
from shoal.worker import protocol
from support.jobs import toy_job

FAULTS = (
    *("kill", "crash", "raise", "hang", "notice", "damage"),
    *("lose", "lose_after_its_workers", "drain", "capacity", "resize"),
    *("damage_snapshots", "lose_one_host", "storage", "fail_a_save"),
)
BUDGETS = dict.fromkeys(("crash", "raise", "hang"), "failure")
BUDGETS |= dict.fromkeys(("kill", "lose", "lose_after_its_workers", "lose_one_host"), "preemption")


@dataclass
class Workers:
    launch: messages.Launch
    ranks: int
    step: int
    shares: int  # 1 if the hosts are replicas
    sealed: protocol.SnapshotId | None
    restored: bool = False
    stopping: bool = False
    stuck: bool = False


class Simulation:
    """With `default_budgets`, it injects only what a job with default settings must survive.

    That is as many faults in a row as the budgets allow, and damage to all checkpoints but one.
    """

    def __init__(self, seed, slices, hosts_per_slice, default_budgets=False):
        dice = self.dice = random.Random(seed)
        size = {"min": dice.randint(1, slices), "max": slices}
        stages = [{"name": "a", "steps": dice.randint(1, 12)}, {"name": "b", "steps": 8}]
        if dice.random() < 0.3:
            stages[1]["cluster"] = {"slices": dice.randint(1, slices)}
        cluster = {"slices": size, "hosts_per_slice": hosts_per_slice}
        cluster["spare_slices"] = dice.randint(0, 1)
        self.default_budgets, self.sharded = default_budgets, dice.random() < 0.5
        self.snapshot_every = dice.choice((None, 1, 1, 3))
        if not default_budgets:
            cluster |= {"max_failures": 1000, "max_preemptions": 1000}
        self.job = toy_job(
            Path("/"),
            stages=stages,
            cluster=cluster,
            checkpoint={"every_steps": dice.randint(1, 6), "keep": dice.randint(1, 3)},
        )
        self.state, self.now = State(Rules.of(self.job)), 0.0
        self.ends = list(itertools.accumulate(stage["steps"] for stage in stages))
        self.pending = deque()  # the state machine observes things late, but in order
        self.numbers, self.capacity, self.reserved = itertools.count(), slices, 0
        self.warming, self.ready, self.draining, self.lost = set(), set(), set(), set()
        self.workers = self.killed = None
        self.memory = {}  # each host's shares
        self.rotten, self.storage_fails, self.commits = set(), False, deque()
        self.written, self.committed, self.damaged = set(), [], set()
        self.stored = set()  # every step that was ever committed
        self.incidents, self.last_observed_step, self.fell_back = {}, 0, False
        self.rounds = self.furthest_step = 0
        self.injected = Counter()  # faults that use up a budget, by category
        self.injected_before = {}  # that count, as each (generation, step) finished
        self.forgiven = Counter()  # that count, at the furthest step

    def play(self, faulty_rounds):
        for _ in range(faulty_rounds):
            if self.state.ended:
                break
            if self.dice.random() < 0.4 and self.spend(fault := self.dice.choice(FAULTS)):
                self.inject(fault)
            self.advance(self.dice.randrange(3 * len(self.pending) + 1))
        self.capacity = self.job.cluster.slices.max
        if self.storage_fails:
            self.inject("storage")
        for _ in range(500):
            if self.state.ended:
                break
            self.advance(len(self.pending))

    def advance(self, deliveries):
        self.rounds += 1
        self.now += self.dice.choice((0.1, 1, 8))
        if deliveries or not self.pending:
            count = min(deliveries, len(self.pending))
            late = [messages.Paused(8)] * (count < len(self.pending))
            self.tell(*late, *(self.pending.popleft() for _ in range(count)))
        else:
            self.tell(messages.Paused(8))
        self.schedule()
        while self.commits and not self.storage_fails:
            self.stored.add(step := self.commits.popleft())
            self.pending.append(messages.CommitWritten(step))
        if self.workers and not self.workers.stuck:
            self.work(self.workers)

    def spend(self, fault):
        """Counts the fault against its budget, unless the job is not meant to survive it."""
        if fault == "damage" and self.default_budgets:
            return bool(set(self.committed[:-1]) - self.damaged)
        if category := BUDGETS.get(fault):
            budget = getattr(self.job.cluster, f"max_{category}s")
            if self.injected[category] - self.forgiven[category] >= budget:
                return False
            self.injected[category] += 1
        return True

    def inject(self, fault):
        dice, workers, held = self.dice, self.workers, sorted(self.warming | self.ready)
        if fault == "capacity":
            self.capacity = dice.randint(0, self.job.cluster.slices.max)
        elif fault == "resize":
            self.pending.append(
                messages.ResizeRequested(dice.randint(1, self.job.cluster.slices.max))
            )
        elif fault == "damage" and self.committed:
            self.damaged.add(self.committed[-1])
        elif fault == "damage_snapshots":
            self.rotten |= {share.snapshot for held in self.memory.values() for share in held}
        elif fault == "storage":
            self.storage_fails = not self.storage_fails
            self.pending.append(messages.StorageChanged("full" if self.storage_fails else None))
        elif fault == "fail_a_save" and workers:
            workers.stuck = True
            self.report(protocol.Raised("No space left on device", False, storage=True))
        elif fault == "drain" and held:
            self.draining.add(number := dice.choice(held))
            self.pending.append(messages.SliceDraining(number, "drained"))
        elif fault.startswith("lose") and held:
            number = dice.choice(held)
            if workers and number in workers.launch.slices:
                workers.stuck = True
                if fault == "lose_after_its_workers":
                    self.report(protocol.Exited(-9))
            one_host = fault == "lose_one_host" and self.job.cluster.hosts_per_slice > 1
            self.give_up(number, bundle := 0 if one_host else None)
            self.lost.add(number)
            self.pending.append(messages.SliceLost(number, "lost", bundle=bundle))
        elif fault == "notice" and workers:
            workers.stopping = True
            self.report(protocol.Noticed())
        elif fault in ("kill", "crash", "raise", "hang") and workers:
            workers.stuck = True
            if fault == "raise":
                self.report(protocol.Raised("flaky", permanent=False))
            elif fault != "hang":
                self.report(protocol.Exited(-9 if fault == "kill" else -6))

    def schedule(self):
        for number in sorted(self.warming):
            if self.dice.random() < 0.7:
                self.warming.remove(number), self.ready.add(number)
                self.pending.append(messages.SliceReady(number))
        for _ in range(min(self.reserved, self.capacity) - len(self.warming) - len(self.ready)):
            self.warming.add(number := next(self.numbers))
            nodes = [f"{number}-{n}" for n in range(self.job.cluster.hosts_per_slice)]
            self.memory |= {HostId(number, n): [] for n in range(len(nodes))}
            granted = messages.SliceGranted(number, tuple(Node(name, name) for name in nodes))
            self.pending.append(granted)

    def work(self, workers):
        everyone, launch = range(workers.ranks), workers.launch
        if not workers.restored:
            self.restore(workers)
            return
        step = workers.step = workers.step + 1
        self.report(protocol.Progress("step", step + 1), everyone)
        self.report(events.Stepped(step, "a", {"step_time_s": 1.0}), [0])
        self.injected_before[launch.generation, step] = self.injected.copy()
        if self.snapshot_every and step % self.snapshot_every == 0:
            self.snapshot(workers)
        last = workers.stopping or step == launch.last_step
        if last or step in self.ends or step % self.job.checkpoint.every_steps == 0:
            self.save(workers, last)

    def restore(self, workers):
        launch, workers.restored = workers.launch, True
        self.report(protocol.Progress("restore", 1), range(workers.ranks))
        if launch.snapshot:
            found = {
                s.index
                for held in self.memory.values()
                for s in held
                if s.snapshot == launch.snapshot
            }
            if launch.snapshot in self.rotten or len(found) < len(launch.holders):
                workers.stuck = self.fell_back = True
                self.report(protocol.Damaged(workers.step, "flipped", in_memory=True))
            elif launch.save_first:
                self.report(protocol.Progress("save", 1), range(workers.ranks))
                self.save(workers, last=workers.step == launch.last_step)
        elif workers.step in self.damaged:
            workers.stuck = self.fell_back = True
            self.report(protocol.Damaged(workers.step, "flipped"))

    def snapshot(self, workers):
        launch = workers.launch
        self.report(protocol.Snapshotting(workers.step), [0])
        snapshot = protocol.SnapshotId(workers.step, launch.generation)
        for host in launch.hosts:
            self.memory[host] = [s for s in self.memory[host] if s.snapshot == workers.sealed]
        for rank, buddy in enumerate(launch.buddies):
            share = protocol.Share(snapshot, rank % workers.shares, workers.shares, 0, 0, 0)
            for holder in {rank, buddy} - {None} if self.sharded else [rank]:
                self.memory[launch.hosts[holder]].append(share)
        workers.sealed = snapshot

    def save(self, workers, last):
        torn = self.dice.random() < 0.05 and self.spend("hang")  # one rank never finishes
        workers.stuck = last or torn
        savers = self.dice.sample(range(workers.ranks), workers.ranks - torn)
        self.report(protocol.Saved(workers.step, last, 0), savers)
        if not torn:
            self.written.add((workers.launch.generation, workers.step))

    def report(self, report, ranks=None):
        ranks = [self.dice.randrange(self.workers.ranks)] if ranks is None else ranks
        self.pending += (
            messages.Reported(self.workers.launch.generation, r, report) for r in ranks
        )

    def give_up(self, number, bundle=None):
        self.warming.discard(number), self.ready.discard(number)
        for each in range(self.job.cluster.hosts_per_slice) if bundle is None else [bundle]:
            self.memory.pop(HostId(number, each), None)

    def tell(self, *observations):
        self.state, commands = decide(self.state, observations, self.now)
        for command in commands:
            self.obey(command)

    def obey(self, command):
        workers = self.workers
        match command:
            case messages.Reserve(count):
                self.reserved = count
            case messages.Release(number):
                assert not (workers and number in workers.launch.slices)
                healthy = (self.warming | self.ready | self.lost) - self.draining
                is_leaving = self.draining or self.state.cordons.reasons
                assert len(healthy) > self.reserved or is_leaving
                self.give_up(number)
            case messages.ListNodes():
                nodes = frozenset(f"{host.slice}-{host.bundle}" for host in self.memory)
                self.pending.append(messages.NodesListed(nodes))
            case messages.Launch():
                self.launch(command)
            case messages.Interrupt():
                workers.stopping = True
                self.report(protocol.Noticed(), [0])
            case messages.Kill():
                for rank, host in enumerate(workers.launch.hosts):
                    if host in self.memory:
                        self.report(protocol.Stopped(tuple(self.memory[host])), [rank])
                self.workers, self.killed = None, workers
            case messages.Commit(step, manifests):
                workers = workers or self.killed
                assert (workers.launch.generation, step) in self.written
                assert len(manifests) == workers.ranks
                assert step > max([*self.committed, *self.commits], default=0)
                self.commits.append(step)
                self.damaged.discard(step)
            case events.Committed(step, kept):
                assert kept[-1] == step in self.stored
                assert set(self.ends) & set(self.committed) <= set(kept) <= {*self.committed, step}
                self.committed = kept
            case messages.Prune(kept):
                assert not self.commits, "it would delete a checkpoint that is being committed"
            case events.Stepped(step):
                assert step == self.last_observed_step + 1
                self.last_observed_step = step
                if step > self.furthest_step:
                    self.furthest_step, generation = (
                        step,
                        (workers or self.killed).launch.generation,
                    )
                    self.forgiven = self.injected_before[generation, step]
            case events.Incident(number):
                self.incidents[number] = command

    def launch(self, launch):
        assert self.workers is None, "two live generations"
        step, slices, ranks = launch.restore_step, launch.slices, len(launch.hosts)
        size = self.job.stages[step - launch.save_first >= self.ends[0]].cluster.slices
        assert size.min <= len(slices) == ranks // self.job.cluster.hosts_per_slice <= size.max
        assert set(slices) <= self.ready | self.lost
        # Progress goes back only past checkpoints that are damaged, and never to the start.
        assert step <= self.last_observed_step
        assert launch.snapshot or step in (self.committed or [0])
        assert {later for later in self.committed if later > step} <= self.damaged
        self.committed = [earlier for earlier in self.committed if earlier <= step]
        self.workers = Workers(launch, ranks, step, ranks if self.sharded else 1, launch.snapshot)
        self.workers.stuck = bool(self.lost & set(slices))
        self.last_observed_step = step
