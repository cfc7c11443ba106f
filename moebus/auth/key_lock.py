"""Record that a key has been created, also outside the key table, so that losing the table does not disable auth."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import structlog

from moebus.auth.api_keys import ApiKeyStore
from moebus.core.retry_log import RetryLog
from moebus.core.tasks import run_in_background, run_periodically
from moebus.store.cached_table import REFRESH_INTERVAL_S
from moebus.store.protocols import KeyValueStore
from moebus.store.recovery import MARKER_FILE

log = structlog.get_logger()

MARKER_KEY = "keys:required"
LOG_CHECKED_KEY = "keys:log_checked"
RECOVERY_HINT = "Run `moebus keys create OWNER --admin` on the server's machine, or set MOEBUS_API_KEY."


class Marker(Protocol):
    """One durable bit."""

    async def exists(self) -> bool: ...

    async def create(self) -> None:
        """Idempotent, and cheap when repeated."""


@dataclass(slots=True, frozen=True)
class FileMarker:
    data_directory: Path

    async def exists(self) -> bool:
        try:
            (self.data_directory / MARKER_FILE).lstat()  # Path.exists() would also give False for an I/O error
        except FileNotFoundError:
            return False
        return True

    async def create(self) -> None:
        if not await self.exists():
            self.data_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self.data_directory / MARKER_FILE).write_text("A key has been created, so every request needs one.\n")


@dataclass(slots=True, frozen=True)
class StoreMarker:
    """Notifies the running processes, which read the other markers only at start-up."""

    store: KeyValueStore

    async def exists(self) -> bool:
        return await self.store.exists(MARKER_KEY)

    async def create(self) -> None:
        if not await self.exists():
            await self.store.set(MARKER_KEY, b"")


class KeyLock:
    """Locked if a key row or any marker exists. A locked process restores the markers that are missing."""

    def __init__(
        self,
        keys: ApiKeyStore,
        store: KeyValueStore,
        markers: Sequence[Marker],
        has_keyed_requests: Callable[[], Awaitable[bool]],
    ) -> None:
        self._keys = keys
        self._store = store
        self._markers = [StoreMarker(store), *markers]
        self._has_keyed_requests = has_keyed_requests
        self._has_marker = False
        self._retry_log = RetryLog("cannot record that keys are required")

    @property
    def is_locked(self) -> bool:
        return self._has_marker or self._keys.ever_created

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        if not self._keys.ever_created:
            self._has_marker = await self._find_marker() or await self._check_log_once()
            if self._has_marker:
                log.error(f"Keys were in use, but the key store is empty. Keyless requests get 401. {RECOVERY_HINT}")
        await self.sync_markers()
        async with run_in_background(run_periodically(REFRESH_INTERVAL_S, self.sync_markers)):
            yield

    async def sync_markers(self) -> None:
        if self.is_locked or await self._store.exists(MARKER_KEY):
            self._has_marker = True
            for marker in self._markers:
                try:
                    await marker.create()
                except Exception as error:  # noqa: BLE001 - the other markers must still be written
                    self._retry_log.log_failure(error, marker=type(marker).__name__)

    async def _find_marker(self) -> bool:
        for marker in self._markers:
            if await marker.exists():
                return True
        return False

    async def _check_log_once(self) -> bool:
        """Earlier releases wrote no marker. A store that loses its keys loses LOG_CHECKED_KEY with them."""
        if await self._store.exists(LOG_CHECKED_KEY):
            return False
        if await self._has_keyed_requests():
            return True
        await self._store.set(LOG_CHECKED_KEY, b"")
        return False
