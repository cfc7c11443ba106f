"""The time that a job's model calls spend queued, which does not count against its deadline.

Jobs are admitted by the total capacity of all endpoints, so many of them may queue at one endpoint with low limits.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

MAX_QUEUE_TIME_S = 24 * 3600.0  # so that a job that is never admitted still times out
RECHECK_S = 0.25


class QueueTime:
    """Accumulates while at least one call is queued and none is being served."""

    def __init__(self) -> None:
        self._calls: dict[int, bool] = {}  # whether each is being served
        self._accumulated_s = 0.0
        self._since: float | None = None

    @property
    def seconds(self) -> float:
        return min(self._accumulated_s + (time.time() - self._since if self._since else 0.0), MAX_QUEUE_TIME_S)

    def track_call(self, call_id: int, *, served: bool) -> None:
        self._calls[call_id] = served
        self._update()

    def end_call(self, call_id: int) -> None:
        del self._calls[call_id]
        self._update()

    @asynccontextmanager
    async def timeout(self, deadline: float) -> AsyncIterator[asyncio.Timeout]:
        """Expires at `deadline` plus the queue time."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def check_deadline() -> None:
            nonlocal timer
            if (remaining_s := deadline + self.seconds - time.time()) > 0:
                timer = loop.call_later(max(remaining_s, RECHECK_S), check_deadline)
            elif not scope.expired():
                scope.reschedule(0)

        async with asyncio.timeout(None) as scope:
            timer = loop.call_later(deadline + self.seconds - time.time(), check_deadline)
            try:
                yield scope
            finally:
                timer.cancel()

    def _update(self) -> None:
        self._accumulated_s = self.seconds
        self._since = time.time() if self._calls and not any(self._calls.values()) else None
