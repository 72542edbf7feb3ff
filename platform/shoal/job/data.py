"""The `data` block of a job."""

import re
from collections.abc import Mapping
from datetime import date
from typing import Annotated, Any, Final, Literal, Self

import pydantic
from pydantic import field_validator

from shoal.job.limits import LIMITED, MAX_ITEMS, Count, Index, Length, Positive
from shoal.job.path_keys import is_url
from shoal.job.section import Section, problem
from shoal.storage.bucket import SCHEMES

TOKENIZATION_VERSION: Final = 2
Paths = str | tuple[str, ...]
Columns = str | tuple[str, str]


class MixtureComponent(Section):
    """One source of a mixture."""

    path: Paths
    """The source is a file, a folder, a glob, a `sample:` name, or a list of those."""
    weight: Positive = 1.0
    """The source supplies examples in proportion to this weight."""

    @field_validator("path", mode="before")
    @classmethod
    def _check_path(cls, path: Any) -> Any:
        return _checked_paths(path)


Sources = Paths | tuple[MixtureComponent, ...]


_PATHS_HINT = "should be a path, a glob, a sample: name or a list of paths"


def _are_paths(given: Any) -> bool:
    paths = given if isinstance(given, list | tuple) else [given]
    return bool(paths) and all(isinstance(path, str) and path for path in paths)


def _checked_paths(given: Any) -> Any:
    if not _are_paths(given):
        raise ValueError(_PATHS_HINT)
    return given


_Mixture = Annotated[tuple[MixtureComponent, ...], LIMITED]
_MIXTURE: pydantic.TypeAdapter[_Mixture] = pydantic.TypeAdapter(_Mixture)
_MIXTURES = pydantic.TypeAdapter(dict[str, _Mixture])


def _is_mixture(given: Any) -> bool:
    return isinstance(given, list | tuple) and any(isinstance(each, Mapping) for each in given)


def _checked_sets(given: Mapping[Any, Any]) -> dict[str, Any]:
    if not given:
        raise ValueError("name at least one set, as in {code: a.jsonl}, or give null")
    if len(given) > MAX_ITEMS:
        raise ValueError(f"should name at most {MAX_ITEMS:,} sets")
    sets = {str(name): sources for name, sources in given.items()}
    mixtures = {name: sources for name, sources in sets.items() if _is_mixture(sources)}
    for name, sources in sets.items():
        if not re.fullmatch(r"\w[\w-]{0,99}", name):  # it becomes part of a metric's name
            raise problem(name, sources, "a set's name takes letters, digits, _ and -; rename it")
        if not (sources is None or name in mixtures or _are_paths(sources)):
            raise problem(name, sources, f"a named set {_PATHS_HINT}")
    return sets | _MIXTURES.validate_python(mixtures)


class Data(Section):
    train: Sources | None = None
    """The training data is a file, a folder, a glob, `sample:python-stdlib`,
    `sample:python-chats`, `sample:random-tokens`, a list of paths, or a mixture of `{path, weight}`
    blocks; see [Data](data.md)."""
    eval: float | Sources | dict[str, Sources | None] | None = None
    """The evaluation data takes the same forms as `data.train`. It may also be named sets, as in
    `{code: a.jsonl, prose: b/}`, or a fraction such as `0.02`, which is held out of the training
    data as a sample of its documents. By default nothing is evaluated."""
    eval_every_steps: Count = 100
    """Evaluation runs after every this many steps, and at the end of each stage."""
    eval_batches: Count = 8
    """Each evaluation reads at most this many batches of each set. It reads the same examples
    every time, and none of them twice."""
    limit: Count | None = None
    """Training uses only this many examples from the start of each source. By default it uses
    all."""
    column: Columns | None = None
    """Records have their text, chat or token ids in this column, or a prompt and its completion in
    a list of two columns. The default is whichever of `text`, `[prompt, completion]`, `messages`
    and `input_ids` a record has."""
    column_names: Annotated[tuple[str, ...], LIMITED] | None = None
    """CSV and TSV files that have no header have these columns, in this order. By default a header
    names them."""
    skip_bad_records: bool = False
    """With `true`, a record that cannot be read is left out and counted in a notice. With `false`,
    it stops the launch."""
    cache: str | None = None
    """Prepared tokens are kept in this folder, on a disk that all nodes share or in a bucket. Runs
    may share it; see [The token cache](data.md#the-token-cache). By default it is `token-cache` in
    `run_dir`."""
    in_place: bool | None = None
    """With `true`, hosts read token files where they are. With `false`, they read copies in the
    token cache. [By default](data.md#token-files) only files on a disk are copied, if they are
    small, if the token cache is in a bucket, or if they are in a Ray job's working directory."""
    check_mtime: bool = True
    """With `true`, a large token file whose modification time changes during a run counts as
    changed. With `false`, only its size and samples of its content are compared."""
    token_dtype: Literal["uint16", "uint32", "int32", "int64"] | None = None
    """The token ids in files with no header are `uint16`, `uint32`, `int32` or `int64`. The default
    is the widest type under which most ids are in the vocabulary."""
    tokenizer: str | None = None
    """The tokenizer is `bytes`, a `tokenizer.json`, a folder on a disk or in a bucket that holds
    one, or a Hugging Face hub id, as `owner/name` or `owner/name@revision`. The default is the
    pretrained model's tokenizer, or else `bytes`."""
    end_token: Index | None = None
    """This token id ends each document (EOS). The default is the tokenizer's, or else the model's;
    see [Special tokens](data.md#special-tokens)."""
    pad_token: Index | None = None
    """This token id [pads rows](data-formats.md#padded-rows) of token ids, and is not trained on at
    either end of one. The default is the tokenizer's, or else the model's."""
    chat_template: str | None = None
    """[Chats](data.md#chats) are rendered by the template in this `.jinja` file, or by that of the
    tokenizer in this folder or hub id. The default is the template of `data.tokenizer`."""
    chat_date: date | None = None
    """A chat template that prints the date prints this one, written as `2025-01-31`. The default is
    the day on which the run began."""
    tokenization_version: Literal[1, 2] | None = None
    """Files become examples by version `1` or `2` of [the rules](data.md#runs-of-shoal-01). The
    default is the version with which the run began, and `2` for a new run."""
    seq_len: Length = 512
    """Each training sequence has this many tokens."""
    batch_size: Length = 16
    """The global batch of one optimizer step has this many sequences, over all devices."""
    microbatch_size: Count | None = None
    """A device processes at most this many sequences at once, and accumulates gradients over the
    micro-batches. By default it processes its whole share of the batch at once."""
    shuffle: bool = True
    """With `true`, each epoch has a new random order. With `false`, examples come in the order of
    the files."""

    @property
    def eval_sets(self) -> dict[str, Self]:
        """Returns each set as the only one of a `Data`, by its metrics' prefix: `eval/<name>`."""
        if not isinstance(self.eval, dict):
            return {} if self.eval is None else {"eval": self}
        return {
            f"eval/{name}": self.model_copy(update={"eval": sources})
            for name, sources in self.eval.items()
            if sources is not None  # a stage drops a set that it inherits with null
        }

    @field_validator("column", mode="before")
    @classmethod
    def _check_column(cls, given: Any) -> Any:
        is_pair = isinstance(given, list | tuple) and [*map(type, given)] == [str, str]
        if not (is_pair or isinstance(given, str | None)):
            raise ValueError("should be a column's name, or two, as in [prompt, completion]")
        return given

    @field_validator("cache")
    @classmethod
    def _check_cache(cls, cache: str | None) -> str | None:
        if cache and is_url(cache) and not cache.startswith(SCHEMES):
            raise ValueError(f"should be a folder, or begin with {' or '.join(SCHEMES)}")
        return cache

    @field_validator("chat_date", mode="before")
    @classmethod
    def _check_date(cls, given: Any) -> Any:
        try:
            return None if given is None else date.fromisoformat(str(given))
        except ValueError:
            raise ValueError("should be a year, a month and a day, as in 2025-01-31") from None

    @field_validator("train", "eval", mode="before")
    @classmethod
    def _check_source(cls, source: Any, info: pydantic.ValidationInfo) -> Any:
        if info.field_name == "eval" and isinstance(source, int | float):
            if not 0 < source < 1:
                raise ValueError("a held-out fraction lies between 0 and 1, such as 0.02")
            return source
        if info.field_name == "eval" and isinstance(source, Mapping):
            return _checked_sets(source)
        if _is_mixture(source):
            return _MIXTURE.validate_python(source)
        return None if source is None else _checked_paths(source)
