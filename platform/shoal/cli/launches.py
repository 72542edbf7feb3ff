"""The commands that start a job, here or on a cluster."""

import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import shoal
from shoal.cli.arguments import Fresh, JobFile, Overrides
from shoal.errors import EXIT_STOPPED

_LOG_BYTES_PER_S = 100_000  # Ray sends a job's whole log each time, so a long one is polled less


def run(
    job: JobFile,
    overrides: Overrides = None,
    address: Annotated[
        str | None,
        typer.Option(help="The Ray cluster to join. Default: RAY_ADDRESS, else a private one."),
    ] = None,
    fresh: Fresh = False,
    debug: Annotated[
        bool,
        typer.Option("--debug", help="Train in this process, so print and breakpoint() work."),
    ] = False,
) -> None:
    """Start a job, or resume it."""
    loaded = shoal.load_job(job, overrides)
    _run(partial(shoal.run, loaded, address=address, fresh=fresh, debug=debug))


def drill(job: JobFile, overrides: Overrides = None, fresh: Fresh = False) -> None:
    """Run a job on this machine, kill one of its nodes, and watch it recover."""
    from shoal.sdk.drill import drill
    from shoal_dashboards.status import show_status

    _run(partial(drill, shoal.load_job(job, overrides), fresh), show_status)


def submit(
    job: JobFile,
    overrides: Overrides = None,
    address: Annotated[
        str | None, typer.Option(help="Ray's dashboard, such as http://head:8265.")
    ] = None,
    fresh: Fresh = False,
    working_dir: Annotated[Path | None, typer.Option(help="A folder of code to upload.")] = None,
    wait: Annotated[bool, typer.Option(help="Show the run's output until it ends.")] = True,
) -> None:
    """Start or resume a job through the Ray Jobs API."""
    loaded = shoal.load_job(job, overrides)
    submitted = shoal.submit(loaded, address, fresh=fresh, working_dir=working_dir)
    print(f"Submitted as Ray job {submitted.job_id}. It continues if you exit.", flush=True)
    shown, ended = 0, False
    while wait and not ended:
        time.sleep(1 + shown / _LOG_BYTES_PER_S)
        ended, logs = submitted.ended, submitted.logs()
        print(logs[shown:], end="", flush=True)
        shown = len(logs)
    if wait:
        _exit_as(submitted.wait())


def run_submitted(fresh: Fresh = False) -> None:
    """Run the job that `shoal submit` sent. This is the Ray job's entry point."""
    from shoal.sdk.ray_jobs import submitted_job

    _run(partial(shoal.run, submitted_job(), fresh=fresh))


def kuberay(
    job: JobFile,
    image: Annotated[str, typer.Option(help="An image built from Shoal's Dockerfile.")],
    overrides: Overrides = None,
    secret: Annotated[
        list[str] | None, typer.Option(help="A Secret whose keys become variables in every pod.")
    ] = None,
    volume: Annotated[
        list[str] | None,
        typer.Option(metavar="CLAIM=PATH", help="Mount a persistent volume claim in every pod."),
    ] = None,
    service_account: Annotated[
        str | None, typer.Option(help="The pods' identity, as for a bucket.")
    ] = None,
    node_selector: Annotated[
        list[str] | None, typer.Option(metavar="LABEL=VALUE", help="Where the hosts may run.")
    ] = None,
    resource: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=AMOUNT", help="For each host, such as cpu=96 or rdma/ib=8."),
    ] = None,
) -> None:
    """Print a job's manifest for KubeRay, to pipe to kubectl apply -f -."""
    manifest = shoal.kuberay_manifest(
        shoal.load_job(job, overrides),
        image,
        secrets=secret or (),
        volumes=_pairs("--volume", volume),
        service_account=service_account,
        node_selector=_pairs("--node-selector", node_selector),
        resources=_pairs("--resource", resource),
    )
    print(manifest, end="")


def run_on_kuberay(job: JobFile, overrides: Overrides = None) -> None:
    """Run a job so that KubeRay retries it only if that can help. This is a RayJob's command."""
    from shoal.deploy.kuberay_job import run_as_ray_job

    raise typer.Exit(run_as_ray_job(partial(shoal.load_job, job, overrides)))


def slurm(job: JobFile, overrides: Overrides = None) -> None:
    """Print a job's batch script for Slurm, to pipe to sbatch."""
    print(shoal.slurm_script(job, overrides or ()), end="")


def _pairs(option: str, given: list[str] | None) -> dict[str, str]:
    for text in given or ():
        if not re.fullmatch(r"[^=]+=.+", text):
            raise shoal.JobError(f"{option} {text!r}: write a name, = and a value")
    return dict(text.split("=", 1) for text in given or ())


def _run(
    train: Callable[[], "shoal.Run"], show: Callable[[dict[str, Any]], None] | None = None
) -> None:
    try:
        found = train().status()
    except KeyboardInterrupt:
        raise typer.Exit(EXIT_STOPPED) from None
    if show:
        show(found)
    _exit_as(found)


def _exit_as(found: dict[str, Any]) -> None:
    raise typer.Exit(0 if found["state"] == "finished" else EXIT_STOPPED)
