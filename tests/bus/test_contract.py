"""The contract of the bus and its log, on both back ends."""

import asyncio
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest
import time_machine

from bus.embedded import EmbeddedBus, EmbeddedLog
from bus.kafka.admin import KafkaCluster
from bus.kafka.broker import KafkaBus
from bus.kafka.log_reader import KafkaLog
from bus.protocols import Record, RecordRejectedError, Subscription
from bus.publish_buffer import PublishBuffer
from bus.topics import Topic
from moebus.config.cluster import ClusterSettings
from moebus.config.tuning import Tuning
from tests.support.running import wait_until

TOPICS = {"work": Topic(partitions=2, max_message_bytes=10_000)}


@pytest.fixture
def embedded_backend(tmp_path, tuning):
    log = EmbeddedLog(tmp_path / "log.db")
    with closing(log):
        yield lambda: EmbeddedBus(tmp_path / "log.db", TOPICS, Tuning(**tuning)), log


@pytest.fixture
def kafka_backend(kafka):
    cluster = KafkaCluster(ClusterSettings(kafka=kafka), {})
    return lambda: KafkaBus(cluster, TOPICS, Tuning()), KafkaLog(cluster)


@pytest.fixture(params=["embedded", pytest.param("kafka", marks=pytest.mark.servers)])
def backend(request):
    """(bus factory, log reader)"""
    return request.getfixturevalue(f"{request.param}_backend")


def build_records(numbers):
    return [Record("work", b"%d" % n, b"%d" % n, {"n": str(n)}) for n in numbers]


async def collect_values(records):
    return sorted([int(record.value) async for record in records])


async def test_log_is_read_by_time_offset_and_position(backend):
    create_bus, log = backend
    assert await collect_values(log.read("work")) == []
    assert await log.get_ranges("work") == []
    bus = create_bus()
    async with bus.lifespan():
        await bus.publish(build_records(range(40)))
        await asyncio.sleep(0.01)
        middle, ends = time.time(), {extent.partition: extent.end for extent in await log.get_ranges("work")}
        await asyncio.sleep(0.01)
        await bus.publish(build_records(range(40, 50)))

        records = [record async for record in log.read("work")]
        assert sorted(int(record.headers["n"]) for record in records) == list(range(50))
        assert await collect_values(log.read("work", since=middle)) == list(range(40, 50))
        assert await collect_values(log.read_from("work", ends)) == list(range(40, 50))
        assert await collect_values(log.read("work", start=9)) == sorted(int(r.value) for r in records if r.offset >= 9)
        assert await collect_values(log.read("work", since=time.time() + 60)) == []
        assert sum(extent.count for extent in await log.get_ranges("work", middle)) == 10
        assert {extent.removed_below for extent in await log.get_ranges("work")} == {0}
        assert await log.get("work", records[7].partition, records[7].offset) == records[7]
        assert await log.get("work", 0, 999) is None


async def test_slow_record_blocks_no_other_and_uncommitted_records_are_redelivered(backend):
    create_bus, log = backend
    received = []

    async def block_on_ten(record):
        received.append(record)
        if record.value == b"10":
            await asyncio.Event().wait()

    first = create_bus()
    first.subscribe(Subscription("work", "slow", block_on_ten, lambda: 4, drain_timeout_s=0))
    async with first.lifespan():
        await first.publish(build_records(range(30)))
        await wait_until(lambda: len(received) == 30)
        assert await first.check_readiness() == []
    blocked = next(record for record in received if record.value == b"10")
    uncommitted = {r.value for r in received if r.partition == blocked.partition and r.offset >= blocked.offset}
    progress = (await log.get_group_lag({"slow": "work"}))["slow"]
    assert (progress.lag, progress.finished, progress.oldest_timestamp) == (
        len(uncommitted),
        30 - len(uncommitted),
        blocked.timestamp,
    )

    redelivered = []

    async def record_delivery(record):
        redelivered.append(record)

    second = create_bus()
    second.subscribe(Subscription("work", "slow", record_delivery, lambda: 4))
    async with second.lifespan():
        await wait_until(lambda: len(redelivered) == len(uncommitted))
        assert {record.value for record in redelivered} == uncommitted
        assert all(record.may_be_redelivered for record in redelivered)
        await second.publish(build_records([10]))
        await wait_until(lambda: len(redelivered) > len(uncommitted))
        assert redelivered[-1].may_be_redelivered == isinstance(second, KafkaBus)
    assert (await log.get_group_lag({"slow": "work"}))["slow"].lag == 0


async def test_batched_fetches_deliver_each_record_once(backend):
    bus, received = backend[0](), []

    async def record_delivery(record):
        received.append(int(record.value))

    bus.subscribe(Subscription("work", "batching", record_delivery, lambda: 4, allows_batch_delay=True))
    async with bus.lifespan():
        for count in (30, 60, 61):
            await bus.publish(build_records(range(len(received), count)))
            await wait_until(lambda count=count: len(received) >= count)
    assert sorted(received) == list(range(61))


async def test_embedded_bus_delivers_log_once_in_order(embedded_backend, tuning):
    """Covers writes on a thread, cancelled publishers and a lagging consumer."""
    tuning["embedded_inline_write_bytes"] = 1000
    tuning["embedded_consumer_buffer_bytes"] = 3000
    (create_bus, log), rng, received = embedded_backend, random.Random(1), []

    async def handle_slowly(record):
        received.append(record)
        await asyncio.sleep(rng.choice([0, 0, 0, 0.003]))

    async def publish_records():
        for _ in range(100):
            publishing = asyncio.create_task(bus.publish([Record("work", rng.randbytes(rng.choice([10, 2000])))]))
            await asyncio.sleep(rng.choice([0, 0.001]))
            if rng.random() < 0.2:
                publishing.cancel()
            await asyncio.wait([publishing])

    bus = create_bus()
    bus.subscribe(Subscription("work", "slow", handle_slowly, lambda: 1))
    async with bus.lifespan():
        await asyncio.gather(*(publish_records() for _ in range(3)))
        await bus.publish([Record("work", b"last")])
        await wait_until(lambda: received and received[-1].value == b"last")
    logged = [(record.offset, record.timestamp, record.value) async for record in log.read("work")]
    assert len(logged) > 200
    assert [(record.offset, record.timestamp, record.value) for record in received] == logged


async def test_embedded_bus_does_not_use_default_executor(embedded_backend, tuning):
    tuning["embedded_inline_write_bytes"] = 0
    bus, loop, release = embedded_backend[0](), asyncio.get_running_loop(), threading.Event()
    loop.set_default_executor(ThreadPoolExecutor(1))
    loop.run_in_executor(None, release.wait)
    async with bus.lifespan():
        try:
            await asyncio.wait_for(bus.publish(build_records([1])), 20)
        finally:
            release.set()


async def test_buffer_stopped_during_publish_sends_no_duplicates(backend, tuning):
    tuning["embedded_inline_write_bytes"] = 0
    bus, log, started = backend[0](), backend[1], asyncio.Event()

    async def publish(records):
        started.set()
        await bus.publish(records)

    first, second = build_records([1, 2])
    buffer = PublishBuffer(SimpleNamespace(publish=publish), flush_interval_s=0.01)
    async with bus.lifespan(), buffer.lifespan():
        buffer.add(first)
        await started.wait()
        buffer.add(second)
    assert await collect_values(log.read("work")) == [1, 2]


async def test_oversized_record_is_rejected(backend):
    bus = backend[0]()
    async with bus.lifespan():
        with pytest.raises(RecordRejectedError):
            await bus.publish([Record("work", b"x" * 20_000)])


async def test_embedded_log_applies_retention_and_reports_removed_range(embedded_backend):
    bus, log = embedded_backend[0](), embedded_backend[1]
    async with bus.lifespan():
        with time_machine.travel(1000, tick=False):
            await bus.publish(build_records(range(1200)))
        await bus.publish(build_records([1200]))
        await bus.expire_records()
    assert await collect_values(log.read("work")) == [1200]
    (extent,) = await log.get_ranges("work")
    assert (extent.count, extent.removed_below) == (1, extent.end - 1)
    assert 1000 < extent.removed_before < time.time()
