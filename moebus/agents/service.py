"""The state that agent requests share between processes, and its background tasks."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

import structlog

from moebus.agents.patterns import PatternStore
from moebus.agents.stop_samples import MAX_SAMPLES, StopSampleStore
from moebus.config.agents import AgentSettings
from moebus.core.errors import MoebusError
from moebus.core.tasks import run_in_background
from moebus.store.protocols import KeyValueStore, StoreUnavailableError

log = structlog.get_logger()

REVIEW_TIMEOUT_S = 300


class BackgroundQueue:
    """Runs background jobs one at a time. A job is dropped if the queue is full."""

    def __init__(self) -> None:
        self._jobs: asyncio.Queue[Callable[[], Awaitable[None]]] = asyncio.Queue(MAX_SAMPLES)

    def add(self, job: Callable[[], Awaitable[None]]) -> None:
        with suppress(asyncio.QueueFull):
            self._jobs.put_nowait(job)

    async def run(self) -> None:
        while True:
            job = await self._jobs.get()
            try:
                with suppress(MoebusError, StoreUnavailableError, TimeoutError):
                    async with asyncio.timeout(REVIEW_TIMEOUT_S):
                        await job()
            except Exception:
                log.exception("stop sample review failed")


class AgentServices:
    def __init__(self, settings: AgentSettings, store: KeyValueStore) -> None:
        self.patterns = PatternStore(store)
        self.stop_samples = StopSampleStore(store, settings.endings_retention_days)
        self.write_queue = BackgroundQueue()
        self.review_queue = BackgroundQueue()

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        """The node runs `review_queue`, since its model calls must end while their usage can still be published."""
        async with self.patterns.lifespan(), run_in_background(self.write_queue.run()):
            yield
