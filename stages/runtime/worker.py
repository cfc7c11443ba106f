"""Subscribe stages to the bus. Lock and decode each record, and dead-letter those that cannot be handled."""

import asyncio
import time
from collections.abc import AsyncIterator, Container
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any
from zlib import crc32

from pydantic import ValidationError

from bus.events.requests import IN_FLIGHT, Envelope, Event, Result, parse_request_key
from bus.job_queue import add_job_forwarding
from bus.protocols import Bus, Handler, Record, Subscription
from bus.pubsub.protocols import PubSub
from bus.topics import QUEUED_JOBS, REPLIES, REQUESTS
from moebus.core.errors import ErrorInfo, build_body_error
from moebus.core.retry import RetryPolicy
from moebus.core.tasks import TaskSet
from moebus.store.protocols import retry_until_available
from stages.runtime.cancellation import CancellationRegistry
from stages.runtime.checkpoints import INTERACTIVE_TTL_S
from stages.runtime.dead_letters import publish_dead_letter, publish_or_dead_letter
from stages.runtime.definition import AnyStageDefinition, BackgroundStageDefinition, StageRegistry
from stages.runtime.delivery_locks import LOCK_TTL_S, MAX_CRASH_COUNT, POISON_MESSAGE_ERROR, DeliveryLockManager
from stages.runtime.executor import MAX_ATTEMPTS, STAGE_SECONDS, convert_exception
from stages.runtime.jobs.service import JobService
from stages.runtime.publisher import EventPublisher
from stages.runtime.services import Services
from stages.runtime.step_runner import StepRunner
from stages.runtime.worker_registry import WorkerRegistry

WRITE_DRAIN_TIMEOUT_S = 2.0
PUBLISH_WAIT_S = 0.01
RETRY_POLICY = RetryPolicy(0.5)


class StageWorker:
    def __init__(self, services: Services, bus: Bus, pubsub: PubSub, jobs: JobService, registry: StageRegistry) -> None:
        self.registry = registry
        self.services = services
        self.bus = bus
        self.jobs = jobs
        self.workers = WorkerRegistry(services.store, is_single_process=not services.config.kafka)
        self.locks = DeliveryLockManager(services.store, self.workers, services.config.request_timeout_s)
        # A stage with `waits_for_idle` has its own lock manager, or other work could deadlock on its permits.
        self._idle_locks = DeliveryLockManager(services.store, self.workers, LOCK_TTL_S)
        self._cancellations = CancellationRegistry(services.store, pubsub)
        self._handlers: dict[str, Handler] = {}  # by topic
        self._background_writes = TaskSet()
        self.steps = StepRunner(services, bus, pubsub, jobs, registry, self._cancellations, self._background_writes)
        self.publisher = EventPublisher(bus, services.store, jobs, self.steps)

    @asynccontextmanager
    async def lifespan(self, names: Container[str]) -> AsyncIterator[None]:
        """Enter this before the bus runs."""
        for stage in self.registry.stages.values():
            if (stage.process_group or stage.name) not in names:
                continue
            handler = partial(self._handle_record, stage)
            subscription = Subscription(
                stage.topic, stage.name, handler, lambda: self.services.config.stage_concurrency
            )
            subscription.drain_timeout_s = stage.drain_timeout_s
            subscription.allows_batch_delay = isinstance(stage, BackgroundStageDefinition)
            if stage.on_start:
                stage.on_start(self.services)
            self.subscribe(subscription)
        async with self._cancellations.lifespan(), self.workers.lifespan():
            try:
                yield
            finally:
                await self._background_writes.drain_tasks(WRITE_DRAIN_TIMEOUT_S)

    def subscribe(self, subscription: Subscription) -> None:
        name, in_flight, duration = subscription.group, self.workers.in_flight, STAGE_SECONDS.labels(subscription.group)
        in_flight[name] = 0

        async def handle_record(record: Record) -> None:
            in_flight[name] += 1
            started = time.perf_counter()
            try:
                await subscription.handler(record)
            except Exception as error:  # noqa: BLE001 - a redelivery would fail again, and block the commit
                await self._reject_record(record, name, convert_exception(error, name))
            finally:
                in_flight[name] -= 1
            seconds = time.perf_counter() - started
            if name not in self.registry.pipeline:  # `execute_step` measures those stages
                duration.observe(seconds)
            self.workers.record_duration(name, seconds)

        self._handlers[subscription.topic] = handle_record
        wrapped = replace(subscription, handler=handle_record)
        if subscription.topic == REQUESTS:  # the job consumer has subscribed first
            wrapped = add_job_forwarding(wrapped, self.bus, self._handlers[QUEUED_JOBS])
        self.bus.subscribe(wrapped)

    async def has_running_step(self, event: Event) -> bool:
        names = self.registry.pipeline
        return any([await self.locks.is_locked(_build_lock_name(name, event.key.encode())) for name in names])

    async def _handle_record(self, stage: AnyStageDefinition, record: Record) -> None:
        # A request has one step at a time and one result, but may have many memory events with the same key.
        shares_key = isinstance(stage, BackgroundStageDefinition) and not issubclass(stage.event_type, Event)
        name = _build_lock_name(stage.name, record.key or record.record_id, crc32(record.value) if shares_key else "")
        waits_for_idle = isinstance(stage, BackgroundStageDefinition) and stage.waits_for_idle
        async with (self._idle_locks if waits_for_idle else self.locks).lock_record(record, name) as crash_count:
            if crash_count > MAX_CRASH_COUNT:  # even decoding it crashes the worker
                await self._reject_record(record, stage.name, POISON_MESSAGE_ERROR)
                return
            if isinstance(stage, BackgroundStageDefinition):
                if background := await self._parse_event(stage.event_type, stage.name, record):
                    await _run_background_stage(stage, background, record, crash_count, self.services, self.bus)
                return
            if not (event := await self._parse_event(stage.event_type, stage.name, record)):
                return
            if crash_count == MAX_CRASH_COUNT:
                next_event = await self.steps.fail_request(stage, event, record, POISON_MESSAGE_ERROR)
            else:
                next_event = await self.steps.run_step(stage, event, record)
            publish_task = asyncio.ensure_future(self.publisher.publish_event(stage, next_event))
            if record.may_be_redelivered:  # so that releasing the lock does not delay the next stage
                await asyncio.wait([publish_task], timeout=PUBLISH_WAIT_S)
        # The lock is released first, or a worker that cannot reach its brokers would block the record's next owner.
        await publish_task

    async def _parse_event[E: Envelope](self, event_type: type[E], stage: str, record: Record) -> E | None:
        if isinstance(record.event, event_type):
            return record.event
        try:
            return event_type.model_validate_json(record.value, context={"timestamp": record.timestamp})
        except ValidationError as error:
            message = f"The {stage} stage cannot read its event. {build_body_error(error).info.message}"
            await self._reject_record(record, stage, ErrorInfo("internal", message))
            return None

    async def _reject_record(self, record: Record, stage: str, problem: ErrorInfo) -> None:
        """Dead-letter a record without decoding it, and fail the request that its key identifies, if any."""
        key_parts = parse_request_key((record.key or b"").decode(errors="replace"))
        if not (key_parts and record.topic in IN_FLIGHT):
            await publish_dead_letter(self.bus, record, stage, problem)
            return
        envelope = Envelope(type=record.topic, owner=key_parts[0], id=key_parts[1])
        await publish_dead_letter(self.bus, record, stage, problem, envelope)
        with suppress(ValidationError):  # its stored steps cannot be read either
            outcome = await self.jobs.fail_request(envelope.key, problem)
            # For a waiting edge. The job consumer publishes a job's result, since it has the request.
            await self.bus.publish(
                [Record.from_event(Result.from_outcome(envelope.id, envelope.owner, outcome), REPLIES)]
            )


def _build_lock_name(stage: str, key: bytes | str, part: int | str = "") -> str:
    return f"{stage}:{key!r}:{part}"


async def _run_background_stage(
    stage: BackgroundStageDefinition[Any],
    event: Envelope,
    record: Record,
    crash_count: int,
    services: Services,
    bus: Bus,
) -> None:
    # A result may be published twice. Any other event repeats only as a redelivery of the same record.
    identity = f"{event.request.received_at}:{event.key}" if isinstance(event, Event) else record.record_id
    store, done_key = services.store, f"done:{stage.name}:{identity}"
    if (record.may_be_redelivered or isinstance(event, Event)) and await store.get(done_key) is not None:
        return
    outcome = (
        POISON_MESSAGE_ERROR if crash_count == MAX_CRASH_COUNT else await _run_with_retries(stage, event, services)
    )
    if isinstance(outcome, ErrorInfo):
        await publish_dead_letter(bus, record, stage.name, outcome, event)
        return
    await asyncio.gather(*(publish_or_dead_letter(bus, Record.from_event(item), stage.name, item) for item in outcome))
    await retry_until_available(lambda: store.set(done_key, b"", INTERACTIVE_TTL_S))


async def _run_with_retries(
    stage: BackgroundStageDefinition[Any], event: Envelope, services: Services
) -> list[Envelope] | ErrorInfo:
    """An outage is raised, and the dispatcher redelivers the record. Other errors get MAX_ATTEMPTS attempts."""
    for attempt in range(1, MAX_ATTEMPTS + 1):
        try:
            return await stage.handler(event, services)
        except Exception as error:  # noqa: BLE001 - converted, then retried or dead-lettered
            problem = convert_exception(error, stage.name, event.id)
        if attempt < MAX_ATTEMPTS:
            await RETRY_POLICY.back_off(attempt)
    return problem
