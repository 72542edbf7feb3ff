"""`shoal plan --compile` with XLA's CUDA compiler, and no GPU."""

import json
import re
import subprocess
import sys
from importlib.util import find_spec

import pytest

import shoal
from support.jobs import DENSE, ROOT, moe_job, save
from support.processes import WITH_CUDA, shoal_command
from support.tiers import extended, long

# DeepSeek's head sizes, whose tiles are the largest that the attention kernel takes.
MODEL = {
    "dtype": "bfloat16",
    "num_hidden_layers": 1,
    "use_indexer": False,
    "hidden_size": 128,
    "moe_intermediate_size": 64,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}


def compiled(job, target):
    options = "--target", target, "--compile", "--json"
    found = json.loads(shoal_command("plan", save(job), *options, env=WITH_CUDA).stdout)
    assert found["method"] == "compiled"
    return found["stages"][0]


@pytest.mark.cuda
@pytest.mark.parametrize("target", [long("h100-2"), extended("l4-2"), extended("a100-2")])
def test_latent_attention_and_experts_compile(tmp_path, target):
    data = {"seq_len": 256, "batch_size": 2}
    job = moe_job(tmp_path, model=MODEL, objective=DENSE, data=data, mesh={"expert": 2})
    stage = compiled(job, target)
    assert stage["fits"]
    assert 0.5 < stage["device_bytes"] / stage["estimated_device_bytes"] < 3


@pytest.mark.cuda
@pytest.mark.extended
@pytest.mark.parametrize("target", ["h100-2", "a100-2", "l4-2"])
def test_sparse_attention_compiles_with_deepseeks_indexer(tmp_path, target):
    indexer = {"use_indexer": True, "indexer_n_heads": 64, "indexer_head_dim": 128}
    latents = {"num_attention_heads": 64, "kv_lora_rank": 512}
    job = moe_job(
        tmp_path,
        model=MODEL | indexer | latents | {"indexer_topk": 128},
        objective={"indexer_sparse_training": True},
        data={"seq_len": 2048, "batch_size": 1},
        mesh={"context": 2},
    )
    assert compiled(job, target)["fits"]


@pytest.mark.cuda
@pytest.mark.extended
def test_dispatch_takes_no_more_memory_across_32_hosts_than_within_one(tmp_path):
    def temporaries(devices):
        model = MODEL | {"n_routed_experts": 256, "num_experts_per_tok": 8, "hidden_size": 1024}
        data = {"seq_len": 4096, "batch_size": devices}
        job = moe_job(tmp_path, model=model, objective=DENSE, data=data, mesh={"expert": devices})
        return compiled(job, f"h100-{devices}")["bytes"]["temporaries"]

    on_one_host = temporaries(8)
    assert temporaries(32) <= 2 * on_one_host  # where a token goes once to each host
    assert temporaries(256) <= 2 * on_one_host


@pytest.mark.cuda
@pytest.mark.extended
@pytest.mark.parametrize("config", ["experts-96", "experts-96-three-replicas"])
def test_the_shipped_gpu_jobs_compile_and_fit(config):
    job = ROOT / f"configs/kimi-k2/{config}.yaml"
    printed = shoal_command("plan", job, "--compile", "--json", env=WITH_CUDA).stdout
    assert json.loads(printed)["fits"]


@pytest.mark.cuda
@pytest.mark.extended
def test_the_plans_utilisation_is_near_the_bound_from_the_compiled_671b_step():
    command = [sys.executable, ROOT / "benchmarks/utilisation_bound.py"]
    printed = subprocess.check_output(command, env=WITH_CUDA, text=True)
    bound, planned = map(float, re.findall(r"([\d.]+)%", printed))
    assert bound >= 12
    assert planned == pytest.approx(bound, rel=1 / 3)


@pytest.mark.skipif(find_spec("jax_cuda13_plugin") is not None, reason="the compiler is installed")
def test_without_the_compiler_the_plan_says_how_to_get_it(tmp_path):
    with pytest.raises(shoal.JobError, match=r"pip install 'jax\[cuda13\]', or pass --estimate"):
        shoal.plan(moe_job(tmp_path), "h100-1", compile=True)
