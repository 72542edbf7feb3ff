"""Seeded random faults on an unchanged mesh. Fails unless the losses are an undisturbed run's."""

import argparse
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from harness import ShoalRun, send, small_moe
from shoal.control.ray.cluster import PrivateCluster, private_cluster

SETTINGS = {"cluster.hang_timeout_s": 5}


class Saboteur:
    def __init__(self, job: Path, cluster: PrivateCluster, seed: int) -> None:
        self._job, self._cluster, self.dice = job, cluster, random.Random(seed)
        self.run = ShoalRun(job, cluster.client_variables())

    def kill_a_worker(self) -> None:
        send(self._a_worker(), signal.SIGKILL)

    def crash_a_worker(self) -> None:
        send(self._a_worker(), signal.SIGSEGV)

    def give_notice(self) -> None:
        send(self._a_worker(), signal.SIGTERM)

    def suspend_a_worker(self) -> None:
        send(self._a_worker(), signal.SIGSTOP)

    def kill_a_worker_during_recovery(self) -> None:
        before = self.run.history.hosts
        self.kill_a_worker()
        self.run.until(lambda: self.run.history.hosts not in (before, []))
        self.kill_a_worker()

    def kill_a_host_actor(self) -> None:
        psutil.Process(self._a_worker()).parents()[1].kill()

    def replace_a_node(self) -> None:
        self._cluster.nodes[-1].kill()
        self._cluster.add_node()

    def damage_a_checkpoint(self) -> None:
        send(worker := self._a_worker(), signal.SIGSTOP)  # so that it stays the newest
        self.run.refresh()
        newest = self.run.directory.checkpoints / str(self.run.history.checkpoints[-1])
        victim = self.dice.choice(sorted(newest.glob("*/ocdbt.process_*/d/*")))
        content = bytearray(victim.read_bytes())
        content[self.dice.randrange(len(content))] ^= 1
        victim.write_bytes(content)
        send(worker, signal.SIGKILL)

    def kill_the_coordinator(self) -> None:
        self.run.process.kill()
        self.run.process.wait()
        self.run = ShoalRun(self._job, self._cluster.client_variables())
        self.run.refresh()

    def _a_worker(self) -> int:
        return self.dice.choice(self.run.history.hosts)["pid"]


FAULTS = [name for name in vars(Saboteur) if not name.startswith("_")]


def disturbed(job: Path, cluster: PrivateCluster, faults: int, seed: int) -> ShoalRun:
    saboteur, furthest = Saboteur(job, cluster, seed), 10
    plan = saboteur.dice.sample(FAULTS * -(-faults // len(FAULTS)), faults)
    try:
        for fault in plan:
            saboteur.run.next_step(lambda step, past=furthest: step.number > past + 5)
            time.sleep(saboteur.dice.uniform(0, 1))  # anywhere within a step or a save
            saboteur.run.refresh()
            old = saboteur.run.steps[-1]
            print(f"after step {old.number}: {fault.replace('_', ' ')}", flush=True)
            getattr(saboteur, fault)()
            new = saboteur.run.next_step(lambda step, old=old: step.workers != old.workers)
            furthest = max(old.number, new.number)
        saboteur.run.next_step(lambda step: step.number > furthest + 5)
        saboteur.run.run.stop()
    finally:
        saboteur.run.process.terminate()
        saboteur.run.process.wait()
    print(dict(Counter(plan)))
    return saboteur.run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=36)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, private_cluster(cpus=1) as cluster:
        cluster.add_node()
        job = small_moe(Path(folder, "disturbed"), SETTINGS)
        run = disturbed(job, cluster, arguments.faults, arguments.seed)
        losses, status = run.losses(), run.run.status()
        job = small_moe(Path(folder, "calm"), SETTINGS | {"stages.0.steps": len(losses)})
        with ShoalRun(job, cluster.client_variables()) as calm:
            calm.until(lambda: calm.history.state == "finished")
            calm.process.wait()
        equal = sum(a == b for a, b in zip(losses, calm.losses(), strict=True))
    print(f"{arguments.faults} faults, {len(status['incidents'])} incidents, {status['replays']}")
    print(f"{equal} of {len(losses)} losses are bit-identical to the undisturbed run's")
    raise SystemExit(equal != len(losses))


if __name__ == "__main__":
    main()
