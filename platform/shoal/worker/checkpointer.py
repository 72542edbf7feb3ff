"""One rank's part in saving, verifying and restoring the run's checkpoints."""

import threading
from collections.abc import Callable
from typing import Any

import jax

from shoal.checkpoint import commits
from shoal.checkpoint.orbax_io import OrbaxIO
from shoal.parallel.memory_spaces import shard_bytes
from shoal.storage.paths import AnyPath
from shoal.trainer import Carry, Model
from shoal.worker.channel import Channel
from shoal.worker.peers import FOREVER_S, Peers
from shoal.worker.protocol import Damaged, Saved


class Checkpointer:
    def __init__(
        self, folder: AnyPath, check_fence: Callable[[], None], channel: Channel, peers: Peers
    ) -> None:
        """`check_fence` raises if newer workers have taken the run over."""
        self._folder, self._check_fence = folder, check_fence
        self._channel, self._peers = channel, peers
        self._orbax = OrbaxIO(folder, FOREVER_S)
        self._completion: threading.Thread | None = None

    def verify(self, step: int) -> bool:
        """Each rank checks a share of the files. If one finds damage, none restores."""
        folder = self._folder / str(step)
        damage = commits.find_damage(folder, jax.process_index(), jax.process_count())
        if damage:
            self._channel.send(Damaged(step, damage))
        return not any(self._peers.all_gather(damage))

    def restore(self, step: int, model: Model, carry: Carry) -> tuple[Model, Carry]:
        """Restores onto the shardings of the abstract `model` and `carry`."""
        restored = self._orbax.restore(self._folder / str(step), _items(model, carry))
        self._peers.all_gather("restored")
        return restored["model"], restored.get("carry", carry)

    def save(
        self, step: int, model: Model, carry: Carry, last: bool, once_copied: Callable[[], None]
    ) -> None:
        """Returns once the state is off the devices, and reports `Saved` when it is written."""
        self.wait()
        self._check_fence()
        self._channel.mark()
        folder = self._folder / str(step)
        # A folder that is already there is unfinished or damaged, or this step would not have run.
        # Orbax fails to clear it if the coordinator takes its marker away just then.
        if jax.process_index() == 0:
            commits.unmark(folder)
        self._orbax.start_saving(folder, _items(model, carry))
        once_copied()  # before `Saved`, after which this process may be ended

        def complete() -> None:
            with self._channel.reporting_errors(f" while saving step {step}"):
                self._orbax.wait_until_saved()
                self._check_fence()
                commits.record_checksums(folder, jax.process_index())
                self._channel.send(Saved(step, last))

        self._completion = threading.Thread(target=complete, daemon=True)
        self._completion.start()
        # Orbax does not copy what is already on the host, and the next step would overwrite it.
        if shard_bytes(carry, on_host=True):
            self.wait()

    def wait(self) -> None:
        if self._completion:
            self._completion.join()


def _items(model: Model, carry: Carry) -> dict[str, Any]:
    """Orbax refuses an empty tree, and a stage may have no carry."""
    return {"model": model} | ({"carry": carry} if jax.tree.leaves(carry) else {})
