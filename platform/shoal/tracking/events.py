"""What the journal records. These class and field names are part of the stored format."""

from dataclasses import dataclass
from typing import Any, Literal

RunState = Literal["starting", "running", "waiting", "stopped", "finished", "failed"]
IncidentCategory = Literal["preemption", "failure", "resize"]
ENDED = ("stopped", "finished", "failed")


@dataclass(frozen=True)
class Launched:
    """A coordinator took the run."""

    launch: int
    run_id: str
    job: dict[str, Any]
    model: dict[str, Any]  # with defaults and the pretrained checkpoint's settings filled in
    weights: str | None  # the pretrained checkpoint's fingerprint
    stages: list[dict[str, Any]]  # as `StageSpec`s
    restore_step: int


@dataclass(frozen=True)
class StateChanged:
    state: RunState
    detail: str = ""


@dataclass(frozen=True)
class HostsAssigned:
    hosts: list[dict[str, Any]]


@dataclass(frozen=True)
class StageStarted:
    """Sent again whenever a new generation of workers takes the stage up."""

    stage: str
    mesh: str
    parameters: int
    trainable_parameters: int
    memory: str = ""  # the rung and the micro-batch
    geography: dict[str, Any] | None = None  # the `axes` and `hosts` of a plan's mesh


@dataclass(frozen=True)
class Stepped:
    """Voids what was recorded for this step and later ones: those passes did not count."""

    step: int
    stage: str
    values: dict[str, float]


@dataclass(frozen=True)
class Measured:
    """More values for the latest step."""

    step: int
    stage: str
    values: dict[str, float]


@dataclass(frozen=True)
class Tabulated:
    """A metric that is a matrix, such as each layer's load on each expert."""

    step: int
    name: str
    rows: list[list[float]]


@dataclass(frozen=True)
class Profiled:
    """Where a stage's memory went, on the first host."""

    stage: str
    text: str


@dataclass(frozen=True)
class Committed:
    step: int
    kept: list[int]


@dataclass(frozen=True)
class Incident:
    """Recorded when training stalls, again if the cause changes, and whole after the next step."""

    number: int
    category: IncidentCategory
    cause: str
    step: int
    steps_lost: int
    downtime_s: float
    phases_s: dict[str, float]
    over: bool = False


@dataclass(frozen=True)
class Notice:
    text: str


Event = (
    Launched
    | StateChanged
    | HostsAssigned
    | StageStarted
    | Stepped
    | Measured
    | Tabulated
    | Profiled
    | Committed
    | Incident
    | Notice
)
