"""A read-only view of the live key-value store, for replays."""

from moebus.store.protocols import PING_KEY, KeyValueStore

LIMITER_KEY_PREFIX = "providers:ledger:"


class ReadOnlyStore:
    """Drops all writes except those to the providers' rate limits, which a replay shares with live traffic.

    A candidate's failures therefore open no live circuit breaker, and its calls count toward no owner's usage.
    """

    def __init__(self, store: KeyValueStore) -> None:
        self.heartbeat, self.get_durability_warnings = store.heartbeat, store.get_durability_warnings
        self.get, self.get_many, self.exists = store.get, store.get_many, store.exists
        self.get_fields, self.get_field, self.list_keys = store.get_fields, store.get_field, store.list_keys
        self._store = store

    async def erase_deleted(self) -> None:
        pass

    async def ping(self) -> None:
        await self._store.exists(PING_KEY)

    async def compare_and_swap(self, key: str, expected: bytes | None, value: bytes, ttl: float | None = None) -> bool:
        return (
            await self._store.compare_and_swap(key, expected, value, ttl)
            if key.startswith(LIMITER_KEY_PREFIX)
            else True
        )

    async def set(self, key: str, value: bytes, ttl: float | None = None) -> None:
        pass

    async def delete(self, key: str) -> None:
        pass

    async def set_field(self, key: str, field: str, value: bytes, ttl: float | None = None) -> None:
        pass

    async def delete_field(self, key: str, field: str) -> None:
        pass

    async def set_field_if_absent(self, key: str, field: str, value: bytes, ttl: float | None = None) -> bytes:
        return value

    async def swap_field(self, key: str, field: str, expected: bytes | None, value: bytes) -> bool:
        return True

    async def increment_field(self, key: str, field: str, amount: int, ttl: float | None = None) -> int:
        return amount
