"""The key-value store in one SQLite file. Statements take microseconds, so they run on the event loop."""

import asyncio
import math
import sqlite3
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, closing, contextmanager
from pathlib import Path

from moebus.core.scrubbing import scrub_table
from moebus.core.sqlite import open_database
from moebus.core.tasks import run_in_background, run_periodically
from moebus.store.heartbeat import Heartbeat
from moebus.store.protocols import PING_KEY, PING_TTL_S, StoreUnavailableError

MIGRATIONS = [
    """
    CREATE TABLE keys (key TEXT PRIMARY KEY, expires REAL NOT NULL) WITHOUT ROWID;
    CREATE INDEX keys_by_expiry ON keys (expires);
    CREATE TABLE fields (
        key TEXT NOT NULL REFERENCES keys ON DELETE CASCADE,
        field TEXT NOT NULL,
        value BLOB NOT NULL,
        PRIMARY KEY (key, field)
    )
    """
]
VALUE_FIELD = ""  # the field that holds a key's one value
SWEEP_INTERVAL_S = 1.0
SWEEP_BATCH_SIZE = 2000  # limits how long one sweep blocks the event loop
VALUE = "CAST(value AS BLOB)"  # a row that was edited with the sqlite3 shell holds TEXT
LIVE_FIELDS = "FROM fields JOIN keys USING (key) WHERE key = ? AND expires > ?"
WRITE_KEY = "INSERT INTO keys VALUES (?1, ?2) ON CONFLICT DO UPDATE SET expires = ?2 WHERE expires != ?2"
WRITE_FIELD = "INSERT INTO fields VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET value = ?3"
SWAP_KEEPING_EXPIRY = """
    UPDATE fields SET value = ?3
    WHERE key = ?1 AND field = '' AND value = ?2 AND (SELECT expires FROM keys WHERE key = ?1) = ?4
"""
EXPIRY_STEP_S = 30


def _compute_expiry(now: float, ttl: float | None) -> float:
    """A long `ttl` is rounded up to EXPIRY_STEP_S, so that frequent writes rarely rewrite the key's pages."""
    if ttl is None:
        return math.inf
    return now + ttl if ttl < 100 * EXPIRY_STEP_S else math.ceil((now + ttl) / EXPIRY_STEP_S) * EXPIRY_STEP_S


class SqliteStore:
    def __init__(self, path: Path) -> None:
        self.heartbeat = Heartbeat(self)
        self._path = path
        self._database = open_database(path, MIGRATIONS)
        self._database.execute("PRAGMA foreign_keys = ON")

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[SqliteStore]:
        with closing(self._database):
            async with run_in_background(run_periodically(SWEEP_INTERVAL_S, self._delete_expired)):
                yield self

    async def get(self, key: str) -> bytes | None:
        return self._read_field(key, VALUE_FIELD)

    async def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        return [self._read_field(key, VALUE_FIELD) for key in keys]

    async def set(self, key: str, value: bytes, ttl: float | None = None) -> None:
        await self.set_field(key, VALUE_FIELD, value, ttl)

    async def compare_and_swap(self, key: str, expected: bytes | None, value: bytes, ttl: float | None = None) -> bool:
        if self._execute(SWAP_KEEPING_EXPIRY, (key, expected, value, _compute_expiry(time.time(), ttl))).rowcount:
            return True
        return self._swap(key, VALUE_FIELD, expected, value, ttl)

    async def delete(self, key: str) -> None:
        self._execute("DELETE FROM keys WHERE key = ?", (key,))

    async def exists(self, key: str) -> bool:
        return bool(self._execute(f"SELECT 1 {LIVE_FIELDS} LIMIT 1", (key, time.time())).fetchone())

    async def get_fields(self, key: str) -> dict[str, bytes]:
        return dict(self._execute(f"SELECT field, {VALUE} {LIVE_FIELDS}", (key, time.time())))

    async def get_field(self, key: str, field: str) -> bytes | None:
        return self._read_field(key, field)

    async def set_field(self, key: str, field: str, value: bytes, ttl: float | None = None) -> None:
        with self._transaction():
            self._write_field(key, field, value, ttl)

    async def set_field_if_absent(self, key: str, field: str, value: bytes, ttl: float | None = None) -> bytes:
        with self._transaction():
            if (existing := self._read_field(key, field)) is not None:
                return existing
            self._write_field(key, field, value, ttl)
        return value

    async def swap_field(self, key: str, field: str, expected: bytes | None, value: bytes) -> bool:
        return self._swap(key, field, expected, value, None)

    async def increment_field(self, key: str, field: str, amount: int, ttl: float | None = None) -> int:
        with self._transaction():
            total = int(self._read_field(key, field) or 0) + amount
            self._write_field(key, field, b"%d" % total, ttl)
        return total

    async def delete_field(self, key: str, field: str) -> None:
        self._execute("DELETE FROM fields WHERE key = ? AND field = ?", (key, field))

    async def list_keys(self, prefix: str) -> list[str]:
        rows = self._execute("SELECT key FROM keys WHERE key GLOB ? AND expires > ?", (f"{prefix}*", time.time()))
        return [key for (key,) in rows]

    async def erase_deleted(self) -> None:
        while await self._delete_expired() == SWEEP_BATCH_SIZE:  # noqa: ASYNC110 - yields between batches; it is not polling
            await asyncio.sleep(0)
        await asyncio.to_thread(scrub_table, self._path, "fields")

    async def ping(self) -> None:
        await self.set(PING_KEY, b"", PING_TTL_S)

    async def get_durability_warnings(self) -> list[str]:
        return []

    def _execute(self, statement: str, values: Sequence[object] = ()) -> sqlite3.Cursor:
        try:
            return self._database.execute(statement, values)
        except sqlite3.OperationalError as error:  # such as a full disk, which is handled as an outage
            raise StoreUnavailableError(f"The state file: {error}.") from None

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        self._execute("BEGIN IMMEDIATE")
        with self._database:  # which rolls back after an error
            yield
            self._execute("COMMIT")

    def _read_field(self, key: str, field: str) -> bytes | None:
        row = self._execute(f"SELECT {VALUE} {LIVE_FIELDS} AND field = ?", (key, time.time(), field)).fetchone()
        return row[0] if row else None

    def _write_field(self, key: str, field: str, value: bytes, ttl: float | None) -> None:
        now = time.time()
        self._execute("DELETE FROM keys WHERE key = ? AND expires <= ?", (key, now))
        self._execute(WRITE_KEY, (key, _compute_expiry(now, ttl)))
        self._execute(WRITE_FIELD, (key, field, value))

    def _swap(self, key: str, field: str, expected: bytes | None, value: bytes, ttl: float | None) -> bool:
        with self._transaction():
            if is_expected := self._read_field(key, field) == expected:
                self._write_field(key, field, value, ttl)
        return is_expected

    async def _delete_expired(self) -> int:
        expired = "SELECT key FROM keys WHERE expires <= ? LIMIT ?"
        return self._execute(f"DELETE FROM keys WHERE key IN ({expired})", (time.time(), SWEEP_BATCH_SIZE)).rowcount
