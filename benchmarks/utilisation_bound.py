"""An upper bound on the MFU of DeepSeek-V3.2's sparse stage on 512 H100s. Nothing is run.

make cuda && PYTHONPATH=.venv/cuda python benchmarks/utilisation_bound.py

The step is compiled, and each of its operations takes the longer of its FLOPs and its bytes at the
rates below. Nothing overlaps, the experts' load is even, and each sequence is one document. A
matmul reads its operands once, and no other read hits the cache, not even that of a gathered key.
"""

import argparse
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import shoal
from hlo import Instruction, dot_flops, entry_computation, first_group, traffic
from shoal_trainers.lm.kernels.sparse.topk import RADIX_PASSES
from shoal_trainers.lm.parallel.expert.rounds import CAPACITY_FACTOR

MATMUL_FLOPS, FLOAT32_FLOPS = 600e12, 67e12
MEMORY, NVLINK, NETWORK, PCIE = 3350e9, 450e9, 50e9, 64e9  # bytes a second, for each GPU
GPUS_ON_A_HOST = 8
CAUSAL_SHARE = 0.5  # of the keys, on every rank, since the tokens are in zigzag order

FREE = re.compile(r"parameter|constant|tuple|get-tuple-element|bitcast|partition-id|.*-done")
COLLECTIVE = re.compile(r"all-gather|all-reduce|reduce-scatter|(ragged-)?all-to-all")
# Each operation is listed under the first of these scopes that it is in.
PARTS = {
    "topk": "Indexer scores and top-k",
    "indexer_loss": "Indexer loss",
    "gathered_attention": "Sparse attention",
    "attention": "Attention's projections",
    "experts": "Experts",
}


def compiled_plan(job_file: Path, stage: str, hosts: int) -> tuple[dict[str, Any], str]:
    """Returns what `shoal plan --compile` says of the stage, and the text of its step."""
    with tempfile.TemporaryDirectory() as folder:
        cluster = {
            "accelerator": "gpu",
            "type": "h100",
            "topology": None,
            "hosts_per_slice": hosts,
            "devices_per_host": GPUS_ON_A_HOST,
            "env": {"XLA_FLAGS": f"--xla_dump_to={folder} --xla_dump_hlo_module_re=step"},
        }
        keys = shoal.load_job(job_file, {"cluster": cluster}).model_dump()
        job = shoal.Job(**keys | {"stages": [s for s in keys["stages"] if s["name"] == stage]})
        [plan] = shoal.plan(job, compile=True)["stages"]
        return plan, max(Path(folder).glob("*after_optimizations.txt")).read_text()


def timed(computation: list[Instruction], runs: int = 1) -> Iterator[tuple[Instruction, float]]:
    """Yields each operation with its seconds in one step."""
    for operation in computation:
        if operation.opcode == "while":
            yield from timed(operation.called, runs * trip_count(operation))
        elif not (FREE.fullmatch(operation.opcode) or "AllocateBuffer" in operation.attributes):
            yield operation, runs * seconds(operation)


def trip_count(loop: Instruction) -> int:
    if known := loop.attribute(r'"known_trip_count":\{"n":"(\d+)"'):
        return int(known)
    if loop.attribute(r'op_name="(.*?)"').endswith("experts/while"):
        return 1  # an even load takes one round of dispatch
    raise ValueError(f"this loop's length is not known: {loop.attributes[:300]}")


def seconds(operation: Instruction) -> float:
    if collective := collective_in(operation):
        return sending_seconds(collective)
    if operation.opcode == "async-start":
        return seconds(operation.called[-1])
    if operation.opcode in ("custom-call", "conditional", "call"):
        flops, nbytes = kernel_work(operation)
        return max(flops / MATMUL_FLOPS, nbytes / MEMORY)
    if any(array.on_host for array in operation.inputs):
        return traffic(operation) / 2 / PCIE
    multiplying = sum(
        dot_flops(dot) / (FLOAT32_FLOPS if dot.inputs[0].itemsize == 4 else MATMUL_FLOPS)
        for dot in operation.nested()
        if dot.opcode == "dot"
    )
    return max(multiplying, traffic(operation) / MEMORY)


def collective_in(operation: Instruction) -> Instruction | None:
    return next((inner for inner in operation.nested() if COLLECTIVE.match(inner.opcode)), None)


def sending_seconds(collective: Instruction) -> float:
    group, inputs = first_group(collective), collective.inputs
    size, near = len(group), sum(device < GPUS_ON_A_HOST for device in group)
    if "all-to-all" in collective.opcode:
        # Of a ragged one's two buffers, the smaller is as large as an even load.
        sent = min(array.nbytes for array in inputs[:2])
        return sent * ((near - 1) / size / NVLINK + (1 - near / size) / NETWORK)
    copies = {"all-gather": size, "all-reduce": 2, "reduce-scatter": 1}
    whole = copies[collective.opcode.removesuffix("-start")] * sum(array.nbytes for array in inputs)
    # Each shard enters a host once, and spreads within it.
    return whole * ((near - 1) / near / NVLINK + (size / near - 1) / size / NETWORK)


def kernel_work(kernel: Instruction) -> tuple[float, float]:
    """Returns a Pallas kernel's FLOPs and bytes, from its operands' shapes and its grid."""
    inputs, outputs, once = kernel.inputs, kernel.outputs, traffic(kernel)
    match name := kernel.attribute(r' name = "(\w+)"'):
        case "indexer_scores":
            return CAUSAL_SHARE * 2 * inputs[0].size * outputs[0].shape[-1], once
        case "radix_topk":
            return 0, CAUSAL_SHARE * RADIX_PASSES * inputs[0].nbytes + kernel.nbytes
        case "gathered_attention_forward_kernel" | "gathered_attention_backward_kernel":
            latents, indices, q = inputs[:3]
            # Each of these arrays is a side of one matmul with the keys.
            sides = [q, outputs[0]] if "forward" in name else [q, inputs[3], outputs[0]]
            tiles_of_heads = int(kernel.attribute(r"grid_x = (\d+)"))
            keys = tiles_of_heads * indices.size * latents.shape[-1] * latents.itemsize
            flops = 2 * indices.shape[-1] * sum(side.size for side in sides)
            return flops, once - latents.nbytes + keys
        case "grouped_matmul" | "grouped_matmul_dw":
            other_side = outputs[0] if name == "grouped_matmul" else inputs[1]
            return 2 * inputs[0].size * other_side.shape[1] / CAPACITY_FACTOR, once
    raise ValueError(f"this operation's work is not known: {name or kernel.attributes[:300]}")


def part_of(operation: Instruction) -> str:
    if collective := collective_in(operation):
        return "Dispatch" if "all-to-all" in collective.opcode else "Other collectives"
    scopes = operation.attribute(r'op_name="(.*?)"').split("/")
    return next((part for scope, part in PARTS.items() if scope in scopes), "The rest")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(__file__).parents[1] / "configs/deepseek-v3.2-671b.yaml"
    parser.add_argument("job", nargs="?", type=Path, default=default)
    parser.add_argument("--stage", default="sparse")
    parser.add_argument("--hosts", type=int, default=64)
    given = parser.parse_args()
    plan, text = compiled_plan(given.job, given.stage, given.hosts)
    parts = defaultdict[str, float](float)
    for operation, time in timed(entry_computation(text)):
        parts[part_of(operation)] += time
    for part, time in sorted(parts.items(), key=lambda item: -item[1]):
        print(f"{part:28}{time:8.1f} s")
    total = sum(parts.values())
    bound = plan["mfu"] * plan["step_time_s"] / total
    print(f"A step takes at least {total:.1f} s, so its MFU is at most {bound:.1%}.")
    print(f"`shoal plan` estimates {plan['step_time_s']:.1f} s and {plan['mfu']:.1%}.")
    print(f"It needs {plan['device_bytes'] / 2**30:.1f} GiB of each GPU.")


if __name__ == "__main__":
    main()
