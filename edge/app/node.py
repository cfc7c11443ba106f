"""One process's membership of the cluster: its bus, pub/sub, jobs and stage worker."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

from bus.erasures import FilteredLog
from bus.publish_buffer import PublishBuffer
from bus.topics import load_topics
from edge.app.backends import open_bus
from edge.app.eraser import Eraser
from moebus.core.tasks import run_in_background
from moebus.store.protocols import StoreUnavailableError
from stages.registry import REGISTRY
from stages.runtime.filtered_bus import FilteredBus
from stages.runtime.jobs.consumer import JobConsumer
from stages.runtime.jobs.service import JobService
from stages.runtime.services import Services
from stages.runtime.worker import StageWorker


class Node:
    def __init__(self, services: Services, log: FilteredLog, erase_index: Callable[[], Awaitable[None]]) -> None:
        """`erase_index` removes erased requests from the request index in this process's data directory."""
        self.services = services
        self.log = log
        self.topics = load_topics(services.config.topics)
        unfiltered_bus, self.pubsub = open_bus(services.config, services.data_dir, services.store)
        self.bus = FilteredBus(unfiltered_bus, log.erasures, services.store, self.topics)
        self.jobs = JobService(services.store, self.bus, self.pubsub)
        self.publish_buffer = PublishBuffer(self.bus)
        self.eraser = Eraser(services, self.bus, log, self.jobs, erase_index, self.publish_buffer)
        services.usage_log.publish = self.publish_buffer.add

    @asynccontextmanager
    async def lifespan(self, stages: Sequence[str]) -> AsyncIterator[None]:
        """Start the bus and run `stages`. Other subscribers must subscribe first."""
        async with AsyncExitStack() as stack:
            if stages:
                worker = StageWorker(self.services, self.bus, self.pubsub, self.jobs, REGISTRY)
                if REGISTRY.first.name in stages:
                    JobConsumer(worker)
                await stack.enter_async_context(worker.lifespan(stages))
            for component in (self.pubsub, self.bus, self.publish_buffer):
                await stack.enter_async_context(component.lifespan())
            # Model callers stop before the publish buffer's last flush, which publishes their usage records.
            stack.push_async_callback(self.services.memory.verifiers.close)
            await stack.enter_async_context(run_in_background(self.services.agents.review_queue.run()))
            stack.push_async_callback(self.bus.drain)
            await stack.enter_async_context(self.eraser.lifespan())
            yield

    async def check_readiness(self) -> list[str]:
        """Return the reasons why this process is not ready. An empty list means ready."""
        problems = await self.bus.check_readiness()
        try:
            await self.services.store.ping()
        except StoreUnavailableError as error:
            problems.append("Redis cannot be reached" if error.disconnected else f"A test write failed. {error}")
        return problems
