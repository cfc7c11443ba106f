"""Read Kafka's stored records without a consumer group."""

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from time import time
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import GroupCoordinatorNotAvailableError

from bus.kafka.admin import KafkaCluster, stop_client
from bus.protocols import GROUP_PREFIX, ConsumerGroupLag, PartitionRange, Record
from bus.topics import COPY_HEADER, ROLL_HEADER

POLL_TIMEOUT_MS = 100
FETCH_BYTES = 256 * 1024  # per partition; a larger batch is still returned whole


def to_record(raw: Any) -> Record:
    headers = {name: (value or b"").decode(errors="replace") for name, value in raw.headers}
    timestamp = raw.timestamp / 1000
    if COPY_HEADER in headers:  # a topic with LogAppendTime has replaced the original's timestamp
        timestamp = _parse_time(headers[COPY_HEADER].rpartition(":")[2], timestamp)
    return Record(raw.topic, raw.value or b"", raw.key, headers, raw.partition, raw.offset, timestamp)


def _parse_time(text: str, default: float) -> float:
    return float(text) if re.fullmatch(r"[0-9]{1,12}\.[0-9]+", text) else default


class _RangeReader:
    def __init__(self, cluster: KafkaCluster, consumer: Any, layout: dict[str, list[Any]]) -> None:
        self._cluster = cluster
        self._consumer = consumer
        self._layout = layout

    async def get_spans(self, *topics: str, since: float = 0.0) -> dict[Any, range]:
        """The offset range of each partition, from the time `since`."""
        if not (partitions := [p for topic in topics for p in self._layout.get(topic, ())]):
            return {}
        async with self._cluster.enforce_timeout():
            ends = await self._consumer.end_offsets(partitions)
            if since > 0:
                matches = await self._consumer.offsets_for_times(dict.fromkeys(partitions, int(since * 1000)))
                starts = {partition: match.offset if match else ends[partition] for partition, match in matches.items()}
            else:
                starts = await self._consumer.beginning_offsets(partitions)
        return {partition: range(starts[partition], ends[partition]) for partition in partitions}

    async def read_records(self, spans: dict[Any, range], *, first_only: bool = False) -> AsyncGenerator[Record]:
        consumer = self._consumer
        if not (unread := {partition: span for partition, span in spans.items() if span}):
            return
        consumer.assign(list(unread))
        for partition, span in unread.items():
            consumer.seek(partition, span.start)
        while unread:
            async with self._cluster.enforce_timeout():
                batches = await self._fetch_batches(unread)
            for partition, batch in batches.items():
                for raw in batch[:1] if first_only else batch:
                    if raw.offset < spans[partition].stop:
                        yield to_record(raw)
                if first_only:
                    unread.pop(partition, None)

    async def read_first_records(self, spans: dict[Any, range]) -> list[Record]:
        return [record async for record in self.read_records(spans, first_only=True)]

    async def _fetch_batches(self, unread: dict[Any, range]) -> dict[Any, list[Any]]:
        """Removes from `unread` the partitions that reach their end. Transaction markers have offsets too."""
        batches: dict[Any, list[Any]] = {}
        while unread and not batches:
            batches = await self._consumer.getmany(*unread, timeout_ms=POLL_TIMEOUT_MS)
            for partition in [p for p, span in unread.items() if await self._consumer.position(p) >= span.stop]:
                self._consumer.pause(partition)
                del unread[partition]
        return batches


class KafkaLog:
    def __init__(self, cluster: KafkaCluster) -> None:
        self._cluster = cluster

    def read(self, topic: str, since: float = 0.0, start: int = 0) -> AsyncGenerator[Record]:
        return self._read_topic(topic, since, start, {})

    def read_from(self, topic: str, positions: Mapping[int, int]) -> AsyncGenerator[Record]:
        return self._read_topic(topic, 0.0, 0, positions)

    async def get(self, topic: str, partition: int, offset: int) -> Record | None:
        topic_partition = TopicPartition(topic, partition)
        async with self._open_reader() as reader:
            if offset not in (await reader.get_spans(topic)).get(topic_partition, ()):
                return None
            async with aclosing(reader.read_records({topic_partition: range(offset, offset + 1)})) as records:
                return await anext(records, None)

    async def get_ranges(self, topic: str, since: float = 0.0) -> list[PartitionRange]:
        async with self._open_reader() as reader:
            stored, selected = await reader.get_spans(topic), await reader.get_spans(topic, since=since)
            first_records = await reader.read_first_records({p: span for p, span in stored.items() if span.start})
        # Records before this time may be gone. A roll record preserves it when an erasure truncates the partition.
        oldest = {r.partition: _parse_time(r.headers.get(ROLL_HEADER, ""), r.timestamp) for r in first_records}
        return [
            PartitionRange(
                p.partition, len(selected[p]), span.stop, span.start, span.start and oldest.get(p.partition, time())
            )
            for p, span in stored.items()
        ]

    async def get_group_lag(self, groups: Mapping[str, str]) -> dict[str, ConsumerGroupLag]:
        commits = {}
        async with self._cluster.open_admin() as admin:
            with suppress(GroupCoordinatorNotAvailableError):  # no group has used this cluster yet
                commits = {group: await admin.list_consumer_group_offsets(GROUP_PREFIX + group) for group in groups}
        progress = {}
        async with self._open_reader() as reader:
            stored = await reader.get_spans(*set(groups.values()))
            for group, topic in groups.items():
                committed = {partition: commit.offset for partition, commit in commits.get(group, {}).items()}
                spans = {p: _clip_range(span, committed.get(p, 0)) for p, span in stored.items() if p.topic == topic}
                lag = sum(map(len, spans.values()))
                oldest = min((record.timestamp for record in await reader.read_first_records(spans)), default=None)
                progress[group] = ConsumerGroupLag(lag, sum(s.stop for s in spans.values()) - lag, oldest)
        return progress

    async def _read_topic(
        self, topic: str, since: float, start: int, positions: Mapping[int, int]
    ) -> AsyncGenerator[Record]:
        async with self._open_reader() as reader:
            spans = await reader.get_spans(topic, since=since)
            requested = {p: _clip_range(span, positions.get(p.partition, start)) for p, span in spans.items()}
            async with aclosing(reader.read_records(requested)) as records:
                async for record in records:
                    if record.timestamp >= since:  # producers' clocks differ, so times are not in order
                        yield record

    @asynccontextmanager
    async def _open_reader(self) -> AsyncIterator[_RangeReader]:
        # A metadata request for one topic could auto-create it, so describe all topics.
        async with self._cluster.open_admin() as admin:
            layout = {
                info["topic"]: [TopicPartition(info["topic"], entry["partition"]) for entry in info["partitions"]]
                for info in await admin.describe_topics()
            }
        consumer = AIOKafkaConsumer(
            **self._cluster.options,
            isolation_level="read_committed",
            auto_offset_reset="earliest",
            max_partition_fetch_bytes=FETCH_BYTES,
            fetch_max_wait_ms=1,  # these reads never wait for new records
        )
        try:
            async with self._cluster.enforce_timeout():
                await consumer.start()
            await asyncio.sleep(0)  # stop() raises CancelledError unless the consumer's tasks have started
            yield _RangeReader(self._cluster, consumer, layout)
        finally:
            await stop_client(consumer)


def _clip_range(span: range, offset: int) -> range:
    return range(max(span.start, offset), span.stop)
