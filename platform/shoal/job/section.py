"""The base of every schema, and plain-language messages for what a schema rejects."""

import difflib
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, get_args

import pydantic
from pydantic_core import ErrorDetails, PydanticCustomError

from shoal.errors import JobError
from shoal.job.limits import too_large

_SHORT = reprlib.Repr()
_SHORT.maxstring = 120
_MOST_MISTAKES = 20


class Section(pydantic.BaseModel):
    """A block of a job file. Unknown keys are errors, with a suggestion."""

    model_config = pydantic.ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
    )
    renamed: ClassVar[Mapping[str, str]] = {}  # other trainers' names for a key -> Shoal's

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        for key, value in given.items() if isinstance(given, Mapping) else ():
            if key not in cls.model_fields:
                raise problem(key, value, cls._unknown_key_hint(key))
            if isinstance(value, bool) and not _accepts_bool(cls.model_fields[key].annotation):
                raise problem(key, value, "this key does not take true or false")
        return given

    @classmethod
    def _unknown_key_hint(cls, key: str) -> str:
        if key in cls.renamed:
            return f"unknown key; Shoal calls it {cls.renamed[key]}"
        if close := difflib.get_close_matches(str(key), cls.model_fields, n=1):
            return f"unknown key; did you mean {close[0]}?"
        return f"unknown key; the keys here are {', '.join(cls.model_fields)}"


def problem(key: str, value: Any, remedy: str) -> PydanticCustomError:
    """Returns the error that a section's validator raises about one of its keys."""
    return PydanticCustomError("key", "{remedy}", {"key": key, "value": value, "remedy": remedy})


def missing(key: str, remedy: str) -> PydanticCustomError:
    """Returns the error that a section's validator raises about a key that it needs."""
    return PydanticCustomError("absent", "{remedy}", {"key": key, "remedy": remedy})


@contextmanager
def explained(prefixes: Mapping[str, str] | None = None) -> Iterator[None]:
    """Turns pydantic's errors into one `JobError`. `prefixes` says where top-level keys live."""
    try:
        yield
    except pydantic.ValidationError as error:
        raise explanation(error, prefixes) from None


def explanation(error: pydantic.ValidationError, prefixes: Mapping[str, str] | None) -> JobError:
    lines: dict[tuple[str, str], str] = {}
    for details in error.errors():
        if isinstance(own := details.get("ctx", {}).get("error"), JobError):
            return own  # it names its key already
        path, complaint = _describe(details)
        if path and prefixes:
            path[0] = prefixes.get(path[0], path[0])
        # Stages inherit the top level's mistakes: name each once, where it first appears.
        tail = path[2:] if path[:1] == ["stages"] else path
        lines.setdefault((".".join(tail), complaint), ".".join(path) + complaint)
    shown, rest = [*lines.values()][:_MOST_MISTAKES], len(lines) - _MOST_MISTAKES
    return JobError("\n".join(shown + [f"and {rest:,} more"] * (rest > 0)))


def _describe(details: ErrorDetails) -> tuple[list[str], str]:
    path, value = [str(part) for part in details["loc"]], details["input"]
    match details["type"]:
        case "missing":
            return path, " is missing: add it to the job"
        case "absent":
            return [*path, details["ctx"]["key"]], f" is missing: {details['ctx']['remedy']}"
        case "key":
            path, value = [*path, *str(details["ctx"]["key"]).split(".")], details["ctx"]["value"]
            remedy = details["ctx"]["remedy"]
        case "model_type" | "dict_type":
            remedy = "should be a block of key: value pairs"
        case "less_than_equal":
            remedy = too_large(details["ctx"]["le"])
        case "too_long":
            remedy = f"should have at most {details['ctx']['max_length']:,} entries"
        case "int_parsing_size":
            remedy = "has too many digits for a count"
        case _:
            remedy = details["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return path, f" = {_SHORT.repr(value)}: {remedy}"


def _accepts_bool(annotation: Any) -> bool:
    return annotation in (bool, Any) or bool in get_args(annotation)
