"""Times transformers' own model in a plain PyTorch loop, on CPU in float32, and prints JSON.

It reads a job's `model` and `data` blocks as JSON from standard input. A step clips the gradients
and applies fused AdamW. transformers has no indexer loss, so its sparse step does less than ours.
"""

import argparse
import json
import resource
import statistics
import sys
import time
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM


def build(keys: dict[str, Any]) -> Any:
    options = {"dtype": torch.float32, "attn_implementation": "sdpa"}
    if "pretrained" in keys:
        return AutoModelForCausalLM.from_pretrained(keys["pretrained"], **options)
    config = {key: value for key, value in keys.items() if "indexer" not in key and key != "dtype"}
    config["num_key_value_heads"] = keys["num_attention_heads"]
    if keys.get("use_indexer", True):
        config |= {f"index_{k}": keys[f"indexer_{k}"] for k in ("n_heads", "head_dim", "topk")}
    else:
        config["model_type"] = "deepseek_v3"
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model(**config), experts_implementation="grouped_mm", **options
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--compile", action="store_true", help="this needs a C++ compiler")
    given, job = parser.parse_args(), json.load(sys.stdin)
    model, seconds = build(job["model"]).train(), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-5, fused=True)
    call = torch.compile(model) if given.compile else model
    shape = given.steps, job["data"]["batch_size"], job["data"]["seq_len"]
    for batch in torch.randint(model.config.vocab_size, shape):
        began = time.perf_counter()
        call(input_ids=batch, labels=batch, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - began)
    step_s, peak = (
        statistics.median(seconds[1:]),
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    )
    print(
        json.dumps({"step_s": step_s, "compile_s": seconds[0] - step_s, "peak_bytes": peak << 10})
    )


if __name__ == "__main__":
    main()
