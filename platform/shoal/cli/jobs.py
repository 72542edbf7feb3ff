"""The commands that write a job file, or check one."""

import json
import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

import shoal
from shoal.cli.arguments import AsJson, JobFile, Overrides


def init(
    path: Annotated[
        Path, typer.Argument(metavar="[JOB]", help="A new YAML file, or a folder for job.yaml.")
    ] = Path("job.yaml"),
) -> None:
    """Write a starter job file, and the JSON Schema that lets editors check it."""
    from shoal.cli.starter import write_starter

    print(f"Wrote {(job := write_starter(path))}. Next:  shoal run {shlex.quote(str(job))}")


def schema(
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print the reference page instead.")
    ] = False,
) -> None:
    """Print the job file's JSON Schema."""
    from shoal.job.reference import json_schema, reference_page

    print(reference_page() if markdown else json.dumps(json_schema(), indent=2))


def plan(
    job: JobFile,
    overrides: Overrides = None,
    target: Annotated[
        str | None, typer.Option(help="Plan for this hardware instead, such as v5p-256 or h100-96.")
    ] = None,
    compile: Annotated[
        bool | None,
        typer.Option(
            "--compile/--estimate",
            help="Compile for a GPU or TPU target, for exact memory use. Default: only for TPUs.",
        ),
    ] = None,
    search: Annotated[
        bool,
        typer.Option("--search", help="Find the fastest mesh, memory mode and micro-batch size."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Check a job, and show its mesh, memory and time. Exits 1 if it does not fit."""
    from shoal_dashboards.plan import show_plan

    found = shoal.plan(shoal.load_job(job, overrides), target, compile=compile, search=search)
    print(json.dumps(found)) if as_json else show_plan(found)
    fits = all(stage["fits"] or stage.get("search") for stage in found["stages"])
    raise typer.Exit(0 if fits else 1)


def preview(
    job: JobFile,
    overrides: Overrides = None,
    stage: Annotated[
        str | None, typer.Option(help="Show only this stage's sources, and its examples.")
    ] = None,
    examples: Annotated[int, typer.Option(help="Show this many examples.")] = 3,
    as_json: AsJson = False,
) -> None:
    """Check a job's data with no cluster, and show what the model will see."""
    from shoal_dashboards.preview import show_preview

    with redirect_stdout(sys.stderr):  # progress
        found = shoal.preview(shoal.load_job(job, overrides), stage, examples)
    print(json.dumps(found)) if as_json else show_preview(found)


def check(job: JobFile, overrides: Overrides = None) -> None:
    """Check that a job's trainer trains the same after a resume and a resize."""
    print(shoal.check_trainer(shoal.load_job(job, overrides)))
