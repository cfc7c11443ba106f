"""Temporary storage for the text of no-store requests, outside SQLite, whose files retain deleted rows."""

import asyncio
import shutil
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import Protocol

from moebus.core.tasks import run_in_background, run_periodically
from moebus.store.protocols import StoreUnavailableError
from moebus.store.recovery import quarantine_if_corrupt
from moebus.store.sqlite import SqliteStore

EXPIRY_PREFIX = "expires-"
SWEEP_INTERVAL_S = 30.0


class BodyStore(Protocol):
    """Hashes that expire `ttl` seconds after their last write. A `KeyValueStore` satisfies this protocol."""

    async def set_field(self, key: str, field: str, value: bytes, ttl: float) -> None: ...

    async def get_field(self, key: str, field: str) -> bytes | None: ...

    async def delete(self, key: str) -> None: ...


class MemoryBodyStore:
    """For interactive requests, which do not outlive the process."""

    def __init__(self) -> None:
        self._hashes: dict[str, dict[str, bytes]] = {}
        self._expiry_times: dict[str, float] = {}

    async def set_field(self, key: str, field: str, value: bytes, ttl: float) -> None:
        self._hashes.setdefault(key, {})[field] = value
        self._expiry_times[key] = time.time() + ttl

    async def get_field(self, key: str, field: str) -> bytes | None:
        return self._hashes.get(key, {}).get(field)

    async def delete(self, key: str) -> None:
        self._hashes.pop(key, None)
        self._expiry_times.pop(key, None)

    async def delete_expired(self) -> None:
        now = time.time()
        for key in [key for key, expires_at in self._expiry_times.items() if expires_at <= now]:
            await self.delete(key)


class FileBodyStore:
    """For jobs: a directory per key and a file per field. An empty file's name holds the expiry time."""

    def __init__(self, root: Path) -> None:
        self._root = root

    async def set_field(self, key: str, field: str, value: bytes, ttl: float) -> None:
        directory = self._get_directory(key)
        try:
            self._root.mkdir(mode=0o700, exist_ok=True)
            directory.mkdir(exist_ok=True)
            (directory / f"{EXPIRY_PREFIX}{int(time.time() + ttl)}").touch()
            (directory / _hash_name(field)).write_bytes(value)
        except OSError as error:
            raise StoreUnavailableError(f"Cannot write to {self._root}: {error.strerror}.") from None

    async def get_field(self, key: str, field: str) -> bytes | None:
        try:
            return (self._get_directory(key) / _hash_name(field)).read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise StoreUnavailableError(f"Cannot read from {self._root}: {error.strerror}.") from None

    async def delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self._get_directory(key))

    async def delete_expired(self) -> None:
        for directory in await asyncio.to_thread(lambda: list(filter(_has_expired, self._root.glob("*")))):
            if _has_expired(directory):  # a write may have extended it during the scan
                shutil.rmtree(directory, ignore_errors=True)

    def _get_directory(self, key: str) -> Path:
        return self._root / _hash_name(key)


class EmbeddedStore(SqliteStore):
    """The SQLite store with its two body stores."""

    def __init__(self, path: Path) -> None:
        quarantine_if_corrupt(path)
        super().__init__(path)
        self.memory_bodies = MemoryBodyStore()
        self.file_bodies = FileBodyStore(path.with_name("no-store"))

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[SqliteStore]:
        async with (
            super().lifespan(),
            run_in_background(run_periodically(SWEEP_INTERVAL_S, self.delete_expired_bodies)),
        ):
            yield self

    async def delete_expired_bodies(self) -> None:
        await self.memory_bodies.delete_expired()
        await self.file_bodies.delete_expired()


def _has_expired(directory: Path) -> bool:
    expiry_times = [int(path.name.removeprefix(EXPIRY_PREFIX)) for path in directory.glob(f"{EXPIRY_PREFIX}*")]
    return bool(expiry_times) and max(expiry_times) <= time.time()


def _hash_name(name: str) -> str:
    return sha256(name.encode()).hexdigest()[:32]
