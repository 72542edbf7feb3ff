"""Checkpoints in Hugging Face format, and runs to export them from."""

import json
import subprocess
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy

import shoal
from shoal.checkpoint import commits
from shoal.driver import resume
from shoal.driver.preflight import check_job
from shoal.rundir.directory import RunDirectory
from shoal.tracking.history import History
from shoal.tracking.journal import JournalWriter
from support.in_process import call
from support.jobs import CONFORMANCE, ROOT

CASES = sorted(folder.name for folder in CONFORMANCE.iterdir())


def case_job(tmp_path, case="deepseek-v32", **overrides):
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    return shoal.load_job(
        CONFORMANCE / case / "job.yaml", {"run_dir": tmp_path / "run"} | overrides
    )


def tensors_in(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    return {n: t for file in files for n, t in safetensors.numpy.load_file(file).items()}


def store(folder, tensors, shards=1):
    for old in folder.glob("model*.safetensors*"):
        old.unlink()
    if shards == 1:
        safetensors.numpy.save_file(tensors, folder / "model.safetensors")
        return
    weight_map = {
        name: f"part-{number % shards}.safetensors" for number, name in enumerate(tensors)
    }
    for file in set(weight_map.values()):
        part = {name: tensors[name] for name in tensors if weight_map[name] == file}
        safetensors.numpy.save_file(part, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: config[k] for k in config if k not in drop}))


def assert_bit_identical(got, wanted):
    assert got.keys() == wanted.keys()
    for name, array in wanted.items():
        found = np.asarray(got[name])
        assert (found.dtype, found.shape) == (array.dtype, array.shape), name
        assert found.tobytes() == array.tobytes(), name


def logits_of(programs, model):
    """Returns the logits of the first two examples."""
    batch = programs.stage.examples("train", np.arange(2))
    forward = programs.stage.forward
    return call(programs, lambda m, b: forward(m, b, {"logits"})["logits"], model, batch)[0, :2]


def read_by_transformers(folders, text=""):
    """Each folder's `tokens.npy` holds the inputs. with_transformers.py says what comes back."""
    command = [ROOT / ".venv-torch/bin/python", ROOT / "tests/support/with_transformers.py", text]
    return json.loads(subprocess.check_output([*command, *folders]))


def run_holding(job, *models):
    """Makes a run whose checkpoints 1, 2, ... hold the models, without training."""
    directory, checked = RunDirectory(job.run_dir), check_job(job)
    start = resume.starting_point(checked, History(), directory)
    directory.create()
    checked.store_tokenizer_files()
    journal = JournalWriter(directory.journal, lambda: None)
    journal.add(start.launched(1, "sqlite:///unused"))
    journal.flush()
    for step, model in enumerate(models, 1):
        folder = directory.checkpoints / str(step)
        items = ocp.args.Composite(model=ocp.args.StandardSave(jax.device_get(model)))
        ocp.Checkpointer(ocp.CompositeCheckpointHandler()).save(folder, args=items)
        commits.commit(directory.checkpoints, step, [commits.record_checksums(folder, 0)])
    return shoal.Run(job.run_dir)
