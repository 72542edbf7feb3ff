"""A simulated cluster for the state machine: it checks and runs commands, and injects faults."""

import itertools
import random
from collections import Counter, deque
from dataclasses import dataclass
from pathlib import Path

from shoal.control.policy import messages
from shoal.control.policy.rules import Rules
from shoal.control.policy.state import State
from shoal.control.policy.state_machine import decide
from shoal.tracking import events
from shoal.worker import protocol
from support.jobs import toy_job

FAULTS = (
    *("kill", "crash", "raise", "hang", "notice", "damage"),
    *("lose", "lose_after_its_workers", "drain", "capacity", "resize"),
)
BUDGETS = dict.fromkeys(("crash", "raise", "hang"), "failure")
BUDGETS |= dict.fromkeys(("kill", "lose", "lose_after_its_workers"), "preemption")


@dataclass
class Workers:
    launch: messages.Launch
    ranks: int
    step: int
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
        self.default_budgets = default_budgets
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
        self.workers = None
        self.written, self.committed, self.damaged = set(), [], set()
        self.incidents, self.last_observed_step, self.fell_back = {}, 0, False
        self.rounds = self.furthest_step = 0
        self.injected = Counter()  # faults that use up a budget, by category
        self.injected_before = {}  # that count, as each (generation, step) finished
        self.forgiven = Counter()  # that count, at the furthest step

    def play(self, faulty_rounds):
        for _ in range(faulty_rounds):
            if self.state.ended:
                break
            if self.dice.random() < 0.3 and self.spend(fault := self.dice.choice(FAULTS)):
                self.inject(fault)
            self.advance(self.dice.randrange(3 * len(self.pending) + 1))
        self.capacity = self.job.cluster.slices.max
        for _ in range(500):
            if self.state.ended:
                break
            self.advance(len(self.pending))

    def advance(self, deliveries):
        self.rounds += 1
        self.now += self.dice.choice((0.1, 1, 8))
        for _ in range(min(deliveries, len(self.pending))):
            self.tell(self.pending.popleft())
        if not self.pending:
            self.tell(messages.Tick())
        self.schedule()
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
        elif fault == "drain" and held:
            self.draining.add(number := dice.choice(held))
            self.pending.append(messages.SliceDraining(number, "drained"))
        elif fault.startswith("lose") and held:
            number = dice.choice(held)
            if workers and number in workers.launch.slices:
                workers.stuck = True
                if fault == "lose_after_its_workers":
                    self.report(protocol.Exited(-9))
            self.give_up(number)
            self.lost.add(number)
            self.pending.append(messages.SliceLost(number, "lost"))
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
            self.pending.append(messages.SliceGranted(number))

    def work(self, workers):
        everyone = range(workers.ranks)
        if not workers.restored:
            workers.restored = True
            self.report(protocol.Progress("restore"), everyone)
            if workers.step in self.damaged:
                workers.stuck = self.fell_back = True
                self.report(protocol.Damaged(workers.step, "flipped"))
            return
        step = workers.step = workers.step + 1
        self.report(protocol.Progress("step"), everyone)
        self.report(events.Stepped(step, "a", {"step_time_s": 1.0}), [0])
        self.injected_before[workers.launch.generation, step] = self.injected.copy()
        last = workers.stuck = workers.stopping or step == workers.launch.last_step
        if last or step in self.ends or step % self.job.checkpoint.every_steps == 0:
            torn = self.dice.random() < 0.05 and self.spend("hang")  # one rank never finishes
            workers.stuck |= torn
            self.report(
                protocol.Saved(step, last, 0), self.dice.sample(everyone, workers.ranks - torn)
            )
            if not torn:
                self.written.add((workers.launch.generation, step))

    def report(self, report, ranks=None):
        ranks = [self.dice.randrange(self.workers.ranks)] if ranks is None else ranks
        self.pending += (
            messages.Reported(self.workers.launch.generation, r, report) for r in ranks
        )

    def give_up(self, number):
        self.warming.discard(number), self.ready.discard(number)

    def tell(self, observation):
        self.state, commands = decide(self.state, observation, self.now)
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
                assert number in self.draining or len(healthy) > self.reserved or self.draining
                self.give_up(number)
            case messages.Launch(_, slices, restore_step):
                assert workers is None, "two live generations"
                size = self.job.stages[restore_step >= self.ends[0]].cluster.slices
                assert size.min <= len(set(slices)) == len(slices) <= size.max
                assert set(slices) <= self.ready | self.lost
                # Progress goes back only past checkpoints that are damaged, and never to the start.
                assert restore_step in (self.committed or [0])
                assert {step for step in self.committed if step > restore_step} <= self.damaged
                self.committed = [step for step in self.committed if step <= restore_step]
                ranks = len(slices) * self.job.cluster.hosts_per_slice
                self.workers = Workers(command, ranks, restore_step)
                self.workers.stuck = bool(self.lost & set(slices))
                self.last_observed_step = restore_step
            case messages.Interrupt():
                workers.stopping = True
                self.report(protocol.Noticed(), [0])
            case messages.Kill():
                self.workers = None
            case messages.Commit(step, manifests, kept):
                assert (workers.launch.generation, step) in self.written
                assert (len(manifests), kept[-1]) == (workers.ranks, step)
                assert step > max(self.committed, default=0)
                assert set(self.ends) & set(self.committed) <= set(kept) <= {*self.committed, step}
                self.committed = list(kept)
                self.damaged.discard(step)
            case events.Stepped(step):
                assert step == self.last_observed_step + 1
                self.last_observed_step = step
                if step > self.furthest_step:
                    self.furthest_step = step
                    self.forgiven = self.injected_before[workers.launch.generation, step]
            case events.Incident(number):
                self.incidents[number] = command
