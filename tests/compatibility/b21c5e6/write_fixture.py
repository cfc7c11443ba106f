"""Write embedded.tar.xz and cluster.tar.xz with commit b21c5e6. See ../README.md.

`tests.support` and `moebus` are imported from a checkout of that commit, so later renames do not apply to this file.
"""

import asyncio
import base64
import itertools
import json
import sys
import tarfile
import tempfile
import threading
import time
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import httpx
import redis
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from moebus.stack import servers

from tests.memory import support as memory
from tests.support import running, team
from tests.support.real_servers import started
from tests.support.scripted import Say, ScriptedServer

OUTPUT_DIRECTORY = Path(__file__).resolve().parent
# Every TTL and retention except that of documents has passed since this date, so a test that reads the real clock
# fails now instead of years later.
START_TIME = datetime(2024, 3, 12, 10, tzinfo=UTC).timestamp()
CLOCK_OFFSET_S = START_TIME - time.time()
ENVIRONMENT = {
    "PYTHONPATH": f"{OUTPUT_DIRECTORY.parent / 'clock'}:{running.ROOT}",
    "PYTHONDONTWRITEBYTECODE": "1",
    "CLOCK_OFFSET_S": str(CLOCK_OFFSET_S),
}
TIMEOUT_S = 180
DYNAMIC_TOPIC_CONFIG = 1  # Kafka's ConfigSource of a setting made on the topic
ANSWERS = {
    "Who guards Tarn Bridge?": "Tarn Bridge is guarded by Ilse Brandt.",
    "Who guards Elder Gate?": "Elder Gate is guarded by Oskar Lind.",
    "What is the tallest mountain in Peru?": "The tallest mountain in Peru is Huascaran.",
    "What is 6 times 7?": "The answer is 42.",
}
# (key, path) of each GET whose response is recorded in the manifest.
RECORDED_ROUTES = [
    ("admin", "/v1/keys"),
    ("app", "/v1/me"),
    ("admin", "/v1/templates/stored"),
    ("app", "/v1/templates/private"),
    ("admin", "/v1/profiles/coder"),
    ("admin", "/v1/roles"),
    ("admin", "/v1/patterns"),
    ("app", "/v1/jobs/succeeded"),
    ("app", "/v1/jobs/failed"),
    ("app", "/v1/memory"),
    ("app", "/v1/memory?user=alice"),
    ("app", "/v1/requests"),
    ("admin", "/v1/dead-letters"),
    ("admin", "/v1/replays"),
]


def build_config(url):
    config = memory.settings(endpoints={"lab": {"kind": "openai", "url": f"{url}/v1"}}, job_concurrency=1)
    config["models"] += [{"model": f"{name}@lab"} for name in ("general", "planner", "judge", "science")]
    config["models"].append({"model": "creative_writing@lab"})
    for model in config["models"]:
        model["price"] = {"input": 100, "output": 200}
    config["templates"]["team"] = team.template(planner_prompt="Keep tasks short.")
    return config | {"log_bodies": True}


def answer_question(seen):
    if "Reject this request" in seen.text:
        return Say(status=400)
    if "Interrupted job" in seen.text:
        return Say("Never delivered.", hold=threading.Event())
    return next((answer for question, answer in ANSWERS.items() if question in seen.text), "Hello there.")


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline, f"the condition is still false after {TIMEOUT_S} s"
        time.sleep(0.2)


class Installation:
    def __init__(self, directory):
        self.directory = directory
        self.keys = {}

    def run_command(self, *arguments):
        result = running.run_command(self.directory, *arguments, **ENVIRONMENT)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    @contextmanager
    def run_server(self, command, *, kill=False):
        process = running.Process(self.directory, command, "--port", "0", **ENVIRONMENT)
        try:
            with httpx.Client(base_url=process.wait_until_ready().url, timeout=TIMEOUT_S, trust_env=False) as self.http:
                yield
        finally:
            process.stop(kill=kill)

    def send_request(self, key, method, path, body=None):
        response = self.http.request(method, path, json=body, headers={"x-api-key": self.keys.get(key, "")})
        assert response.is_success, response.text
        return response

    def create_key(self, name, **settings):
        key = self.send_request("admin", "POST", "/v1/keys", {"name": name, **settings}).json()
        self.keys[name] = key["secret"]
        return key["id"]

    def wait_until_idle(self):
        def is_idle():
            return not any(stage["lag"] for stage in self.send_request("admin", "GET", "/v1/stages").json()["stages"])

        for _ in range(3):  # one stage's output is another's input
            time.sleep(1.5)
            wait_until(is_idle)


def write_settings(installation):
    send_request = installation.send_request
    installation.create_key("admin", owner="operator", admin=True)
    experts = {"general": team.expert("general")}
    send_request("admin", "PUT", "/v1/templates/stored", team.template(experts=experts, enable_cache=False))
    profile = {"tool_model": "general", "tool_endpoint": "lab", "expert_template_id": "stored"}
    send_request("admin", "PUT", "/v1/profiles/coder", profile | {"system_prompt_prefix": "Prefer small commits."})
    send_request("admin", "PUT", "/v1/roles/reviewer", {"tier": "reasoning", "tags": []})
    send_request("admin", "POST", "/v1/patterns", {"pattern": "onwards into"})
    installation.create_key("app", owner="app", rpm=600, usd_per_month=20, profile="coder")
    installation.create_key("restricted", owner="restricted", models=["stored"])
    installation.create_key("local", owner="local", local_only=True)
    installation.create_key("exhausted", owner="exhausted", tokens_per_month=10)
    send_request("admin", "DELETE", f"/v1/keys/{installation.create_key('revoked', owner='app')}")
    send_request("app", "PUT", "/v1/templates/private", team.template(experts=experts, enable_cache=False))


def write_traffic(installation):
    """Return the request ids by name."""
    send_request = installation.send_request
    for key, query, source, text, fields in [
        ("app", "", "harbour.md", "Quillon Harbour is guarded by Marta Voss.", {}),
        ("app", "?user=alice", "diary.md", "Juniper Tower is guarded by Petra Kolb.", {}),
        ("app", "", "deleted.md", "Ashen Keep is guarded by Bruno Falk.", {}),
        ("admin", "", "handbook.md", "Corvin Lighthouse is guarded by Nadia Roth.", {"shared": True}),
    ]:
        send_request(key, "POST", f"/v1/memory{query}", {"source": source, "text": text, **fields})
    installation.wait_until_idle()
    send_request("app", "DELETE", "/v1/memory?source=deleted.md")
    request_ids = {}
    for name, key, body in [
        ("owner_answer", "app", team.asking("Who guards Tarn Bridge?", "graph")),
        ("user_answer", "app", team.asking("Who guards Elder Gate?", "graph", user="alice")),
        ("cached", "app", team.asking("What is the tallest mountain in Peru?", "cache")),
        ("cache_hit", "app", team.asking("What is the tallest mountain in Peru?", "cache")),
        ("planned", "app", team.asking(team.TWO_PART_QUESTION, "team")),
        ("direct", "app", team.asking("Say hello.", "general@lab")),
        ("exhausting", "exhausted", team.asking("Say hello.", "general@lab")),
    ]:
        response = send_request(key, "POST", "/v1/chat/completions", body)
        assert (response.headers.get("x-moebus-cache") == "hit") == (name == "cache_hit")
        request_ids[name] = response.headers["x-request-id"]
        installation.wait_until_idle()
    for job_id, question in [("succeeded", "What is 6 times 7?"), ("failed", "Reject this request.")]:
        send_request("app", "POST", "/v1/jobs?wait=60", team.asking(question, "neither", id=job_id, expected="42"))
    installation.wait_until_idle()
    return request_ids


def record_outputs(installation):
    directory = installation.directory
    export = installation.send_request("app", "GET", "/v1/memory/export?all_users=true")
    (directory / "memory-export.jsonl").write_bytes(export.content)
    installation.run_command("replay", "--export", "requests-export.jsonl")
    report = json.loads(installation.run_command("replay", "--offline", "--json"))
    wait_until(lambda: installation.send_request("app", "GET", "/v1/requests").json()["complete"])
    responses = {path: installation.send_request(key, "GET", path).json() for key, path in RECORDED_ROUTES}
    return {"replay_report": report, "responses": responses}


def submit_job(installation, job_id, question):
    installation.send_request("admin", "POST", "/v1/jobs", team.asking(question, "neither", id=job_id, owner="batch"))


def encode_bytes(value):
    return None if value is None else base64.b64encode(value).decode()


async def produce_record(address, value):
    async with AIOKafkaProducer(bootstrap_servers=address) as producer:
        await producer.send_and_wait("request.received", value, timestamp_ms=int((time.time() + CLOCK_OFFSET_S) * 1000))


async def dump_kafka(address):
    admin = AIOKafkaAdminClient(bootstrap_servers=address)
    await admin.start()
    topics, records, groups = {}, [], {}
    for topic in await admin.describe_topics():
        if not (name := topic["topic"]).startswith("__"):
            (response,) = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, name)])
            config = {entry[0]: entry[1] for entry in response.resources[0][4] if entry[3] == DYNAMIC_TOPIC_CONFIG}
            topics[name] = {"partition_count": len(topic["partitions"]), "config": config}
    for group, _ in await admin.list_consumer_groups():
        offsets = await admin.list_consumer_group_offsets(group)
        groups[group] = [[*partition, *committed] for partition, committed in offsets.items()]
    await admin.close()
    async with AIOKafkaConsumer(bootstrap_servers=address, auto_offset_reset="earliest") as consumer:
        partitions = [
            TopicPartition(name, index) for name in topics for index in range(topics[name]["partition_count"])
        ]
        consumer.assign(partitions)
        for _ in range(sum((await consumer.end_offsets(partitions)).values())):
            record = await asyncio.wait_for(consumer.getone(), TIMEOUT_S)
            records.append(
                {name: getattr(record, name) for name in ("topic", "partition", "offset", "timestamp")}
                | {"key": encode_bytes(record.key), "value": encode_bytes(record.value)}
                | {"headers": [[name, encode_bytes(value)] for name, value in record.headers]}
            )
            assert_portable(record.topic, b"".join([record.value, *(value for _, value in record.headers)]))
    return {"topics": topics, "records": records, "groups": groups}


def dump_redis(url):
    """Return the commands that recreate each key. The output of DUMP would depend on the server's version."""
    entries = []
    with redis.from_url(url) as client:
        for key in sorted(client.keys()):
            match client.type(key):
                case b"string":
                    commands = [[b"SET", key, client.get(key)]]
                case b"hash":
                    commands = [[b"HSET", key, *field] for field in client.hgetall(key).items()]
                case b"stream":
                    commands = [
                        [b"XADD", key, entry_id, *itertools.chain(*fields.items())]
                        for entry_id, fields in client.xrange(key)
                    ]
                case b"none":  # expired after KEYS
                    continue
                case other:
                    raise NotImplementedError(f"{key} has type {other}")
            assert_portable(key, b"".join(itertools.chain(*commands)))
            encoded = [list(map(encode_bytes, command)) for command in commands]
            entries.append({"key": key.decode(), "ttl_ms": client.pttl(key), "commands": encoded})
    return entries


def assert_portable(name, content):
    """Fail if `content` has a path of the machine that wrote it."""
    paths = [tempfile.gettempdir(), running.ROOT, sys.prefix, sys.base_prefix, Path.home(), OUTPUT_DIRECTORY]
    for text in (f"{path}/" for path in paths):
        assert text.encode() not in content, f"{name} contains {text}"


def write_archive(name, directory):
    def normalize_member(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=int(START_TIME), deep=False)

    (directory / "data" / "server.json").unlink(missing_ok=True)  # the address and pid of the killed process
    with tarfile.open(OUTPUT_DIRECTORY / f"{name}.tar.xz", "w:xz") as archive:
        for path in sorted([*directory.glob("*.json*"), *directory.glob("data/**/*")]):
            if path.is_file():
                assert_portable(path, path.read_bytes())
                archive.add(path, path.relative_to(directory), filter=normalize_member)


def write_fixture(name, directory, kafka=None, redis_url=None):
    installation = Installation(directory)
    with ScriptedServer(memory.script(general=answer_question)) as upstream:
        backends = {"kafka": kafka, "redis": redis_url} if kafka else {}
        running.write_config(directory, build_config(upstream.url) | backends)
        with installation.run_server("serve"):
            write_settings(installation)
            if kafka:
                asyncio.run(produce_record(kafka, b'{"id": "malformed"}'))
            manifest = {"request_ids": write_traffic(installation), **record_outputs(installation)}
        if kafka:
            with installation.run_server("edge"):
                submit_job(installation, "queued", "Queued job.")
            job = team.asking("Produced job.", "neither", id="produced", owner="batch", reply_to="batch.results")
            asyncio.run(produce_record(kafka, json.dumps(job).encode()))
            (directory / "kafka.json").write_text(json.dumps(asyncio.run(dump_kafka(kafka))))
            (directory / "redis.json").write_text(json.dumps(dump_redis(redis_url)))
        else:
            with installation.run_server("serve", kill=True):
                submit_job(installation, "interrupted", "Interrupted job.")
                wait_until(lambda: any("Interrupted job" in seen.text for seen in upstream.seen))
                submit_job(installation, "queued", "Queued job.")
        assert not any("Queued job" in seen.text for seen in upstream.seen)
    config = build_config("") | {"endpoints": {}}
    manifest |= {"keys": installation.keys, "config": config, "stopped_at": time.time() + CLOCK_OFFSET_S}
    (directory / "manifest.json").write_text(json.dumps(manifest, indent=1))
    write_archive(name, directory)


def start_kafka(directory):
    """The broker reads the real clock, so its retention check would delete every record."""
    return servers.kafka(directory, {"log.initial.task.delay.ms": 3_600_000})


def main(name):
    with tempfile.TemporaryDirectory() as temporary:
        directory, kafka_directory, redis_directory = (Path(tempfile.mkdtemp(dir=temporary)) for _ in range(3))
        if name == "embedded":
            write_fixture(name, directory)
        else:
            with started(start_kafka, kafka_directory) as kafka, started(servers.valkey, redis_directory) as valkey:
                write_fixture(name, directory, kafka.address, valkey.address)


if __name__ == "__main__":
    main(*sys.argv[1:])
