"""The `data` block of a job."""

from collections.abc import Mapping
from typing import Any, Literal

import pydantic
from pydantic import (
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from shoal.job.section import Section

Paths = str | tuple[str, ...]
Columns = str | tuple[str, str]


class MixtureComponent(Section):
    """One source of a mixture."""

    path: Paths
    """A file, folder, glob or sample, or a list of them."""
    weight: PositiveFloat = 1.0
    """Its share of the examples, relative to the others'."""

    @field_validator("path", mode="before")
    @classmethod
    def _check_path(cls, path: Any) -> Any:
        return _checked_paths(path)


Sources = Paths | tuple[MixtureComponent, ...]


def _checked_paths(given: Any) -> Any:
    paths = given if isinstance(given, list | tuple) else [given]
    if not (paths and all(isinstance(path, str) and path for path in paths)):
        raise ValueError("should be a path, a glob, a sample: name or a list of paths")
    return given


_MIXTURE = pydantic.TypeAdapter(tuple[MixtureComponent, ...])


class Data(Section):
    train: Sources | None = None
    """A file, folder, glob or sample, a list of them, or a mixture; see [Data](data.md)."""
    eval: float | Sources | None = None
    """The same, or a fraction such as `0.02`, cut from the end of `train`."""
    eval_every_steps: PositiveInt = 100
    """Evaluation also runs at each stage's end."""
    eval_batches: PositiveInt = 8
    """The same examples each time, none of them twice."""
    limit: PositiveInt | None = None
    """Train on the first N examples only."""
    column: Columns | None = None
    """In JSON Lines and Parquet: the text's column, or a prompt's and its completion's. Default:
    `text`, or `[prompt, completion]`."""
    token_dtype: Literal["uint16", "uint32", "int32", "int64"] | None = None
    """Of `.bin` files: `uint16`, `uint32`, `int32` or `int64`. Default: the widest under which
    most ids are in the vocabulary."""
    tokenizer: str | None = None
    """`bytes`, a `tokenizer.json`, a folder with one, or a hub id. Default: the pretrained model's,
    else `bytes`."""
    end_token: NonNegativeInt | None = None
    """The id that ends a document. Default: the tokenizer's."""
    seq_len: PositiveInt = 512
    """Tokens in a sequence."""
    batch_size: PositiveInt = 16
    """Sequences in one optimizer step, over all devices."""
    microbatch_size: PositiveInt | None = None
    """The most sequences that a device works on at once; gradients accumulate exactly. Default: all
    of its own."""
    shuffle: bool = True
    """A new order each epoch. With `false`, examples come in order."""

    @field_validator("column", mode="before")
    @classmethod
    def _check_column(cls, given: Any) -> Any:
        is_pair = isinstance(given, list | tuple) and [*map(type, given)] == [str, str]
        if not (is_pair or isinstance(given, str | None)):
            raise ValueError("should be a column's name, or two, as in [prompt, completion]")
        return given

    @field_validator("train", "eval", mode="before")
    @classmethod
    def _check_source(cls, source: Any, info: pydantic.ValidationInfo) -> Any:
        if info.field_name == "eval" and isinstance(source, int | float):
            if not 0 < source < 1:
                raise ValueError("a held-out fraction lies between 0 and 1, such as 0.02")
            return source
        if isinstance(source, list | tuple) and any(isinstance(s, Mapping) for s in source):
            return _MIXTURE.validate_python(source)
        return None if source is None else _checked_paths(source)
