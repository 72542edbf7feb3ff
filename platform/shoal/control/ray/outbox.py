"""The reports of a host that wait for the coordinator's next poll."""

import asyncio
import threading
import time
from contextlib import suppress

from shoal.control.policy.messages import Reported
from shoal.tracking.events import Stepped
from shoal.worker.protocol import Pace, Progress, Snapshotting

_STALLED_S = 2.0  # a coordinator that takes longer to poll again must not hold training up


class Outbox:
    """Routine reports wait for the next heartbeat, and only the latest of each kind is sent.

    So a step costs the coordinator a message from rank 0, however many hosts there are.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._has_news = asyncio.Event()
        self._changed = threading.Condition()
        self._news: list[Reported] = []
        self._routine: dict[type, Reported] = {}
        self._training_in = 0  # the latest generation to have finished a step
        self._sent: tuple[int, int] = (0, 0)  # the generation and step of the latest `Snapshotting`
        self._received = self._sent
        self._answered_at: float | None = None  # None during a poll

    def put(self, reported: Reported) -> None:
        """Any thread may call it."""
        report = reported.report
        if isinstance(report, Stepped):
            self._training_in = reported.generation
        # An incident's phases are timed by rank 0's, until the first step.
        is_timed = reported.rank == 0 and reported.generation != self._training_in
        with self._changed:
            if isinstance(report, Pace) or (isinstance(report, Progress) and not is_timed):
                self._routine[type(report)] = reported
                return
            self._news.append(reported)
        self._loop.call_soon_threadsafe(self._has_news.set)

    async def take(self, heartbeat_s: float) -> list[Reported]:
        """Returns as soon as there is news. A call also shows that the last reply arrived."""
        with self._changed:
            self._received, self._answered_at = self._sent, None
            self._changed.notify_all()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._has_news.wait(), heartbeat_s)
        self._has_news.clear()
        with self._changed:
            reports = [*self._news, *self._routine.values()]
            self._news, self._routine, self._answered_at = [], {}, time.monotonic()
            for each in reports:
                if isinstance(each.report, Snapshotting):
                    self._sent = each.generation, each.report.step
        return reports

    def await_receipt(self, generation: int, step: int) -> None:
        """Waits until the coordinator has that `Snapshotting`, unless it has stopped polling."""
        with self._changed:
            while self._received < (generation, step):
                if self._answered_at and time.monotonic() - self._answered_at > _STALLED_S:
                    return
                self._changed.wait(_STALLED_S / 4)
