"""The `memory` block of a job. docs/memory.md says what each setting trades."""

from typing import Any, Literal, NamedTuple

from pydantic import PositiveFloat, field_validator

from shoal.job.section import Section

Remat = Literal["none", "selective", "full"]


class MemoryPolicy(NamedTuple):
    remat: Remat
    offload_activations: bool
    offload_optimizer: bool


# From the fastest to the smallest.
MODES = {
    "minimal": MemoryPolicy("none", False, False),
    "balanced": MemoryPolicy("selective", False, False),
    "aggressive": MemoryPolicy("full", True, False),
    "maximum": MemoryPolicy("full", True, True),
}


class Memory(Section):
    renamed = {"remat_policy": "remat", "optimizer_memory_host_offload": "offload_optimizer"}  # noqa: RUF012

    mode: Literal["minimal", "balanced", "aggressive", "maximum", "auto"] = "minimal"
    """Or `balanced`, `aggressive`, `maximum`, `auto`; see [Memory](memory.md#making-it-fit)."""
    remat: Remat | None = None
    """What a layer recomputes: `none`, `selective` or `full`. Default: the mode's."""
    offload_activations: bool | None = None
    """What is kept waits on the host. Default: the mode's."""
    offload_optimizer: bool | None = None
    """Adam's moments live on the host. Default: the mode's."""
    reshard_after_forward: bool | int = True
    """Or `false`, or the number of devices over which weights stay sharded between the passes."""
    gradient_bucket_mb: PositiveFloat | None = None
    """GPU and TPU: the most MiB of gradients in one reduction."""
    prefetch_weights: bool | None = None
    """GPU and TPU: whether gathers start early."""
    profile: bool = False
    """Show [where a stage's memory goes](memory.md#measuring)."""

    @property
    def policy(self) -> MemoryPolicy:
        """The mode's, but for those given singly. `auto` starts at the foot of the ladder."""
        given = {key: getattr(self, key) for key in MemoryPolicy._fields}
        rung = MODES.get(self.mode, MODES["minimal"])
        return rung._replace(**{key: value for key, value in given.items() if value is not None})

    @property
    def savings(self) -> MemoryPolicy:
        """The released name of `policy`."""
        return self.policy

    def __str__(self) -> str:
        remat, activations, optimizer = self.policy
        parts = [f"{remat} remat"] * (remat != "none")
        parts += ["activations on the host"] * activations + ["optimizer on the host"] * optimizer
        return f"{self.mode} ({', '.join(parts)})" if parts else self.mode

    @field_validator("reshard_after_forward", mode="before")
    @classmethod
    def _check_resharding(cls, given: Any) -> Any:
        if not isinstance(given, int) or not (given is False or 0 < given <= 10**8):
            raise ValueError("should be true, false or a number of devices")
        return given

    @field_validator("gradient_bucket_mb")
    @classmethod
    def _check_bucket(cls, size: float | None) -> float | None:
        if size and size > 2**20:
            raise ValueError("is in MiB; 64 to 512 are usual")
        return size
