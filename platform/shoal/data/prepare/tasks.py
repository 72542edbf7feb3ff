"""Runs the tasks that prepare a source: in this process, or through a runner such as Ray's."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from shoal.data.cache.store import TokenCache, in_threads
from shoal.errors import JobError
from shoal.storage.progress import progress

QUICK_S = 4.0  # less work than this is done here, where it ends before Ray could have started

Given = TypeVar("Given", contravariant=True)
Result = TypeVar("Result", covariant=True)
Item = TypeVar("Item")
Done = TypeVar("Done")

# Calls a function on each item, and yields each item's index with its result, in any order.
Runner = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[tuple[int, Any]]]


class Task(Protocol[Given, Result]):
    @property
    def cache(self) -> TokenCache: ...

    def finished(self, given: Given, /) -> Result | None:
        """Returns the result, if the cache holds it."""

    def __call__(self, given: Given, /) -> Result: ...


class TooMuchWork(Exception):
    """The tasks would take more than a few seconds, and there is no runner for them."""


def run_here(function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[tuple[int, Any]]:
    return enumerate(map(function, items))


def results(
    title: str,
    task: Task[Item, Done],
    items: Sequence[Item],
    seconds: Callable[[Item], float],
    runner: Runner | None,
) -> list[Done]:
    """Runs the tasks that are not finished. `seconds` is a rough guess of one's time on a core."""
    found = in_threads(task.finished, items)
    missing = [index for index, result in enumerate(found) if result is None]
    costs = [seconds(item) for item in items]
    if sum(costs[index] for index in missing) <= QUICK_S:
        runner = run_here
    if runner is None:
        raise TooMuchWork
    with progress(title, sum(costs)) as advance:
        advance(sum(costs) - sum(costs[index] for index in missing))
        for count, (number, result) in enumerate(runner(task, [items[n] for n in missing])):
            if not count:
                _check_visible(task, [items[missing[number]]])
            found[missing[number]] = result
            advance(costs[missing[number]])
    _check_visible(task, [items[index] for index in missing])
    return [result for result in found if result is not None]


def _check_visible(task: Task[Item, Any], items: Sequence[Item]) -> None:
    """Reads the results back, which shows that the tasks' nodes and this one share the cache."""
    task.cache.refresh()
    if not all(in_threads(task.finished, items)):
        raise JobError(
            "a node wrote tokens that the coordinator cannot see; set data.cache to a bucket, or "
            "to a disk that all nodes share"
        )
