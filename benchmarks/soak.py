"""Seeded random faults on an unchanged mesh, with the state sharded over two nodes.

It fails unless the losses are an undisturbed run's, and no process or shared memory is left.
"""

import argparse
import os
import random
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

import network
from harness import ShoalRun, send, small_moe

SETTINGS = {
    "cluster.hang_timeout_s": 30,  # more than a lost host takes to be noticed
    "mesh.across_slices": "fsdp",
    "checkpoint.every_steps": 10,
    "checkpoint.snapshot_every_steps": 1,
}
FAULTS: dict[str, int] = {}  # the weight of each: those that take long come less often


def fault(weight: int) -> Callable[[Any], Any]:
    def register(method: Any) -> Any:
        FAULTS[method.__name__] = weight
        return method

    return register


class Saboteur:
    def __init__(self, job: Path, cluster: network.Cluster, seed: int) -> None:
        self._job, self._cluster, self.dice = job, cluster, random.Random(seed)
        self.run = ShoalRun(job, cluster.variables)
        self._pardoned: list[Any] = []

    @fault(5)
    def kill_a_worker(self) -> None:
        send(self._a_worker(), signal.SIGKILL)

    @fault(3)
    def crash_a_worker(self) -> None:
        send(self._a_worker(), signal.SIGSEGV)

    @fault(2)
    def give_notice(self) -> None:
        send(self._a_worker(), signal.SIGTERM)

    @fault(1)
    def suspend_a_worker(self) -> None:
        send(self._a_worker(), signal.SIGSTOP)

    @fault(4)
    def kill_a_worker_during_recovery(self) -> None:
        self._start_a_recovery()
        self.kill_a_worker()

    @fault(1)
    def kill_a_host_actor(self) -> None:
        self._an_actor().kill()

    @fault(1)
    def kill_a_host_actor_during_recovery(self) -> None:
        self._start_a_recovery()
        self.kill_a_host_actor()

    @fault(1)
    def replace_a_node(self) -> None:
        self._cluster.nodes.pop(self._a_host()["node_id"]).kill()
        self._cluster.add_node()

    @fault(2)
    def partition_briefly(self) -> None:
        with self._cluster.nodes[self._a_host()["node_id"]].cut_off():
            time.sleep(self.dice.uniform(0.5, 3))

    @fault(1)
    def partition_until_the_host_is_given_up(self) -> None:
        known = len(self.run.history.incidents)
        with self._cluster.nodes[self._a_host()["node_id"]].cut_off():
            self.run.until(
                lambda: any("lost" in i.cause for i in self.run.history.incidents[known:])
            )

    @fault(2)
    def fill_the_disk(self) -> None:
        with self._full_disk():
            time.sleep(self.dice.uniform(1, 5))

    @fault(2)
    def kill_a_worker_on_a_full_disk(self) -> None:
        with self._full_disk():
            self.kill_a_worker()
            time.sleep(self.dice.uniform(1, 4))

    @fault(2)
    def damage_snapshots(self) -> None:
        """Of one host, which its buddy makes up for, or of both."""
        actors = [psutil.Process(host["pid"]).parents()[1] for host in self.run.history.hosts]
        send(worker := self._a_worker(), signal.SIGSTOP)
        for actor in self.dice.sample(actors, self.dice.randint(1, 2)):
            for buffer in snapshot_buffers(actor):
                self._flip_a_bit(buffer, within=1 << 16)
        send(worker, signal.SIGKILL)

    @fault(1)
    def damage_a_checkpoint_and_kill_the_coordinator(self) -> None:
        self.run.until(lambda: len(self.run.history.checkpoints) > 1)
        self._end_coordinator()
        newest = self.run.directory.checkpoints / str(self.run.history.checkpoints[-1])
        victim = max(newest.glob("*/ocdbt.process_*/d/*"), key=lambda file: file.stat().st_size)
        self._flip_a_bit(victim, within=victim.stat().st_size)
        self._start_coordinator()

    @fault(1)
    def kill_the_coordinator(self) -> None:
        self._end_coordinator()
        self._start_coordinator()

    def await_training(self, past: int) -> None:
        """Returns once workers that are alive have finished a later step.

        A node that crashes twice is cordoned, and this cluster has no other to offer.
        """

        def is_training() -> bool:
            history = self.run.history
            if history.cordoned and history.cordoned is not self._pardoned:
                self._pardoned = history.cordoned
                self.run.run.uncordon()
            workers = [host["pid"] for host in history.hosts]
            is_fresh = len(self.run.steps) > seen and history.state == "running"
            return is_fresh and history.step > past and bool(workers) and all(map(_runs, workers))

        seen = len(self.run.steps)
        self.run.until(is_training)

    def _a_host(self) -> dict[str, Any]:
        return self.dice.choice(self._hosts)

    def _a_worker(self) -> int:
        return self._a_host()["pid"]

    def _an_actor(self) -> psutil.Process:
        return psutil.Process(self._a_worker()).parents()[1]

    @property
    def _hosts(self) -> list[dict[str, Any]]:
        return self.run.history.hosts

    def _start_a_recovery(self) -> None:
        before = self._hosts
        self.kill_a_worker()
        self.run.until(lambda: self._hosts not in (before, []))
        time.sleep(self.dice.uniform(0, 0.3))

    def _end_coordinator(self) -> None:
        self.run.process.kill()
        self.run.process.wait()
        self.run.refresh()

    def _start_coordinator(self) -> None:
        self.run = ShoalRun(self._job, self._cluster.variables)
        self.run.refresh()

    def _flip_a_bit(self, file: Path, within: int) -> None:
        with file.open("r+b", buffering=0) as opened:
            at = self.dice.randrange(within)
            os.pwrite(opened.fileno(), bytes([os.pread(opened.fileno(), 1, at)[0] ^ 1]), at)

    @contextmanager
    def _full_disk(self) -> Iterator[None]:
        disk = self.run.directory.root
        with (filler := disk / "filler").open("wb", buffering=0) as file, suppress(OSError):
            while True:
                file.write(bytes(1 << 20))
        yield
        filler.unlink()


def _runs(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
    return False


def snapshot_buffers(process: psutil.Process) -> list[Path]:
    found = {}
    with suppress(FileNotFoundError, ProcessLookupError):
        for file in Path(f"/proc/{process.pid}/fd").iterdir():
            if "shoal-snapshot" in str(file.readlink()):
                found[file.stat().st_ino] = file
    return list(found.values())


def leftovers() -> list[str]:
    """Ray's own processes stay, since the cluster does. This namespace has no others."""
    found = [str(file) for file in Path("/dev/shm").iterdir()]
    for process in psutil.process_iter():
        with suppress(psutil.NoSuchProcess):
            command = " ".join(process.cmdline())
            if "-m shoal" in command or "ray::Host" in command or snapshot_buffers(process):
                found.append(f"{process.pid} {command}")
    return found


def disturbed(job: Path, cluster: network.Cluster, plan: list[str], seed: int) -> ShoalRun:
    saboteur, furthest = Saboteur(job, cluster, seed), 0
    for number, name in enumerate(plan, 1):
        saboteur.await_training(past=furthest + 3)
        time.sleep(saboteur.dice.uniform(0, 0.5))  # anywhere within a step or a save
        saboteur.await_training(past=furthest)
        furthest = saboteur.run.history.step
        print(f"{number}. after step {furthest}: {name.replace('_', ' ')}", flush=True)
        getattr(saboteur, name)()
        saboteur.run.refresh()
        furthest = max(furthest, saboteur.run.history.step)
    saboteur.await_training(past=furthest + 3)
    saboteur.run.run.stop()
    saboteur.run.process.wait()
    return saboteur.run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=FAULTS, help="one of each of these instead")
    arguments = parser.parse_args()
    network.isolated()
    deck = list(Counter(FAULTS).elements())
    deck *= -(-arguments.faults // len(deck))
    plan = random.Random(arguments.seed).sample(
        arguments.only or deck, len(arguments.only or ()) or arguments.faults
    )

    # Under /tmp, because Ray's sockets go in there and a socket's path must be short.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as name:
        cluster = network.Cluster(folder := Path(name))
        cluster.add_node(), cluster.add_node()
        job = small_moe(folder / "disturbed", SETTINGS)
        (disk := folder / "disturbed/run").mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256m", "tmpfs", disk], check=True)
        run = disturbed(job, cluster, plan, arguments.seed)
        losses, incidents = run.losses(), run.run.status()["incidents"]
        job = small_moe(folder / "calm", SETTINGS | {"stages.0.steps": len(losses)})
        with ShoalRun(job, cluster.variables) as calm:
            calm.until(lambda: calm.history.state == "finished")
            calm.process.wait()
        equal = sum(a == b for a, b in zip(losses, calm.losses(), strict=True))
        deadline = time.monotonic() + 30
        while (left := leftovers()) and time.monotonic() < deadline:
            time.sleep(0.5)
        subprocess.run(["umount", "--lazy", disk], check=True)
    print(dict(Counter(plan)))
    print(f"{len(plan)} faults, {len(incidents)} incidents. Restored from, with the steps lost:")
    print(sorted(Counter((str(i["restored_from"]), i["steps_lost"]) for i in incidents).items()))
    print(f"{equal} of {len(losses)} losses are bit-identical to the undisturbed run's")
    print(f"Left behind: {left or 'nothing'}")
    raise SystemExit(equal != len(losses) or bool(left))


if __name__ == "__main__":
    main()
