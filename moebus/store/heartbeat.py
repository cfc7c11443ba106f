"""A process's id, and the lease by which other processes know that it is alive."""

import math
import secrets
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from contextlib import asynccontextmanager, suppress

from moebus.core.tasks import run_in_background, run_periodically
from moebus.store.protocols import KeyValueStore, StoreUnavailableError

KEY_PREFIX = "worker:"
HEARTBEAT_INTERVAL_S = 1.0
LEASE_S = 5.0
# After a store outage of OUTAGE_S, the leases of live processes may have expired. They are renewed in GRACE_PERIOD_S.
OUTAGE_S = LEASE_S - 2 * HEARTBEAT_INTERVAL_S
GRACE_PERIOD_S = 2 * HEARTBEAT_INTERVAL_S


class Heartbeat:
    def __init__(self, store: KeyValueStore) -> None:
        self.process_id = secrets.token_hex(8)
        self.build_payload: Callable[[], bytes] = bytes  # the value of the lease
        self._store = store
        self._renewed_at = -math.inf
        self._grace_period_end = math.inf

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        with suppress(StoreUnavailableError):  # a read-only store still serves commands that only read
            await self.renew_lease()
        try:
            async with run_in_background(run_periodically(HEARTBEAT_INTERVAL_S, self.renew_lease)):
                yield
        finally:
            with suppress(StoreUnavailableError):
                await self._store.delete(KEY_PREFIX + self.process_id)

    async def renew_lease(self) -> None:
        await self._store.set(KEY_PREFIX + self.process_id, self.build_payload(), LEASE_S)
        if (now := time.monotonic()) > self._renewed_at + OUTAGE_S:
            self._grace_period_end = now + GRACE_PERIOD_S
        self._renewed_at = now

    async def get_payloads(self, process_ids: Iterable[str]) -> list[bytes | None]:
        """None for a process that has no lease."""
        return await self._store.get_many([KEY_PREFIX + process_id for process_id in process_ids])

    async def find_dead_processes(self, process_ids: Collection[str]) -> set[str]:
        """Returns none while a store outage could be the cause of a missing lease."""
        payloads = await self.get_payloads(process_ids)
        if not self._grace_period_end < time.monotonic() < self._renewed_at + OUTAGE_S:
            return set()
        return {process_id for process_id, payload in zip(process_ids, payloads, strict=True) if payload is None}
