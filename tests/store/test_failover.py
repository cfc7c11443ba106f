"""A real Valkey that becomes a read-only replica."""

import asyncio
import socket
from contextlib import contextmanager

import pytest
import redis
import structlog
from structlog.testing import capture_logs

from moebus.core import retry_log
from moebus.store.protocols import StoreUnavailableError, retry_until_available
from moebus.store.redis import RedisStore
from tests.support.running import wait_until


@contextmanager
def demote_to_replica(url):
    with socket.create_server(("127.0.0.1", 0)) as primary, redis.from_url(url) as client:
        client.replicaof(*primary.getsockname())
        try:
            yield
        finally:
            client.replicaof("NO", "ONE")


@pytest.mark.parametrize("arguments", [("set", "a", b"1"), ("set_field", "h", "f", b"1")])
async def test_readonly_causes_a_reconnect_and_fails_no_pending_read(valkey, arguments):
    async with RedisStore(valkey).lifespan() as store:
        await store.set("kept", b"1")
        first_client_id = await store.send_command("CLIENT", "ID")
        with demote_to_replica(valkey):
            write = getattr(store, arguments[0])(*arguments[1:])
            error, value = await asyncio.gather(write, store.get("kept"), return_exceptions=True)
            assert (type(error), "READONLY" in str(error), value) == (StoreUnavailableError, True, b"1")
            assert await store.send_command("CLIENT", "ID") != first_client_id

        async def is_disconnected():
            return not await store.send_command("CLIENT", "LIST", "ID", first_client_id)

        await wait_until(is_disconnected)


async def test_waiting_write_is_logged_and_succeeds_after_promotion(valkey, monkeypatch):
    async with RedisStore(valkey).lifespan() as store:
        with capture_logs() as lines, demote_to_replica(valkey):
            monkeypatch.setattr(retry_log, "log", structlog.get_logger())
            writes = asyncio.gather(*(retry_until_available(lambda: store.set("a", b"1")) for _ in range(20)))
            await wait_until(lambda: lines)
        await asyncio.wait_for(writes, 20)
        assert await store.get("a") == b"1"
    assert [(line["log_level"], "READONLY" in line["error"]) for line in lines] == [("warning", True)]


async def test_ready_names_a_read_only_store(start_gateway, valkey):
    gateway = await start_gateway(redis=valkey)
    with demote_to_replica(valkey):
        reply = await gateway.http.get("/ready")
    assert (reply.status_code, "READONLY" in reply.text) == (503, True)
    assert (await gateway.http.get("/ready")).status_code == 200
