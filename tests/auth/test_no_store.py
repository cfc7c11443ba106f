"""The life cycle of a no-store request's text. The policy matrix covers each entry point."""

import json
import threading
import time
from contextlib import aclosing
from dataclasses import replace
from unittest import mock

import pytest

from bus.events.requests import Outcome, Request, RequestReceived
from bus.protocols import Record
from edge.app.backends import open_store
from edge.cli.commands.load import generate_load as load_command
from moebus.config.settings import Config
from moebus.core.caller import Caller
from moebus.core.chat import ChatRequest
from stages.runtime.checkpoints import CheckpointStore
from stages.runtime.no_store import JOB_RESULT_TTL_S
from tests.auth.entry_points import create_key, scan_data_directory, scan_long_lived_topics, send_kafka_job
from tests.auth.keys import ADMIN_HEADERS
from tests.replay.support import invoke_command, run_replay
from tests.support import pipeline_config
from tests.support.running import create_http_client, wait_until, write_config
from tests.support.scripted import MockResponse

MARKER = "zqsecret"
NO_STORE = {"cache-control": "no-store"}
CHAT = "/v1/chat/completions"


async def wait_for_events(gateway, topic, event_count):
    async def read_events():
        events = await gateway.read_events(topic)
        return events if len(events) >= event_count else None

    return await wait_until(read_events)


async def list_dead_letters(gateway, letter_count):
    await wait_for_records(gateway, "dead.letters", letter_count)
    return (await gateway.http.get("/v1/dead-letters", headers=ADMIN_HEADERS)).json()["dead_letters"]


async def wait_for_records(gateway, topic, record_count):
    async def read_records():
        async with aclosing(gateway.edge.log.read(topic)) as records:
            all_records = [record async for record in records]
        return all_records if len(all_records) >= record_count else None

    return await wait_until(read_records)


async def test_a_streamed_request_is_never_written_while_it_runs(gateway, upstream):
    release = threading.Event()
    upstream.script = pipeline_config.build_script(
        science=f"About {MARKER}.", judge=MockResponse(f"{MARKER} it is.", release_event=release)
    )
    body = pipeline_config.build_chat_body(f"{pipeline_config.TWO_PART_QUESTION} {MARKER}", stream=True)
    async with gateway.http.stream("POST", CHAT, json=body, headers=NO_STORE) as response:
        await wait_until(lambda: "judge" in upstream.models_called)
        paths_while_running = scan_data_directory(gateway, MARKER)
        release.set()
        assert MARKER.encode() in await response.aread()
    await wait_for_events(gateway, "judge.done", 1)
    assert paths_while_running == scan_data_directory(gateway, MARKER) == []


async def test_a_kill_ends_an_interactive_request_and_resumes_a_job(tmp_path, upstream, spawn_process, start_gateway):
    release = threading.Event()
    upstream.script = pipeline_config.build_script(judge=MockResponse(f"{MARKER} it is.", release_event=release))
    write_config(tmp_path, pipeline_config.build_config(upstream))
    server, body = (
        spawn_process("serve", "--port", "0").wait_until_ready(),
        pipeline_config.build_chat_body(f"{pipeline_config.TWO_PART_QUESTION} {MARKER}"),
    )
    async with create_http_client(server.url, headers=NO_STORE) as http:
        assert (await http.post("/v1/jobs", json=body | {"id": "job"})).status_code == 202
        async with http.stream("POST", CHAT, json=body | {"stream": True}) as response:
            await wait_until(lambda: upstream.models_called.count("judge") == 2)
            server.stop(kill=True)
    release.set()
    upstream.requests.clear()

    gateway = await start_gateway()
    assert (await gateway.http.get("/v1/jobs/job?wait=30")).json()["answer"] == f"{MARKER} it is."

    async def read_outcomes():
        outcomes = {
            (event["id"], event["status"], event["usage"]["input_tokens"])
            for event in await gateway.read_events("judge.done")
        }
        return outcomes if len(outcomes) >= 2 else None

    assert await wait_until(read_outcomes) == {("job", "ok", 40), (response.headers["x-request-id"], "error", 30)}
    assert upstream.models_called == ["judge"]
    await wait_until(lambda: len(scan_data_directory(gateway, MARKER)) == 1)
    assert scan_data_directory(gateway, "sky") == []


async def test_a_job_result_expires_and_the_job_does_not_run_again(gateway, upstream):
    upstream.script = pipeline_config.build_script(general=f"It is {MARKER}.")
    job = pipeline_config.build_chat_body("What is the password?", "solo", id="job")
    assert MARKER in (await gateway.http.post("/v1/jobs?wait=30", json=job, headers=NO_STORE)).json()["answer"]
    await wait_until(lambda: not scan_data_directory(gateway, "the password"))
    for elapsed_s, expected_status in ((JOB_RESULT_TTL_S - 60, 200), (JOB_RESULT_TTL_S + 1, 404)):
        with mock.patch("moebus.store.body_stores.time", mock.Mock(time=lambda s=elapsed_s: time.time() + s)):
            await gateway.edge.services.store.delete_expired_bodies()
        for path in ("/v1/jobs/job", "/v1/jobs/job/events"):
            response = await gateway.http.get(path)
            assert (response.status_code, MARKER in response.text) == (expected_status, expected_status == 200)
    repeat = await gateway.http.post("/v1/jobs", json=job, headers=NO_STORE)
    assert repeat.status_code == 404 and "expired after 15 minutes" in repeat.text
    assert upstream.models_called == ["general"] and scan_data_directory(gateway, MARKER) == []


@pytest.mark.parametrize("backend", ["sqlite", pytest.param("valkey", marks=pytest.mark.servers)])
async def test_first_outcome_remains_final_after_its_text_is_deleted(backend, request, tmp_path):
    config = Config(redis=request.getfixturevalue("valkey")) if backend == "valkey" else Config()
    no_store_request = Request(Caller("ann"), ChatRequest([]), 0.0, remember=False, edge="edge")
    event = RequestReceived(id="id", owner="ann", request=no_store_request)
    async with open_store(config, tmp_path) as store:
        first = Outcome("first", finish="length")
        assert await CheckpointStore.from_event(store, event).commit_outcome(first) == first
        assert await CheckpointStore.from_event(store, event).commit_outcome(Outcome("second")) == first
        await CheckpointStore.from_event(store, event).delete_checkpoint_text()
        assert await CheckpointStore.from_event(store, event).commit_outcome(Outcome("third")) == replace(
            first, answer=None, redacted=True
        )


@pytest.mark.parametrize("status", [403, 429, 500])
async def test_an_upstream_error_that_quotes_the_prompt_is_not_stored(start_gateway, upstream, status):
    gateway = await start_gateway(aliases={"pair": ["broken@lab", "general@lab"]}, log_bodies=True)
    upstream.script = pipeline_config.build_script(
        broken=MockResponse(status=status, raw={"error": {"message": f"Flagged: {MARKER}"}})
    )
    response = await gateway.http.post(CHAT, json=pipeline_config.build_chat_body(MARKER, "pair"), headers=NO_STORE)
    assert MARKER in response.json()["moebus"]["attempts"][0]["reason"]
    assert f"HTTP {status}" in json.dumps(await wait_for_events(gateway, "direct.done", 1))
    assert f"HTTP {status}" in (await gateway.http.get("/v1/calls")).text
    await gateway.edge.services.pool.failover.breaker.sync()
    assert scan_data_directory(gateway, MARKER) == []


async def test_embeddings_and_text_completions_obey_no_store(start_gateway, upstream):
    upstream.pages["/v1/embeddings"] = {"data": [{"index": 0, "embedding": [0.5]}]}
    upstream.pages["/v1/completions"] = {"choices": [{"index": 0, "text": MARKER, "finish_reason": "stop"}]}
    gateway = await start_gateway(embedders=["vectors@lab"], log_bodies=True)
    for path, body in (
        ("/v1/embed", {"text": MARKER}),
        ("/v1/embeddings", {"model": "vectors@lab", "input": MARKER}),
        ("/v1/completions", {"model": "general@lab", "prompt": MARKER}),
    ):
        response = await gateway.http.post(path, json=body, headers=NO_STORE)
        assert response.status_code == 200, response.text
    await wait_for_events(gateway, "direct.done", 3)
    assert scan_data_directory(gateway, MARKER) == []


async def test_the_dead_letter_of_a_failed_job_has_no_body(start_gateway, upstream):
    upstream.script = pipeline_config.build_script(
        general=MockResponse(status=500, raw={"error": {"message": f"Crashed on {MARKER}"}})
    )
    gateway = await start_gateway(job_attempts=1)
    response = await gateway.http.post(
        "/v1/jobs?wait=30", json=pipeline_config.build_chat_body(MARKER, "solo", id="job"), headers=NO_STORE
    )
    assert response.json()["status"] == "error"
    (dead_letter,) = await list_dead_letters(gateway, 1)
    assert (dead_letter["request_id"], dead_letter["preview"]) == ("job", "")
    assert (await gateway.http.post(f"/v1/dead-letters/{dead_letter['id']}/redrive")).status_code == 409
    assert {path.split("/")[0] for path in scan_data_directory(gateway, MARKER)} <= {"no-store"}


async def test_readers_hide_no_store_requests_that_were_logged_with_their_text(gateway, upstream, tmp_path):
    await gateway.http.post(CHAT, json=pipeline_config.build_chat_body("What is the capital of France?", "solo"))
    await gateway.http.post(CHAT, json=pipeline_config.build_chat_body(MARKER, "solo"), headers=NO_STORE)
    stored = next(event for event in await wait_for_events(gateway, "judge.done", 2) if event["request"]["remember"])
    legacy = json.loads(json.dumps(stored).replace("France", MARKER)) | {"id": "legacy"}
    legacy["request"]["remember"] = False
    del legacy["redacted"]
    value = json.dumps(legacy, separators=(",", ":")).encode()
    letter_headers = {"dead.id": "old", "dead.topic": "judge.done", "dead.message": MARKER}
    await gateway.edge.bus.publish([Record("judge.done", value), Record("dead.letters", value, None, letter_headers)])

    for path in ("/v1/requests", "/v1/requests.csv", "/v1/requests/legacy"):
        response = await gateway.http.get(path)
        assert "legacy" in response.text and MARKER not in response.text
    assert (await gateway.http.get(f"/v1/requests?q={MARKER}")).json()["data"] == []
    (dead_letter,) = await list_dead_letters(gateway, 1)
    assert dead_letter["preview"] == "" and MARKER not in dead_letter["message"]
    assert (await gateway.http.post("/v1/dead-letters/old/redrive")).status_code == 409

    upstream.requests.clear()
    assert (await run_replay(gateway.options, "--template", "team"))["skipped"] == {"no_store": 2}
    load_run = await invoke_command(load_command, gateway.options, "--url", gateway.url, "--json")
    assert json.loads(load_run.output)["skipped"] == {"no_store": 2}
    assert upstream.requests and not any(MARKER in request.text for request in upstream.requests)


async def test_rejected_kafka_jobs_are_not_stored(admin_key_env, start_gateway, cluster, upstream):
    gateway = await start_gateway(**cluster)
    private_key, revoked_key = await create_key(gateway, store_bodies=False), await create_key(gateway)
    assert (await gateway.http.delete(f"/v1/keys/{revoked_key.id}", headers=ADMIN_HEADERS)).is_success
    job = pipeline_config.build_chat_body(MARKER, "solo")
    cases = (
        (job | {"temperature": MARKER}, {"CACHE-CONTROL": "max-age=0, No-Store"}, 400),
        (job | {"model": "unknown", "key_id": private_key.id}, {}, 404),
        (job | {"owner": "another"}, {"key_id": private_key.id}, 403),
        (job, {"key_id": revoked_key.id}, 401),
        (job, {"key_id": "unknown"}, 401),
        (job, NO_STORE | {"local_only": "yes"}, 400),
        (job | {"local_only": "yes"}, NO_STORE, 400),
        (job | {"key_id": [private_key.id]}, {}, 401),
    )
    for body, headers, expected_status in cases:
        assert (await send_kafka_job(gateway, body, headers)).status == expected_status, (body, headers)
    await gateway.edge.bus.publish([Record("request.received", b"{" + MARKER.encode(), None, NO_STORE)])
    assert len(await list_dead_letters(gateway, len(cases) + 1)) == len(cases) + 1
    await wait_for_events(gateway, "judge.done", len(cases) + 1)
    assert upstream.requests == [] and await scan_long_lived_topics(gateway, MARKER) == []

    response = await send_kafka_job(gateway, job, {"key_id": private_key.id})
    assert (await gateway.http.get(f"/v1/jobs/{response.request_id}", headers=private_key.headers)).json()["answer"]
    http_response = await gateway.http.post("/v1/jobs", json=job | {"key_id": "other"}, headers=private_key.headers)
    assert (http_response.status_code, http_response.json()["error"]["param"]) == (400, "key_id")


async def test_a_redacted_job_counts_its_full_size_against_the_byte_limit(start_gateway, upstream, monkeypatch):
    monkeypatch.setattr("stages.runtime.jobs.concurrency.JobConcurrencyLimit.get_max_bytes", lambda self: 10_000)
    release = threading.Event()
    upstream.script = pipeline_config.build_script(general=MockResponse("Done.", release_event=release))
    gateway = await start_gateway()
    for job_id in ("first", "second"):
        await gateway.http.post(
            "/v1/jobs", json=pipeline_config.build_chat_body("word " * 4000, "solo", id=job_id), headers=NO_STORE
        )
    await wait_until(lambda: upstream.requests)
    second_status = (await gateway.http.get("/v1/jobs/second")).json()["status"]
    release.set()
    assert second_status == "queued"
    assert (await gateway.http.get("/v1/jobs/second?wait=30")).json()["answer"] == "Done."
