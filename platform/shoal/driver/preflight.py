"""Checks all of a job that can be checked before a machine is reserved. Changes no run."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from shoal import user_code
from shoal.checkpoint.commits import committed_steps
from shoal.data.cursors import continue_from, cursors_of
from shoal.data.mixture import Mixture
from shoal.data.staging import Staging
from shoal.driver.job_sources import JobSources
from shoal.driver.notices import BuiltStage, setting_notices
from shoal.driver.run_defaults import (
    continued_launch,
    pinned_data,
    pinned_optimizer,
    with_earlier_defaults,
)
from shoal.driver.stage_length import steps_for_tokens
from shoal.driver.this_machine import check_hosts, check_memory
from shoal.errors import JobError, ShoalError
from shoal.job.schema import LENGTH_KEYS, Job, StageConfig
from shoal.job.spec import StageSpec
from shoal.parallel.layout import Layout
from shoal.parallel.validate import check_mesh
from shoal.rundir.directory import RunDirectory
from shoal.storage import paths
from shoal.trainer import (
    ChecksWeights,
    Exports,
    LoadsWeights,
    ParallelMap,
    Source,
    Trainer,
    divisions_of,
    find_trainer,
    parse_config,
)


@dataclass(frozen=True)
class CheckedJob:
    job: Job  # with each stage's length in steps, once its data is prepared
    model: dict[str, Any]  # with every default filled in
    weights: str | None
    specs: list[StageSpec]
    sources: JobSources
    import_root: str  # the entries of `sys.path` that have the user's code
    notices: list[str]
    companions: dict[str, bytes]

    def store_tokenizer_files(self) -> None:
        folder = RunDirectory(self.job.run_dir).companions
        for name, file in paths.files_under(folder).items():
            if self.companions.get(name) != file.read_bytes():
                file.unlink()
        for name, content in self.companions.items():
            if not (folder / name).exists():
                paths.write_file(folder / name, content)

    def prepare_data(self, parallel_map: ParallelMap = map) -> None:
        self.sources.store(RunDirectory(self.job.run_dir), parallel_map)


def check_job(
    job: Job,
    with_weights: bool = True,
    anew: bool = True,
    with_data: bool = True,
    defer: bool = False,
    here: bool = False,
) -> CheckedJob:
    """`anew` is false for a run that has a checkpoint to resume from.

    With `defer`, large sources are not read, and the result is provisional while it has any in
    `sources.unprepared`. With `here`, the stages that are left to train must fit this machine.
    """
    # What needs no trainer goes first: importing one takes seconds.
    for index, stage in enumerate(job.stages):
        _check_schedule(index, stage)
    if here and anew:
        check_hosts(job, range(len(job.stages)))
    if job.cluster.topology:
        from shoal.control.ray.placement import check_topology  # imports Ray

        check_topology(job.cluster)
    pinned = pinned_data(job, before := continued_launch(job, anew))
    with blamed_on_trainer(job):
        kind = find_trainer(job.trainer)
        job = with_earlier_defaults(job, kind, before)
        configs = [parse_config(kind, job, index) for index in range(len(job.stages))]
        trainer = kind(configs[0].model)
        layouts = [_layout(job, index, trainer) for index in range(len(job.stages))]
        if here and anew:  # before any data is read or any weights are downloaded
            check_memory(job, trainer, _without_data(job, configs))
        staging = Staging(None if anew else RunDirectory(job.run_dir))
        sources = JobSources(trainer, staging, with_data, defer)
        specs: list[StageSpec] = []
        built: list[BuiltStage] = []
        for stage, data, config, layout in zip(job.stages, pinned, configs, layouts, strict=True):
            objective = _dumped(config)["objective"]
            optimizer = pinned_optimizer(stage.optimizer, len(specs), before)
            filled_in = {"objective": objective, "data": data, "optimizer": optimizer}
            resolved = stage.model_copy(update=filled_in)
            own = sources.of(data)
            spec_of = partial(_spec, job, resolved, own, specs)
            if stage.tokens:
                steps = steps_for_tokens(len(specs), stage, trainer.stage(spec_of(1), layout))
            else:
                steps = stage.steps or sources.steps_for_epochs(len(specs), resolved)
            specs.append(spec_of(steps))
            built.append(BuiltStage(stage, layout, trainer.stage(specs[-1], layout), own))
        if here and not anew:  # a finished run trains nothing, so it succeeds on any machine
            done = max(committed_steps(RunDirectory(job.run_dir).checkpoints), default=0)
            left = [spec for spec in specs if spec.last_step > done]
            check_hosts(job, (spec.index for spec in left))
            check_memory(job, trainer, left)
        idle = [*sources.notices(), *setting_notices(job, built)]
        if not sources.unprepared:
            _check_skips(specs)
        weights, notices, companions = None, [], {}
        if with_weights:  # last: it may be a long download
            weights = trainer.weights_fingerprint() if isinstance(trainer, LoadsWeights) else None
            if anew and not job.start_from and isinstance(trainer, ChecksWeights):
                notices = trainer.check_weights()
            companions = trainer.companions(specs[-1].data) if isinstance(trainer, Exports) else {}
    model, notices = _dumped(configs[0])["model"], [*notices, *idle]
    job = _in_steps(job, specs) if with_data and not sources.unprepared else job
    return CheckedJob(job, model, weights, specs, sources, _import_root(job), notices, companions)


def _in_steps(job: Job, specs: list[StageSpec]) -> Job:
    if all(stage.steps for stage in job.stages):
        return job
    stages = [
        stage.model_copy(update=dict.fromkeys(LENGTH_KEYS) | {"steps": spec.steps})
        for stage, spec in zip(job.stages, specs, strict=True)
    ]
    return Job(**dict(job) | {"stages": stages})


def _without_data(job: Job, configs: list[Any]) -> list[StageSpec]:
    """Returns stages of the right shapes, though perhaps not of the right lengths."""
    specs: list[StageSpec] = []
    for stage, config in zip(job.stages, configs, strict=True):
        resolved = stage.model_copy(update={"objective": _dumped(config)["objective"]})
        specs.append(_spec(job, resolved, {}, specs, stage.steps or 1))
    return specs


def _layout(job: Job, index: int, trainer: Trainer) -> Layout:
    stage = job.stages[index]
    at = "mesh" if stage.mesh == job.mesh else f"stages.{index}.mesh"
    check_mesh(stage.mesh, job.cluster, divisions_of(trainer, stage.data), at)
    return Layout.of(stage, job.cluster, stage.cluster.slices.min)


def _spec(
    job: Job,
    stage: StageConfig,
    sources: dict[str, Source | Mixture],
    earlier: list[StageSpec],
    steps: int,
) -> StageSpec:
    first_step = earlier[-1].last_step + 1 if earlier else 1
    optimizer = stage.optimizer.model_copy(
        update={"decay_steps": stage.optimizer.decay_steps or steps}
    )
    spec = StageSpec(
        **dict(stage) | dict.fromkeys(LENGTH_KEYS) | {"steps": steps, "optimizer": optimizer},
        index=len(earlier),
        seed=job.seed,
        first_step=first_step,
        first_example=0,
        fingerprints={split: source.fingerprint for split, source in sources.items()},
        draws={split: cursors_of(source, stage.data) for split, source in sources.items()},
        data_root=RunDirectory(job.run_dir).data,
        skip_batches=tuple(s for s in job.skip_batches if 0 <= s[0] - first_step < steps),
    )
    return continue_from(spec, earlier)


def _check_schedule(index: int, stage: StageConfig) -> None:
    optimizer = stage.optimizer
    if optimizer.decay_steps and optimizer.decay_steps <= optimizer.warmup_steps:
        raise JobError(
            f"stages.{index}.optimizer.decay_steps = {optimizer.decay_steps} counts from the "
            f"stage's start; make it more than warmup_steps = {optimizer.warmup_steps}"
        )


def _check_skips(specs: list[StageSpec]) -> None:
    def batches(spec: StageSpec) -> object:
        return spec.fingerprints.get("train"), spec.data.batch_size, spec.data.seq_len

    for spec in specs:
        for (first, last), later in itertools.product(spec.skip_batches, specs[spec.index + 1 :]):
            if later.first_step <= last and batches(later) != batches(spec):
                raise JobError(
                    f"skip_batches = [{first}, {last}] runs on into stage {later.name}, which has "
                    f"other batches; split the range before step {later.first_step}"
                )


def _import_root(job: Job) -> str:
    if in_script := [name for name in job.user_code if name.startswith("__main__:")]:
        key = "trainer" if in_script[0] == job.trainer else "optimizer.name"
        raise JobError(f"{key} = {in_script[0]!r}: workers import it, so move it into a module")
    return user_code.import_path(job.user_code)


def _dumped(config: Any) -> dict[str, Any]:
    return config.model_dump(mode="json")


@contextmanager
def blamed_on_trainer(job: Job) -> Iterator[None]:
    try:
        yield
    except ShoalError:
        raise
    except Exception as error:
        raise JobError(
            user_code.describe(error)
            or f"trainer = {job.trainer!r} could not be set up for this job: "
            f"{type(error).__name__}: {error}"
        ) from error
