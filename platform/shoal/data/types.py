"""The types that the data pipeline and the trainer protocol share."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, runtime_checkable

if TYPE_CHECKING:
    from shoal.data.corpus import Corpus

# Arrays by name, with examples along the first axis. An example that is all zeros is padding.
Batch: TypeAlias = dict[str, Any]
# Python's `map`, with its calls spread over the cluster.
ParallelMap: TypeAlias = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]


class Source(Protocol):
    """A data source that has been checked but not yet prepared."""

    @property
    def fingerprint(self) -> str:
        """It is equal for sources that give equal examples, and names their folder."""

    def prepare(self, folder: Path, parallel_map: ParallelMap, /) -> None:
        """Writes the prepared data. `parallel_map` suits calls that each take a second or so."""


@runtime_checkable
class HasCorpus(Protocol):
    """Optional: a source whose examples can be counted, so that a stage may give `epochs`."""

    def corpus(self, folder: Path, /) -> "Corpus":
        """Opens the data that `prepare` wrote."""


@runtime_checkable
class HasNotices(Protocol):
    """Optional: a source that leaves something out, or reads it in a way that may surprise."""

    def notices(self) -> Iterable[str]: ...


@runtime_checkable
class HasCounts(Protocol):
    """Optional: a source that tells `shoal preview` what it holds."""

    def counts(self) -> dict[str, Any]:
        """Returns `documents`, `tokens` and `scored_tokens`, and any figures of its own."""
