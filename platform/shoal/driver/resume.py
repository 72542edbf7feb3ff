"""Where a launch starts. A job may continue a run if it rewrites no step that is trained."""

import re
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from shoal.checkpoint import commits
from shoal.driver.code_version import code_version
from shoal.driver.notices import advise
from shoal.driver.preflight import CheckedJob
from shoal.driver.rollback import find_origin
from shoal.driver.run_defaults import earlier_defaults
from shoal.errors import JobError, RunFailed
from shoal.job.spec import StageSpec
from shoal.rundir.directory import RunDirectory
from shoal.storage.paths import AnyPath
from shoal.tracking.events import Launched
from shoal.tracking.history import History
from shoal.tracking.mlflow.uri import stored_job
from shoal.trainer import BUILT_IN, find_trainer

_DATA = ("seq_len", "batch_size", "shuffle", "limit")
_FIXED_OPTIMIZER = ("name", "moment_dtype", "reset")
_START_ANEW = "choose another run_dir, or pass --fresh to move the old run aside"
_AFTER_PREPARING = re.compile(r"\.steps$|\.optimizer\.|data\.train")
Difference = tuple[str, Any, Any]  # key, before, now


@dataclass(frozen=True)
class StartingPoint:
    checked: CheckedJob
    run_id: str
    checkpoints: tuple[int, ...]
    notices: list[str]
    adopted: AnyPath | None = None  # another run's checkpoint, which is the one in `checkpoints`

    def launched(self, number: int, tracking_uri: str) -> Launched:
        checked, step = self.checked, max(self.checkpoints, default=0)
        job = stored_job(checked.job, tracking_uri)
        stages = [spec.model_dump(mode="json") for spec in checked.specs]
        model, code = (checked.model, checked.weights), code_version(checked)
        return Launched(number, self.run_id, job, *model, stages, step, code)


def starting_point(checked: CheckedJob, history: History, directory: RunDirectory) -> StartingPoint:
    checkpoints, notices = _undamaged_checkpoints(history, directory)
    before, run_id = history.launch, uuid.uuid4().hex
    if checked.job.start_from and not (before and checkpoints):
        return roll_back(checked)
    if before and checkpoints:
        _check_same_origin(checked, before)
        checked, changes = continued(checked, before, checkpoints[-1])
        notices += changes
    # Before the first checkpoint nothing is at stake: another job is simply another run.
    if before and (checkpoints or _is_same_job(checked, before)):
        run_id = before.run_id
    notices += checked.notices
    notices += advise(checked.specs, max(checkpoints, default=0))
    return StartingPoint(checked, run_id, checkpoints, notices)


def roll_back(checked: CheckedJob) -> StartingPoint:
    origin = find_origin(checked.job)
    checked, notices = continued(checked, origin.launch, origin.step, of_another_run=True)
    notices += [*checked.notices, *advise(checked.specs, origin.step)]
    return StartingPoint(checked, uuid.uuid4().hex, (origin.step,), notices, origin.checkpoint)


def continued(
    checked: CheckedJob, before: Launched, step: int, of_another_run: bool = False
) -> tuple[CheckedJob, list[str]]:
    """Returns the job as it goes on after `step`, and a notice for each setting that changes."""
    before = _with_later_keys(before, find_trainer(checked.job.trainer))
    specs, refused, notes = list(checked.specs), list(_job_differences(checked, before)), []
    refused += _skip_differences(checked, before, step)
    for old in (stage for stage in before.stages if stage["first_step"] <= step):
        index, done = old["index"], min(old["steps"], step - old["first_step"] + 1)
        if index >= len(specs):
            refused.append((f"stages.{index}", old["name"], None))
            continue
        if checked.job.stages[index].optimizer.decay_steps is None:
            specs[index] = _with_decay_steps(specs[index], old["optimizer"]["decay_steps"])
        new, prefix = specs[index].model_dump(mode="json"), f"stages.{index}."
        is_latest = old["first_step"] + done - 1 == step
        goes_on = is_latest and new["steps"] > done
        if new["steps"] != done and not goes_on:
            refused.append((f"{prefix}steps", done, new["steps"]))
        refused += _differences(_stage_identity(old), _stage_identity(new), prefix)
        if goes_on:
            _check_token_files(old, specs[index])
        for key, was, now in _differences(old["optimizer"], new["optimizer"], ""):
            if goes_on and key not in _FIXED_OPTIMIZER:
                notes.append(
                    f"{prefix}optimizer.{key} changes from {was} to {now} after step {step}"
                )
            else:
                refused.append((f"{prefix}optimizer.{key}", was, now))
    if checked.sources.unprepared:  # the data is not known yet, nor a length that depends on it
        refused = [each for each in refused if not _AFTER_PREPARING.search(each[0])]
    if refused:
        lines = "".join(f"\n  {key} was {was!r} and is now {now!r}" for key, was, now in refused)
        origin = checked.job.start_from.run if of_another_run and checked.job.start_from else None
        remedy = "or choose an earlier start_from.step" if origin else _START_ANEW
        raise JobError(
            f"{origin or checked.job.run_dir} has trained {step} steps of a different job:{lines}\n"
            f"Undo that, {remedy}"
        )
    return replace(checked, specs=specs), notes


def _with_later_keys(launch: Launched, trainer: type) -> Launched:
    """Adds the keys that the trainer has gained since, as the run has had them in effect."""
    model, objective = (earlier_defaults(trainer, block) for block in ("model", "objective"))
    stages = [stage | {"objective": objective | stage["objective"]} for stage in launch.stages]
    return replace(launch, model=model | launch.model, stages=stages)


def _undamaged_checkpoints(
    history: History, directory: RunDirectory
) -> tuple[tuple[int, ...], list[str]]:
    """Returns the steps, less the newest if they are visibly damaged, and a notice for those."""
    folder, notices = directory.checkpoints, []
    steps = sorted({*commits.committed_steps(folder), *history.checkpoints})
    while steps and (damage := commits.screen(folder / str(steps[-1]))):
        notices.append(f"skipping the damaged checkpoint {steps.pop()}: {damage}")
    if notices and not steps:
        remedy = "Nothing was changed. Restore one, or pass --fresh to start anew"
        raise RunFailed("\n".join([f"every checkpoint in {folder} is damaged:", *notices, remedy]))
    return tuple(steps), notices


def _check_same_origin(checked: CheckedJob, before: Launched) -> None:
    """A resume must not pass for a rollback."""
    origin, was = checked.job.start_from, before.job.get("start_from")
    if origin and origin.model_dump() != was:
        raise JobError(
            f"start_from = {origin.model_dump()}, but {checked.job.run_dir} began from "
            f"{was or 'step 0'}; remove start_from to resume, {_START_ANEW}"
        )


def _check_token_files(old: Mapping[str, Any], spec: StageSpec) -> None:
    """A large token file's fingerprint covers only samples of it, so its time counts too."""
    times = dict(c["mtimes"] for c in old.get("draws", {}).get("train", ()) if c.get("mtimes"))
    for names, now in (cursor.mtimes for cursor in spec.draws.get("train", ()) if cursor.mtimes):
        if times.get(names, now) != now:
            raise JobError(
                f"{spec.key('data.train')}: a token file was modified after the run began. If its "
                f"content is the same, set data.check_mtime: false. Otherwise restore it, "
                f"{_START_ANEW}"
            )


def _skip_differences(checked: CheckedJob, before: Launched, step: int) -> Iterator[Difference]:
    both = before.job.get("skip_batches", ()), checked.job.skip_batches
    was, now = (sorted(list(skip) for skip in skips if skip[0] <= step) for skips in both)
    if was != now:
        yield f"skip_batches (up to step {step})", was, now


def _is_same_job(checked: CheckedJob, before: Launched) -> bool:
    def trained(stage: Mapping[str, Any]) -> Any:
        skips = stage.get("skip_batches", [])
        return _stage_identity(stage), stage["steps"], stage["optimizer"], skips

    stages = [trained(spec.model_dump(mode="json")) for spec in checked.specs]
    return stages == list(map(trained, before.stages)) and not any(
        _job_differences(checked, before)
    )


def _job_differences(checked: CheckedJob, before: Launched) -> Iterator[Difference]:
    job = checked.job
    was, now = before.job["trainer"], job.trainer
    if BUILT_IN.get(was, was) != BUILT_IN.get(now, now):
        yield "trainer", was, now
    yield from _differences(before.job, {"seed": job.seed}, "")
    # A checkpoint that has moved is still the same one: under `ray job submit` paths vary.
    model = {key: value for key, value in checked.model.items() if key != "pretrained"}
    yield from _differences(before.model, model, "model.")
    if checked.weights != before.weights:
        yield "model.pretrained (its fingerprint)", before.weights, checked.weights


def _stage_identity(stage: Mapping[str, Any]) -> dict[str, Any]:
    data, held_out = stage["data"], stage["data"]["eval"]
    return {
        "name": stage["name"],
        "trainable_parameters_mask": stage["trainable_parameters_mask"],
        "objective": stage["objective"],
        "data": {key: data[key] for key in _DATA}
        | {
            "train (its fingerprint)": stage["fingerprints"].get("train", data["train"]),
            "eval": held_out if isinstance(held_out, float) else None,
        },
    }


def _differences(old: Mapping[str, Any], new: Mapping[str, Any], at: str) -> Iterator[Difference]:
    """A key that only one side knows comes from another version of Shoal, and is no difference."""
    for key in (key for key in new if key in old):
        if isinstance(old[key], Mapping) and isinstance(new[key], Mapping):
            yield from _differences(old[key], new[key], f"{at}{key}.")
        elif old[key] != new[key]:
            yield f"{at}{key}", old[key], new[key]


def _with_decay_steps(spec: StageSpec, decay_steps: int) -> StageSpec:
    optimizer = spec.optimizer.model_copy(update={"decay_steps": decay_steps})
    return spec.model_copy(update={"optimizer": optimizer})
