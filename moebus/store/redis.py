"""The key-value store on Redis or Valkey."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, cast

import structlog
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from moebus.core.errors import SetupError
from moebus.store.heartbeat import Heartbeat
from moebus.store.protocols import PING_KEY, PING_TTL_S, StoreUnavailableError
from moebus.store.redis_connection import TIMEOUT_S, PipelinedConnection

log = structlog.get_logger()

FORMAT_VERSION = 1
PREFIX = "moebus:"
RECONNECT_INTERVAL_S = 0.25  # while the address still resolves to a replica

# One round trip each, and atomic. ARGV[1] is always the time to live in milliseconds, 0 for none.
_EXPIRE = "if ARGV[1] == '0' then redis.call('PERSIST', KEYS[1]) else redis.call('PEXPIRE', KEYS[1], ARGV[1]) end"
_SET_FIELD = f"redis.call('HSET', KEYS[1], ARGV[2], ARGV[3]) {_EXPIRE}"
_SET_IF_ABSENT = f"local winner = redis.call('HGET', KEYS[1], ARGV[2]) if winner then return winner end {_SET_FIELD}"
_INCREMENT_FIELD = f"local total = redis.call('HINCRBY', KEYS[1], ARGV[2], ARGV[3]) {_EXPIRE} return total"
_SWAP_FIELD = f"if redis.call('HGET', KEYS[1], ARGV[2]) ~= (ARGV[4] or false) then return 0 end {_SET_FIELD} return 1"
_SWAP = f"""
if redis.call('GET', KEYS[1]) ~= (ARGV[3] or false) then return 0 end
redis.call('SET', KEYS[1], ARGV[2]) {_EXPIRE} return 1
"""


def _to_milliseconds(ttl: float | None) -> int:
    return 0 if ttl is None else max(1, math.ceil(ttl * 1000))


class RedisStore:
    def __init__(self, url: str) -> None:
        self.heartbeat = Heartbeat(self)
        options: dict[str, Any] = {"socket_timeout": None, "socket_connect_timeout": TIMEOUT_S, "protocol": 2}
        self.client = Redis.from_url(url, retry=Retry(NoBackoff(), 0), **options)  # for subscriptions
        self._connection: PipelinedConnection | None = None
        self._reconnected_at = -math.inf

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[RedisStore]:
        try:
            await self._check_version()
            yield self
        finally:
            if self._connection:
                await asyncio.wait([self._connection.close()])
            await self.client.aclose()

    async def get(self, key: str) -> bytes | None:
        return cast("bytes | None", await self.send_command("GET", PREFIX + key))

    async def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        return list(await self.send_command("MGET", *(PREFIX + key for key in keys))) if keys else []

    async def set(self, key: str, value: bytes, ttl: float | None = None) -> None:
        await self.send_command("SET", PREFIX + key, value, *(() if ttl is None else ("PX", _to_milliseconds(ttl))))

    async def compare_and_swap(self, key: str, expected: bytes | None, value: bytes, ttl: float | None = None) -> bool:
        return bool(await self._run_script(_SWAP, key, ttl, value, *(() if expected is None else (expected,))))

    async def delete(self, key: str) -> None:
        await self.send_command("DEL", PREFIX + key)

    async def exists(self, key: str) -> bool:
        return bool(await self.send_command("EXISTS", PREFIX + key))

    async def get_fields(self, key: str) -> dict[str, bytes]:
        flat = await self.send_command("HGETALL", PREFIX + key)
        return {field.decode(errors="replace"): value for field, value in zip(flat[::2], flat[1::2], strict=True)}

    async def get_field(self, key: str, field: str) -> bytes | None:
        return cast("bytes | None", await self.send_command("HGET", PREFIX + key, field))

    async def set_field(self, key: str, field: str, value: bytes, ttl: float | None = None) -> None:
        await self._run_script(_SET_FIELD, key, ttl, field, value)

    async def set_field_if_absent(self, key: str, field: str, value: bytes, ttl: float | None = None) -> bytes:
        existing: bytes | None = await self._run_script(_SET_IF_ABSENT, key, ttl, field, value)
        return value if existing is None else existing

    async def swap_field(self, key: str, field: str, expected: bytes | None, value: bytes) -> bool:
        return bool(
            await self._run_script(_SWAP_FIELD, key, None, field, value, *(() if expected is None else (expected,)))
        )

    async def increment_field(self, key: str, field: str, amount: int, ttl: float | None = None) -> int:
        return int(await self._run_script(_INCREMENT_FIELD, key, ttl, field, amount))

    async def delete_field(self, key: str, field: str) -> None:
        await self.send_command("HDEL", PREFIX + key, field)

    async def list_keys(self, prefix: str) -> list[str]:
        keys, cursor = set[str](), b"0"
        while True:
            cursor, page = await self.send_command("SCAN", cursor, "MATCH", f"{PREFIX}{prefix}*", "COUNT", 1000)
            keys.update(key.decode().removeprefix(PREFIX) for key in page)
            if cursor == b"0":
                return list(keys)

    async def erase_deleted(self) -> None:
        try:
            if b"aof_enabled:1" in await self.send_command("INFO", "persistence"):
                await self.send_command("BGREWRITEAOF")
        except StoreUnavailableError as error:  # a hosted server may refuse either command
            log.warning("Redis keeps erased values in its append-only file until its next rewrite", error=str(error))

    async def ping(self) -> None:
        await self.set(PING_KEY, b"", PING_TTL_S)

    async def get_durability_warnings(self) -> list[str]:
        is_missing = {}
        with suppress(StoreUnavailableError):  # a hosted server may refuse either command
            info = (await self.send_command("INFO")).split()
            is_missing["`appendonly yes`"] = b"aof_enabled:0" in info
            is_missing["`maxmemory-policy noeviction`"] = not {b"maxmemory_policy:noeviction", b"maxmemory:0"} & set(
                info
            )
            is_missing["`appendfsync no` or `always`"] = b"everysec" in await self.send_command(
                "CONFIG", "GET", "appendfsync"
            )
        return [f"Redis may lose finished work. Set {setting}" for setting, at_risk in is_missing.items() if at_risk]

    def send_command(self, *arguments: Any) -> Awaitable[Any]:
        connection = self._connection
        if connection and connection.is_replica and time.monotonic() >= self._reconnected_at + RECONNECT_INTERVAL_S:
            # After a failover, only a new connection follows the DNS name or the proxy to the new primary.
            connection.close()
            connection, self._reconnected_at = None, time.monotonic()
        if not connection or connection.is_closed:
            pool = self.client.connection_pool
            connection = self._connection = PipelinedConnection(pool.make_connection())  # type: ignore[no-untyped-call]
        return connection.send(arguments)

    async def _run_script(self, script: str, key: str, ttl: float | None, *arguments: Any) -> Any:
        return await self.send_command("EVAL", script, 1, PREFIX + key, _to_milliseconds(ttl), *arguments)

    async def _check_version(self) -> None:
        try:
            version = int(await self.set_field_if_absent("format", "version", b"%d" % FORMAT_VERSION))
        except StoreUnavailableError as error:
            raise SetupError(f"{error} Start it, or correct `redis` or MOEBUS_REDIS.") from None
        if version > FORMAT_VERSION:
            raise SetupError(f"The state in Redis has format version {version}, from a newer moebus. Upgrade moebus.")
