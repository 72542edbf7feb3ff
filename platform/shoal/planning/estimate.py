"""A stage's memory from shapes alone. The state is exact; the trainer estimates temporaries."""

from dataclasses import dataclass, replace

from shoal.compilation.abstract_stage import AbstractStage
from shoal.job.cluster import Cluster
from shoal.parallel.memory_spaces import shard_bytes
from shoal.planning.hardware import Capacity
from shoal.trainer import EstimatesMemory
from shoal_dashboards.units import format_bytes


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes on one device, and the bytes that are offloaded from it to host memory."""

    weights: int
    gradients: int
    optimizer_state: int
    temporaries: int
    host_optimizer_state: int
    host_activations: int

    @property
    def state(self) -> int:
        return self.weights + self.gradients + self.optimizer_state

    @property
    def device(self) -> int:
        return self.state + self.temporaries

    def __str__(self) -> str:
        parts = ("weights", "gradients", "optimizer_state", "temporaries")
        return ", ".join(f"{format_bytes(getattr(self, p))} {p.replace('_', ' ')}" for p in parts)

    def as_compiled(self, device: int, host_temporaries: int | None) -> "MemoryEstimate":
        """The compiler has one figure for gradients and temporaries together."""
        working = max(0, device - self.weights - self.optimizer_state)
        gradients = min(self.gradients, working)
        on_host = self.host_activations if host_temporaries is None else host_temporaries
        return replace(
            self, gradients=gradients, temporaries=working - gradients, host_activations=on_host
        )

    def host(self, cluster: Cluster) -> int:
        """A save copies the state off the devices, and the host holds it until it is written."""
        copy = self.weights + self.optimizer_state
        offloaded = self.host_optimizer_state + self.host_activations
        own = self.device if cluster.accelerator == "cpu" else 0
        return cluster.devices_per_host * (copy + offloaded + own)

    def fits(self, cluster: Cluster, capacity: Capacity) -> bool:
        needs = self.device, self.host(cluster)
        return all(have is None or need <= have for need, have in zip(needs, capacity, strict=True))


def estimate(abstract: AbstractStage) -> MemoryEstimate:
    stage, gradients, temporaries, offloaded = abstract.stage, 0, 0, 0
    if isinstance(stage, EstimatesMemory):
        with abstract.on_mesh():
            gradients, temporaries, offloaded = stage.step_bytes(abstract.model)
    return MemoryEstimate(
        weights=shard_bytes(abstract.model),
        gradients=gradients,
        optimizer_state=shard_bytes(abstract.carry, on_host=False),
        temporaries=temporaries + (1 + stage.lookahead) * shard_bytes(abstract.batch),
        host_optimizer_state=shard_bytes(abstract.carry, on_host=True),
        host_activations=offloaded,
    )
