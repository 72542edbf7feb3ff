"""The commands that watch or steer a run."""

import json
from pathlib import Path
from typing import Annotated

import typer

import shoal
from shoal.cli.arguments import AsJson, RunDir
from shoal.cli.output import finite


def status(run_dir: RunDir, as_json: AsJson = False) -> None:
    """Show a run's state, hosts and incidents."""
    from shoal_dashboards.status import show_status

    found = shoal.Run(run_dir).status()
    print(json.dumps(found, indent=2)) if as_json else show_status(found)


def metrics(run_dir: RunDir) -> None:
    """Print a run's metrics as JSON Lines, one line for each step."""
    for row in shoal.Run(run_dir).metrics():
        print(json.dumps(finite(row)))


def logs(
    run_dir: RunDir,
    rank: Annotated[int | None, typer.Option(min=0, help="Show only this host's worker.")] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on printing until the run ends.")
    ] = False,
) -> None:
    """Print the workers' output, with their tracebacks."""
    for line in shoal.Run(run_dir).worker_logs(rank, follow=follow):
        print(line, flush=follow)


def report(
    run_dirs: Annotated[
        list[str], typer.Argument(metavar="RUN_DIR...", help="One run, or several to compare.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            "--out", "-o", help="Default: report.html in the run, or comparison.html here."
        ),
    ] = None,
) -> None:
    """Write one HTML file of a run, or of several runs' curves and settings, and print its path."""
    print(shoal.compare(run_dirs, out) if run_dirs[1:] else shoal.Run(run_dirs[0]).report(out))


def ui(
    path: Annotated[
        str, typer.Argument(metavar="[RUN_DIR]", help="A run, or a folder with an mlflow.db.")
    ] = "runs",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 5000,
) -> None:
    """Serve the MLflow UI on the local store, on loopback."""
    from shoal.tracking.mlflow.ui import serve

    serve(path, port)


def stop(run_dir: RunDir) -> None:
    """Stop a run gracefully: save a checkpoint, then exit."""
    found = shoal.Run(run_dir).stop()
    name = found["name"] or run_dir
    print(f"{name} has {found['state']}, with {found['committed_step']} steps saved.")


def resize(run_dir: RunDir, slices: int) -> None:
    """Save a checkpoint, then continue the run on this many slices."""
    shoal.Run(run_dir).resize(slices)
    print(f"The run continues with {slices} slices as soon as it has them.")


def uncordon(
    run_dir: RunDir,
    node: Annotated[
        str | None, typer.Argument(help="Its address, or the start of its id. Default: all.")
    ] = None,
) -> None:
    """Let a run use a node again that it has left out for its faults."""
    for each in shoal.Run(run_dir).uncordon(node):
        print(f"The run may use node {each['node']} ({each['node_id'][:8]}) again.")
