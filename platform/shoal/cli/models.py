"""The commands that use a saved model."""

import json
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import shoal
from shoal.cli.arguments import AsJson, SavedModel
from shoal.cli.output import finite, table


def export(
    run_dir: Annotated[str, typer.Argument(help="The job's run_dir, or one of its checkpoints.")],
    out: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    dtype: Annotated[
        str | None, typer.Option(help="float32, bfloat16 or float16. Default: as stored.")
    ] = None,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write only a LoRA run's adapters, for PEFT.")
    ] = False,
) -> None:
    """Write the newest weights as a Hugging Face folder."""
    from shoal.sdk.export import export
    from shoal.storage.paths import as_path

    print(f"Exported step {export(as_path(run_dir), out, dtype, adapter).step} to {out}")


def eval_(
    model: SavedModel,
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="DATA... [KEY=VALUE]...",
            help="Data sets, as PATH or NAME=PATH, and overrides, such as data.seq_len=1024.",
        ),
    ],
    address: Annotated[
        str | None,
        typer.Option(help="Run on this Ray cluster: its head's host:port, or its dashboard's URL."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compute a model's loss over all of each data set."""
    from shoal.cli.inference import sets_and_overrides

    with redirect_stdout(sys.stderr):  # progress
        sets = shoal.evaluate(model, *sets_and_overrides(arguments), address=address)["sets"]
    print(json.dumps({"sets": [*map(finite, sets)]}) if as_json else table(sets))


def eval_submitted() -> None:
    """Run the evaluation that `shoal eval --address` sent. This is the Ray job's entry point."""
    from shoal.sdk.remote_evaluation import answer_submitted

    answer_submitted()


def generate(
    model: SavedModel,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PROMPT] [KEY=VALUE]...",
            help="The prompt, by default standard input, and any overrides.",
        ),
    ] = None,
    chat: Annotated[
        bool,
        typer.Option("--chat", help="Send the prompt as a user's message, and show the reply."),
    ] = False,
    max_tokens: Annotated[int, typer.Option(help="Stop after this many new tokens.")] = 256,
    temperature: Annotated[
        float | None, typer.Option(help="0 is greedy. Default: 0, or 1 with --top-p or --seed.")
    ] = None,
    top_p: Annotated[
        float | None, typer.Option(help="Sample from the likeliest tokens that sum to this.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Make the sampling repeatable.")] = None,
    as_json: AsJson = False,
) -> None:
    """Stream a model's continuation of a prompt."""
    from shoal.cli.inference import prompt_and_overrides

    prompt, overrides = prompt_and_overrides(arguments or ())
    found = shoal.generate(
        model,
        prompt,
        overrides,
        chat=chat,
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        on_text=None if as_json else partial(print, end="", flush=True),
    )
    print(json.dumps(found) if as_json else "")
