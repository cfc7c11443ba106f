"""Erasure on Kafka, Valkey, Chroma and Neo4j."""

import asyncio
import json
from collections import Counter
from contextlib import suppress

import pytest
import redis
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import TopicAuthorizationFailedError
from aiokafka.record.memory_records import MemoryRecords

from bus.kafka.purge import KafkaPurge
from bus.topics import COPY_HEADER, load_topics
from moebus.local_stack import servers
from tests.e2e.erasure import support
from tests.e2e.erasure.support import ERASED_TEXT, ERASED_USER, OTHER_TEXT, OTHER_USER, erase_user
from tests.edge.console.outcomes import build_result_record
from tests.memory.support import TUNING as MEMORY_TUNING
from tests.support import pipeline_config, running
from tests.support.real_servers import run_server
from tests.support.running import wait_until

TUNING = MEMORY_TUNING | {"erasure_pass_interval_s": 0.5, "erasure_poll_interval_s": 0.2}
LONG_LIVED_TOPICS = ["request.received", "judge.done", "direct.done", "ingest", "learn", "dead.letters"]
RELEASED_SETTINGS = {"retention.ms": "2592000000", "max.message.bytes": "33554432", "min.insync.replicas": "1"}
FAST_CLEANUP = {
    "log.cleaner.backoff.ms": 200,
    "log.retention.check.interval.ms": 200,
    "log.initial.task.delay.ms": 0,
    "log.segment.delete.delay.ms": 0,
}


@pytest.fixture(scope="module")
def kafka_server(tmp_path_factory):
    with run_server(
        lambda directory: servers.configure_kafka(directory, FAST_CLEANUP), tmp_path_factory.mktemp("kafka")
    ) as server:
        yield server


@pytest.fixture
async def admin(kafka):
    """The long-lived topics exist with the settings that the last release gave them."""
    admin = AIOKafkaAdminClient(bootstrap_servers=kafka)
    await admin.start()
    await admin.create_topics([NewTopic(name, 2, 1, topic_configs=RELEASED_SETTINGS) for name in LONG_LIVED_TOPICS])
    yield admin
    await admin.close()


async def consume_topics(address, topics):
    """Return the records that a plain consumer reads from the earliest offset."""
    async with AIOKafkaConsumer(*topics, bootstrap_servers=address, auto_offset_reset="earliest") as consumer:
        await wait_until(consumer.assignment)
        end_offsets, records = await consumer.end_offsets(list(consumer.assignment())), []
        async with asyncio.timeout(30):
            while any([await consumer.position(partition) < end for partition, end in end_offsets.items()]):
                records += [record for batch in (await consumer.getmany(timeout_ms=100)).values() for record in batch]
    return records


def count_records(records, text):
    return Counter(
        (record.topic, record.timestamp, record.value) for record in records if text.encode() in (record.value or b"")
    )


async def wait_until_complete(gateway):
    markers = gateway.edge.log.erasures.markers
    await wait_until(lambda: markers and all(marker.complete for marker in markers.values()), 150)


def read_redis(url):
    with redis.from_url(url) as client:
        return str(
            [client.hgetall(key) if client.type(key) == b"hash" else client.get(key) for key in client.scan_iter()]
        )


async def test_forget_erases_user_from_all_topics_and_keeps_other_records(
    start_gateway, tmp_path, upstream, admin, cluster, kafka_server, chroma_server, neo4j_server, monkeypatch
):
    settings = support.create_settings(
        tuning=TUNING, **cluster, chroma=chroma_server.address, neo4j=neo4j_server.address
    )
    async with running.run_gateway(tmp_path / "first", pipeline_config.build_config(upstream, **settings)) as first:
        for user in (OTHER_USER, ERASED_USER):
            await support.send_traffic(first, user)
        # Two results under one key, as from a job id that was reused. Compaction alone would remove the first.
        await first.edge.bus.publish([build_result_record("reused", f"{OTHER_TEXT} {index}") for index in range(2)])
        second = await start_gateway(tmp_path / "second", **settings)
        routes_before = await support.read_routes(second)
        records_before = await consume_topics(cluster["kafka"], LONG_LIVED_TOPICS)
        assert {topic for topic, *_ in count_records(records_before, ERASED_TEXT)} == set(LONG_LIVED_TOPICS)
        assert count_records(await consume_topics(cluster["kafka"], ["job.queued"]), ERASED_TEXT)
        assert ERASED_TEXT in read_redis(cluster["redis"])
        call_count = len(upstream.requests)
        delete_records, interrupted_topics = KafkaPurge._delete_records, set()  # noqa: SLF001 - fault injection

        async def skip_deletion(_, topic, offsets):
            """Leaves the state of a process that is killed between copying and truncating."""
            if any(offsets.values()):
                interrupted_topics.add(topic)

        monkeypatch.setattr(KafkaPurge, "_delete_records", skip_deletion)

        assert set(LONG_LIVED_TOPICS) <= set((await erase_user(first)).json()["pending"])

        assert ERASED_TEXT not in str(await support.read_routes(second))
        assert ERASED_TEXT not in read_redis(cluster["redis"]) and ERASED_USER not in read_redis(cluster["redis"])
        await wait_until(lambda: {"ingest", "request.received"} <= interrupted_topics)
    monkeypatch.setattr(KafkaPurge, "_delete_records", delete_records)
    await wait_until_complete(second)  # the process that began the erasure has stopped

    records = await consume_topics(cluster["kafka"], load_topics())
    assert not count_records(records, ERASED_TEXT) and not count_records(records, ERASED_USER)
    long_lived = [record for record in records if record.topic in LONG_LIVED_TOPICS]
    assert count_records(long_lived, OTHER_TEXT) == count_records(records_before, OTHER_TEXT)
    assert any(COPY_HEADER in dict(record.headers) for record in long_lived)
    assert len(upstream.requests) == call_count  # no copy was processed
    routes = await support.read_routes(second)
    assert {p for p in routes if OTHER_TEXT in routes[p]} == {
        p for p in routes_before if OTHER_TEXT in routes_before[p]
    }
    assert support.find_files(tmp_path / "second" / "data", ERASED_TEXT, ERASED_USER) == []
    await wait_until(lambda: ERASED_TEXT.encode() not in read_segments(kafka_server.directory / "data"))
    assert OTHER_TEXT.encode() in read_segments(kafka_server.directory / "data")
    for response in await admin.describe_configs(
        [ConfigResource(ConfigResourceType.TOPIC, t) for t in LONG_LIVED_TOPICS]
    ):
        for *_, entries in response.resources:
            assert {entry[0]: entry[1] for entry in entries if entry[3] == 1} == RELEASED_SETTINGS

    with redis.from_url(cluster["redis"]) as client:
        client.flushall()
    rebuilt = (await second.http.post("/v1/memory/rebuild")).json()
    assert (rebuilt["unreadable"], rebuilt["log_starts_at"]) == (0, None)
    export = (await second.http.get("/v1/memory/export?all_users=true&owner=admin")).text
    assert OTHER_TEXT in export and ERASED_TEXT not in export


def read_segments(directory):
    """The decompressed values in the broker's segment files, including offsets below the log start."""
    values = []
    for path in directory.glob("*-[0-9]*/*.log*"):
        if not path.parent.name.startswith("__"):
            with suppress(FileNotFoundError):
                batches = MemoryRecords(path.read_bytes())
                while batches.has_next():
                    values += [record.value or b"" for record in batches.next_batch()]
    return b"\n".join(values)


async def test_queued_keyless_jobs_get_one_result_each(tmp_path, upstream, start_gateway, admin, cluster):
    settings = support.create_settings(tuning=TUNING, **cluster)
    async with (
        running.run_gateway(tmp_path / "edge", pipeline_config.build_config(upstream, **settings), stages=()) as edge,
        AIOKafkaProducer(bootstrap_servers=cluster["kafka"]) as producer,
    ):
        for user, text in support.SECRETS.items():
            job = pipeline_config.build_chat_body(
                text, "neither", user=user, owner="admin", id=user[0], reply_to="results"
            )
            await producer.send_and_wait("request.received", json.dumps(job).encode(), partition=0)
        assert (await erase_user(edge)).json()["pending"] == ["request.received"]
        await edge.edge.eraser.erase_data(next(iter(edge.edge.log.erasures.markers.values())))  # a second pass
        assert count_records(await consume_topics(cluster["kafka"], ["request.received"]), ERASED_TEXT)

    worker = await start_gateway(**settings)

    await wait_until_complete(worker)
    results = sorted((record["id"], record["status"]) for record in await worker.read_events("results"))
    assert results == [("a", "error"), ("b", "ok")]
    assert not any(ERASED_TEXT in request.text for request in upstream.requests)
    assert not count_records(await consume_topics(cluster["kafka"], LONG_LIVED_TOPICS), ERASED_TEXT)


async def test_denied_deletion_error_names_missing_permission(start_gateway, admin, cluster, monkeypatch):
    async def refuse_deletion(*_):
        raise TopicAuthorizationFailedError

    gateway = await start_gateway(**support.create_settings(tuning=TUNING, **cluster))
    await gateway.http.post("/v1/memory", params={"user": ERASED_USER}, json={"source": "a", "text": ERASED_TEXT})
    monkeypatch.setattr(AIOKafkaAdminClient, "delete_records", refuse_deletion)

    response = await erase_user(gateway)

    assert response.status_code == 503
    assert "not erased: Kafka refused Delete on the topic " in response.json()["error"]["message"]
    assert await gateway.read_events("ingest") == []
    assert "is not complete" in (await gateway.http.get("/v1/stages")).text
