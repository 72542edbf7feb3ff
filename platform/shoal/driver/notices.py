"""Warnings about settings that are valid but probably not meant."""

from collections.abc import Collection, Iterator, Sequence

from shoal.job.memory import Memory
from shoal.job.spec import StageSpec
from shoal.parallel.layout import Layout

_FOR_THE_COMPILER = ("gradient_bucket_mb", "prefetch_weights")
_ABOUT_GATHERS = ("reshard_after_forward", "prefetch_weights")


def advise(specs: Sequence[StageSpec], steps_done: int) -> Iterator[str]:
    for spec in specs:
        if spec.last_step > steps_done:
            yield from _about_schedule(spec)
            yield from _about_held_out_data(spec, specs)


def idle_memory_settings(
    memory: Memory, layout: Layout, honoured: Collection[str]
) -> Iterator[str]:
    """`honoured` are the settings that the trainer acts on."""
    asked = [key for key, value in memory.policy._asdict().items() if value not in ("none", False)]
    asked += ["reshard_after_forward"] * (memory.reshard_after_forward is not True)
    asked += [k for k in _FOR_THE_COMPILER if getattr(memory, k) is not None]
    sharing = layout.devices // layout.size("data")
    for key in asked:
        if key not in (*honoured, *_FOR_THE_COMPILER):
            yield f"memory.{key} has no effect with this trainer"
        elif layout.accelerator == "cpu" and key.startswith("offload"):
            yield f"memory.{key} saves nothing on CPU, where a device's memory is the host's"
        elif layout.accelerator == "cpu" and key in _FOR_THE_COMPILER:
            yield f"memory.{key} has no effect on CPU, only on GPU and TPU"
        elif key == "gradient_bucket_mb" and layout.devices == 1:
            yield f"memory.{key} has no effect on one device"
        elif key in _ABOUT_GATHERS and sharing == 1:
            yield f"memory.{key} has no effect on a mesh that shards no weight"
        elif key == "reshard_after_forward" and memory.reshard_after_forward == sharing:
            yield f"memory.{key} = {sharing} is the same as true on this mesh"


def _about_schedule(spec: StageSpec) -> Iterator[str]:
    optimizer, key = spec.optimizer, spec.key("optimizer")
    decays, end = optimizer.schedule != "constant", optimizer.decay_steps or spec.steps
    if optimizer.warmup_steps > spec.steps:
        yield (
            f"{key}.warmup_steps = {optimizer.warmup_steps}, so the stage's {spec.steps} steps "
            "never reach its learning rate"
        )
    elif optimizer.final_lr_fraction and not decays:
        yield f"{key}.final_lr_fraction has no effect on a constant schedule"
    elif decays and end < spec.steps and not optimizer.final_lr_fraction:
        yield (
            f"the learning rate of stage {spec.name} is 0 after its first {end} steps; "
            f"to train in the rest, set {key}.decay_steps or final_lr_fraction"
        )


def _about_held_out_data(spec: StageSpec, specs: Sequence[StageSpec]) -> Iterator[str]:
    sharing = [s for s in specs if s.fingerprints.get("train") == spec.fingerprints.get("train")]
    widest = max(sharing, key=_held_out)
    if _held_out(widest) > _held_out(spec):
        yield (
            f"stage {spec.name} trains on data that stage {widest.name} holds out; "
            f"set {spec.key('data.eval')} to {widest.data.eval} too"
        )


def _held_out(spec: StageSpec) -> float:
    return spec.data.eval if isinstance(spec.data.eval, float) else 0.0
