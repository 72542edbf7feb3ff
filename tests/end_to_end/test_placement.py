"""Nodes that declare accelerators and have none: workers start, say where they are, and fail."""

import re
from pathlib import Path

import pytest

from support.jobs import toy_job
from support.processes import Running, placement_of, shoal_command

pytestmark = pytest.mark.long


def tpu_host(name, worker):
    """With any of these missing, Ray would ask the cloud's metadata server."""
    variables = {"TPU_NAME": name, "TPU_WORKER_ID": str(worker), "TPU_TOPOLOGY": "2x2x2"}
    return variables | {"TPU_ACCELERATOR_TYPE": "v5p-16", "MEGASCALE_SLICE_ID": "7"}


def placements(job):
    logs = Path(job.run_dir, "logs").glob("*-worker-*.log")
    return sorted(map(placement_of, logs), key=lambda placed: placed["rank"])


def reason_for_failing(status):
    """What a worker raised. Only the missing devices may have stopped the run, before any step."""
    [incident] = status["incidents"]
    assert (status["state"], status["step"], incident["category"]) == ("failed", 0, "failure")
    assert status["detail"].startswith(incident["cause"])
    raised = re.fullmatch(r"rank \d: RuntimeError: (.*)", incident["cause"], re.DOTALL)
    assert raised, incident["cause"]
    return raised[1]


@pytest.mark.extended
def test_an_a100_of_a_given_size_is_placed_on_what_ray_detects(tmp_path, nodes):
    nodes.add_node(CPU=1, GPU=1, **{"accelerator_type:A100": 1})
    job = toy_job(tmp_path, cluster={"accelerator": "gpu", "type": "a100-80g", "max_failures": 0})
    with Running(job, env=nodes.env) as running:
        assert reason_for_failing(running.ends_with(1))


@pytest.mark.extended
def test_a_job_that_leaves_gpus_idle_is_told_unless_it_asks_for_cpus(tmp_path, nodes):
    nodes.add_node(CPU=1, GPU=1)
    for name, cluster in ("default", {}), ("asked", {"accelerator": "cpu"}):
        job, path = toy_job(tmp_path / name, cluster=cluster), tmp_path / f"{name}.yaml"
        path.write_text(job.model_dump_json(exclude_unset=True))
        printed = shoal_command("run", path, env=nodes.env).stdout
        assert ("uses none of the cluster's GPUs" in " ".join(printed.split())) == (not cluster)


@pytest.mark.extended
def test_gpu_hosts_get_the_type_that_they_ask_for_and_see_only_their_own_devices(tmp_path, nodes):
    nodes.add_node(CPU=2, GPU=4, **{"accelerator_type:A100": 1})
    nodes.add_node(
        {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, CPU=2, GPU=4, **{"accelerator_type:H100": 1}
    )
    cluster = {"accelerator": "gpu", "type": "h100", "slices": 2, "devices_per_host": 2}
    job = toy_job(tmp_path, cluster=cluster | {"max_failures": 0})
    with Running(job, env=nodes.env) as running:
        reason = reason_for_failing(running.ends_with(1))
    # JAX falls back on the CPU where it sees no GPU, and Shoal must not train there.
    assert reason.startswith("cluster.devices_per_host = 2 of gpu, but JAX finds ")
    assert " of cpu on 127.0.0.1" in reason
    seen = [sorted(placed["CUDA_VISIBLE_DEVICES"].split(",")) for placed in placements(job)]
    assert [placed["rank"] for placed in placements(job)] == [0, 1]
    assert sorted(seen) == [["4", "5"], ["6", "7"]]


@pytest.mark.extended
def test_tpu_slices_are_taken_whole_and_in_order_and_a_broken_one_is_passed_over(tmp_path, nodes):
    cluster = {"accelerator": "tpu", "type": "v5p", "topology": "2x2x2", "slices": 2}
    job = toy_job(tmp_path, cluster=cluster | {"max_failures": 0})
    nodes.add_node(tpu_host("broken", 0), TPU=4)
    with Running(job, env=nodes.env) as running:
        waiting = running.until(lambda now: now["state"] == "waiting")
        assert "0 of the 2 slices needed, each a v5p TPU slice of 2x2x2" in waiting["detail"]
        for name, worker in (("x", 1), ("y", 1), ("y", 0), ("x", 0)):
            nodes.add_node(tpu_host(name, worker), TPU=4)
        reason = reason_for_failing(running.ends_with(1))
    # JAX gets this far only once all four workers have joined.
    assert reason.startswith("Unable to initialize backend 'tpu'")
    assert "libtpu.so" in reason
    workers = placements(job)
    assert [worker["rank"] for worker in workers] == [0, 1, 2, 3]
    assert [worker["TPU_NAME"] for worker in workers] in (list("xxyy"), list("yyxx"))
    assert [worker["TPU_WORKER_ID"] for worker in workers] == list("0101")
    assert [worker["MEGASCALE_SLICE_ID"] for worker in workers] == list("0011")
    assert {worker["MEGASCALE_NUM_SLICES"] for worker in workers} == {"2"}
    states = nodes.ask("[group['state'] for group in ray.util.placement_group_table().values()]")
    assert set(states) == {"REMOVED"}
