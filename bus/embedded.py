"""The bus of a single process, over a log in SQLite."""

import asyncio
import threading
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from bus.dispatcher import BATCH_DELAY_S, RecordDispatcher
from bus.job_queue import JOBS_GROUP, deliver_skipped_jobs
from bus.protocols import (
    DRAIN_TIMEOUT_S,
    ConsumerGroupLag,
    PartitionRange,
    PurgeStatus,
    Record,
    RecordRejectedError,
    Redactor,
    Subscription,
)
from bus.topics import REPLIES, REQUESTS, Topic
from moebus.config.tuning import Tuning
from moebus.core.scrubbing import scrub_table
from moebus.core.sqlite import open_database, transaction
from moebus.core.tasks import run_in_background, run_periodically, sleep_until_tick

# The topics share one sequence of positions, and each has the one partition 0.
MIGRATIONS = [
    """
    CREATE TABLE records (
        position INTEGER PRIMARY KEY AUTOINCREMENT,
        topic TEXT NOT NULL, timestamp REAL NOT NULL, key BLOB, headers BLOB NOT NULL, value BLOB NOT NULL
    );
    CREATE INDEX records_by_topic ON records (topic, position, timestamp);
    CREATE TABLE offsets (topic TEXT, consumer TEXT, position INTEGER NOT NULL, PRIMARY KEY (topic, consumer));
    CREATE TABLE removed (topic TEXT PRIMARY KEY, count INTEGER NOT NULL, below INTEGER NOT NULL, before REAL NOT NULL)
    """
]
INSERT = "INSERT INTO records VALUES (NULL, ?, ?, ?, ?, ?)"
COUNT_REMOVED = "INSERT INTO removed VALUES (?, 1, 0, 0) ON CONFLICT DO UPDATE SET count = count + 1"
SET_OFFSET = "INSERT OR REPLACE INTO offsets VALUES (?, ?, ?)"
JOBS_FORWARDED = "jobs-forwarded"  # a pseudo group, whose offset is 1 once `deliver_skipped_jobs` has run
PURGE_BATCH_BYTES = 1024 * 1024  # deleted in one transaction, during which publishing waits
PAGE_SIZE = 16  # small, since one record may be 32 MiB
EXPIRY_INTERVAL_S = 5.0
EXPIRY_BATCH_SIZE = 500  # per transaction, since it blocks publishing


class EmbeddedLog:
    """Any process may read the log while the server writes it."""

    def __init__(self, path: Path) -> None:
        self.database = open_database(path, MIGRATIONS)
        self._thread_lock = threading.Lock()

    def close(self) -> None:
        with self._thread_lock:  # the thread of a cancelled `get_group_lag` call may still be in a query
            self.database.close()

    def read_page(self, topic: str, start: int, since: float = 0.0, size: int = PAGE_SIZE) -> list[Record]:
        rows = self.database.execute(
            "SELECT position, timestamp, key, headers, value FROM records"
            " WHERE topic = ? AND position >= ? AND timestamp >= ? ORDER BY position LIMIT ?",
            (topic, start, since, size),
        )
        return [
            Record(topic, value, key, orjson.loads(headers), 0, offset, ts) for offset, ts, key, headers, value in rows
        ]

    def get_end_offset(self, topic: str) -> int:
        (end,) = self._fetch_row("SELECT max(position) + 1 FROM records WHERE topic = ?", topic)
        return int(end or self._get_removal_stats(topic)[1])

    def find_expired_offsets(self, topic: str, before: float) -> list[int]:
        query = "SELECT position, timestamp FROM records WHERE topic = ? ORDER BY position LIMIT ?"
        return [offset for offset, ts in self.database.execute(query, (topic, EXPIRY_BATCH_SIZE)) if ts < before]

    def get_committed_offset(self, topic: str, group: str) -> int:
        (offset,) = self._fetch_row("SELECT max(position) FROM offsets WHERE topic = ? AND consumer = ?", topic, group)
        return int(offset or 0)

    async def read(self, topic: str, since: float = 0.0, start: int = 0) -> AsyncGenerator[Record]:
        end = self.get_end_offset(topic)
        while records := [record for record in self.read_page(topic, start, since) if record.offset < end]:
            for record in records:
                yield record
            start = records[-1].offset + 1
            await asyncio.sleep(0)

    def read_from(self, topic: str, positions: Mapping[int, int]) -> AsyncGenerator[Record]:
        return self.read(topic, start=positions.get(0, 0))

    async def get(self, topic: str, partition: int, offset: int) -> Record | None:
        records = self.read_page(topic, offset, size=1)
        return records[0] if records and (partition, offset) == (0, records[0].offset) else None

    async def get_ranges(self, topic: str, since: float = 0.0) -> list[PartitionRange]:
        (count,) = self._fetch_row("SELECT count(*) FROM records WHERE topic = ? AND timestamp >= ?", topic, since)
        _, below, before = self._get_removal_stats(topic)
        return [PartitionRange(0, count, end, below, before)] if (end := self.get_end_offset(topic)) else []

    async def get_group_lag(self, groups: Mapping[str, str]) -> dict[str, ConsumerGroupLag]:
        return {group: await asyncio.to_thread(self._query_group_lag, topic, group) for group, topic in groups.items()}

    def _query_group_lag(self, topic: str, group: str) -> ConsumerGroupLag:
        with self._thread_lock:
            query = "SELECT count(*), min(timestamp) FROM records WHERE topic = ? AND position >= ?"
            lag, oldest = self._fetch_row(query, topic, self.get_committed_offset(topic, group))
            (stored_count,) = self._fetch_row("SELECT count(*) FROM records WHERE topic = ?", topic)
            return ConsumerGroupLag(lag, self._get_removal_stats(topic)[0] + stored_count - lag, oldest)

    def _get_removal_stats(self, topic: str) -> Any:
        return self._fetch_row("SELECT count, below, before FROM removed WHERE topic = ?", topic) or (0, 0, 0.0)

    def _fetch_row(self, query: str, *values: object) -> Any:
        return self.database.execute(query, values).fetchone()


@dataclass
class _Consumer:
    """A consumer without lag gets the published records from `buffer`, with no query or decoding."""

    dispatcher: RecordDispatcher
    max_buffer_bytes: int  # of `buffer`, exceeded by at most one record
    updated: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task[None] | None = None
    buffer: list[Record] | None = None  # None while the consumer lags and reads the log
    buffer_bytes: int = 0

    def add_record(self, record: Record) -> None:
        if self.buffer is None or self.buffer_bytes > self.max_buffer_bytes:
            self.buffer = None
        else:
            self.buffer.append(record)
            self.buffer_bytes += len(record.value)
        self.updated.set()


class EmbeddedBus:
    def __init__(self, path: Path, topics: dict[str, Topic], tuning: Tuning) -> None:
        self._tuning = tuning
        self._path = path
        self._log = EmbeddedLog(path)
        self._database = open_database(path, MIGRATIONS)  # for writes, under `_write_lock`
        self._write_lock = asyncio.Lock()
        # A dedicated thread, or every request would wait while slow work fills the default executor.
        self._thread = ThreadPoolExecutor(1, "log-writer")
        self._topics = topics
        self._consumers: list[_Consumer] = []
        self._listeners: defaultdict[str, list[Callable[[Record], None]]] = defaultdict(list)

    def subscribe(self, subscription: Subscription) -> None:
        consumer = _Consumer(RecordDispatcher(subscription), self._tuning.embedded_consumer_buffer_bytes)
        self._consumers.append(consumer)
        self.listen(subscription.topic, consumer.add_record)

    def listen(self, topic: str, listener: Callable[[Record], None]) -> None:
        self._listeners[topic].append(listener)

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._close)
            await stack.enter_async_context(
                run_in_background(run_periodically(self._tuning.offset_commit_interval_s, self._commit_offsets))
            )
            await stack.enter_async_context(run_in_background(run_periodically(EXPIRY_INTERVAL_S, self.expire_records)))
            for consumer in self._consumers:
                consumer.task = asyncio.create_task(
                    self._consume_topic(consumer, self._log.get_end_offset(consumer.dispatcher.subscription.topic))
                )
            stack.push_async_callback(self.drain)
            yield

    async def publish(self, records: Sequence[Record]) -> None:
        for record in records:
            if record.topic not in self._topics or len(record.value) > self._topics[record.topic].max_message_bytes:
                raise RecordRejectedError(f"{record.topic} rejects a record of {len(record.value)} bytes")
        # A reply's client is in this process, so replies are not persisted.
        self._notify_listeners([record for record in records if record.topic == REPLIES])
        durable = [record for record in records if record.topic != REPLIES]
        if sum([len(record.value) for record in durable]) > self._tuning.embedded_inline_write_bytes:
            await asyncio.shield(self._write_in_thread(partial(self._append_records, durable)))
        elif durable:
            async with self._write_lock:
                self._notify_listeners(self._append_records(durable))

    async def check_readiness(self) -> list[str]:
        stopped = [
            consumer.dispatcher.subscription.group
            for consumer in self._consumers
            if consumer.task and consumer.task.done()
        ]
        return [f"The consumer of {group} has stopped" for group in stopped]

    async def get_topic_drift(self) -> list[str]:
        return []

    async def purge(self, redact: Redactor, groups: Mapping[str, str]) -> PurgeStatus:
        for topic in self._topics:
            changes: list[tuple[Record, Record | None]] = []
            byte_count = 0
            async for record in self._log.read(topic):
                if (redacted := redact(record)) is not record:
                    changes.append((record, redacted))
                    byte_count += len(record.value)
                if byte_count > PURGE_BATCH_BYTES:
                    await asyncio.shield(self._write_in_thread(partial(self._apply_redactions, changes)))
                    changes, byte_count = [], 0
            await asyncio.shield(self._write_in_thread(partial(self._apply_redactions, changes)))
        await asyncio.to_thread(scrub_table, self._path, "records")
        return PurgeStatus()

    def _apply_redactions(self, changes: list[tuple[Record, Record | None]]) -> list[Record]:
        with transaction(self._database):
            for record, redacted in changes:
                if redacted:
                    update = "UPDATE records SET value = ? WHERE position = ?"
                    self._database.execute(update, (redacted.value, record.offset))
                elif self._database.execute("DELETE FROM records WHERE position = ?", (record.offset,)).rowcount:
                    self._database.execute(COUNT_REMOVED, (record.topic,))
        return []

    async def expire_records(self) -> None:
        for name, topic in self._topics.items():
            cutoff = time.time() - topic.retention_hours * 3600
            while offsets := self._log.find_expired_offsets(name, cutoff):
                await asyncio.shield(self._write_in_thread(partial(self._delete_records, name, offsets, cutoff)))

    def _delete_records(self, topic: str, positions: list[int], before: float) -> list[Record]:
        with transaction(self._database):
            self._database.executemany("DELETE FROM records WHERE position = ?", zip(positions))
            self._database.execute(
                "INSERT INTO removed VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE"
                " SET count = count + excluded.count, below = excluded.below, before = excluded.before",
                (topic, len(positions), positions[-1] + 1, before),
            )
        return []

    def _append_records(self, records: list[Record]) -> list[Record]:
        now = time.time()
        with transaction(self._database):
            for record in records:
                row = record.topic, now, record.key, orjson.dumps(record.headers), record.value
                record.offset = self._database.execute(INSERT, row).lastrowid or 0
                record.timestamp, record.may_be_redelivered = now, False
        return records

    async def _write_in_thread(self, write: Callable[[], list[Record]]) -> None:
        """Callers must shield this: cancellation would release `_write_lock` while the thread still writes."""
        async with self._write_lock:
            self._notify_listeners(await asyncio.wrap_future(self._thread.submit(write)))

    def _notify_listeners(self, records: list[Record]) -> None:
        for record in records:
            for listener in self._listeners[record.topic]:
                listener(record)

    async def _consume_topic(self, consumer: _Consumer, end_at_start: int) -> None:
        subscription = consumer.dispatcher.subscription
        start = self._log.get_committed_offset(subscription.topic, subscription.group)
        if subscription.topic == REQUESTS and not self._log.get_committed_offset(REQUESTS, JOBS_FORWARDED):
            skipped = range(self._log.get_committed_offset(REQUESTS, JOBS_GROUP), start)
            await deliver_skipped_jobs(self._log, subscription.handler, {0: skipped})
            async with self._write_lock:
                self._database.execute(SET_OFFSET, (REQUESTS, JOBS_FORWARDED, 1))
        while True:
            consumer.updated.clear()
            if (records := consumer.buffer) is None:
                records = self._log.read_page(subscription.topic, start)
                for record in records:
                    record.may_be_redelivered = record.offset < end_at_start
            if consumer.buffer is not None or len(records) < PAGE_SIZE:
                consumer.buffer, consumer.buffer_bytes = [], 0
            while records:
                if (
                    record := records.pop(0)
                ).offset >= start:  # otherwise it was read from the log before its write thread returned
                    start = record.offset + 1
                    await consumer.dispatcher.dispatch_records(record)
            if consumer.buffer is None:
                await asyncio.sleep(0)
            else:
                await (sleep_until_tick(BATCH_DELAY_S) if consumer.dispatcher.is_batching else consumer.updated.wait())

    async def _commit_offsets(self) -> None:
        for consumer in self._consumers:
            if offsets := consumer.dispatcher.get_commit_offsets():
                row = (consumer.dispatcher.subscription.topic, consumer.dispatcher.subscription.group, offsets[0])
                async with self._write_lock:
                    self._database.execute(SET_OFFSET, row)
                consumer.dispatcher.mark_committed(offsets)

    async def drain(self) -> None:
        """Drain in pipeline order, so that each stage consumes what the previous one published while draining."""
        deadline = time.monotonic() + DRAIN_TIMEOUT_S
        for consumer in self._consumers:
            assert consumer.task is not None
            consumer.task.cancel()
            await asyncio.wait([consumer.task])
            await consumer.dispatcher.drain(deadline - time.monotonic())
        await self._commit_offsets()

    async def _close(self) -> None:
        async with self._write_lock:
            self._thread.shutdown()
            self._log.close()
            self._database.close()
