"""Reports one stage's memory: the figures of all hosts, and on request a profile."""

from typing import Any

import jax

from shoal.parallel.memory_spaces import shard_bytes
from shoal.tracking.events import Measured, Profiled
from shoal.trainer import Carry, Model
from shoal.worker.channel import Channel
from shoal.worker.compiled_stage import CompiledStage
from shoal.worker.memory.meter import Meter, as_metrics
from shoal.worker.memory.profile import breakdown
from shoal.worker.peers import Peers


class StageMemory:
    def __init__(self, stage: CompiledStage, channel: Channel, peers: Peers) -> None:
        self._stage, self._channel, self._peers = stage, channel, peers
        self._meter, self._planned = Meter(), stage.planned
        self._phases: dict[str, dict[str, int]] = {}

    def note(self, phase: str, state: Any) -> None:
        """Call at a phase's end. A profile is complete with the stage's first save."""
        if phase in self._phases:
            return
        if profiled := self._stage.spec.memory.profile:
            jax.block_until_ready(state)
        self._phases[phase] = self._meter.sample()
        if profiled and phase == "save":
            print(text := self.breakdown())
            if jax.process_index() == 0:
                self._channel.send(Profiled(self._stage.spec.name, text))

    def report(self, step: int, model: Model, carry: Carry) -> None:
        """All ranks call this, once the step is finished."""
        spec, compiled = self._stage.spec, self._stage.step.memory_analysis()
        by_host = "step" not in self._phases or step == spec.last_step
        self.note("step", model)
        hosts = self._peers.gather(self._meter.sample())
        same_on_all = {
            "planned": self._planned.device,
            "planned_state": self._planned.weights + self._planned.optimizer_state,
            "parameters": shard_bytes(model),
            "optimizer_state": shard_bytes(carry, on_host=False),
        }
        same_on_all |= {"compiled_temporaries": compiled.temp_size_in_bytes} if compiled else {}
        if on_host := shard_bytes(carry, on_host=True):
            same_on_all["host_optimizer_state"] = on_host
        if jax.process_index() == 0:
            values = as_metrics(hosts, by_host) | as_metrics([same_on_all], False)
            self._channel.send(Measured(step, spec.name, values))

    def breakdown(self) -> str:
        state = {"model": self._stage.abstract.model, "carry": self._stage.abstract.carry}
        found = breakdown(self._phases, state, self._stage.executables.get("step"))
        return f"Planned for a device: {self._planned}\n{found}"
