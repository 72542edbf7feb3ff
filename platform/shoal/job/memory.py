"""The `memory` block of a job. docs/memory.md says what each setting trades."""

from typing import Any, Literal, NamedTuple

from pydantic import field_validator

from shoal.job.limits import MAX_DEVICES, Positive
from shoal.job.section import Section

Remat = Literal["none", "selective", "full"]


class MemoryPolicy(NamedTuple):
    remat: Remat
    offload_activations: bool
    offload_optimizer: bool


# Ordered from the fastest to the one that needs the least memory.
MODES = {
    "minimal": MemoryPolicy("none", False, False),
    "balanced": MemoryPolicy("selective", False, False),
    "aggressive": MemoryPolicy("full", True, False),
    "maximum": MemoryPolicy("full", True, True),
}


class Memory(Section):
    renamed = {"remat_policy": "remat", "optimizer_memory_host_offload": "offload_optimizer"}  # noqa: RUF012

    mode: Literal["minimal", "balanced", "aggressive", "maximum", "auto"] = "minimal"
    """The mode is a preset for `remat` and the offloads. From the fastest to the smallest, the
    presets are `minimal`, `balanced`, `aggressive` and `maximum`, and `auto` takes the fastest that
    fits; see [Memory](memory.md#making-it-fit)."""
    remat: Remat | None = None
    """The remat (activation checkpointing) policy says what each layer saves for the backward pass:
    `none` saves its input, attention output and matmul outputs, `selective` its input and attention
    output, and `full` only its input. The default follows `mode`."""
    offload_activations: bool | None = None
    """With `true`, saved activations are offloaded to host memory until the backward pass. The
    default follows `mode`."""
    offload_optimizer: bool | None = None
    """With `true`, the optimizer state is offloaded to host memory and fetched one layer at a time.
    The default follows `mode`."""
    reshard_after_forward: bool | int = True
    """With `true`, FSDP frees a layer's gathered weights after the forward pass and gathers them
    again for the backward pass. With `false` they stay gathered, and with a number they stay
    sharded over that many devices."""
    gradient_bucket_mb: Positive | None = None
    """On GPU and TPU, one collective reduces at most this many MiB of gradients. By default the
    compiler decides."""
    prefetch_weights: bool | None = None
    """On GPU and TPU, `true` starts the all-gathers of weights early, so that they overlap
    computation, and `false` saves the memory that this takes. By default the compiler decides."""
    profile: bool = False
    """With `true`, each stage prints [where its memory goes](memory.md#measuring) at its first
    checkpoint."""

    @property
    def policy(self) -> MemoryPolicy:
        """The mode's preset, overridden by the keys that are set. `auto` starts as `minimal`."""
        given = {key: getattr(self, key) for key in MemoryPolicy._fields}
        preset = MODES.get(self.mode, MODES["minimal"])
        return preset._replace(**{k: value for k, value in given.items() if value is not None})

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
        if not isinstance(given, int) or not (given is False or 0 < given <= MAX_DEVICES):
            raise ValueError(f"should be true, false or a number of devices up to {MAX_DEVICES:,}")
        return given

    @field_validator("gradient_bucket_mb")
    @classmethod
    def _check_bucket(cls, size: float | None) -> float | None:
        if size and size > 2**20:
            raise ValueError("is in MiB; 64 to 512 are usual")
        return size
