"""Let one worker at a time handle a record, and detect poison messages.

Kafka cannot guarantee the first: a worker consumes until it detects a rebalance, and then still finishes its running
handlers. So a worker writes its id to the store before it starts, and deletes it when it ends. While that worker is
alive, others wait. If it has crashed, the next appends its id, so the ids count the crashes during this record. The
higher that count, the fewer other suspect records run concurrently with it, until it runs in isolation.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from functools import partial

from bus.protocols import Record
from moebus.core.errors import ErrorInfo
from moebus.store.protocols import KeyValueStore, StoreUnavailableError, retry_until_available
from stages.runtime.worker_registry import WorkerRegistry

ISOLATION_PERMITS = 4096
PERMITS_BY_CRASH_COUNT = {
    0: 0,
    1: 1,
    2: ISOLATION_PERMITS // 32,
}  # with a higher crash count, a record takes every permit
MAX_CRASH_COUNT = 5  # two of them in isolation, since a newly arrived record may have caused the first
LOCK_TTL_S = 24 * 3600.0

# Replay matches stored results by this message, so it must not change.
POISON_MESSAGE_ERROR = ErrorInfo("internal", "The request was given up, because every worker that took it died.")


class DeliveryLockManager:
    def __init__(
        self, store: KeyValueStore, workers: WorkerRegistry, timeout_s: float, poll_interval_s: float = 0.5
    ) -> None:
        self._poll_interval_s = poll_interval_s
        self._store = store
        self._workers = workers
        self._timeout_s = timeout_s  # for the lock of a live worker
        self._local_locks: dict[str, asyncio.Event] = {}
        self._used_permits = 0
        self._permits_freed = asyncio.Event()

    @asynccontextmanager
    async def lock_record(self, record: Record, name: str) -> AsyncIterator[int]:
        """Yields the crash count. Copies of an event have the same `name`, so they share the count and the lock."""
        lock: AbstractAsyncContextManager[int] = (
            self._lock_in_store(name) if record.may_be_redelivered else nullcontext(0)
        )
        async with self.lock_locally(name), lock as crash_count:
            yield crash_count

    @asynccontextmanager
    async def lock_locally(self, name: str) -> AsyncIterator[None]:
        """A mutex per `name`, within this process."""
        while released := self._local_locks.get(name):
            await released.wait()
        self._local_locks[name] = asyncio.Event()
        try:
            yield
        finally:
            self._local_locks.pop(name).set()

    async def is_locked(self, name: str) -> bool:
        if name in self._local_locks:
            return True
        holders = {worker.decode() for worker in (await self._store.get_fields(f"delivery:{name}")).values()}
        return not all([await self._workers.is_worker_dead(worker) for worker in holders - {self._workers.worker_id}])

    @asynccontextmanager
    async def _lock_in_store(self, name: str) -> AsyncIterator[int]:
        key, own_id, crash_count = f"delivery:{name}", self._workers.worker_id.encode(), 0
        while True:
            # Acquire the permits first: a crash must not count against a record that is only waiting for them.
            async with self._acquire_permits(PERMITS_BY_CRASH_COUNT.get(crash_count, ISOLATION_PERMITS)):
                if (
                    await retry_until_available(
                        partial(self._store.set_field_if_absent, key, str(crash_count), own_id, LOCK_TTL_S)
                    )
                    == own_id
                ):
                    try:
                        yield crash_count
                    finally:
                        await self._release_lock(key)
                    return
            crash_count = await retry_until_available(partial(self._wait_for_lock, key))

    async def _wait_for_lock(self, key: str) -> int:
        deadline = time.monotonic() + self._timeout_s
        while workers := await self._store.get_fields(key):
            last = max(map(int, workers))
            holder = workers[str(last)].decode()
            if holder != self._workers.worker_id and await self._workers.is_worker_dead(holder):
                return last + 1
            # A store that loses its last writes restores released locks, which no worker would release again.
            if holder == self._workers.worker_id or time.monotonic() > deadline:
                await self._store.delete_field(key, str(last))
                return last
            await asyncio.sleep(self._poll_interval_s)
        return 0

    async def _release_lock(self, key: str) -> None:
        """Others would wait long for a live worker's lock, so the delete is retried unless the task is cancelled."""
        task, delete = asyncio.current_task(), partial(self._store.delete, key)
        with suppress(StoreUnavailableError):
            await (delete() if task and task.cancelling() else retry_until_available(delete))

    @asynccontextmanager
    async def _acquire_permits(self, permits: int) -> AsyncIterator[None]:
        while self._used_permits + permits > ISOLATION_PERMITS:
            self._permits_freed.clear()
            await self._permits_freed.wait()
        self._used_permits += permits
        try:
            yield
        finally:
            self._used_permits -= permits
            if permits:
                self._permits_freed.set()
