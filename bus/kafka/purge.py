"""Remove erased records from Kafka's topics. Each pass derives its work from the log, so any process can resume.

Topics with outside consumers get tombstones, and are compacted until the erased records are gone. The others cannot
be compacted, since they take records with no key or a shared key. Their other records are copied to the end of the
partition, and the partition is truncated at a segment boundary.
"""

import asyncio
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

from aiokafka import AIOKafkaProducer, TopicPartition, errors
from aiokafka.admin import RecordsToDelete
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from bus.events.requests import IN_FLIGHT
from bus.kafka.admin import TOPIC_CONFIG_SOURCE, KafkaCluster, stop_client
from bus.kafka.log_reader import KafkaLog
from bus.protocols import GROUP_PREFIX, PurgeStatus, Record, Redactor
from bus.topics import COMPACTABLE, COPY_HEADER, ERASURES, QUEUED_JOBS, REPLIES, REQUESTS, ROLL_HEADER, Topic
from moebus.core.tasks import gather_or_cancel

# These temporary values are unusual, so that a pass can recognise those that a killed process left on a topic.
COMPACTION_SETTINGS = {"cleanup.policy": "compact,delete", "max.compaction.lag.ms": "4999"}
ROLL_SETTINGS = {"segment.ms": "499"}
ROLL_DELAY_S = 1.0  # longer than segment.ms, with time for the setting to reach the brokers
REPLICA_COMPACTION_S = 300.0  # followers compact on their own schedule, and no client can observe it
SEND_BATCH_SIZE = 500
DENIAL_ERRORS = (
    errors.TopicAuthorizationFailedError,
    errors.GroupAuthorizationFailedError,
    errors.PolicyViolationError,
)


class PurgeDeniedError(Exception):
    """The broker denied an operation. The message names it."""


@contextmanager
def _convert_denial(operation: str) -> Iterator[None]:
    try:
        yield
    except DENIAL_ERRORS as error:
        raise PurgeDeniedError(f"{operation} ({type(error).__name__})") from error


@dataclass(slots=True)
class _KeyScan:
    """What compaction would do to a topic. A position is a partition and an offset."""

    erased_partitions: set[int] = field(default_factory=set)
    tombstone_keys: set[tuple[int, bytes]] = field(default_factory=set)  # whose latest record is erased
    compactable_positions: set[tuple[int, int]] = field(default_factory=set)  # not erased, but would be removed
    copy_ids: set[str] = field(default_factory=set)
    last_tombstone_at: float = 0.0


class KafkaPurge:
    """One pass over every topic. `groups` maps each consumer group to its topic."""

    def __init__(self, cluster: KafkaCluster, topics: Mapping[str, Topic], redact: Redactor, groups: Mapping[str, str]):
        self._cluster = cluster
        self._log = KafkaLog(cluster)
        self._topics = topics
        self._redact = redact
        self._groups = groups
        self._status = PurgeStatus()
        max_bytes = max(topic.max_message_bytes for topic in topics.values())
        options = {"acks": "all", "compression_type": "lz4", "max_request_size": max_bytes}
        self._producer = AIOKafkaProducer(**cluster.options, **options)

    async def run(self) -> PurgeStatus:
        try:
            async with self._cluster.enforce_timeout():
                await self._producer.start()
            await gather_or_cancel(*(self._purge_topic(name) for name in self._topics if name != ERASURES))
        finally:
            await stop_client(self._producer)
        return self._status

    async def _purge_topic(self, topic: str) -> None:
        try:
            if await (self._compact_topic(topic) if topic in COMPACTABLE else self._truncate_topic(topic)):
                self._status.pending.append(topic)
        except PurgeDeniedError as error:
            self._status.errors.append(f"Kafka refused {error}")

    async def _compact_topic(self, topic: str) -> bool:
        """Return True while the topic needs another pass."""
        scan = await self._scan_keys(topic)
        if not scan.erased_partitions:
            if self._topics[topic].replication > 1 and time.time() < scan.last_tombstone_at + REPLICA_COMPACTION_S:
                return True
            await self._remove_settings(topic, COMPACTION_SETTINGS)
            return False
        if scan.tombstone_keys:
            await self._send_records([Record(topic, b"", key, {}, index) for index, key in scan.tombstone_keys])
            scan = await self._scan_keys(topic)  # a later job may have reused one of those keys meanwhile
        if scan.compactable_positions:
            await self._rekey_records(topic, scan)
        overrides, effective = await self._get_settings(topic)
        if "compact" not in effective.get("cleanup.policy", ""):
            await self._set_overrides(topic, overrides | COMPACTION_SETTINGS)
        # The active segment is never compacted, and an idle partition rolls only when a record is appended.
        await self._send_records([_create_roll_record(topic, index) for index in scan.erased_partitions])
        return True

    async def _scan_keys(self, topic: str) -> _KeyScan:
        scan = _KeyScan()
        retained: dict[tuple[int, bytes], tuple[int, bytes]] = {}  # by key: the offset and the hash of the value
        async with aclosing(self._log.read(topic)) as records:
            async for record in records:
                key = record.partition, record.key or b""
                value_hash = sha256(record.value).digest()
                if (previous := retained.pop(key, None)) and previous[1] != value_hash:  # or else a redelivery
                    scan.compactable_positions.add((record.partition, previous[0]))
                scan.tombstone_keys.discard(key)
                if not record.value:
                    scan.last_tombstone_at = max(scan.last_tombstone_at, record.timestamp)
                elif self._redact(record) is None:
                    scan.erased_partitions.add(record.partition)
                    if record.key is not None:
                        scan.tombstone_keys.add(key)
                elif record.key is None:
                    scan.compactable_positions.add((record.partition, record.offset))
                else:
                    retained[key] = record.offset, value_hash
                    if COPY_HEADER in record.headers:
                        scan.copy_ids.add(record.headers[COPY_HEADER])
        return scan

    async def _rekey_records(self, topic: str, scan: _KeyScan) -> None:
        """Copy the records that compaction would remove, such as an earlier job with a reused id, to unique keys."""
        async with aclosing(self._log.read(topic)) as records:
            async for record in records:
                if (record.partition, record.offset) in scan.compactable_positions:
                    copy_id = record.headers.setdefault(COPY_HEADER, record.record_id)
                    if copy_id not in scan.copy_ids:
                        record.key = b"%b#%b" % (record.key or b"", copy_id.encode())
                        await self._send_records([record])

    async def _truncate_topic(self, topic: str) -> bool:
        """Return True while the topic needs another pass."""
        boundaries: dict[int, int | None] = {}  # by partition: the first roll record after the last erased record
        async with aclosing(self._log.read(topic)) as records:
            async for record in records:
                if self._redact(record) is not record:
                    boundaries[record.partition] = None
                elif ROLL_HEADER in record.headers and boundaries.get(record.partition, 0) is None:
                    boundaries[record.partition] = record.offset
        await self._remove_settings(topic, ROLL_SETTINGS)
        if unrolled := [index for index, offset in boundaries.items() if offset is None]:
            await self._delete_records(topic, dict.fromkeys(unrolled, 0))  # deletes nothing, but checks the ACL
            await self._roll_segments(topic, unrolled)
        committed = await self._get_committed_offsets(topic) if boundaries else []
        consumed = {
            index: offset
            for index, offset in boundaries.items()
            if offset is not None and all(offsets.get(index, 0) >= offset for offsets in committed)
        }
        if consumed:
            # A consumed reply, queued job or inter-stage event is never read again.
            if topic == REQUESTS or topic not in (*IN_FLIGHT, QUEUED_JOBS, REPLIES):
                await self._copy_retained_records(topic, consumed)
            await self._delete_records(topic, consumed)
        return bool(boundaries)

    async def _roll_segments(self, topic: str, partitions: Collection[int]) -> None:
        """Start new segments. A broker deletes a segment's file only when all of it lies below the log start."""
        removed_before = {span.partition: span.removed_before for span in await self._log.get_ranges(topic)}
        overrides, _ = await self._get_settings(topic)
        await self._set_overrides(topic, overrides | ROLL_SETTINGS)
        try:
            await asyncio.sleep(ROLL_DELAY_S)
            await self._send_records([_create_roll_record(topic, p, removed_before[p]) for p in partitions])
        finally:
            await self._set_overrides(topic, overrides)

    async def _copy_retained_records(self, topic: str, boundaries: Mapping[int, int]) -> None:
        """Append the records below `boundaries`, unless erased, expired, or copied by an interrupted pass."""
        expired_before = time.time() - int((await self._get_settings(topic))[1]["retention.ms"]) / 1000
        if expired_before > time.time():  # retention.ms is -1
            expired_before = 0.0
        async with aclosing(self._log.read_from(topic, boundaries)) as records:
            copy_ids = {record.headers.get(COPY_HEADER) async for record in records if record.partition in boundaries}
        batch: list[Record] = []
        async with aclosing(self._log.read(topic, expired_before)) as records:
            async for record in records:
                if record.offset >= boundaries.get(record.partition, 0) or ROLL_HEADER in record.headers:
                    continue
                if (copy := self._redact(record)) and copy.headers.setdefault(
                    COPY_HEADER, copy.record_id
                ) not in copy_ids:
                    copy_ids.add(copy.headers[COPY_HEADER])
                    batch.append(copy)
                if len(batch) == SEND_BATCH_SIZE or sum(len(queued.value) for queued in batch) > 2**24:
                    await self._send_records(batch)
                    batch = []
        await self._send_records(batch)

    async def _send_records(self, records: list[Record]) -> None:
        """Write each record to its partition. An empty value is sent as null, and timestamp 0 as the current time."""
        for start in range(0, len(records), SEND_BATCH_SIZE):
            async with self._cluster.enforce_timeout():
                with _convert_denial(f"Write on the topic {records[0].topic}"):
                    await asyncio.gather(
                        *[await self._enqueue_record(r) for r in records[start : start + SEND_BATCH_SIZE]]
                    )

    async def _enqueue_record(self, record: Record) -> Any:
        headers = [(name, value.encode()) for name, value in record.headers.items()]
        value = record.value or (b"" if record.key is None else None)  # aiokafka needs a key or a value
        timestamp_ms = round(record.timestamp * 1000) or None
        return await self._producer.send(record.topic, value, record.key, record.partition, timestamp_ms, headers)

    async def _delete_records(self, topic: str, offsets: Mapping[int, int]) -> None:
        request = {TopicPartition(topic, index): RecordsToDelete(offset) for index, offset in offsets.items()}
        async with self._cluster.open_admin() as admin:
            with _convert_denial(f"Delete on the topic {topic}"):
                await admin.delete_records(request)

    async def _get_committed_offsets(self, topic: str) -> list[dict[int, int]]:
        """For each of the topic's consumer groups, its offsets by partition."""
        groups = [GROUP_PREFIX + group for group, consumed in self._groups.items() if consumed == topic]
        async with self._cluster.open_admin() as admin:
            try:
                with _convert_denial(f"Describe on the groups {', '.join(groups)}"):
                    commits = [await admin.list_consumer_group_offsets(group) for group in groups]
            except errors.GroupCoordinatorNotAvailableError:  # no group has used this cluster yet
                return [{} for _ in groups]
        return [
            {p.partition: commit.offset for p, commit in offsets.items() if p.topic == topic} for offsets in commits
        ]

    async def _get_settings(self, topic: str) -> tuple[dict[str, str], dict[str, str]]:
        """Return the settings that are set on the topic itself, and all that are in effect."""
        async with self._cluster.open_admin() as admin:
            (response,) = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, topic)])
        code, *_, entries = response.resources[0]
        if code:
            raise PurgeDeniedError(f"DescribeConfigs on the topic {topic} ({errors.for_code(code).__name__})")
        overrides = {entry[0]: entry[1] for entry in entries if entry[3] == TOPIC_CONFIG_SOURCE}
        return overrides, {entry[0]: entry[1] for entry in entries}

    async def _set_overrides(self, topic: str, overrides: dict[str, str]) -> None:
        async with self._cluster.open_admin() as admin:
            (response,) = await admin.alter_configs([ConfigResource(ConfigResourceType.TOPIC, topic, overrides)])
        code, message, *_ = response.resources[0]
        if code:
            raise PurgeDeniedError(f"AlterConfigs on the topic {topic} ({message or errors.for_code(code).__name__})")

    async def _remove_settings(self, topic: str, temporary: Mapping[str, str]) -> None:
        overrides, _ = await self._get_settings(topic)
        if temporary.items() <= overrides.items():
            await self._set_overrides(topic, {name: overrides[name] for name in overrides.keys() - temporary.keys()})


def _create_roll_record(topic: str, partition: int, removed_before: float | None = None) -> Record:
    """After a truncation it is the partition's first record, so its header preserves `removed_before`."""
    header = "" if removed_before is None else f"{removed_before:.3f}"
    return Record(topic, b"", ROLL_HEADER.encode(), {ROLL_HEADER: header}, partition)
