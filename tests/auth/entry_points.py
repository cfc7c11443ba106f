"""A client for each entry point, with a common signature, and scans for text that must not be stored."""

import json
import secrets
from contextlib import aclosing, suppress
from dataclasses import dataclass

import redis

from bus.protocols import Record
from bus.topics import load_topics
from moebus.core.errors import HTTP_STATUS_BY_CODE
from tests.auth.keys import ADMIN_HEADERS
from tests.support.running import wait_until

HTTP_ENTRY_POINTS = ("chat_completions", "messages", "responses", "gateway_chat", "http_job")
KAFKA_JOB = "kafka_job"
RESULT_TOPIC = "policy.results"
INTER_STAGE_TOPICS = {
    "request.received",
    "job.queued",
    "tier.classified",
    "plan.created",
    "expert.result",
    "edge.replies",
}
SCHEMA = {"type": "object", "properties": {"query": {"type": "string"}}}


@dataclass
class ApiKey:
    id: str
    owner: str
    headers: dict


@dataclass
class EntryPointResponse:
    request_id: str
    status: int  # a job's error code is mapped to its HTTP status
    text: str


async def create_key(gateway, **settings):
    """Each key has a unique owner, so that no cache entry or list row is shared."""
    owner = f"owner-{secrets.token_hex(4)}"
    reply = await gateway.http.post("/v1/keys", json={"owner": owner, **settings}, headers=ADMIN_HEADERS)
    assert reply.status_code == 201, reply.text
    return ApiKey(reply.json()["id"], owner, {"x-api-key": reply.json()["secret"]})


async def send_request(gateway, entry_point, key, model, prompt, *, tool_description=None, headers=None, **fields):
    """With `tool_description` the request offers one tool, `lookup`. `fields` are added to the body."""
    messages, tool = [{"role": "user", "content": prompt}], {"name": "lookup", "description": tool_description}
    path, body, tool = {
        "messages": ("/v1/messages", {"messages": messages, "max_tokens": 100}, tool | {"input_schema": SCHEMA}),
        "responses": ("/v1/responses", {"input": prompt}, tool | {"type": "function", "parameters": SCHEMA}),
        "gateway_chat": ("/v1/chat", {"messages": messages}, tool | {"input_schema": SCHEMA}),
    }.get(entry_point) or (
        "/v1/chat/completions",
        {"messages": messages},
        {"type": "function", "function": tool | {"parameters": SCHEMA}},
    )
    body |= {"model": model, **({"tools": [tool]} if tool_description else {}), **fields}
    if entry_point == KAFKA_JOB:
        return await send_kafka_job(gateway, body, {"key_id": key.id, **(headers or {})})
    path = "/v1/jobs?wait=30" if entry_point == "http_job" else path
    reply = await gateway.http.post(path, json=body, headers=key.headers | (headers or {}))
    if entry_point == "http_job" and reply.is_success:
        return parse_result(reply.json())
    return EntryPointResponse(reply.headers["x-request-id"], reply.status_code, reply.text)


async def send_kafka_job(gateway, body, headers):
    job_id = secrets.token_hex(6)
    value = json.dumps(body | {"id": job_id}).encode()
    await gateway.edge.bus.publish([Record("request.received", value, None, {"reply_to": RESULT_TOPIC, **headers})])

    async def find_result():
        return next((result for result in await gateway.read_events(RESULT_TOPIC) if result["id"] == job_id), None)

    return parse_result(await wait_until(find_result))


def parse_result(result):
    assert result["status"] in ("ok", "error"), result
    return EntryPointResponse(
        result["id"], HTTP_STATUS_BY_CODE[result["error"]["code"]] if result["error"] else 200, json.dumps(result)
    )


async def wait_for_list_rows(gateway, key, row_count):
    async def list_rows():
        rows = (await gateway.http.get("/v1/requests", headers=key.headers)).json()["data"]
        return rows if len(rows) >= row_count else None

    return await wait_until(list_rows)


def scan_data_directory(gateway, marker):
    """The relative paths of the files that contain `marker`."""
    root, paths = gateway.options.data_dir, []
    for path in root.rglob("*"):
        with suppress(FileNotFoundError, IsADirectoryError):
            paths += [str(path.relative_to(root))] if marker.encode() in path.read_bytes() else []
    return paths


def scan_redis(url, marker):
    """The TTL in seconds of each key that contains `marker`."""
    with redis.from_url(url) as client:
        readers = {b"hash": client.hgetall, b"string": client.get, b"none": lambda key: None}
        keys = [key for key in client.scan_iter() if marker in str((key, readers[client.type(key)](key)))]
        return {key.decode(): client.ttl(key) for key in keys}


async def scan_long_lived_topics(gateway, marker):
    topics = []
    for topic in load_topics().keys() - INTER_STAGE_TOPICS:
        async with aclosing(gateway.edge.log.read(topic)) as records:
            topics += [topic async for record in records if marker in str((record.value, record.headers))]
    return topics
