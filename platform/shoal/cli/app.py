"""Lists the commands of `shoal`, and turns their errors into exit codes."""

import atexit
import gc
import io
import sys
import warnings
from collections.abc import Callable

import typer

import shoal
from shoal.cli import jobs, launches, models, runs

_PANELS: dict[str, list[Callable[..., None]]] = {
    "Write and check a job": [jobs.init, jobs.plan, jobs.preview, jobs.check, jobs.schema],
    "Train": [launches.run, launches.submit, launches.kuberay, launches.slurm, launches.drill],
    "Watch a run": [runs.status, runs.metrics, runs.logs, runs.report, runs.ui],
    "Steer a run": [runs.stop, runs.resize, runs.uncordon],
    "Use a model": [models.export, models.eval_, models.generate],
}
_ENTRY_POINTS = (launches.run_submitted, launches.run_on_kuberay, models.eval_submitted)

app = typer.Typer(
    help="Elastic training for JAX on Ray. Exit codes: 0 finished, 1 failed, 2 bad input, "
    "75 stopped and resumable.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for panel, commands in _PANELS.items():
    for command in commands:
        app.command(command.__name__.removesuffix("_"), rich_help_panel=panel)(command)
for command in _ENTRY_POINTS:
    app.command(hidden=True)(command)


def main() -> None:
    gc.set_threshold(50_000)  # imports make many objects and little garbage
    atexit.register(gc.freeze)  # skips a last collection over all that JAX and Ray imported
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names in an ASCII locale
    try:
        app(prog_name="shoal")
    except (shoal.ShoalError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(getattr(error, "exit_code", 1))
