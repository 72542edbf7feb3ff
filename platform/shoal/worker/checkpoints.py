"""Saves and restores with Orbax. A save holds the step loop up only for the copy off the device."""

import threading
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from shoal.messages import Damaged, Saved
from shoal.rundir import commits
from shoal.trainer import Carry, Model
from shoal.worker.channel import Channel
from shoal.worker.distributed import exchange


class Checkpoints:
    def __init__(self, folder: Path, channel: Channel) -> None:
        self._folder, self._channel = folder, channel
        self._orbax = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())
        self._completion: threading.Thread | None = None

    def verify(self, step: int) -> bool:
        """Each rank checks a share of the files. If one finds damage, none restores."""
        folder = self._folder / str(step)
        damage = commits.find_damage(folder, jax.process_index(), jax.process_count())
        if damage:
            self._channel.send(Damaged(step, damage))
        return not any(exchange(damage))

    def restore(self, step: int, model: Model, carry: Carry) -> tuple[Model, Carry]:
        """Onto the shardings of the abstract `model` and `carry`, whichever mesh saved them."""
        items = {
            name: ocp.args.StandardRestore(tree) for name, tree in _items(model, carry).items()
        }
        restored = self._orbax.restore(self._folder / str(step), ocp.args.Composite(**items))
        return restored["model"], restored.get("carry", carry)

    def save(self, step: int, model: Model, carry: Carry, last: bool) -> None:
        self.wait()
        folder = self._folder / str(step)
        items = {name: ocp.args.StandardSave(tree) for name, tree in _items(model, carry).items()}
        # A folder that is already there is unfinished or damaged, or this step would not have run.
        self._orbax.save(folder, args=ocp.args.Composite(**items), force=True)

        def complete() -> None:
            with self._channel.reporting_errors():
                self._orbax.wait_until_finished()  # only this call tells of a failed write
                commits.record_checksums(folder, jax.process_index())
                self._channel.send(Saved(step, last))

        self._completion = threading.Thread(target=complete, daemon=True)
        self._completion.start()

    def wait(self) -> None:
        if self._completion:
            self._completion.join()


def _items(model: Model, carry: Carry) -> dict[str, Any]:
    """Orbax refuses an empty tree, and a stage may have no carry."""
    return {"model": model} | ({"carry": carry} if jax.tree.leaves(carry) else {})
