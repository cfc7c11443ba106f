"""Jobs over HTTP. They work the same on both buses, so these run on the embedded one."""

import asyncio
import json
import re
import threading
from dataclasses import replace

import jsonschema
import pytest

from bus.events.requests import build_request_key
from stages.registry import REGISTRY
from tests.support import pipeline_config
from tests.support.pipeline_config import REPLIES, TWO_PART_QUESTION, build_chat_body
from tests.support.running import create_http_client, wait_until, write_config
from tests.support.scripted import MockResponse

WAIT_PARAMS = {"wait": 30}


def parse_events(text):
    blocks = [
        dict(line.split(": ", 1) for line in block.splitlines()) for block in text.split("\n\n") if "id: " in block
    ]
    return [(block["id"], block["event"], json.loads(block["data"])) for block in blocks]


def build_answer(events):
    text = ""
    for _, kind, data in events:
        text = "" if kind == "reset" else text + data["text"] if kind == "delta" else text
    return text


@pytest.fixture
def fast_retries(tuning):
    tuning.update(job_retry_initial_delay_s=0.01, job_retry_max_delay_s=0.01)


async def test_same_job_id_is_idempotent_and_different_body_conflicts(gateway, upstream):
    job, http = build_chat_body(TWO_PART_QUESTION, id="set/1"), gateway.http
    replies = await asyncio.gather(*(http.post("/v1/jobs", json=job, params=WAIT_PARAMS) for _ in range(5)))
    result = replies[0].json()
    assert (result["id"], result["status"], result["answer"]) == ("set/1", "ok", REPLIES["judge"])
    assert all(reply.json() == result for reply in replies)
    assert sorted(upstream.models_called) == ["creative_writing", "judge", "planner", "science"]

    assert (await http.post("/v1/jobs", json=build_chat_body("Something else", id="set/1"))).status_code == 409
    assert (await http.get("/v1/jobs/set/1")).json() == result
    assert (await http.get("/v1/jobs/set/2")).status_code == 404

    chat = await http.post("/v1/chat/completions", json=build_chat_body("Hi", "solo"))
    assert (await http.post("/v1/jobs", json=build_chat_body("Ho", id=chat.headers["x-request-id"]))).status_code == 409

    keyed = [
        await http.post("/v1/jobs", json=build_chat_body(q), headers={"idempotency-key": "k"})
        for q in ("Hi", "Hi", "Ho")
    ]
    assert (keyed[0].status_code, keyed[0].json()["id"], keyed[2].status_code) == (202, keyed[1].json()["id"], 409)


async def test_invalid_job_error_names_field(gateway):
    deep = {"metadata": json.loads("[" * 150 + "]" * 150)}
    for changes, status, param in (
        ({"id": ""}, 400, "id"),
        ({"id": "a/events"}, 400, "id"),
        ({"version": 2}, 400, "version"),
        ({"reply_to": "mine"}, 400, "reply_to"),
        ({"messages": "Hi"}, 400, "messages"),
        ({"model": "nope"}, 404, "model"),
        (deep, 400, "body"),
    ):
        reply = await gateway.http.post("/v1/jobs", json=build_chat_body("Hi") | changes)
        assert (reply.status_code, reply.json()["error"]["param"]) == (status, param)
    assert (await gateway.http.post("/v1/jobs", json=[])).status_code == 400
    assert await gateway.read_events("request.received") == []


async def test_job_enforces_key_restrictions_and_ownership(start_gateway, upstream):
    endpoints = {"lab": upstream.endpoint(), "cloud": upstream.endpoint(local=False)}
    http = (await start_gateway(endpoints=endpoints)).http
    admin = {"x-api-key": (await http.post("/v1/keys", json={"owner": "root", "admin": True})).json()["secret"]}

    async def create_key(owner, **settings):
        response = await http.post("/v1/keys", json={"owner": owner, **settings}, headers=admin)
        return {"x-api-key": response.json()["secret"]}

    async def run_job(headers, model, **fields):
        return (
            await http.post(
                "/v1/jobs", json=build_chat_body("Hi", model, **fields), params=WAIT_PARAMS, headers=headers
            )
        ).json()

    ann, bob = await create_key("ann", models=["solo"]), await create_key("bob", local_only=True)
    assert (await run_job(ann, "solo", id="1"))["status"] == "ok"
    assert (await run_job(ann, "team"))["error"]["code"] == "forbidden"
    assert (await run_job(bob, "solo", owner="ann"))["error"]["code"] == "forbidden"
    assert (await run_job(bob, "general@cloud"))["error"]["code"] == "forbidden"
    assert len(upstream.requests) == 1
    for method, path in (("GET", "1"), ("DELETE", "1"), ("GET", "1/events")):
        assert (await http.request(method, f"/v1/jobs/{path}", headers=bob)).status_code == 404
    assert (await http.get("/v1/jobs/1?owner=ann", headers=admin)).json()["status"] == "ok"
    assert (await http.get("/v1/dead-letters", headers=ann)).status_code == 403

    budget_key = await create_key("eve", tokens_per_day=10)
    assert (await run_job(budget_key, "general@lab"))["status"] == "ok"
    assert (await run_job(budget_key, "general@lab"))["error"]["code"] == "budget_exceeded"


async def test_cancel_stops_running_job_and_skips_queued_job(start_gateway, upstream):
    upstream.script = pipeline_config.build_script(general=MockResponse("One two.", release_event=threading.Event()))
    gateway = await start_gateway(job_concurrency=1)
    for name in ("running", "queued"):
        await gateway.http.post("/v1/jobs", json=build_chat_body(name, "solo", id=name))
    await wait_until(lambda: upstream.requests)
    for name in ("queued", "running"):
        assert (await gateway.http.get(f"/v1/jobs/{name}")).json()["status"] == name
        assert (await gateway.http.delete(f"/v1/jobs/{name}")).json()["error"]["code"] == "cancelled"

    async def are_cancelled():
        return {
            completed["id"]: completed["error"]["code"] for completed in await gateway.read_events("judge.done")
        } == expected

    expected = {"running": "cancelled", "queued": "cancelled"}
    await wait_until(are_cancelled)
    await wait_until(lambda: upstream.requests[0].disconnected)
    assert len(upstream.requests) == 1


async def test_interrupted_answer_is_reset_and_events_resume_from_any_id(gateway, upstream, fast_retries):
    responses = iter(
        [
            MockResponse("A first try that breaks.", disconnect_after=3),
            MockResponse("The second try holds.", chunk_delay=0.1),
        ]
    )
    upstream.script = pipeline_config.build_script(general=lambda request: next(responses))
    await gateway.http.post("/v1/jobs", json=build_chat_body("Hi", "solo", id="j"))
    events = parse_events((await gateway.http.get("/v1/jobs/j/events")).text)
    assert "reset" in [kind for _, kind, _ in events]
    assert build_answer(events) == events[-1][2]["answer"] == "The second try holds."
    for count, (event_id, _, _) in enumerate(events[:-1], 1):
        resumed_events = parse_events(
            (await gateway.http.get("/v1/jobs/j/events", headers={"last-event-id": event_id})).text
        )
        assert build_answer(events[:count] + resumed_events) == "The second try holds."
    assert (await gateway.http.get("/v1/jobs/j/events", headers={"last-event-id": events[-1][0]})).status_code == 204


async def test_time_between_steps_does_not_count_toward_job_deadline(gateway, monkeypatch):
    plan = REGISTRY.stages["plan"].handler

    async def backdate_trace(event, context):
        event.trace[:] = [replace(step, started_at=step.started_at - 86_400) for step in event.trace]
        return await plan(event, context)

    monkeypatch.setitem(vars(REGISTRY.stages["plan"]), "handler", backdate_trace)
    result = (await gateway.http.post("/v1/jobs", json=build_chat_body("Hi", "solo"), params=WAIT_PARAMS)).json()
    assert result["answer"] == REPLIES["general"]


async def test_retry_after_beyond_deadline_fails_job(gateway, upstream):
    upstream.script = pipeline_config.build_script(
        general=MockResponse("Quota used.", status=429, headers={"retry-after": "7200"})
    )
    result = (await gateway.http.post("/v1/jobs", json=build_chat_body("Hi", "general@lab"), params=WAIT_PARAMS)).json()
    assert result["error"]["code"] == "rate_limited"
    assert (await gateway.http.get("/v1/dead-letters")).json()["total"] == 1


async def test_failed_job_has_outcome_when_its_dead_letter_is_refused(start_gateway, upstream, tmp_path):
    topics = tmp_path / "topics.yaml"
    topics.write_text("topics: {dead.letters: {max_message_bytes: 100}}")
    upstream.script = pipeline_config.build_script(
        general=MockResponse("Quota used.", status=429, headers={"retry-after": "7200"})
    )
    http = (await start_gateway(topics=str(topics))).http
    result = (await http.post("/v1/jobs", json=build_chat_body("Hi", "general@lab"), params={"wait": 10})).json()
    assert (result["status"], result["error"]["code"]) == ("error", "rate_limited")
    assert (await http.get("/v1/dead-letters")).json()["total"] == 0


async def test_job_lost_from_store_finishes_and_releases_slot(start_gateway, upstream, tuning):
    tuning["job_check_interval_s"] = 0.05
    release, gateway = threading.Event(), await start_gateway(job_concurrency=1)
    upstream.script = pipeline_config.build_script(general=MockResponse("Done.", release_event=release))
    await gateway.http.post("/v1/jobs", json=build_chat_body("First", "solo", id="lost"))
    await wait_until(lambda: upstream.requests)
    await gateway.edge.jobs.store.delete(f"request:{build_request_key('admin', 'lost')}")
    release.set()
    assert (await gateway.http.post("/v1/jobs", json=build_chat_body("Next", "solo"), params=WAIT_PARAMS)).json()[
        "answer"
    ] == "Done."
    assert (await gateway.http.get("/v1/jobs/lost")).json()["answer"] == "Done."


async def test_repeatedly_failing_job_is_dead_lettered_and_can_be_redriven(
    start_gateway, upstream, fast_retries, monkeypatch
):
    def raise_error(event, context):
        raise ZeroDivisionError

    http = (await start_gateway()).http
    with monkeypatch.context() as patch:
        patch.setitem(vars(REGISTRY.stages["plan"]), "handler", raise_error)
        failed = (await http.post("/v1/jobs", json=build_chat_body("Hi", "solo", id="j"), params=WAIT_PARAMS)).json()
    assert failed["error"]["code"] == "internal"
    (letter,) = (await http.get("/v1/dead-letters")).json()["dead_letters"]
    assert (letter["stage"], letter["request_id"], letter["code"]) == ("plan", "j", "internal")

    job_id = (await http.post(f"/v1/dead-letters/{letter['id']}/redrive")).json()["job_id"]
    assert (await http.get(f"/v1/jobs/{job_id}", params=WAIT_PARAMS)).json()["answer"] == REPLIES["general"]
    assert (await http.get("/v1/jobs/j")).json() == failed
    assert (await http.get("/v1/dead-letters")).json()["total"] == 0
    assert (await http.post(f"/v1/dead-letters/{letter['id']}/redrive")).status_code == 404


async def test_job_fails_after_job_attempts(start_gateway, upstream, fast_retries):
    upstream.script = pipeline_config.build_script(
        general=lambda request: MockResponse("Never whole, this one.", disconnect_after=3)
    )
    http = (await start_gateway(job_attempts=2)).http
    result = (await http.post("/v1/jobs", json=build_chat_body("Hi", "solo"), params=WAIT_PARAMS)).json()
    assert (result["status"], result["answer"]) == ("error", None)
    assert (await http.get("/v1/dead-letters")).json()["dead_letters"][0]["code"] == result["error"]["code"]


async def test_records_match_published_schemas(gateway):
    job = build_chat_body("Explain why the sky is blue, and how a prism splits light.", id=7, expected="Blue")
    result = (await gateway.http.post("/v1/jobs", json=job, params=WAIT_PARAMS)).json()
    (completed,) = await wait_until(lambda: gateway.read_events("judge.done"))
    for name, record in (("job", job), ("result", result), ("judge.done", completed)):
        schema = (await gateway.http.get(f"/schemas/{name}.json")).json()
        jsonschema.validate(record, schema)
        assert not jsonschema.Draft202012Validator(schema).is_valid(record | {"id": []})

    # The first job's answer needs a review, so only this one reaches `ingest`.
    await gateway.http.post(
        "/v1/jobs", json=build_chat_body("What is the capital of France?", "solo"), params=WAIT_PARAMS
    )
    document = (await gateway.http.get("/asyncapi.json")).json()
    # AsyncAPI's schemas are JSON Schema's draft 7, and it has a `discriminator` of its own.
    assert not re.search('"(discriminator|prefixItems)"', json.dumps(document))
    assert document["operations"]["expert"]["channel"] == {"$ref": "#/channels/plan.created"}
    for stage in map(REGISTRY.stages.get, REGISTRY.process_groups):
        payload = document["channels"][stage.topic]["messages"]["event"]["payload"]
        for event in await wait_until(lambda topic=stage.topic: gateway.read_events(topic)):
            jsonschema.Draft7Validator(payload | {"components": document["components"]}).validate(event)


async def test_embedded_bus_persists_jobs_and_calls_across_kill(spawn_process, upstream, tmp_path):
    upstream.script = pipeline_config.build_script(judge=MockResponse("Never sent.", release_event=threading.Event()))
    write_config(tmp_path, pipeline_config.build_config(upstream, job_concurrency=2))
    server = spawn_process("serve", "--port", "0").wait_until_ready()
    async with create_http_client(server.url) as http:
        for number in range(5):
            await http.post("/v1/jobs", json=build_chat_body(f"{TWO_PART_QUESTION} {number}", id=number))
    await wait_until(lambda: upstream.models_called.count("judge") == 2)
    server.stop(kill=True)

    upstream.script = pipeline_config.build_script()
    async with create_http_client(spawn_process("serve", "--port", "0").wait_until_ready().url) as http:
        for number in range(5):
            assert (await http.get(f"/v1/jobs/{number}", params=WAIT_PARAMS)).json()["answer"] == REPLIES["judge"]
    assert [upstream.models_called.count(name) for name in ("planner", "science", "judge")] == [5, 5, 7]


async def test_undecodable_event_returns_error(gateway, monkeypatch):
    publish = gateway.edge.bus.publish

    def set_future_version(record):
        return replace(record, value=b'{"version": 2}', event=None) if record.topic == "tier.classified" else record

    monkeypatch.setattr(gateway.edge.bus, "publish", lambda records: publish([*map(set_future_version, records)]))
    chat = await gateway.http.post("/v1/chat/completions", json=build_chat_body("Hi", "solo"))
    assert (chat.status_code, "cannot read its event" in chat.text) == (500, True)
    result = (
        await gateway.http.post("/v1/jobs", json=build_chat_body("Hi", "solo", id="a:b"), params=WAIT_PARAMS)
    ).json()
    (completed,) = await wait_until(lambda: gateway.read_events("judge.done"))
    assert (completed["id"], completed["error"], result["error"]["code"]) == ("a:b", result["error"], "internal")
    assert (await gateway.http.get("/v1/dead-letters")).json()["total"] == 2
