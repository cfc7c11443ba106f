import asyncio
from datetime import UTC, datetime
from types import SimpleNamespace
from unittest import mock

import pytest

from moebus.auth import budgets
from moebus.auth.api_keys import ApiKey
from moebus.auth.budgets import Amount, BudgetTracker
from moebus.core.errors import MoebusError
from moebus.store import heartbeat
from moebus.store.protocols import StoreUnavailableError
from moebus.store.sqlite import SqliteStore
from tests.support.running import wait_until


def build_key(**limits):
    return ApiKey(id="k", owner="o", created_at=0, secret_hash="", **limits)


@pytest.fixture
async def store(tmp_path):
    async with SqliteStore(tmp_path / "s.db").lifespan() as sqlite_store:
        yield sqlite_store


@pytest.fixture
def clock(monkeypatch):
    """Moves the clock of `budgets` only. time-machine would also expire the heartbeats in the store."""
    clock = SimpleNamespace(now=datetime(2030, 1, 30, 23, 59, tzinfo=UTC).timestamp(), time=lambda: clock.now)
    monkeypatch.setattr(budgets, "time", clock)
    return clock


async def spend_tokens(tracker, key, tokens):
    await tracker.reserve_usage(key, Amount(tokens))
    tracker.settle_usage(key.id, Amount(tokens), Amount(tokens))
    return await tracker.get_account(key.id)


async def test_budgets_reset_at_utc_day_and_month_boundaries(store, time_machine):
    time_machine.move_to(datetime(2030, 1, 30, 23, 59, tzinfo=UTC), tick=False)
    tracker, key = BudgetTracker(store), build_key(tokens_per_day=100, tokens_per_month=200)
    await spend_tokens(tracker, key, 100)
    with pytest.raises(MoebusError, match=r"tokens_per_day: 100.* until 2030-01-31 00:00") as raised:
        await spend_tokens(tracker, key, 1)
    assert raised.value.info.retry_after_s == 60
    time_machine.shift(60)
    account = await spend_tokens(tracker, key, 100)
    assert (account.day.tokens, account.month.tokens) == (100, 200)
    with pytest.raises(MoebusError, match=r"tokens_per_month: 200.* until 2030-02-01"):
        await spend_tokens(tracker, key, 1)
    time_machine.shift(24 * 3600)
    assert (await spend_tokens(tracker, key, 7)).month.tokens == 7


async def test_reservation_is_released_only_when_its_process_dies(store, clock, tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat, "GRACE_PERIOD_S", 0)
    key = build_key(tokens_per_day=100)
    async with (
        SqliteStore(tmp_path / "s.db").lifespan() as other_store,
        store.heartbeat.lifespan(),
        asyncio.timeout(30),
    ):
        async with other_store.heartbeat.lifespan():
            await BudgetTracker(other_store).reserve_usage(key, Amount(500))
            monkeypatch.setattr(store, "get", read_key := mock.AsyncMock(wraps=store.get))
            reserve_task = asyncio.create_task(BudgetTracker(store).reserve_usage(key, Amount(1)))
            for _ in range(2):
                read_key.reset_mock()
                await wait_until(lambda: read_key.mock_calls.count(mock.call(f"spend:{key.id}")) >= 2)
                assert not reserve_task.done()
                clock.now += heartbeat.LEASE_S + 1
        await reserve_task


async def test_usage_is_persisted_after_write_error_and_on_process_failure(store, monkeypatch):
    tracker, swap = BudgetTracker(store, sync_interval_s=0.01), store.compare_and_swap

    async def fail_once(*_):
        monkeypatch.setattr(store, "compare_and_swap", swap)
        raise OSError("the disk is full")

    async def read_stored_tokens():
        return (await BudgetTracker(store).get_account("k")).month.tokens

    monkeypatch.setattr(store, "compare_and_swap", fail_once)
    with pytest.raises(KeyError):
        async with tracker.lifespan():
            tracker.settle_usage("k", Amount(10))
            await wait_until(read_stored_tokens)
            tracker.settle_usage("k", Amount(1))
            raise KeyError
    assert await read_stored_tokens() == 11


async def test_write_with_lost_reply_is_counted_once(store, monkeypatch):
    tracker, swap = BudgetTracker(store), store.compare_and_swap

    async def swap_then_fail(*arguments):
        await swap(*arguments)
        raise StoreUnavailableError

    tracker.settle_usage("k", Amount(10, 0.5))
    with monkeypatch.context() as patch, pytest.raises(StoreUnavailableError):
        patch.setattr(store, "compare_and_swap", swap_then_fail)
        await tracker.get_account("k")
    tracker.settle_usage("k", Amount(1, 0.25))
    assert (await tracker.get_account("k")).day == Amount(11, 0.75)
