"""The bus on Apache Kafka, through FastStream."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import count
from typing import Any

import structlog
from aiokafka import ConsumerRebalanceListener, TopicPartition, errors
from faststream import AckPolicy
from faststream.kafka import KafkaBroker
from faststream.security import BaseSecurity, SASLPlaintext, SASLScram256, SASLScram512

from bus.dispatcher import BATCH_DELAY_S, RETRY_POLICY, RecordDispatcher
from bus.job_queue import JOBS_GROUP, deliver_skipped_jobs
from bus.kafka.admin import SHORT_TIMEOUT_S, KafkaCluster, stop_client
from bus.kafka.library_adapter import PollErrorLogger, has_poll_loop_ended
from bus.kafka.log_reader import KafkaLog, to_record
from bus.kafka.purge import KafkaPurge
from bus.protocols import (
    DRAIN_TIMEOUT_S,
    GROUP_PREFIX,
    BusUnavailableError,
    PurgeStatus,
    Record,
    RecordRejectedError,
    Redactor,
    Subscription,
)
from bus.topics import PIPELINE_LOG, REPLIES, REQUESTS, Topic
from moebus.config.tuning import Tuning
from moebus.core.errors import SetupError
from moebus.core.retry_log import RetryLog
from moebus.core.tasks import run_in_background, run_periodically, sleep_until_tick

log = structlog.get_logger()
_retry_log = RetryLog("cannot check request.received for skipped jobs")

CONSUMER_OPTIONS: dict[str, Any] = {
    "ack_policy": AckPolicy.MANUAL,  # FastStream's own ack commits every record fetched so far
    "isolation_level": "read_committed",  # a job in an aborted transaction must not run
    "max_poll_interval_ms": 2**31 - 1,  # a full dispatcher blocks the poll; handlers have their own deadlines
    "session_timeout_ms": 6000,  # how long a killed worker keeps its partitions; the brokers' minimum
    "heartbeat_interval_ms": 500,  # how soon a worker detects a rebalance, which pauses its stage
    "no_reply": True,
}
SASL = {"PLAIN": SASLPlaintext, "SCRAM-SHA-256": SASLScram256, "SCRAM-SHA-512": SASLScram512}
PERMANENT_ERRORS = (
    errors.MessageSizeTooLargeError,
    errors.RecordListTooLargeError,
    errors.InvalidTopicError,
    errors.TopicAuthorizationFailedError,
)
# After an empty poll FastStream sleeps for batch_timeout_ms, so no poll may ever time out.
BATCH_OPTIONS: dict[str, Any] = {"batch": True, "max_records": 500, "batch_timeout_ms": 10**12}
FULL_BATCH_BYTES = 256 * 1024  # a batch of this size means a backlog, so the next is read with no delay
COMMIT_METADATA = "jobs-forwarded"  # a commit without it is from a release in which `classify` skipped jobs
LEAVE_DELAY_S = 0.5
REJOIN_TIMEOUT_S = 15.0
POLL_ERROR_TTL_S = 16.0  # FastStream polls again 5 to 15 s after an error


async def _decode_records(message: Any) -> list[Record]:
    raw = message.raw_message
    return [to_record(item) for item in raw] if isinstance(raw, tuple) else [to_record(raw)]


class _GroupMember(ConsumerRebalanceListener):  # type: ignore[misc]
    """One subscription's membership of its consumer group."""

    def __init__(self, subscription: Subscription, cluster: KafkaCluster) -> None:
        self.subscription = subscription
        self.dispatcher = RecordDispatcher(subscription)
        self.subscriber: Any = None
        self.unassigned_since: float | None = time.monotonic()
        self.stalls: dict[int, tuple[int, float]] = {}  # by partition with unread records: offset and stall time
        self._cluster = cluster
        self._commit_task: asyncio.Task[None] | None = None
        self._upgrade_task: asyncio.Task[None] | None = None
        self._is_backpressured = False

    async def dispatch_records(self, records: Any) -> None:
        self._is_backpressured = True
        await self.dispatcher.dispatch_records(*records)
        self._is_backpressured = False
        is_full = len(records) == BATCH_OPTIONS["max_records"] or sum(len(r.value) for r in records) > FULL_BATCH_BYTES
        if self.dispatcher.is_batching and not is_full:
            await sleep_until_tick(BATCH_DELAY_S)

    async def on_partitions_revoked(self, revoked: Any) -> None:
        # Every rebalance revokes all partitions, and most are reassigned here, so the handlers continue.
        await self.commit_offsets()
        self.unassigned_since = self.unassigned_since or time.monotonic()
        for task in filter(None, (self._commit_task, self._upgrade_task)):
            task.cancel()  # a commit with the old generation id would evict this member

    async def on_partitions_assigned(self, assigned: Any) -> None:
        self.dispatcher.retain_partitions(partitions := {partition.partition for partition in assigned})
        self.unassigned_since = None
        if self.subscription.topic == REQUESTS:
            self._upgrade_task = asyncio.create_task(self._deliver_skipped_jobs(partitions))

    async def _deliver_skipped_jobs(self, partitions: set[int]) -> None:
        """Runs at every assignment, since in a rolling upgrade a partition can go back to an earlier release."""
        for attempt in count(1):
            try:
                commits = await self._cluster.fetch_commits(self.subscription.group, REQUESTS)
                ends = {p: c.offset for p, c in commits.items() if p in partitions and c.metadata != COMMIT_METADATA}
                starts = await self._cluster.fetch_commits(JOBS_GROUP, REQUESTS) if ends else {}
                ranges = {p: range(starts[p].offset if p in starts else 0, end) for p, end in ends.items()}
                await deliver_skipped_jobs(KafkaLog(self._cluster), self.subscription.handler, ranges)
                self._upgrade_task = None
                return
            except Exception as error:  # noqa: BLE001 - logged, and retried with backoff
                _retry_log.log_failure(error, attempt_count=attempt)
                await RETRY_POLICY.back_off(attempt)

    async def commit_offsets(self) -> None:
        """A slow commit continues in the background, because aiokafka logs a cancelled one as a crash."""
        if self._commit_task and (await asyncio.wait([self._commit_task], timeout=SHORT_TIMEOUT_S))[1]:
            return
        if self.unassigned_since is None and not self._upgrade_task:
            self._commit_task = asyncio.create_task(self._send_commit())
            await asyncio.wait([self._commit_task], timeout=SHORT_TIMEOUT_S)

    async def _send_commit(self) -> None:
        if offsets := self.dispatcher.get_commit_offsets():
            topic = self.subscription.topic
            commits = {TopicPartition(topic, index): (offset, COMMIT_METADATA) for index, offset in offsets.items()}
            with suppress(errors.KafkaError):  # the next commit covers it
                await self.subscriber.consumer.commit(commits)
                self.dispatcher.mark_committed(offsets)

    async def check_positions(self) -> None:
        if self.unassigned_since is not None:
            return
        consumer, now, stalls = self.subscriber.consumer, time.monotonic(), {}
        for partition in consumer.assignment():
            if consumer.highwater(partition) is not None:
                index, position = partition.partition, await consumer.position(partition)
                # Transaction markers and aborted records have offsets but are never delivered, and would count as lag.
                self.dispatcher.advance_offset(index, position)
                if position < consumer.last_stable_offset(partition) and not self._is_backpressured:
                    last_position, since = self.stalls.get(index, (position, now))
                    stalls[index] = position, since if last_position == position else now
        self.stalls = stalls

    def check_readiness(self, now: float, stall_timeout_s: float) -> Iterator[str]:
        name = f"The consumer of {self.subscription.group}"
        if self.unassigned_since and now - self.unassigned_since > REJOIN_TIMEOUT_S:
            yield f"{name} cannot join its group"
        for index, (offset, since) in self.stalls.items():
            if now - since > stall_timeout_s:
                yield f"{name} cannot read offset {offset} of {self.subscription.topic}, partition {index}"

    async def leave_group(self) -> None:
        """Leave the group first, so that no new request waits while this worker drains."""
        await self.dispatcher.stop_dispatching(LEAVE_DELAY_S)
        await self.on_partitions_revoked(())
        await stop_client(self.subscriber)
        await self.dispatcher.drain(DRAIN_TIMEOUT_S)


class KafkaBus:
    def __init__(
        self, cluster: KafkaCluster, topics: dict[str, Topic], tuning: Tuning, *, apply_settings: bool = False
    ) -> None:
        self._tuning = tuning
        self._cluster = cluster
        self._topics = topics
        self._apply_settings = apply_settings
        self._known_topics = set(topics)
        self._creation_lock = asyncio.Lock()
        self._members: list[_GroupMember] = []
        self._listeners: list[Any] = []
        self._poll_errors = PollErrorLogger()
        self._broker = KafkaBroker(
            cluster.servers,
            security=_build_security(cluster),
            client_id="moebus",
            acks="all",
            compression_type="lz4",
            max_request_size=max(topic.max_message_bytes for topic in topics.values()),
            allow_auto_create_topics=False,
            decoder=_decode_records,
            apply_types=False,
            logger=self._poll_errors,
            log_level=logging.DEBUG,
            graceful_timeout=None,
        )

    def subscribe(self, subscription: Subscription) -> None:
        member, group = _GroupMember(subscription, self._cluster), GROUP_PREFIX + subscription.group
        options = CONSUMER_OPTIONS | (
            BATCH_OPTIONS if subscription.reads_batches or subscription.allows_batch_delay else {}
        )
        member.subscriber = self._broker.subscriber(
            subscription.topic, group_id=group, listener=member, auto_offset_reset="earliest", **options
        )
        member.subscriber(member.dispatch_records)
        self._members.append(member)

    def listen(self, topic: str, listener: Callable[[Record], None]) -> None:
        async def notify_listener(records: Any) -> None:
            listener(*records)

        subscriber = self._broker.subscriber(topic, auto_offset_reset="latest", **CONSUMER_OPTIONS)
        subscriber(notify_listener)
        self._listeners.append(subscriber)

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        await self._prepare_topics()
        try:
            await self._broker.start()
            for subscriber in self._listeners:
                # "latest" is resolved lazily, and a record published before that would be missed.
                await asyncio.gather(*map(subscriber.consumer.position, subscriber.consumer.assignment()))
            async with run_in_background(run_periodically(self._tuning.offset_commit_interval_s, self._commit_offsets)):
                yield
        finally:
            await self.drain()
            await stop_client(self._broker)

    async def drain(self) -> None:
        members, self._members = self._members, []
        await asyncio.gather(*(member.leave_group() for member in members))

    async def publish(self, records: Sequence[Record]) -> None:
        try:
            for record in records:
                if record.topic not in self._known_topics:
                    await self._create_reply_topic(record.topic)
            confirmations = [
                await self._broker.publish(r.value, r.topic, key=r.key, headers=r.headers, no_confirm=True)
                for r in records
            ]
            await asyncio.gather(*confirmations)
        except PERMANENT_ERRORS as error:
            raise RecordRejectedError(f"Kafka: {error}") from error
        except errors.KafkaError as error:
            self._known_topics.intersection_update(self._topics)  # a producer's own topic may have been deleted
            raise BusUnavailableError(f"Kafka: {error}") from error

    async def check_readiness(self) -> list[str]:
        now, stall_timeout_s = time.monotonic(), self._tuning.consumer_stall_timeout_s
        consumers = {f"The consumer of {member.subscription.group}": member.subscriber for member in self._members}
        consumers |= {f"The listener to {sub.topics[0].name}": sub for sub in self._listeners}
        problems = [f"{name} has stopped" for name, sub in consumers.items() if has_poll_loop_ended(sub)]
        for member in self._members:
            problems += member.check_readiness(now, stall_timeout_s)
        if now - self._poll_errors.last_error_at < POLL_ERROR_TTL_S:
            problems.append(f"A consumer cannot read its topic: {self._poll_errors.last_error}")
        try:
            async with asyncio.timeout(SHORT_TIMEOUT_S), self._cluster.open_admin() as admin:
                existing = await admin.list_topics()
        except BusUnavailableError, TimeoutError:
            return [*problems, "Kafka cannot be reached"]
        return problems + [f"The topic {name} is missing" for name in self._topics if name not in existing]

    async def get_topic_drift(self) -> list[str]:
        return await self._cluster.reconcile_topics(self._topics, apply=False)

    async def purge(self, redact: Redactor, groups: Mapping[str, str]) -> PurgeStatus:
        return await KafkaPurge(self._cluster, self._topics, redact, groups).run()

    async def _prepare_topics(self) -> None:
        try:
            await self._cluster.check_access()
            await self._cluster.create_topics(self._topics)
            for difference in await self._cluster.reconcile_topics(self._topics, apply=self._apply_settings):
                log.warning("a topic differs from topics.yaml", difference=difference)
        except BusUnavailableError as error:
            raise SetupError(f"{error} Start it, or correct `kafka`, `kafka_tls` or `kafka_sasl`.") from None
        except RecordRejectedError as error:
            raise SetupError(str(error)) from None

    async def _create_reply_topic(self, name: str) -> None:
        async with self._creation_lock:
            if name not in self._known_topics:
                hours = self._topics[PIPELINE_LOG].retention_hours
                await self._cluster.create_topics(
                    {name: self._topics[REPLIES].model_copy(update={"retention_hours": hours})}
                )
                self._known_topics.add(name)

    async def _commit_offsets(self) -> None:
        for member in self._members:
            await member.check_positions()
        await asyncio.gather(*(member.commit_offsets() for member in self._members))


def _build_security(cluster: KafkaCluster) -> BaseSecurity | None:
    if cluster.sasl:
        return SASL[cluster.sasl.mechanism](cluster.sasl.username, cluster.password, cluster.tls)
    return BaseSecurity(cluster.tls) if cluster.tls else None
