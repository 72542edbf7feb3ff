"""Runs that are started through the Ray Jobs API."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import shoal
from support.jobs import ENDLESS, ROOT, save, toy_job
from support.processes import BIN, PATIENCE_S, metrics_of, shoal_command, until

pytestmark = pytest.mark.long


@pytest.fixture
def cluster(cluster_with_dashboard):
    return cluster_with_dashboard


def ray_job_submit(cluster, working_dir, *command):
    options = [f"--address={cluster.url}", f"--working-dir={working_dir}"]
    return subprocess.run(
        [BIN / "ray", "job", "submit", *options, "--", *command],
        env=cluster.env | {"RAY_ADDRESS": cluster.url},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=PATIENCE_S,
        check=False,
    )


@pytest.mark.promise(5)
def test_ray_job_submit_runs_a_job_and_shoal_submit_resumes_it(tmp_path, cluster):
    job = toy_job(tmp_path)
    path = save(job, tmp_path / "project/job.yaml")
    done = ray_job_submit(cluster, path.parent, "shoal", "run", "job.yaml")
    assert done.returncode == 0, done.stdout
    first = metrics_of(job)

    program = f"""
import shoal
job = shoal.load_job({str(path)!r}, {{"stages.0.steps": 25}})
run = shoal.submit(job, address={cluster.url!r})
print(run.status()["state"], run.wait()["state"], len(run.metrics()))
"""
    environment = cluster.env | {"RAY_ADDRESS": "not the address that was given"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed == "starting finished 25\n"
    assert metrics_of(job)[:20] == first  # with their step times, so they did not run again


def test_a_run_directory_that_would_vanish_is_refused(tmp_path, cluster):
    save(toy_job(tmp_path), tmp_path / "job.yaml")
    done = ray_job_submit(cluster, tmp_path, "shoal", "run", "job.yaml", "run_dir=runs/toy")
    assert "exit code 2" in done.stdout
    assert "would vanish with it; set run_dir to an absolute path" in done.stdout


@pytest.mark.extended
def test_the_submit_command_ships_code_and_passes_on_output_and_exit_codes(tmp_path, cluster):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/shipped.py").write_text(
        "from support.trainers import Toy\nclass Mine(Toy): ..."
    )
    job = toy_job(tmp_path, name="it's $(text) ${HOME}", trainer="shipped:Mine")
    submit = ["submit", save(job), "--address", cluster.url]

    missing = shoal_command(*submit, env=cluster.env, check=False)
    assert (missing.returncode, "No module named 'shipped'" in missing.stderr) == (2, True)
    done = shoal_command(*submit, "--working-dir", tmp_path / "code", env=cluster.env)
    assert f"Starting {job.name} in" in done.stdout
    assert shoal.Run(job.run_dir).status()["state"] == "finished"


@pytest.mark.extended
def test_submit_ships_the_example_and_it_learns(tmp_path, cluster):
    shutil.copytree(ROOT / "examples", tmp_path / "mine")
    program = f"""
import shutil, shoal
job = shoal.load_job("mine/spirals.yaml", {{"stages.0.steps": 100}})
run = shoal.submit(job, address={cluster.url!r})
shutil.move("mine", "gone")
run.wait()
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=cluster.env, check=True)
    rows = shoal.Run(tmp_path / "runs/spirals").metrics()
    assert rows[0]["loss"] > 1 > 0.2 > rows[-1]["eval/loss"]
    shoal_command("export", tmp_path / "runs/spirals", tmp_path / "out", cwd=tmp_path / "gone")
    assert (tmp_path / "out/model.safetensors").exists()


@pytest.mark.extended
def test_ray_job_stop_leaves_a_run_that_resumes(tmp_path, cluster):
    def ray_job(verb, *arguments):
        command = [BIN / "ray", "job", verb, f"--address={cluster.url}", *arguments]
        subprocess.run(command, env=cluster.env | {"RAY_ADDRESS": cluster.url}, check=True)

    job = toy_job(tmp_path, stages=ENDLESS, checkpoint={"every_steps": 20})
    ray_job(
        "submit", f"--submission-id={tmp_path.name}", "--no-wait", "--", "shoal", "run", save(job)
    )
    until(lambda: Path(job.run_dir, "checkpoints/20/shoal-commit.json").exists())
    ray_job("stop", tmp_path.name)
    status = shoal.Run(job.run_dir).wait()
    assert status["state"] == "stopped"

    steps = status["committed_step"] + 3
    shoal_command("run", save(job), f"stages.0.steps={steps}", env=cluster.env)
    assert [row["step"] for row in metrics_of(job)] == list(range(1, steps + 1))
