"""A record that the bus rejects must not block the direct path's log."""

import json
import random

from tests.support.pipeline_config import build_chat_body
from tests.support.running import wait_until

MAX_RECORD_BYTES = 64 * 1024


async def check_oversized_request_is_counted(start_gateway, tmp_path, **settings):
    topics = tmp_path / "topics.yaml"
    topics.write_text(json.dumps({"topics": {"direct.done": {"max_message_bytes": MAX_RECORD_BYTES}}}))
    gateway = await start_gateway(log_bodies=True, topics=str(topics), **settings)
    incompressible_text = random.Random(0).randbytes(2 * MAX_RECORD_BYTES).hex()
    bodies = [build_chat_body(prompt, "general@lab") for prompt in ("before", incompressible_text, "after")]
    bodies.append(build_chat_body("long user name", "general@lab", user=incompressible_text))
    responses = [await gateway.http.post("/v1/chat/completions", json=body) for body in bodies]

    async def list_rows():
        rows = {row["id"]: row for row in (await gateway.http.get("/v1/requests")).json()["data"]}
        return rows if len(rows) == len(bodies) else None

    rows = await wait_until(list_rows)
    listed = [rows[response.headers["x-request-id"]] for response in responses]
    assert [(row["question"], row["input_tokens"]) for row in listed] == [
        ("before", 10),
        ("", 10),
        ("after", 10),
        ("", 10),
    ]


async def test_oversized_request_is_logged_without_bodies(start_gateway, tmp_path):
    await check_oversized_request_is_counted(start_gateway, tmp_path)


async def test_oversized_request_is_logged_without_bodies_on_kafka(start_gateway, tmp_path, cluster):
    await check_oversized_request_is_counted(start_gateway, tmp_path, **cluster)
