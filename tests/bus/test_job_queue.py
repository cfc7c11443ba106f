"""Forwarding jobs from `request.received` to `job.queued`."""

import asyncio
import json
from contextlib import asynccontextmanager, closing
from types import SimpleNamespace

import pytest
from aiokafka import AIOKafkaConsumer, TopicPartition

from bus.dispatcher import RecordDispatcher
from bus.embedded import SET_OFFSET, EmbeddedBus, EmbeddedLog
from bus.erasures import derive_job_id
from bus.job_queue import INTERACTIVE_HEADER, ORIGIN_HEADER, add_job_forwarding, build_queued_record, restore_origin
from bus.kafka.admin import KafkaCluster
from bus.kafka.broker import KafkaBus
from bus.kafka.log_reader import KafkaLog
from bus.protocols import Record, Subscription
from bus.topics import QUEUED_JOBS, REQUESTS, Topic, load_topics
from moebus.config.cluster import ClusterSettings
from moebus.config.tuning import Tuning
from tests.support.pipeline_config import build_chat_body
from tests.support.running import wait_until

TOPICS = {REQUESTS: Topic(), QUEUED_JOBS: Topic()}


@pytest.fixture
def embedded_backend(tmp_path):
    log = EmbeddedLog(tmp_path / "log.db")

    async def commit_offset(group, offset):
        log.database.execute(SET_OFFSET, (REQUESTS, group, offset))

    with closing(log):
        yield lambda: EmbeddedBus(tmp_path / "log.db", TOPICS, Tuning()), log, commit_offset


@pytest.fixture
def kafka_backend(kafka):
    cluster = KafkaCluster(ClusterSettings(kafka=kafka), {})

    async def commit_offset(group, offset):
        async with AIOKafkaConsumer(
            REQUESTS, bootstrap_servers=kafka, group_id=f"moebus.{group}", enable_auto_commit=False
        ) as consumer:
            await consumer.commit({TopicPartition(REQUESTS, 0): offset})

    return lambda: KafkaBus(cluster, TOPICS, Tuning()), KafkaLog(cluster), commit_offset


@pytest.fixture(params=["embedded", pytest.param("kafka", marks=pytest.mark.servers)])
def backend(request):
    return request.getfixturevalue(f"{request.param}_backend")


@pytest.mark.parametrize("first_waiting_index", [0, 50])
async def test_upgrade_forwards_skipped_jobs_once(backend, first_waiting_index):
    """With index 0, the earlier release's `jobs` group has no committed offset."""
    create_bus, log, commit_offset = backend
    handled = []

    async def handle_record(record):
        handled.append(int(record.value))

    async def is_consumed():
        return not (await log.get_group_lag({"classify": REQUESTS}))["classify"].lag

    @asynccontextmanager
    async def run_classify():
        bus = create_bus()
        subscription = Subscription(REQUESTS, "classify", handle_record, lambda: 4)
        bus.subscribe(add_job_forwarding(subscription, bus, handle_record))
        async with bus.lifespan():
            yield bus
            await wait_until(is_consumed)

    def build_record(index):
        return Record(REQUESTS, b"%d" % index, headers={} if index % 2 else {INTERACTIVE_HEADER: "edge"})

    producer = create_bus()
    async with producer.lifespan():
        await producer.publish([build_record(index) for index in range(104)])
    offsets = [record.offset async for record in log.read(REQUESTS)]
    await commit_offset("classify", offsets[100])
    if first_waiting_index:
        await commit_offset("jobs", offsets[first_waiting_index])

    for index in (104, 105):
        async with run_classify() as bus:
            await bus.publish([build_record(index)])

    forwarded = sorted([int(record.value) async for record in log.read(QUEUED_JOBS)])
    assert (forwarded, handled) == (list(range(first_waiting_index + 1, 106, 2)), [100, 102, 104])


@pytest.mark.parametrize("timestamp", [1_800_000_000.0005, 1_800_000_000.0, -0.001])
def test_forwarded_record_is_restored_to_its_origin(timestamp):
    original = Record(REQUESTS, b"{}", b"key", {"reply_to": "results"}, 3, 17, timestamp)
    assert restore_origin(build_queued_record(original)) == original
    original.headers[ORIGIN_HEADER] = "1:2:3.0"  # a producer cannot choose the position
    assert restore_origin(build_queued_record(original)).record_id == original.record_id


async def test_repeated_forward_of_job_without_id_runs_once(start_gateway, upstream):
    gateway = await start_gateway()
    bus, log = gateway.edge.bus, gateway.edge.log
    original = Record(REQUESTS, json.dumps(build_chat_body("Hello", "solo")).encode())
    await bus.publish([original])
    await wait_until(lambda: gateway.read_events("judge.done"))
    await bus.publish([build_queued_record(original)])

    async def are_both_copies_finished():
        return (await log.get_group_lag({"jobs": QUEUED_JOBS}))["jobs"].finished == 2

    await wait_until(are_both_copies_finished)
    assert {result["id"] for result in await gateway.read_events("judge.done")} == {derive_job_id(original)}
    assert len(upstream.requests) == 1


async def test_interactive_request_does_not_wait_for_pending_forwards():
    handled = asyncio.Event()

    async def handle_record(record):
        handled.set()

    blocked_bus = SimpleNamespace(publish=lambda records: asyncio.Event().wait())
    subscription = Subscription(REQUESTS, "classify", handle_record, lambda: 1024, drain_timeout_s=0)
    dispatcher = RecordDispatcher(add_job_forwarding(subscription, blocked_bus, None))
    async with asyncio.timeout(30):
        for start in range(0, 2000, 500):
            await dispatcher.dispatch_records(
                *(Record(REQUESTS, b"{}", offset=offset) for offset in range(start, start + 500))
            )
        await dispatcher.dispatch_records(Record(REQUESTS, b"{}", headers={INTERACTIVE_HEADER: "edge"}, offset=2000))
        await handled.wait()
    assert dispatcher.get_commit_offsets() == {}
    await dispatcher.drain(0)


async def test_job_that_the_queue_refuses_still_runs(start_gateway, tmp_path):
    (tmp_path / "topics.yaml").write_text("topics: {job.queued: {max_message_bytes: 10}}")
    gateway = await start_gateway(topics=str(tmp_path / "topics.yaml"))
    response = await gateway.http.post("/v1/jobs", json=build_chat_body("Hello", "solo"), params={"wait": 30})
    assert (response.json()["status"], await gateway.read_events(QUEUED_JOBS)) == ("ok", [])


def test_omitted_queue_topic_gets_the_settings_of_request_received(tmp_path):
    (tmp_path / "topics.yaml").write_text("topics: {request.received: {retention_hours: 720, partitions: 5}}")
    assert load_topics(tmp_path / "topics.yaml")[QUEUED_JOBS] == Topic(retention_hours=720, partitions=5)
