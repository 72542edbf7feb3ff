"""`cluster.env` and `cluster.compiler_options`, on a cluster whose nodes have neither."""

import psutil
import pytest

import shoal
from support.jobs import ENDLESS, save, toy_job
from support.processes import Running, shoal_command

pytestmark = pytest.mark.long


def test_workers_get_the_variables_and_xla_the_options(tmp_path, cluster):
    variables = {"NCCL_DEBUG": "WARN", "NCCL_IB_TC": 106, "ON": True, "HF_TOKEN": "hf_private"}
    options = {"xla_dump_to": str(tmp_path / "dump")}
    job = toy_job(tmp_path, cluster={"env": variables, "compiler_options": options}, stages=ENDLESS)
    with Running(job, env=cluster.env) as running:
        status = running.until(lambda now: now["step"] and now["hosts"])
        found = psutil.Process(status["hosts"][0]["pid"]).environ()
        running.run.stop()
        running.process.wait()
    assert [found[name] for name in variables] == ["WARN", "106", "true", "hf_private"]
    assert list(tmp_path.glob("dump/*jit_step*"))
    stored = b"".join(f.read_bytes() for f in (tmp_path / "run").rglob("*") if f.is_file())
    assert b"NCCL_IB_TC" in stored
    assert b"hf_private" not in stored


def test_an_option_that_xla_lacks_ends_the_run_at_once(tmp_path, cluster):
    job = toy_job(tmp_path, cluster={"compiler_options": {"xla_go_faster": True}})
    done = shoal_command("run", save(job), env=cluster.env, check=False)
    said = " ".join(done.stderr.split())
    assert done.returncode == 1
    assert "cluster.compiler_options: XLA says No such compile option: 'xla_go_faster'" in said
    assert len(shoal.Run(job.run_dir).status()["incidents"]) <= 1
