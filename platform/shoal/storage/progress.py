"""Shows the progress of long work on stderr: a bar in a terminal, occasional lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta

from rich.console import Console
from rich.progress import Progress

_BAR_AFTER_S, _LINE_EVERY_S = 1.0, 10.0


@contextmanager
def progress(title: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yields the function that advances it. Quick work shows nothing."""
    console = Console(stderr=True)
    bar = Progress(console=console, transient=True)
    task, shown_at = bar.add_task(title, total=total), time.monotonic()
    began = shown_at

    def advance(amount: float) -> None:
        nonlocal shown_at
        bar.advance(task, amount)
        waited_s = time.monotonic() - shown_at
        if console.is_terminal or console.is_jupyter:
            if waited_s > _BAR_AFTER_S and not bar.live.is_started:
                stack.enter_context(bar)
        elif waited_s > _LINE_EVERY_S:
            shown_at += waited_s
            with suppress(OSError):
                print(
                    f"{title}: {describe(bar.tasks[0].percentage / 100, began)}",
                    file=sys.stderr,
                    flush=True,
                )

    with ExitStack() as stack:
        yield advance


def describe(done: float, began: float) -> str:
    """Takes the fraction that is done, and the work's start by `time.monotonic`."""
    if not 0 < done < 1:
        return f"{done:.0%}"
    left = timedelta(seconds=round((time.monotonic() - began) * (1 - done) / done))
    return f"{done:.0%}, about {left} left"
