"""Only one worker at a time processes a record, regardless of Kafka's partition assignment."""

import asyncio
import time

import pytest

from bus.kafka import broker as kafka
from bus.protocols import Record
from moebus.store import heartbeat
from moebus.store.redis import RedisStore
from stages.runtime.delivery_locks import DeliveryLockManager
from stages.runtime.worker_registry import WorkerRegistry
from tests.support import pipeline_config
from tests.support.pipeline_config import REPLIES, TWO_PART_QUESTION, build_chat_body
from tests.support.running import wait_until
from tests.support.scripted import MockResponse


async def test_two_workers_on_same_partitions_make_each_call_once(
    start_gateway, cluster, upstream, tmp_path, monkeypatch
):
    upstream.script = lambda request: MockResponse(pipeline_config.build_script()(request), delay=0.3)
    first = await start_gateway(**cluster)
    monkeypatch.setattr(kafka, "GROUP_PREFIX", "dropped.")  # simulates a worker that missed a rebalance
    dropped = await start_gateway(tmp_path / "dropped", **cluster)

    async def send_four_requests(label):
        questions = [build_chat_body(f"{TWO_PART_QUESTION} {label} {number}") for number in range(4)]
        chats = (first.http.post("/v1/chat/completions", json=question) for question in questions[:2])
        jobs = (first.http.post("/v1/jobs", json=question, params={"wait": 45}) for question in questions[2:])
        assert all(REPLIES["judge"] in reply.text for reply in await asyncio.gather(*chats, *jobs))

    await send_four_requests("While both can publish")
    brokers_available = asyncio.Event()
    monkeypatch.setattr(dropped.edge.bus, "publish", lambda _: brokers_available.wait())
    await send_four_requests("While one cannot")
    brokers_available.set()
    assert sorted(upstream.models_called) == sorted(["planner", "science", "creative_writing", "judge"] * 8)


async def test_lock_transfers_after_worker_crash_but_not_store_outage(valkey, monkeypatch):
    monkeypatch.setattr(heartbeat, "GRACE_PERIOD_S", 0.5)

    async def acquire_delivery(worker):
        async with worker.lock_record(Record("work", b""), "one") as crash_count:
            return crash_count, time.monotonic()

    async with RedisStore(valkey).lifespan() as store:
        next_owner = WorkerRegistry(store, is_single_process=False)
        await store.set("worker:first", b"{}")
        await store.set_field_if_absent("delivery:one", "0", b"first")
        async with store.heartbeat.lifespan():
            waiting = asyncio.create_task(
                acquire_delivery(DeliveryLockManager(store, next_owner, 600, poll_interval_s=0.01))
            )
            await wait_until(lambda: next_owner.is_worker_dead("nobody"))
            assert not waiting.done()

            # Every lease has expired, so a live worker needs a grace period to renew its lease.
            store.heartbeat._renewed_at -= heartbeat.LEASE_S  # noqa: SLF001 - simulates a store outage
            outage_ended = time.monotonic()
            await store.delete("worker:first")
            crash_count, acquired_at = await waiting
        assert crash_count == 1 and acquired_at > outage_ended + 0.5
        assert await store.get_fields("delivery:one") == {}


@pytest.mark.parametrize(("holder", "timeout_s"), [("other", 0.05), ("next_owner", 600)])
async def test_lock_with_lost_release_expires_without_counting_crash(valkey, holder, timeout_s):
    """A store that loses its last writes, as in a failover, restores locks that live workers have released."""
    async with RedisStore(valkey).lifespan() as store, RedisStore(valkey).lifespan() as other_store:
        workers = {
            "other": WorkerRegistry(other_store, is_single_process=False),
            "next_owner": WorkerRegistry(store, is_single_process=False),
        }
        await store.set_field_if_absent("delivery:one", "0", b"dead")
        await store.set_field_if_absent("delivery:one", "1", workers[holder].worker_id.encode())
        next_owner = DeliveryLockManager(store, workers["next_owner"], timeout_s, poll_interval_s=0.01)
        delivery = next_owner.lock_record(Record("work", b""), "one")
        async with (
            other_store.heartbeat.lifespan(),
            store.heartbeat.lifespan(),
            asyncio.timeout(30),
            delivery as crash_count,
        ):
            assert crash_count == 1
        assert await store.get_fields("delivery:one") == {}
