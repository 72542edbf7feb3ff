"""The arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="The job's YAML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...", help="Overrides, such as mesh.expert=8 stages.0.steps=20."
    ),
]
RunDir = Annotated[str, typer.Argument(help="The job's run_dir.")]
SavedModel = Annotated[
    str, typer.Argument(help="A run, one of its checkpoints, a Hugging Face folder or a hub id.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Fresh = Annotated[
    bool, typer.Option("--fresh", help="Move the old run aside and start from step 0.")
]
