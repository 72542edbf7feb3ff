"""The events that the journal records. Their class and field names are the stored format."""

from dataclasses import dataclass, field
from typing import Any, Literal

RunState = Literal["starting", "running", "waiting", "stopped", "finished", "failed"]
IncidentCategory = Literal["preemption", "failure", "resize", "storage"]
RestoredFrom = Literal["memory", "peer", "storage"]
Number = float | int  # a plain `float` would turn counts into floats when the journal is read
ENDED = ("stopped", "finished", "failed")


@dataclass(frozen=True)
class Launched:
    """A coordinator started or resumed the run."""

    launch: int
    run_id: str
    job: dict[str, Any]
    model: dict[str, Any]  # with defaults and the pretrained checkpoint's settings filled in
    weights: str | None  # the pretrained checkpoint's fingerprint
    stages: list[dict[str, Any]]  # as `StageSpec`s
    restore_step: int
    code: dict[str, str] = field(default_factory=dict)  # the versions of Shoal and the user's code


@dataclass(frozen=True)
class StateChanged:
    state: RunState
    detail: str = ""


@dataclass(frozen=True)
class HostsAssigned:
    hosts: list[dict[str, Any]]


@dataclass(frozen=True)
class StageStarted:
    """Workers began a stage. Each new generation of workers reports it again."""

    stage: str
    mesh: str
    parameters: int
    trainable_parameters: int
    memory: str = ""  # the memory setting and the micro-batch size
    geography: dict[str, Any] | None = None  # the device assignment: a plan's `axes` and `hosts`


@dataclass(frozen=True)
class Stepped:
    """A step finished. It supersedes all earlier records of this step and of later ones."""

    step: int
    stage: str
    values: dict[str, Number]


@dataclass(frozen=True)
class Measured:
    """Further metrics of the latest step, such as an evaluation's."""

    step: int
    stage: str
    values: dict[str, Number]


@dataclass(frozen=True)
class Tabulated:
    """A metric that is a matrix, such as each layer's load on each expert."""

    step: int
    name: str
    rows: list[list[Number]]


@dataclass(frozen=True)
class Profiled:
    """A stage's memory profile on the first host."""

    stage: str
    text: str


@dataclass(frozen=True)
class Committed:
    step: int
    kept: list[int]


@dataclass(frozen=True)
class Incident:
    """A fault or a resize interrupted training.

    It is recorded at its start, again if its cause is corrected, and in full after the next step.
    """

    number: int
    category: IncidentCategory
    cause: str
    step: int
    steps_lost: int
    downtime_s: Number
    phases_s: dict[str, Number]
    over: bool = False
    restored_from: RestoredFrom | None = None  # None until it is over, or if there was nothing


@dataclass(frozen=True)
class Cordoned:
    """The nodes that are left out from now on, each with its `node_id`, `node` and `reason`."""

    nodes: list[dict[str, str]]


@dataclass(frozen=True)
class Straggling:
    """The nodes that are now steadily slower than the rest, listed as in `Cordoned`."""

    nodes: list[dict[str, str]]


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
    | Cordoned
    | Straggling
    | Notice
)
