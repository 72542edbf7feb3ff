"""Once a run is launched, it never needs the place that its pretrained model came from."""

import os
import shutil
from pathlib import Path

import pytest

from support.conformance import assert_conforms
from support.gates import await_hold, gate, hold, kill_at
from support.hub_folders import case_job, tensors_in
from support.jobs import CONFORMANCE, ROOT, save, toy_job
from support.processes import NO_TRACKING, Running, metrics_of, shoal_command
from support.stand_in_hub import REPOSITORY, StandInHub

pytestmark = pytest.mark.long


@pytest.mark.extended
@pytest.mark.promise(1)
def test_a_job_with_a_hub_id_recovers_and_resumes_while_the_hub_is_down(tmp_path):
    folder = shutil.copytree(CONFORMANCE / "llama/model", tmp_path / "model")
    shutil.copytree(ROOT / "tests/stored/format-1-stopped/tokenizer", folder, dirs_exist_ok=True)
    settings = {"trainer": "support.gated_moe:GatedMoe", "checkpoint": {"every_steps": 1}}
    job = case_job(tmp_path, "llama", model__pretrained=REPOSITORY, cluster__slices=2, **settings)
    run, cache = Path(job.run_dir), tmp_path / "hub-cache"
    hold(job, 1, 2, 3)

    with StandInHub() as hub:
        commit = hub.push(folder)
        env = os.environ | NO_TRACKING
        env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(cache), "HF_HUB_OFFLINE": "0"}
        with Running(job, env=env) as running:
            running.until(lambda _: gate(job, "held", 1).exists())
            hub.is_down, asked = True, len(hub.requests)
            shutil.rmtree(cache)  # as on a host that has just joined
            kill_at(running, job, 1, rank=0, committed=0)
            kill_at(running, job, 2, rank=1, committed=1)
            running.until(lambda now: now["committed_step"] == 2)
            await_hold(running, job, 3)
            running.process.kill()
        assert f"pinned to {REPOSITORY}@{commit}" in running.output
        assert "Downloading owner/tiny: model.safetensors" in running.output
        assert not (run / "cache/weights").exists()

        gate(job, "hold", 3).unlink()
        with Running(job, env=env) as running:
            assert len(running.ends_with(0)["incidents"]) == 3
        shoal_command("export", run, out := tmp_path / "out", env=env)
        assert len(hub.requests) == asked

        anew = shoal_command("run", save(job), "--fresh", env=env, check=False)
        assert (anew.returncode, "the hub did not serve it" in anew.stderr) == (2, True)

    assert_conforms("llama", metrics_of(job))
    assert tensors_in(out).keys() == tensors_in(folder).keys()
    assert (out / "tokenizer.json").read_bytes() == (folder / "tokenizer.json").read_bytes()


@pytest.mark.promise(9)
def test_weights_that_a_host_misses_for_a_while_do_not_end_the_run(tmp_path, cluster):
    job = toy_job(tmp_path, trainer="support.mounted:Mounted", stages=[{"name": "a", "steps": 1}])
    with Running(job, env=cluster.env) as running:
        [incident] = running.ends_with(0)["incidents"]
    assert "not mounted yet" in incident["cause"]
