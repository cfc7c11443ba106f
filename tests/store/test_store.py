"""The key-value store contract, on SQLite and on real Valkey."""

import asyncio
import random
import sqlite3

import pytest

from moebus.auth.rate_limit import acquire_rate_limit
from moebus.core.errors import SetupError
from moebus.store.protocols import StoreUnavailableError
from moebus.store.redis import RedisStore
from moebus.store.sqlite import SqliteStore
from tests.support.running import wait_until


@pytest.fixture(params=["sqlite", pytest.param("valkey", marks=pytest.mark.servers)])
def unopened_store(request, tmp_path):
    return (
        SqliteStore(tmp_path / "s.db") if request.param == "sqlite" else RedisStore(request.getfixturevalue("valkey"))
    )


@pytest.fixture
async def store(unopened_store):
    async with unopened_store.lifespan() as opened:
        yield opened


async def test_values_round_trip_exactly(store):
    await store.set("a", b"\x00\xff")
    await store.set("empty", b"")
    assert await store.get_many(["a", "missing", "empty"]) == [b"\x00\xff", None, b""]
    await store.delete("a")
    assert await store.get("a") is None


async def test_compare_and_swap_requires_expected_value(store):
    assert [await store.compare_and_swap("a", None, b""), await store.compare_and_swap("a", None, b"2")] == [
        True,
        False,
    ]
    assert [await store.compare_and_swap("a", b"2", b"3"), await store.compare_and_swap("a", b"", b"4")] == [
        False,
        True,
    ]
    assert await store.get("a") == b"4"
    assert await store.compare_and_swap("a", b"4", b"5", ttl=0.001)

    async def has_expired():
        return await store.get("a") is None

    await wait_until(has_expired)
    assert not await store.compare_and_swap("a", b"5", b"6")


async def test_concurrent_field_swaps_have_one_success(store):
    assert [await store.swap_field("h", "f", None, b""), await store.swap_field("h", "f", None, b"1")] == [True, False]
    results = await asyncio.gather(*(store.swap_field("h", "f", b"", b"%d" % index) for index in range(20)))
    assert (results.count(True), await store.get_field("h", "f")) == (1, b"%d" % results.index(True))
    assert not await store.swap_field("h", "absent", b"", b"1")


async def test_concurrent_set_if_absent_returns_same_value(store):
    values = await asyncio.gather(*(store.set_field_if_absent("h", "f", b"%d" % n) for n in range(300)))
    assert set(values) == {await store.get_field("h", "f")}


async def test_concurrent_increments_are_atomic(store):
    totals = await asyncio.gather(*(store.increment_field("h", "ünï", 2) for _ in range(300)))
    assert sorted(totals) == list(range(2, 602, 2))
    await store.set_field("h", "other", b"x")
    await store.delete_field("h", "other")
    assert await store.get_fields("h") == {"ünï": b"600"}


async def test_hash_exists_until_last_field_is_deleted(store):
    await store.set_field("h", "f", b"")
    assert [await store.exists("h"), await store.exists("other")] == [True, False]
    await store.delete_field("h", "f")
    assert not await store.exists("h")


async def test_expired_hash_is_recreated_empty(store):
    await store.set_field("h", "old", b"1", ttl=0.05)
    await store.set("kept", b"1")

    async def has_expired():
        return not await store.get_fields("h")

    await wait_until(has_expired)
    await store.set_field("h", "new", b"2")
    assert (await store.get_fields("h"), await store.get("kept")) == ({"new": b"2"}, b"1")


async def test_rate_limit_uses_sliding_window_and_ignores_rejections(store, time_machine):
    async def count_admitted(timestamp, count):
        time_machine.move_to(timestamp, tick=False)
        return (await asyncio.gather(*(acquire_rate_limit(store, "rate", 10) for _ in range(count)))).count(0)

    assert [await count_admitted(6059, 6), await count_admitted(6061, 50), await count_admitted(6119, 5)] == [6, 4, 0]
    assert await acquire_rate_limit(store, "rate", 10) == 1
    assert await count_admitted(6120, 50) == 6


async def test_full_disk_is_outage_without_data_loss(tmp_path):
    async with SqliteStore(tmp_path / "s.db").lifespan() as store:
        await store.set("a", b"1")
        store._database.execute("PRAGMA max_page_count = 1")  # noqa: SLF001 - simulates a full disk
        for write in (store.set("a", bytes(10**6)), store.compare_and_swap("a", b"1", bytes(10**6))):
            with pytest.raises(StoreUnavailableError, match="full"):
                await write
        assert await store.compare_and_swap("a", b"1", b"2")


def test_file_from_newer_release_is_refused(tmp_path):
    sqlite3.connect(tmp_path / "s.db").execute("PRAGMA user_version = 99").connection.close()
    with pytest.raises(SetupError, match="newer"):
        SqliteStore(tmp_path / "s.db")


async def test_redis_survives_disconnect_error_and_cancel_and_reports_warnings(valkey):
    async with RedisStore(valkey).lifespan() as store:
        await store.set("a", b"1")
        await store.client.client_kill_filter(_type="normal", skipme=True)
        await store.client.ping()
        cancelled_task = asyncio.create_task(store.get("absent"))
        replies = asyncio.gather(store.get_fields("a"), store.get("a"), return_exceptions=True)
        await asyncio.sleep(0)
        cancelled_task.cancel()
        error, value = await replies
        assert (type(error), value) == (StoreUnavailableError, b"1")

        assert await store.get_durability_warnings() == []
        await store.client.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru", "appendfsync", "everysec")
        warnings = await store.get_durability_warnings()
        await store.client.config_set("maxmemory", "0", "maxmemory-policy", "noeviction", "appendfsync", "no")
        assert [warning.split("`")[1] for warning in warnings] == ["maxmemory-policy noeviction", "appendfsync no"]


@pytest.mark.servers
async def test_redis_matches_replies_to_commands_of_any_size(valkey):
    rng = random.Random(1)
    values = {f"k{n}": rng.randbytes(rng.choice([0, 1, 100, 70_000, 2_000_000])) for n in range(40)}
    async with RedisStore(valkey).lifespan() as store:
        writes = [store.set(key, value) for key, value in values.items()]
        replies = await asyncio.gather(*writes, store.get("\ud800"), *map(store.get, values), return_exceptions=True)
    assert isinstance(replies[len(values)], UnicodeEncodeError)
    assert replies[len(values) + 1 :] == list(values.values())


@pytest.mark.servers
async def test_redis_timeout_fails_pending_commands_and_reconnects(valkey, monkeypatch):
    async with RedisStore(valkey).lifespan() as store:
        with monkeypatch.context() as patch:
            patch.setattr("moebus.store.redis_connection.TIMEOUT_S", 0.05)
            waiting = store.send_command("BLPOP", "absent", 0), store.set("a", b"1")
            errors = await asyncio.gather(*waiting, return_exceptions=True)
        assert [(type(error), str(error)) for error in errors] == [(StoreUnavailableError, "Redis: no answer.")] * 2
        assert await store.get("a") is None


@pytest.mark.servers
async def test_redis_flushes_unawaited_commands_on_close(valkey):
    async with RedisStore(valkey).lifespan() as store:
        store.send_command("SET", "moebus:last", b"1").cancel()
    async with RedisStore(valkey).lifespan() as store:
        assert await store.get("last") == b"1"


@pytest.mark.servers
@pytest.mark.parametrize("iteration_count", [0, 2])
async def test_redis_command_fails_when_cancelled_during_connect(valkey, iteration_count):
    before = asyncio.all_tasks()
    reply = RedisStore(valkey).send_command("PING")
    for _ in range(iteration_count):
        await asyncio.sleep(0)
    for task in asyncio.all_tasks() - before:
        task.cancel()
    with pytest.raises(StoreUnavailableError, match="stopping"):
        await asyncio.wait_for(reply, 20)
