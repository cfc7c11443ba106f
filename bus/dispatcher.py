"""Run many records per partition concurrently, at least once. Both buses track their offsets here.

A handler publishes, waits for the confirmation, and returns. Only then is its record finished, and only the
finished prefix of a partition is ever committed.
"""

import asyncio
import math
import sqlite3
import time
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from itertools import count

import structlog

from bus.protocols import BusUnavailableError, Record, Subscription
from moebus.core.retry import RetryPolicy
from moebus.core.retry_log import RetryLog
from moebus.core.tasks import cancel_tasks
from moebus.store.protocols import StoreUnavailableError

log = structlog.get_logger()

LIMIT_POLL_INTERVAL_S = 1.0  # the concurrency limit may rise while the dispatcher is full
BUSY_RECORDS_PER_SECOND = 10
BATCH_DELAY_S = 0.25
RETRY_POLICY = RetryPolicy()
MAX_FAILURES = 5  # of one record, not counting outages
# The embedded bus reports a full disk as an OperationalError.
OUTAGE_ERRORS = (StoreUnavailableError, BusUnavailableError, sqlite3.OperationalError, OSError)


class _Partition:
    def __init__(self) -> None:
        self.pending: dict[int, None] = {}  # pending offsets, oldest first
        self.next_offset = 0
        self.committed_offset = 0

    @property
    def commit_offset(self) -> int:
        return next(iter(self.pending), self.next_offset)


class RecordDispatcher:
    def __init__(self, subscription: Subscription) -> None:
        self.subscription = subscription
        self._partitions: dict[int, _Partition] = {}
        self._tasks: dict[asyncio.Task[None], int] = {}  # values are record sizes
        self._bytes = 0
        self._capacity_freed = asyncio.Event()
        self._closed = False
        self._arrival_times = deque([-math.inf], BUSY_RECORDS_PER_SECOND)
        self._retry_log = RetryLog("record failed, retrying")

    @property
    def is_batching(self) -> bool:
        """Whether to batch records for BATCH_DELAY_S. A batch shares event loop wakeups and store round trips."""
        return self.subscription.allows_batch_delay and time.monotonic() < self._arrival_times[0] + 1

    async def dispatch_records(self, *records: Record) -> None:
        """Start every record, then wait for capacity. In that order, no untracked record is held in a rebalance."""
        for record in records:
            self._arrival_times.append(time.monotonic())
            self.start_handler(record)
        while not self._closed and self._is_full():
            self._capacity_freed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(LIMIT_POLL_INTERVAL_S):
                    await self._capacity_freed.wait()

    def start_handler(self, record: Record) -> None:
        partition = self._partitions.setdefault(record.partition, _Partition())
        if record.offset < partition.committed_offset:  # the topic was recreated, or its log was truncated
            partition = self._partitions[record.partition] = _Partition()
        if self._closed or record.offset < partition.next_offset:
            return  # a rebalance refetches from the committed offset, so this record is running or finished
        partition.next_offset = record.offset + 1
        partition.pending[record.offset] = None
        task = asyncio.create_task(self._handle_record(record, partition))
        self._tasks[task] = record.restored_size
        self._bytes += self._tasks[task]
        task.add_done_callback(self._release_capacity)

    def advance_offset(self, partition_id: int, offset: int) -> None:
        """Call this when every record below `offset` has been dispatched."""
        if not self._closed:
            partition = self._partitions.setdefault(partition_id, _Partition())
            partition.next_offset = max(partition.next_offset, offset)

    def get_commit_offsets(self) -> dict[int, int]:
        """The offset to commit, for each partition where it has advanced."""
        return {n: p.commit_offset for n, p in self._partitions.items() if p.commit_offset > p.committed_offset}

    def mark_committed(self, offsets: dict[int, int]) -> None:
        for partition_id, offset in offsets.items():
            if partition_id in self._partitions:
                self._partitions[partition_id].committed_offset = offset

    def retain_partitions(self, partition_ids: Collection[int]) -> None:
        """Stop tracking the partitions that were reassigned. Their running handlers continue."""
        self._partitions = {
            partition_id: state for partition_id, state in self._partitions.items() if partition_id in partition_ids
        }

    async def stop_dispatching(self, timeout_s: float) -> None:
        """Reject new records, and wait up to `timeout_s` for the running handlers."""
        self._closed = True
        self._capacity_freed.set()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=max(0, min(timeout_s, self.subscription.drain_timeout_s)))

    async def drain(self, timeout_s: float) -> None:
        """Handlers that exceed `timeout_s` are cancelled, and their records stay uncommitted."""
        await self.stop_dispatching(timeout_s)
        await cancel_tasks(self._tasks)

    def _is_full(self) -> bool:
        return len(self._tasks) >= self.subscription.concurrency() or self._bytes >= self.subscription.max_bytes()

    async def _handle_record(self, record: Record, partition: _Partition) -> None:
        """Retry an outage without limit, and any other error MAX_FAILURES times, since it blocks the commit."""
        location = {"group": self.subscription.group, "topic": record.topic, "partition": record.partition}
        failure_count = 0
        for retry_count in count():
            try:
                await self.subscription.handler(record)
                if retry_count:
                    self._retry_log.reset()
                break
            except Exception as error:
                failure_count += not isinstance(error, OUTAGE_ERRORS)
                if failure_count == MAX_FAILURES:
                    log.exception("record skipped", **location, offset=record.offset, failure_count=failure_count)
                    break
                if retry_count:  # a single failure is normal during a rebalance
                    self._retry_log.log_failure(error, **location, offset=record.offset, retry_count=retry_count)
            await RETRY_POLICY.back_off(retry_count + 1)
        del partition.pending[record.offset]

    def _release_capacity(self, task: asyncio.Task[None]) -> None:
        self._bytes -= self._tasks.pop(task)
        self._capacity_freed.set()
