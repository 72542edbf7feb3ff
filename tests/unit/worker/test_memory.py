"""Accelerators' readings come from stand-ins here, with the keys that JAX and NVML give."""

import mmap
import os
from pathlib import Path
from types import SimpleNamespace

import jax
import jaxlib
import pynvml
import pytest

from shoal.job.cluster import Cluster
from shoal.parallel.memory_spaces import shard_bytes
from shoal.worker import distributed, generation
from shoal.worker.channel import exhausted_memory
from shoal.worker.memory import meter
from support.in_process import programs_of
from support.jobs import toy_job

GPU = {"bytes_in_use": 5, "peak_bytes_in_use": 8, "pool_bytes": 70, "largest_free_block_bytes": 60}
TPU = {"bytes_in_use": 5, "peak_bytes_in_use": 6, "bytes_reserved": 3, "peak_bytes_reserved": 4}


@pytest.mark.parametrize(
    ("stats", "wanted"),
    [
        (GPU, {"active": 5, "peak": 8, "reserved": 70, "largest_free_block": 60}),
        (TPU, {"active": 5, "peak": 10, "reserved": 8}),
    ],
)
def test_a_sample_is_of_the_fullest_device(monkeypatch, stats, wanted):
    idle = {"bytes_in_use": 1, "peak_bytes_in_use": 1}
    devices = [SimpleNamespace(memory_stats=lambda: idle)]
    monkeypatch.setattr(jax, "local_devices", lambda: devices)
    stage_meter = meter.Meter()
    devices.append(SimpleNamespace(memory_stats=lambda: stats))
    sample = stage_meter.sample()
    assert sample.pop("host_rss") > 0
    assert sample == wanted


def test_the_stand_ins_have_the_keys_that_jaxlib_reports():
    library = max(Path(jaxlib.__file__).parent.glob("*.*"), key=lambda file: file.stat().st_size)
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as binary:
        assert [key for key in GPU | TPU if binary.find(key.encode() + b"\0") < 0] == []


def test_a_sample_of_real_cpu_devices_counts_a_new_array():
    stage_meter = meter.Meter()
    before = stage_meter.sample()
    array = jax.block_until_ready(jax.numpy.ones(1 << 24, "float32"))
    after = stage_meter.sample()
    assert after["active"] - before["active"] == pytest.approx(array.nbytes, rel=0.05)
    assert after["peak"] >= after["host_rss"] > array.nbytes


def test_the_headline_is_the_worst_hosts():
    hosts = [{"active": 1, "largest_free_block": 9}, {"active": 2, "largest_free_block": 7}]
    values = meter.as_metrics(hosts, by_host=True)
    assert (values["memory/active_bytes"], values["memory/largest_free_block_bytes"]) == (2, 7)
    assert values["memory/host_0/active_bytes"] == 1


def test_the_driver_is_asked_about_this_hosts_gpus_only(monkeypatch):
    # The real module and its real result type, with only the calls into the driver replaced.
    for name, call in {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByIndex": [90, 10, 20].__getitem__,
        "nvmlDeviceGetHandleByUUID": {"GPU-a": 15}.__getitem__,
        "nvmlDeviceGetMemoryInfo": lambda used: pynvml.c_nvmlMemory_t(100, 100 - used, used),
    }.items():
        monkeypatch.setattr(pynvml, name, call)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,GPU-a")
    assert meter.driver_bytes() == 15


def test_the_job_chooses_the_gpu_allocator_before_the_environment_does(monkeypatch):
    prefix = "XLA_PYTHON_CLIENT_"
    monkeypatch.setattr(os, "environ", {f"{prefix}ALLOCATOR": "x", f"{prefix}MEM_FRACTION": "0.5"})
    distributed.choose_gpu_allocator(Cluster(accelerator="gpu", gpu_allocator="cuda_async"))
    chosen = [os.environ[prefix + key] for key in ("ALLOCATOR", "MEM_FRACTION", "PREALLOCATE")]
    assert chosen == ["cuda_async", "0.5", "true"]


@pytest.mark.parametrize("reset", [False, True])
def test_two_optimizer_states_never_coexist(tmp_path, monkeypatch, reset):
    stages = [{"name": "a", "steps": 1}, {"name": "b", "steps": 1, "optimizer": {"reset": reset}}]
    first, second = programs_of(toy_job(tmp_path, stages=stages))
    model = first.initial_model()
    old = first.begin(model, None)
    moment, call = old["adam"]["mu"]["weight"], jax.stages.Compiled.__call__
    place, freed_by_then = moment.unsafe_buffer_pointer(), []

    def watched(program, *arguments):
        freed_by_then.append(moment.is_deleted())
        return call(program, *arguments)

    monkeypatch.setattr(jax.stages.Compiled, "__call__", watched)
    new = second.begin(model, old)
    assert freed_by_then == [reset]
    assert reset or new["adam"]["mu"]["weight"].unsafe_buffer_pointer() == place
    assert all(array.is_deleted() for array in jax.tree.leaves(old))
    assert shard_bytes(new) == shard_bytes(second.carry)


def test_the_gpu_allocator_is_chosen_before_a_trainers_code_runs(tmp_path, monkeypatch):
    def build_trainer(_):
        raise LookupError(os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"])

    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    monkeypatch.setattr(generation, "build_trainer", build_trainer)
    job = toy_job(tmp_path, cluster={"accelerator": "gpu", "gpu_allocator": "cuda_async"})
    with pytest.raises(LookupError, match="cuda_async"):
        generation.preload(job)


def test_a_kernel_that_exceeds_shared_memory_is_no_reason_for_another_memory_mode():
    said = "RESOURCE_EXHAUSTED: Shared memory size limit exceeded: requested 106496"
    assert exhausted_memory(RuntimeError(said)) is None
