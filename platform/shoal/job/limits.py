"""The limits on a job's numbers, lists and nesting. docs/job-file.md states them for users."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from shoal.errors import JobError

MAX_DEPTH = 32
MAX_JOB_VALUES = 1_000_000  # with what each stage inherits written out
MAX_STAGES = 1_000
MAX_ITEMS = 10_000
MAX_DEVICES = 2**20
MAX_STEPS = MAX_INT32 = 2**31 - 1  # devices count steps and tokens in int32
MAX_COUNT = 10**18  # fits in int64
MAX_SIZE = 2**20
MAX_LENGTH = 2**24
MIN_REAL, MAX_REAL = 1e-37, 3.4e38  # normal numbers of float32


def too_large(limit: float) -> str:
    return f"should be at most {limit:g}" if limit > 1e12 else f"should be at most {limit:,.0f}"


def at_most(limit: int) -> BeforeValidator:
    """Unlike `Field(le=...)`, this also names the limit for a float beyond int64, such as 1e30."""

    def check(given: Any) -> Any:
        if isinstance(given, float) and abs(given) > MAX_COUNT:
            raise ValueError(too_large(limit) if given > 0 else "should not be negative")
        return given

    return BeforeValidator(check)


def _normal(number: float) -> float:
    if number < MIN_REAL:
        raise ValueError(f"should be at least {MIN_REAL:g}, since float32 would round it to 0")
    return number


Steps = Annotated[int, Field(gt=0, le=MAX_STEPS), at_most(MAX_STEPS)]
# A token id, a position, or a number of steps that may be 0.
Index = Annotated[int, Field(ge=0, le=MAX_INT32), at_most(MAX_INT32)]
# A number that sizes no array, so that a job may write 1e12 for "never" or "all".
Count = Annotated[int, Field(gt=0, le=MAX_COUNT), at_most(MAX_COUNT)]
CountOrZero = Annotated[int, Field(ge=0, le=MAX_COUNT), at_most(MAX_COUNT)]
Machines = Annotated[int, Field(gt=0, le=MAX_ITEMS), at_most(MAX_ITEMS)]
# A width of the model.
Size = Annotated[int, Field(gt=0, le=MAX_SIZE), at_most(MAX_SIZE)]
# The length of a sequence, a batch or a vocabulary.
Length = Annotated[int, Field(gt=0, le=MAX_LENGTH), at_most(MAX_LENGTH)]
Positive = Annotated[float, Field(gt=0, le=MAX_REAL), AfterValidator(_normal)]
NonNegative = Annotated[float, Field(ge=0, le=MAX_REAL)]
LIMITED = Field(max_length=MAX_ITEMS)  # for a list


def check_extent(tree: Any, key: str = "") -> None:
    """Refuses a tree that is too deep or too large, before anything recurses into it."""
    left = MAX_JOB_VALUES

    def visit(node: Any, path: tuple[Any, ...]) -> None:
        nonlocal left
        if type(node) in (str, int, float):  # most are, and the checks below are slow
            return
        node = vars(node) if isinstance(node, BaseModel) else node
        if not isinstance(node, Mapping | list | tuple):
            return
        if len(path) >= MAX_DEPTH:
            raise JobError(f"{_dotted(path)}...: a job has at most {MAX_DEPTH} levels; nest less")
        if (left := left - len(node)) < 0:
            raise JobError(
                f"{_dotted(path) or 'the job'}: a job has at most {MAX_JOB_VALUES:,} values, "
                "counting those that each stage inherits; name many files by a folder or a glob"
            )
        for name, item in node.items() if isinstance(node, Mapping) else enumerate(node):
            visit(item, (*path, name))

    *parents, last = key.split(".")
    visit({last: tree} if key else tree, tuple(parents))


def _dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path[:4]))[:120]
