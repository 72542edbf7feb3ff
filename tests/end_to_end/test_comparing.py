"""A sweep on one cluster, its comparison page, and its runs in MLflow's list."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import shoal
from support.browser import opened
from support.jobs import ROOT, moe_job, save, toy_job
from support.mlflow_store import Tracked
from support.processes import PATIENCE_S, metrics_of, shoal_command

NAME = "<script>alert('1')</script> \"&amp;"
pytestmark = pytest.mark.extended


def test_three_runs_of_a_sweep_share_two_hosts_and_ship_their_optimizer(
    tmp_path, cluster_with_dashboard
):
    cluster = cluster_with_dashboard
    shutil.copy(ROOT / "tests/support/optimizers.py", tmp_path / "beside.py")
    path = save(toy_job(tmp_path, optimizer={"name": "beside:lion"}))
    command = [sys.executable, ROOT / "examples/sweep.py", path, cluster.url, tmp_path / "sweep"]
    printed = subprocess.check_output(command, env=cluster.env, text=True, timeout=PATIENCE_S)
    with opened(Path(printed.splitlines()[-1])) as page:
        assert page.locator("#runs td:nth-child(2)").all_inner_texts() == ["finished"] * 3
        settings = page.locator("#settings td").all_inner_texts()
        assert settings == ["stages.0.optimizer.lr", "0.001", "0.003", "0.01"]


def test_runs_of_one_name_are_told_apart_on_the_page_and_in_mlflow(tmp_path, mlflow):
    def trained(folder, batch_size):
        data = {"train": "sample:python-stdlib", "batch_size": batch_size}
        settings = {"name": NAME, "run_dir": tmp_path / folder, "tracking": {"uri": mlflow}}
        job = moe_job(tmp_path, data=data, model={"num_hidden_layers": 1}, **settings)
        shoal_command("run", save(job), "--debug", cwd=ROOT)
        return job

    jobs = trained("small", 2), trained("large", 4)
    printed = shoal_command("report", *(job.run_dir for job in jobs), cwd=tmp_path).stdout
    with opened(Path(printed.strip())) as page:
        assert page.locator("#runs .key").all_inner_texts() == [
            f"{NAME} (small)",
            f"{NAME} (large)",
        ]
        assert page.locator("script").count() == 0
        assert page.locator("#settings td").all_inner_texts() == [
            "stages.0.data.batch_size",
            "2",
            "4",
        ]
        assert page.locator("#runs td:nth-child(4)").all_inner_texts() == [
            f"{metrics_of(job)[-1]['loss/lm']:.4g}" for job in jobs
        ]

        def line_widths():
            lines = page.locator("svg[aria-label='Loss: lm']:visible polyline").all()
            points = [line.get_attribute("points").split() for line in lines]
            return [float(p[-1].split(",")[0]) - float(p[0].split(",")[0]) for p in points]

        small, large = line_widths()
        assert small == large
        page.click("text=By tokens")
        small, large = line_widths()
        assert 2 * small == pytest.approx(large, abs=0.5)

    first, second = (Tracked(job, mlflow) for job in jobs)
    assert (first.parent.info.run_name, second.parent.info.run_name) == (NAME, f"{NAME} (large)")
    assert second.stages["only"].info.run_name == f"{NAME} (large) / only"
    [[ours], [theirs]] = (
        t.client.get_run(t.parent.info.run_id).inputs.dataset_inputs for t in (first, second)
    )
    assert (ours.dataset.name, ours.dataset.digest) == (
        "sample:python-stdlib",
        theirs.dataset.digest,
    )
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
    assert first.parent.data.tags["mlflow.source.git.commit"] == commit
    with pytest.raises(shoal.JobError, match="holds no Shoal run"):
        shoal.compare([jobs[0].run_dir, tmp_path / "absent"])
