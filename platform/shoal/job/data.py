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
    """The source is a file, a folder, a glob, a `sample:` name, or a list of those."""
    weight: PositiveFloat = 1.0
    """The source supplies examples in proportion to this weight."""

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
    """The training data is a file, a folder, a glob, `sample:python-stdlib`,
    `sample:random-tokens`, a list of paths, or a mixture of `{path, weight}` blocks; see
    [Data](data.md)."""
    eval: float | Sources | None = None
    """The evaluation data takes the same forms as `data.train`, or is a fraction such as `0.02`,
    which is held out from the end of the training data. By default nothing is evaluated."""
    eval_every_steps: PositiveInt = 100
    """Evaluation runs after every this many steps, and at the end of each stage."""
    eval_batches: PositiveInt = 8
    """Each evaluation reads at most this many batches. It reads the same examples every time, and
    none of them twice."""
    limit: PositiveInt | None = None
    """Training uses only this many examples from the start of each source. By default it uses
    all."""
    column: Columns | None = None
    """JSON Lines and Parquet records have their text in this column, or a prompt and its completion
    in a list of two columns. The default is `text`, or `[prompt, completion]` if records have
    those."""
    token_dtype: Literal["uint16", "uint32", "int32", "int64"] | None = None
    """The token ids in `.bin` files are `uint16`, `uint32`, `int32` or `int64`. The default is the
    widest type under which most ids are in the vocabulary."""
    tokenizer: str | None = None
    """The tokenizer is `bytes`, a `tokenizer.json`, a folder that holds one, or a Hugging Face hub
    id. The default is the pretrained model's tokenizer, or else `bytes`."""
    end_token: NonNegativeInt | None = None
    """This token id ends each document (EOS). The default is the tokenizer's."""
    seq_len: PositiveInt = 512
    """Each training sequence has this many tokens."""
    batch_size: PositiveInt = 16
    """The global batch of one optimizer step has this many sequences, over all devices."""
    microbatch_size: PositiveInt | None = None
    """A device processes at most this many sequences at once, and accumulates gradients over the
    micro-batches. By default it processes its whole share of the batch at once."""
    shuffle: bool = True
    """With `true`, each epoch has a new random order. With `false`, examples come in the order of
    the files."""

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
