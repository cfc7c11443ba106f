"""Unpack a fixture, load its dumps into real servers, and run `moebus serve` on it with a shifted clock."""

import asyncio
import base64
import json
import os
import tarfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
import redis
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.errors import CommitFailedError

from tests.support import running
from tests.support.scripted import MockModelServer

DIRECTORY = Path(__file__).parent
DOWNTIME_S = 600  # longer than every lease, and shorter than the TTL of any stored result
TIMEOUT_S = 120
ARCHIVES = [
    pytest.param(
        path,
        id=f"{path.parent.name}-{path.name.removesuffix('.tar.xz')}",
        marks=[pytest.mark.servers] if path.name.startswith("cluster") else [],
    )
    for path in sorted(DIRECTORY.glob("*/*.tar.xz"))
]


@dataclass
class Installation:
    directory: Path
    manifest: dict
    upstream: MockModelServer
    environment: dict
    kafka_address: str | None
    process: running.MoebusProcess
    http: httpx.Client

    def send_request(self, key, method, path, **options):
        return self.http.request(method, path, headers={"x-api-key": self.manifest["keys"].get(key, "")}, **options)

    def request_json(self, key, method, path, **options):
        response = self.send_request(key, method, path, **options)
        assert response.is_success, response.text
        return response.json()

    def get_json(self, key, path, **query):
        return self.request_json(key, "GET", path, params=query or None)

    def run_command(self, *arguments):
        result = running.run_command(self.directory, *arguments, **self.environment)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT_S
        while not (result := condition()):
            assert time.monotonic() < deadline, f"timeout after {TIMEOUT_S} s. Server output:\n{self.process.output}"
            time.sleep(0.1)
        return result

    def wait_until_idle(self):
        self.wait_until(lambda: not any(stage["lag"] for stage in self.get_json("admin", "/v1/stages")["stages"]))
        dead_letters = self.get_json("admin", "/v1/dead-letters")
        assert dead_letters["total"] == self.manifest["responses"]["/v1/dead-letters"]["total"], dead_letters


def decode_bytes(text):
    return None if text is None else base64.b64decode(text)


def load_redis(url, entries):
    with redis.from_url(url) as client:
        client.flushall()
        for entry in entries:
            for command in entry["commands"]:
                client.execute_command(*map(decode_bytes, command))
            if entry["ttl_ms"] != -1:  # PEXPIRE deletes a key whose TTL ended during the downtime
                client.pexpire(entry["key"], entry["ttl_ms"] - DOWNTIME_S * 1000)


async def load_kafka(address, dump):
    admin = AIOKafkaAdminClient(bootstrap_servers=address)
    await admin.start()
    try:
        while names := [name for name in await admin.list_topics() if not name.startswith("__")]:
            await admin.delete_topics(names)
            await asyncio.sleep(0.1)
        # The broker reads the real clock, so any finite retention.ms would delete the records.
        topics = [
            NewTopic(name, topic["partition_count"], 1, topic_configs=topic["config"] | {"retention.ms": "-1"})
            for name, topic in dump["topics"].items()
        ]
        assert not any(code for _, code, _ in (await admin.create_topics(topics)).topic_errors)
    finally:
        await admin.close()
    async with AIOKafkaProducer(bootstrap_servers=address, enable_idempotence=True) as producer:
        for record in dump["records"]:
            headers = [(name, decode_bytes(value)) for name, value in record["headers"]]
            value, key = decode_bytes(record["value"]), decode_bytes(record["key"])
            metadata = await producer.send_and_wait(
                record["topic"], value, key, record["partition"], record["timestamp"], headers
            )
            assert metadata.offset == record["offset"]
    for group, offsets in dump["groups"].items():
        committed = {TopicPartition(topic, index): (offset, metadata) for topic, index, offset, metadata in offsets}
        if committed:
            await commit_offsets(address, group, committed)


async def commit_offsets(address, group, offsets):
    """The broker refuses the commit until the members that an earlier test killed have timed out of the group."""
    async with AIOKafkaConsumer(bootstrap_servers=address, group_id=group, enable_auto_commit=False) as consumer:
        consumer.assign(list(offsets))
        async with asyncio.timeout(TIMEOUT_S):
            while True:
                try:
                    return await consumer.commit(offsets)
                except CommitFailedError:
                    await asyncio.sleep(0.5)


def reply_to_request(request):
    return '{"facts": []}' if request.model == "learner" else "Answered after the upgrade."


@pytest.fixture(scope="module", params=ARCHIVES)
def installation(request, tmp_path_factory):
    """Shared by a module's tests, so a test may change or delete only data that no other test reads."""
    directory = tmp_path_factory.mktemp("upgraded")
    with tarfile.open(request.param) as archive:
        archive.extractall(directory, filter="data")
    manifest = json.loads((directory / "manifest.json").read_text())
    backends = {}
    if (directory / "kafka.json").exists():
        backends["kafka"] = request.getfixturevalue("kafka_server").address
        backends["redis"] = request.getfixturevalue("valkey_server").address
        kafka_dump = json.loads((directory / "kafka.json").read_text())
        asyncio.run(asyncio.wait_for(load_kafka(backends["kafka"], kafka_dump), TIMEOUT_S))
        load_redis(backends["redis"], json.loads((directory / "redis.json").read_text()))
    environment = {
        "PYTHONPATH": os.pathsep.join(map(str, [DIRECTORY / "clock", running.ROOT])),
        "CLOCK_OFFSET_S": str(manifest["stopped_at"] + DOWNTIME_S - time.time()),
    }
    with ExitStack() as stack:
        upstream = stack.enter_context(MockModelServer(reply_to_request))
        running.write_config(directory, manifest["config"] | backends | {"endpoints": {"lab": upstream.endpoint()}})
        process = running.MoebusProcess(directory, "serve", "--port", "0", **environment)
        stack.callback(process.stop)
        http = stack.enter_context(httpx.Client(timeout=TIMEOUT_S, trust_env=False))
        upgraded = Installation(directory, manifest, upstream, environment, backends.get("kafka"), process, http)
        upgraded.wait_until(lambda: "moebus is ready" in process.output or process.process.poll() is not None)
        http.base_url = process.wait_until_ready().url
        yield upgraded
        assert "Traceback" not in process.output, process.output
