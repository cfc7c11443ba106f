"""The interface of the key-value store: values and hashes with a TTL."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Protocol

from moebus.core.retry import RetryPolicy
from moebus.core.retry_log import RetryLog

if TYPE_CHECKING:
    from moebus.store.heartbeat import Heartbeat

STORE_RETRY_POLICY = RetryPolicy(0.1, 0.25)
PING_KEY = "ping"
PING_TTL_S = 10.0

_retry_log = RetryLog("waiting for the state store")


class StoreUnavailableError(Exception):
    """The store cannot serve a command. `disconnected` is False if it replied with an error."""

    def __init__(self, message: str = "", *, disconnected: bool = False) -> None:
        super().__init__(message)
        self.disconnected = disconnected


class KeyValueStore(Protocol):
    """A key holds either one value or a hash. `ttl` is in seconds; None means no expiry."""

    heartbeat: Heartbeat  # of the process that opened the store

    async def get(self, key: str) -> bytes | None: ...

    async def get_many(self, keys: Sequence[str]) -> list[bytes | None]: ...

    async def set(self, key: str, value: bytes, ttl: float | None = None) -> None: ...

    async def compare_and_swap(self, key: str, expected: bytes | None, value: bytes, ttl: float | None = None) -> bool:
        """Set the value only if it is `expected` now (None: absent)."""

    async def delete(self, key: str) -> None: ...

    async def exists(self, key: str) -> bool: ...

    async def get_fields(self, key: str) -> dict[str, bytes]: ...

    async def get_field(self, key: str, field: str) -> bytes | None: ...

    async def set_field(self, key: str, field: str, value: bytes, ttl: float | None = None) -> None: ...

    async def set_field_if_absent(self, key: str, field: str, value: bytes, ttl: float | None = None) -> bytes:
        """Set the field if it is absent, and return its resulting value."""

    async def swap_field(self, key: str, field: str, expected: bytes | None, value: bytes) -> bool:
        """Set the field only if it is `expected` now (None: absent). The key then has no expiry."""

    async def increment_field(self, key: str, field: str, amount: int, ttl: float | None = None) -> int:
        """Add `amount` to a counter, and return its new value."""

    async def delete_field(self, key: str, field: str) -> None: ...

    async def list_keys(self, prefix: str) -> list[str]:
        """The keys that start with `prefix`, which has no glob characters. It may scan the whole store."""

    async def erase_deleted(self) -> None:
        """Remove deleted and expired values from the store's files."""

    async def ping(self) -> None:
        """Raise StoreUnavailableError unless a write succeeds. A replica or a full disk still serves reads."""

    async def get_durability_warnings(self) -> list[str]:
        """A warning for each server setting that can lose data."""


async def retry_until_available[T](operation: Callable[[], Awaitable[T]]) -> T:
    """Retry `operation` without limit while the store is unavailable, for work that must not be lost."""
    attempt_count = 0
    try:
        while True:
            try:
                return await operation()
            except StoreUnavailableError as error:
                attempt_count += 1
                _retry_log.log_failure(error, attempt_count=attempt_count)
                await STORE_RETRY_POLICY.back_off(attempt_count)
    finally:
        if attempt_count:
            _retry_log.reset()
