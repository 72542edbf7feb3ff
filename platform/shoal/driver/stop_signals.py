"""Turns Ctrl-C, SIGTERM and a closed terminal into a request to save and stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self


class StopSignals:
    """Until `defer` there is nothing to save, and each signal raises `KeyboardInterrupt`."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self.stop = threading.Event()
        self.interrupted = False  # by Ctrl-C
        self._say = say
        self._deferring = False
        self._replaced: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            for number in (signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * (not under_nohup)):
                self._replaced[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        for number, handler in self._replaced.items():
            signal.signal(number, handler or signal.SIG_DFL)
        if isinstance(error, Exception) and self.stop.is_set() and not self._deferring:
            raise KeyboardInterrupt from None  # an interrupted import fails in its own way

    def defer(self) -> None:
        # Python drops an exception raised in a finaliser or in JAX's garbage-collection hook.
        if self.stop.is_set():
            raise KeyboardInterrupt
        self._deferring = True

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """Lets signals interrupt long work that leaves nothing to save."""
        self.defer()  # raises if a signal has come
        self._deferring = False
        yield
        self.defer()

    def _handle(self, number: int, _: object) -> None:
        second_ctrl_c = number == signal.SIGINT and self.interrupted
        self.interrupted |= number == signal.SIGINT
        self.stop.set()
        if second_ctrl_c or not self._deferring:
            raise KeyboardInterrupt
        # From a thread, since the signal may have come in the middle of other output.
        text = "Saving, then stopping. A second Ctrl-C stops without saving."
        threading.Thread(target=self._say, args=[text]).start()
