"""The `embedding` trainer's keys. docs/embedding.md describes them."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    Field,
    SerializeAsAny,
    field_validator,
    model_validator,
)

from shoal.job.limits import LIMITED, MAX_ITEMS, MAX_SIZE, NonNegative, Positive, Size, at_most
from shoal.job.optimizer import Decay, FloatType
from shoal.job.section import Section, problem
from shoal.trainer import ModelSize
from shoal_trainers.embedding.layers.features import Combiner
from shoal_trainers.embedding.layers.optimizers import SGD, Adagrad, RowwiseAdam, SparseOptimizer
from shoal_trainers.embedding.layers.table import MAX_ROWS

Rows = Annotated[int, Field(gt=0, le=MAX_ROWS), at_most(MAX_ROWS)]
Id = Annotated[int, Field(ge=-(2**63), lt=2**64)]  # as a data file may hold it
MAX_LAYERS = MAX_TABLES = 1_000
_OPTIMIZERS = {"sgd": SGD, "adagrad": Adagrad, "rowwise_adam": RowwiseAdam}


class TableOptimizer(Section):
    renamed = {"lr": "objective.table_lr"}  # noqa: RUF012

    name: Literal["sgd", "adagrad", "rowwise_adam"] = "adagrad"
    initial_accumulator: NonNegative | None = None
    b1: Decay | None = None
    b2: Decay | None = None
    eps: Positive | None = None

    def at_unit_lr(self) -> SparseOptimizer:
        """Returns the optimizer with lr = 1, since each step scales it by the schedule."""
        return _OPTIMIZERS[self.name](lr=1.0, **self._settings())

    def _settings(self) -> dict[str, float]:
        return self.model_dump(exclude={"name"}, exclude_none=True)

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        for key, value in self._settings().items():
            if not hasattr(_OPTIMIZERS[self.name], key):
                raise problem(key, value, f"{self.name} has no such setting; remove it")
        return self


class TableConfig(Section):
    name: Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]*$")]
    rows: Rows
    width: Size = 16
    hashed: bool = False


class Column(Section):
    """A column of ids. It is categorical, or multi-hot if `max_ids` is above 1."""

    column: str
    table: str
    max_ids: Size = 1
    combiner: Combiner = "mean"
    weights: str | None = None
    padding_id: Id | None = None


class ModelConfig(Section):
    pipelined: bool = True
    table_optimizer: TableOptimizer = TableOptimizer()
    initializer_range: Positive = 0.01
    hidden_sizes: Annotated[tuple[Size, ...], Field(max_length=MAX_LAYERS)] = (64,)
    activation: Literal["relu", "none"] = "relu"
    dtype: FloatType = "float32"

    def sizes(self) -> Iterator[ModelSize]:
        for number, size in enumerate(self.hidden_sizes):
            yield ModelSize(f"hidden_sizes.{number}", size, usual=1024)


class NextWordConfig(ModelConfig):
    renamed = dict.fromkeys(("tables", "features", "label"), "that only with task: clicks")

    task: Literal["next_word"] = "next_word"
    vocab_size: Annotated[int, Field(ge=3, le=MAX_ROWS), at_most(MAX_ROWS)] = 2048
    embedding_size: Size = 16
    context: Size = 16

    def sizes(self) -> Iterator[ModelSize]:
        yield from super().sizes()
        yield ModelSize("vocab_size", self.vocab_size, usual=65_536)
        yield ModelSize("embedding_size", self.embedding_size, usual=128)
        yield ModelSize("context", self.context, usual=32)


class ClicksConfig(ModelConfig):
    task: Literal["clicks"] = "clicks"
    label: str
    tables: Annotated[list[TableConfig], Field(min_length=1, max_length=MAX_TABLES)]
    features: Annotated[list[Column], Field(min_length=1, max_length=MAX_ITEMS)]
    numeric: Annotated[tuple[str, ...], LIMITED] = ()
    separator: Annotated[str, Field(min_length=1)] = "|"
    decimal: Literal[".", ","] | None = None

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        names = [table.name for table in self.tables]
        for number, feature in enumerate(self.features):
            if feature.table not in names:
                remedy = f"should be one of model.tables: {', '.join(names)}"
                raise problem(f"features.{number}.table", feature.table, remedy)
        for number, name in enumerate(names):
            if name in names[:number]:
                raise problem(f"tables.{number}.name", name, "an earlier table has this name")
            if all(feature.table != name for feature in self.features):
                raise problem(f"tables.{number}.name", name, "no feature uses it; remove it")
        if self.label in self.inputs:
            raise problem("label", self.label, "the model would read it as an input too")
        return self

    @model_validator(mode="after")
    def _check_ids(self) -> Self:
        counts = [feature.max_ids for feature in self.features]
        if sum(counts) > MAX_SIZE:
            remedy = f"an example would have {sum(counts):,} ids, and has at most {MAX_SIZE:,}"
            raise problem(f"features.{counts.index(max(counts))}.max_ids", max(counts), remedy)
        return self

    def sizes(self) -> Iterator[ModelSize]:
        yield from super().sizes()
        for number, table in enumerate(self.tables):
            yield ModelSize(f"tables.{number}.rows", table.rows, usual=1_000_000)
            yield ModelSize(f"tables.{number}.width", table.width, usual=128)
        for number, feature in enumerate(self.features):
            yield ModelSize(f"features.{number}.max_ids", feature.max_ids, usual=64)

    @property
    def inputs(self) -> list[str]:
        """The names of the columns that the model reads."""
        named = (name for f in self.features for name in (f.column, f.weights) if name is not None)
        return list(dict.fromkeys([*named, *self.numeric]))


class Objective(Section):
    table_lr: NonNegative | None = None


class EmbeddingConfig(BaseModel):
    model: SerializeAsAny[ModelConfig]
    objective: Objective

    @field_validator("model", mode="before")
    @classmethod
    def _by_task(cls, given: Any) -> Any:
        if type(given) is not dict:
            return given
        match given.get("task", "next_word"):
            case "next_word":
                return NextWordConfig.model_validate(given)
            case "clicks":
                return ClicksConfig.model_validate(given)
            case other:
                raise problem("task", other, "should be next_word or clicks")
