"""Runs that a release stored must open whole, export, and train on as they would have then."""

import hashlib
import json
import shutil

import pytest
import safetensors.numpy

import shoal
from support.jobs import ROOT
from support.processes import shoal_command

FINISHED, STOPPED = ROOT / "tests/stored/format-1", ROOT / "tests/stored/format-1-stopped"
EXPECTED = json.loads((STOPPED / "expected.json").read_text())
STOPPED_AT = EXPECTED["stopped_at"]


def losses(run_dir):
    return [row["loss"] for row in shoal.Run(run_dir).metrics()]


def recorded_values(run):
    return [{key: row[key] for key in EXPECTED["steps"][0]} for row in run.metrics()]


def fingerprint(tensor):
    digest = hashlib.sha256(tensor.tobytes()).hexdigest()[:16]
    return f"{tensor.dtype} {list(tensor.shape)} {digest}"


@pytest.fixture
def stopped(tmp_path):
    """A copy of the stopped run, beside its job file, texts and tokenizer."""
    return shoal.Run(shutil.copytree(STOPPED, tmp_path / "copy") / "run")


def test_a_finished_run_opens():
    status = shoal.Run(FINISHED / "run").status()
    assert (status["state"], status["committed_step"]) == ("finished", 2)
    assert losses(FINISHED / "run") == json.loads((FINISHED / "losses.json").read_text())[:2]


def test_a_stopped_run_opens_and_has_a_report(stopped):
    status = stopped.status()
    assert (status["state"], status["stage"]) == ("stopped", "second")
    assert (status["committed_step"], status["total_steps"]) == (STOPPED_AT, len(EXPECTED["steps"]))
    assert recorded_values(stopped) == EXPECTED["steps"][:STOPPED_AT]
    page = stopped.report().read_text()
    assert all(text in page for text in ("stopped", ">first<", ">second<", "<polyline"))


def test_a_stopped_run_exports_what_its_release_did(tmp_path, stopped):
    shutil.rmtree(stopped.run_dir.parent / "tokenizer")  # the run has its own copy
    out, wanted = stopped.export(tmp_path / "out"), EXPECTED["export"]
    assert sorted(file.name for file in out.iterdir()) == wanted["files"]
    assert wanted["config"].items() <= json.loads((out / "config.json").read_text()).items()
    tensors = safetensors.numpy.load_file(out / "model.safetensors")
    assert {name: fingerprint(tensor) for name, tensor in tensors.items()} == wanted["tensors"]
    for file in (STOPPED / "tokenizer").iterdir():
        assert (out / file.name).read_bytes() == file.read_bytes()


@pytest.mark.long
@pytest.mark.promise(3)
def test_a_stopped_run_resumes_with_the_losses_that_its_release_gives(tmp_path, cluster, stopped):
    job, run_dir = stopped.run_dir.with_name("job.yaml"), stopped.run_dir
    output = shoal_command("run", job, f"run_dir={run_dir}", env=cluster.env).stdout
    assert f"Resuming after step {STOPPED_AT} " in output
    for row, wanted in zip(recorded_values(stopped), EXPECTED["steps"], strict=True):
        assert row.pop("stage") == wanted["stage"]
        assert row == pytest.approx({key: wanted[key] for key in row}, rel=1e-4)

    shoal_command("report", run_dir)
    assert all(text in (run_dir / "report.html").read_text() for text in ("finished", ">third<"))
    exported = safetensors.numpy.load_file(stopped.export(tmp_path / "out") / "model.safetensors")
    assert exported.keys() == EXPECTED["export"]["tensors"].keys()


@pytest.mark.extended
def test_a_finished_run_trains_on(tmp_path, cluster):
    run_dir = shutil.copytree(FINISHED / "run", tmp_path / "run")
    longer = [f"run_dir={run_dir}", "stages.0.steps=4"]
    output = shoal_command("run", FINISHED / "job.yaml", *longer, env=cluster.env).stdout
    assert "Resuming" in output
    undisturbed = json.loads((FINISHED / "losses.json").read_text())
    assert losses(run_dir) == pytest.approx(undisturbed, rel=1e-4)
