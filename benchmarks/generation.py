"""Times greedy generation against transformers' `generate`, in float32 on CPU.

The two take turns on the same prompt, after a first pass in which Shoal compiles. transformers runs
in its own Python, which gets this file with `--serve`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

TORCH_PYTHON = Path(__file__).parents[1] / ".venv-torch/bin/python"
PROMPT = "Here is a long and detailed history of the city of Paris, in many chapters. "

Generate = Callable[[], list[int]]


def with_shoal(options: argparse.Namespace) -> Generate:
    import shoal

    generator, prompt = shoal.Generator(options.model), PROMPT * options.repeat_prompt
    return lambda: generator.generate(prompt, max_tokens=options.tokens)["tokens"]


def with_transformers(options: argparse.Namespace) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(options.model)

    def generate() -> list[int]:
        prompt = tokenizer(PROMPT * options.repeat_prompt, return_tensors="pt")
        text = model.generate(**prompt, max_new_tokens=options.tokens, do_sample=False)
        return text[0, prompt.input_ids.shape[1] :].tolist()

    return generate


def timed(generate: Generate) -> tuple[float, list[int]]:
    began, tokens = time.perf_counter(), generate()
    return len(tokens) / (time.perf_counter() - began), tokens


def compare(options: argparse.Namespace) -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"
    command = [options.python, __file__, *sys.argv[1:], "--serve"]
    generate, ours, theirs = with_shoal(options), [], []
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:
        for _ in range(1 + options.turns):
            print(file=peer.stdin, flush=True)
            speed, expected = json.loads(peer.stdout.readline())
            theirs.append(speed)
            speed, tokens = timed(generate)
            ours.append(speed)
    ratios = [a / b for a, b in zip(ours[1:], theirs[1:], strict=True)]
    verdict = "the same" if tokens == expected else "different"
    print(f"{options.model}: {len(tokens)} tokens, {verdict} from both")
    print(f"shoal         {statistics.median(ours[1:]):6.1f} tokens/s")
    print(f"transformers  {statistics.median(theirs[1:]):6.1f} tokens/s")
    print(
        f"ratio         {statistics.median(ratios):6.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=64, help="to generate")
    parser.add_argument("--repeat-prompt", type=int, default=1, help="it has about 17 tokens")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--python", default=TORCH_PYTHON, help="one that has transformers")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        generate = with_transformers(options)
        for _ in sys.stdin:
            print(json.dumps(timed(generate)), flush=True)
    else:
        compare(options)


if __name__ == "__main__":
    main()
