"""Calls to actors that nobody waits for: each reply goes to a callback on the caller's thread."""

import queue
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any


class Calls:
    """`ray.wait` would cost as much for each reply as there are calls in flight."""

    def __init__(self) -> None:
        self._ready: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def when_done(self, reference: Any, then: Callable[[Future[Any]], None]) -> None:
        reference.future().add_done_callback(lambda done: self._ready.put(lambda: then(done)))

    def wake(self) -> None:
        """Makes `run_callbacks` return. Any thread may call it."""
        self._ready.put(lambda: None)

    def run_callbacks(self, timeout_s: float) -> None:
        """Waits for a reply, and handles all that have come by then."""
        with suppress(queue.Empty):
            first = self._ready.get(timeout=timeout_s)
            for callback in [first, *(self._ready.get() for _ in range(self._ready.qsize()))]:
                callback()
