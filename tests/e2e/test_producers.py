"""Jobs from third-party Kafka clients."""

import asyncio
import json
import shutil
import struct
import subprocess

from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka.consumer import fetcher
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.memory_records import MemoryRecords

from bus.kafka.library_adapter import accept_non_utf8_header_names
from bus.topics import DEFAULT_TOPICS_FILE
from moebus.local_stack.servers import build_kafka_java_command
from tests.support.pipeline_config import REPLIES, build_chat_body
from tests.support.real_servers import skip_unavailable
from tests.support.running import wait_until

CODECS = {"gzip": 1, "snappy": 2, "lz4": 3, "zstd": 4}
TOPIC = "request.received"


def encode_job(name, question="Hello", **fields):
    return json.dumps(build_chat_body(f"{question} {name}", "solo", id=name, **fields)).encode()


async def run_producer(*command, input):
    completed = await asyncio.to_thread(subprocess.run, command, input=input, capture_output=True)
    assert completed.returncode == 0, completed.stderr


async def send_with_kcat(address, record, *options):
    program = shutil.which("kcat") or skip_unavailable("kcat is not installed")
    await run_producer(program, "-P", "-b", address, "-t", TOPIC, *options, input=record + b"\n")


async def wait_for_results(gateway, topic, count):
    async def read_if_complete():
        actual = await gateway.read_events(topic)
        return len(actual) >= count and actual

    return await wait_until(read_if_complete)


def read_stored_codecs(server):
    """Yield the codec of each batch in the segment files. A client may silently skip compression."""
    for segment in (server.directory / "data").glob(f"{TOPIC}-*[0-9]/*.log"):
        data, offset = segment.read_bytes(), 0
        while offset < len(data):
            length, attributes = struct.unpack_from(">8xi9xh", data, offset)
            yield attributes & 7
            offset += 12 + length


async def test_kcat_and_java_jobs_run_with_all_codecs_and_headers(start_gateway, cluster, kafka_server):
    gateway, address, long_question = await start_gateway(**cluster), cluster["kafka"], "Very " * 100
    java = [*build_kafka_java_command(), "-XX:TieredStopAtLevel=1", "org.apache.kafka.tools.ConsoleProducer"]
    java += ["--bootstrap-server", address, "--topic", TOPIC]
    java += ["--reader-property", "parse.headers=true", "--reader-property", "null.marker=NULL"]
    for codec in CODECS:
        headers = ("-H", "empty", "-H", b"binary=\xff\xfe\x80", "-H", b"\xff=a bad name", "-H", "reply_to=mine")
        await send_with_kcat(
            address, encode_job(f"kcat-{codec}", long_question), "-X", f"compression.codec={codec}", *headers
        )
        line = b"empty:NULL,binary:\x00\x01,reply_to:mine\t" + encode_job(f"java-{codec}", long_question) + b"\n"
        await run_producer(*java, "--compression-codec", codec, input=line)

    expected = {f"{client}-{codec}": REPLIES["general"] for client in ("kcat", "java") for codec in CODECS}
    for topic in ("judge.done", "mine"):
        actual = await wait_for_results(gateway, topic, 8)
        assert {result["id"]: result["answer"] for result in actual} == expected
        assert {(result["owner"], "trace" in result) for result in actual} == {("kafka", topic == "judge.done")}
    assert sorted(read_stored_codecs(kafka_server)) == sorted([*CODECS.values()] * 2)


def test_non_utf8_header_name_does_not_affect_adjacent_records():
    def build_batch(base_offset, *names):
        builder = DefaultRecordBatchBuilder(2, 0, 0, -1, -1, -1, 10_000)
        for offset, name in enumerate(names):
            builder.append(offset, 0, None, b"", [(name, b"")])
        return base_offset.to_bytes(8) + builder.build()[8:].replace(b"BAD", b"b\xffd")

    accept_non_utf8_header_names()
    fetched = fetcher.MemoryRecords(
        build_batch(0, "a") + build_batch(1, "b", "BAD", "c") + build_batch(4, "BAD") + build_batch(5, "cut")[:-1]
    )
    records = fetcher.PartitionRecords(TopicPartition(TOPIC, 0), fetched, [], 0, None, None, False, 1)
    actual = [(record.offset, record.headers[0][0]) for record in records]
    assert actual == list(enumerate(["a", "b", "b\ufffdd", "c", "b\ufffdd"]))


async def test_aborted_transaction_runs_no_job_and_leaves_no_lag(start_gateway, cluster, upstream):
    gateway = await start_gateway(**cluster)
    async with AIOKafkaProducer(bootstrap_servers=cluster["kafka"], transactional_id="test") as producer:
        for name, end in (("aborted", producer.abort_transaction), ("committed", producer.commit_transaction)):
            await producer.begin_transaction()
            await producer.send_and_wait(TOPIC, encode_job(name), partition=0)
            await end()

    async def has_no_lag():
        return not any(stage["lag"] for stage in (await gateway.http.get("/v1/stages")).json()["stages"][:2])

    await wait_for_results(gateway, "judge.done", 1)
    await wait_until(has_no_lag)
    assert [result["id"] for result in await gateway.read_events("judge.done")] == ["committed"]
    assert len(upstream.foreground_models) == 1


async def test_duplicate_conflicting_and_malformed_jobs_get_replies(start_gateway, cluster, upstream):
    gateway = await start_gateway(**cluster)
    async with AIOKafkaProducer(bootstrap_servers=cluster["kafka"]) as producer:

        async def send_record(value, reply_to="mine"):
            await producer.send_and_wait(TOPIC, value, b"key", partition=0, headers=[("reply_to", reply_to.encode())])

        await send_record(b"\xef\xbb\xbf" + encode_job("a"))
        (first,) = await wait_for_results(gateway, "mine", 1)
        await send_record(json.dumps(json.loads(encode_job("a")), indent=2, sort_keys=True).encode(), "again")
        assert await wait_for_results(gateway, "again", 1) == [first]
        await send_record(encode_job("a", "Another question"), "refused")
        assert (await wait_for_results(gateway, "refused", 1))[0]["error"]["code"] == "conflict"

        unknown_model = json.dumps(build_chat_body("Hi", "nope", id="b")).encode()
        malformed = [None, b"\xff{", b"[]", b'{"id": "c", "messages": 1}', b'{"id": {}}', b"[" * 5000, unknown_model]
        for value in malformed:
            await send_record(value, "bad")
        await send_record(encode_job("d"), "judge.done")
        await send_record(encode_job("a", owner="ann"), "last")

    assert (await wait_for_results(gateway, "last", 1))[0]["status"] == "ok"
    errors = {result["id"]: result["error"] for result in await wait_for_results(gateway, "bad", len(malformed))}
    assert (len(errors), errors["b"]["code"], errors["c"]["param"]) == (len(malformed), "model_not_found", "messages")
    completed = await wait_for_results(gateway, "judge.done", len(malformed) + 4)
    assert [event["error"]["param"] for event in completed if event["id"] == "d"] == ["reply_to"]
    assert {event["answer"] for event in completed if event["id"] == "a"} == {first["answer"]}
    assert (await gateway.http.get("/v1/jobs/a?owner=kafka")).json() == first
    assert (await gateway.http.get("/v1/dead-letters")).json()["total"] == len(malformed) + 2
    assert len(upstream.foreground_models) == 2


async def test_stalled_consumer_fails_readiness(start_gateway, cluster, tuning, monkeypatch):
    tuning["consumer_stall_timeout_s"] = 1
    gateway = await start_gateway(**cluster)
    assert (await gateway.http.get("/ready")).status_code == 200

    async def is_unready_with(message):
        reply = await gateway.http.get("/ready")
        return reply.status_code == 503 and message in reply.text

    monkeypatch.setattr(fetcher, "MemoryRecords", MemoryRecords)  # which cannot read the header below
    await send_with_kcat(cluster["kafka"], encode_job("a"), "-p", "3", "-H", b"\xff=a name that the protocol forbids")
    await wait_until(lambda: is_unready_with("classify cannot read offset 0 of request.received, partition 3"))
    await gateway.edge.bus.unfiltered._members[0].subscriber.consumer.stop()  # noqa: SLF001 - fault injection
    await wait_until(lambda: is_unready_with("has stopped"))


async def test_changed_topic_settings_are_applied_or_reported(start_gateway, cluster, tmp_path):
    first = await start_gateway(**cluster)
    changed = DEFAULT_TOPICS_FILE.read_text().replace(
        "request.received: {}", "request.received: {retention_hours: 1, partitions: 5}"
    )
    (tmp_path / "topics.yaml").write_text(changed)
    second = await start_gateway(tmp_path / "second", topics=str(tmp_path / "topics.yaml"), **cluster)

    async def has_topic_drift(gateway, expected):
        return await gateway.edge.bus.get_topic_drift() == expected

    await wait_until(lambda: has_topic_drift(second, ["request.received has 12 partitions, not 5"]))
    await wait_until(lambda: has_topic_drift(first, ["request.received has retention.ms=3600000, not 604800000"]))
