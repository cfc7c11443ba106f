"""Deletion timestamps of origins, and the time at which each namespace's documents last changed.

Events can be late, duplicated and reordered. Data derived from an origin is invalid if its timestamp is older than
that origin's tombstone, so the result is independent of the order of events.
"""

import time
from collections.abc import Sequence

import orjson

from moebus.memory.graph.passage import DAY_S, REQUEST_PREFIX, Namespace
from moebus.store.protocols import KeyValueStore

TTL_S = 400 * DAY_S  # longer than the retention of any event
MAX_SUSPENSIONS = 16  # concurrent, per origin
SWAP_ATTEMPTS = 4


class Tombstones:
    def __init__(self, store: KeyValueStore) -> None:
        self._store = store

    async def write_tombstone(self, origin: str, at: float) -> None:
        key = f"memory:cutoff:{origin}"
        while float((stored := await self._store.get(key)) or 0) < at:
            if await self._store.compare_and_swap(key, stored, repr(at).encode(), TTL_S):
                return

    async def get_latest_time(self, origins: Sequence[str]) -> float:
        return await self._get_max_time([f"memory:cutoff:{origin}" for origin in origins])

    async def is_invalidated(self, origins: Sequence[str], at: float) -> bool:
        return at < await self.get_latest_time(origins)

    async def suspend_origin(self, origin: str, turn_id: str, at: float) -> None:
        """Withhold `origin`'s data older than `at` until `end_suspension`. Under contention, write a tombstone."""
        key = _build_suspension_key(origin)
        for _ in range(SWAP_ATTEMPTS):
            stored = await self._store.get(key)
            pending = orjson.loads(stored or b"{}")
            pending[turn_id] = max(at, pending.get(turn_id, 0))
            if len(pending) > MAX_SUSPENSIONS:
                break
            if await self._store.compare_and_swap(key, stored, orjson.dumps(pending), TTL_S):
                return
        await self.write_tombstone(origin, at)

    async def end_suspension(self, origin: str, turn_id: str, at: float) -> None:
        """End one turn's suspension, unless a request after `at` has renewed it."""
        key = _build_suspension_key(origin)
        while (pending := orjson.loads((stored := await self._store.get(key)) or b"{}")).get(turn_id, at + 1) <= at:
            del pending[turn_id]
            if await self._store.compare_and_swap(key, stored, orjson.dumps(pending), TTL_S if pending else 1):
                return

    async def find_withheld(self, items: Sequence[tuple[Sequence[str], float]]) -> list[bool]:
        """For each (origins, time), whether it is invalidated or suspended. It takes one round trip."""
        origins = list({origin for item_origins, _ in items for origin in item_origins})
        suspendable = [origin for origin in origins if origin.startswith(REQUEST_PREFIX)]
        keys = [*(f"memory:cutoff:{origin}" for origin in origins), *map(_build_suspension_key, suspendable)]
        values = await self._store.get_many(keys) if keys else []
        limits = {origin: float(value or 0) for origin, value in zip(origins, values, strict=False)}
        for origin, value in zip(suspendable, values[len(origins) :], strict=True):
            limits[origin] = max([limits[origin], *orjson.loads(value or b"{}").values()])
        return [any(at < limits[origin] for origin in item_origins) for item_origins, at in items]

    async def record_change(self, namespace: Namespace) -> None:
        await self._store.set(f"memory:changed:{namespace.id}", repr(time.time()).encode(), TTL_S)

    async def get_last_change(self, namespace: Namespace) -> float:
        """The time of the last write to a document that is visible from `namespace`."""
        return await self._get_max_time([f"memory:changed:{visible.id}" for visible in namespace.list_visible()])

    async def _get_max_time(self, keys: Sequence[str]) -> float:
        return max(map(float, filter(None, await self._store.get_many(keys))), default=0.0)


def _build_suspension_key(origin: str) -> str:
    return f"memory:suspended:{origin}"
