"""A sliding-window limit on a key's requests per minute, across all processes."""

import time
from contextlib import suppress

from moebus.store.protocols import KeyValueStore, StoreUnavailableError

MINUTE_S = 60


async def acquire_rate_limit(store: KeyValueStore, name: str, limit: int) -> float:
    """Count one request and return 0, or else the retry delay in seconds. Fails open if the store is unavailable."""
    now = int(time.time())
    current_key, previous_key = f"{name}:{now // MINUTE_S}", f"{name}:{now // MINUTE_S - 1}"
    with suppress(StoreUnavailableError):
        # The increment is atomic, so concurrent requests never exceed `limit`.
        current_count = await store.increment_field(current_key, str(now), 1, 2 * MINUTE_S + 1)
        stored = await store.get_fields(previous_key) | await store.get_fields(current_key)
        counts = {int(second): int(count) for second, count in stored.items() if int(second) >= now - MINUTE_S}
        counts[now] = current_count
        if sum(counts.values()) > limit:
            await store.increment_field(current_key, str(now), -1, 2 * MINUTE_S + 1)
            return min(second for second, count in counts.items() if count) + MINUTE_S + 1 - now
    return 0
