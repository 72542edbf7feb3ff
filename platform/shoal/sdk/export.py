"""`shoal export`: writes a run's weights in the format that its trainer publishes."""

import shutil
import warnings
from pathlib import Path

from shoal.checkpoint import commits
from shoal.checkpoint.reader import StoredModel, StoredRun
from shoal.errors import JobError, RunFailed
from shoal.inference.protocol import ExportsAdapter
from shoal.job.data import Data
from shoal.job.section import explained
from shoal.pretrained.pins import Pins
from shoal.storage import paths
from shoal.storage.paths import AnyPath
from shoal.trainer import Exports, find_trainer

DTYPES = ("float32", "bfloat16", "float16")


def export(run_dir: AnyPath, out: Path, dtype: str | None, adapter: bool = False) -> StoredModel:
    """Exports the newest intact checkpoint. If that fails, `out` is left as it was."""
    if dtype not in (None, *DTYPES):
        raise JobError(f"dtype = {dtype!r}: should be one of {', '.join(DTYPES)}")
    if out.exists() and (not out.is_dir() or paths.entries(out)):
        raise JobError(f"{out} is already there, and is no empty folder; choose a new one")
    if not (run := StoredRun.at("run_dir", run_dir)):
        raise JobError(f"{run_dir} holds no Shoal run; give the job's run_dir")
    trainer = _trainer(run)
    if adapter and not isinstance(trainer, ExportsAdapter):
        raise JobError(
            f"trainer = {run.launch.job['trainer']!r} has no export_adapter method; "
            "leave out --adapter to export the whole model"
        )
    stored, existed = run.model(commits.find_damage), out.exists()
    for notice in stored.skipped:
        warnings.warn(notice, stacklevel=3)
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise JobError(
            f"{out}: cannot make this folder ({error.strerror}); choose another"
        ) from None
    try:
        paths.copy_tree(run.directory.companions, out)
        if adapter and isinstance(trainer, ExportsAdapter):
            trainer.export_adapter(stored, out, dtype, _base_model(run))
        else:
            trainer.export(stored, Data(**run.launch.stages[-1]["data"]), out, dtype)
    except BaseException as error:
        shutil.rmtree(out.resolve(), ignore_errors=True)
        if existed:
            out.resolve().mkdir(exist_ok=True)
        kept = commits.committed_steps(run.directory.checkpoints)
        if isinstance(error, Exception) and stored.step not in kept:
            raise RunFailed(
                f"the run removed its checkpoint {stored.step} during the export; stop the run "
                "first, or name a checkpoints/<step> that checkpoint.keep_every keeps"
            ) from None
        raise
    return stored


def _base_model(run: StoredRun) -> str | None:
    """Returns `model.pretrained`, a hub id with the commit that the run began from."""
    name = run.launch.model.get("pretrained")
    return name and Pins(run.directory).repository("model.pretrained", name).pin.name


def _trainer(run: StoredRun) -> Exports:
    launch = run.launch
    kind = find_trainer(launch.job["trainer"])
    # The journal has all the model's settings, so the pretrained checkpoint is not needed.
    model = {key: value for key, value in launch.model.items() if key != "pretrained"}
    with explained():
        config = kind.Config.model_validate(
            {"model": model, "objective": launch.stages[0]["objective"]}
        )
    if not isinstance(trainer := kind(config.model), Exports):  # type: ignore[attr-defined]
        raise JobError(
            f"trainer = {launch.job['trainer']!r} has no export method; "
            f"its weights are Orbax's, in {run.directory.checkpoints}"
        )
    return trainer
