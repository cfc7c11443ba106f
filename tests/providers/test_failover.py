import asyncio
import socket
import threading
import time
from itertools import cycle

import pytest

from moebus.core.caller import Caller, Priority
from moebus.providers.failover.circuit_breaker import CircuitBreaker
from moebus.store.protocols import StoreUnavailableError
from moebus.store.sqlite import SqliteStore
from tests.providers.support import RecordingSink, build_request, configure_one_model, configure_three_models
from tests.support import pipeline_config
from tests.support.running import wait_until
from tests.support.scripted import MockResponse
from tests.support.scripted_dialects import encode_event

ANSWER = "Hello there."
RATE_LIMIT_BODY = {"error": {"code": 429, "message": "slow down"}}
ERROR_FINISH_BODY = {"choices": [{"index": 0, "delta": {}, "message": {}, "finish_reason": "error"}], "usage": None}


def respond_with_200(body):
    return lambda request: MockResponse(raw=[encode_event(body)] if request.body.get("stream") else body)


FAULTS = {
    **{
        f"HTTP {status}": MockResponse("no", status=status)
        for status in (401, 402, 403, 404, 410, 429, 500, 502, 503, 529)
    },
    "timeout": MockResponse(ANSWER, delay=60),
    "error in a 200": respond_with_200(RATE_LIMIT_BODY),
    "JSON in place of a stream": MockResponse(raw=RATE_LIMIT_BODY),
    "finish reason error": respond_with_200(ERROR_FINISH_BODY),
    "a web page": MockResponse(raw=[b"<html>Bad gateway</html>"]),
    "an empty reply": MockResponse(raw=[b""]),
    "connection reset": MockResponse(ANSWER, disconnect_after=0),
}


@pytest.fixture
def closed_port():
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved_socket.getsockname()[1]}/v1"


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
async def test_failed_model_fails_over_and_is_then_skipped(start_harness, upstream, fault, streamed):
    upstream.script = pipeline_config.build_script(a=FAULTS[fault])
    harness, sink = (
        await start_harness(configure_three_models(upstream, timeout_s=0.2 if fault == "timeout" else None)),
        RecordingSink(),
    )
    reply = await harness.chat(sink=sink if streamed else None)
    assert (reply.text, reply.model, sink.text) == (ANSWER, "b@two", ANSWER * streamed)
    assert [(attempt.model, attempt.reason[:7]) for attempt in reply.attempts] == [("a@one", "failed:")]
    assert (await harness.chat()).attempts[0].reason.startswith("backoff:")
    assert upstream.models_called.count("a") <= 1


async def test_1000_requests_succeed_while_first_provider_fails(start_gateway, upstream, monkeypatch):
    monkeypatch.setattr(
        CircuitBreaker, "record_failure", lambda *_: None
    )  # so that every request reaches the failing provider
    faults = cycle(FAULTS.values())
    upstream.script = pipeline_config.build_script(
        a=lambda request: fault(request) if callable(fault := next(faults)) else fault
    )
    gateway = await start_gateway(**configure_three_models(upstream, timeout_s=1.5), models=[], templates={})
    slots = asyncio.Semaphore(20)

    async def send_request(number):
        async with slots:
            body = pipeline_config.build_chat_body(f"Question {number}", "all", stream=number % 2 == 0)
            reply = await gateway.http.post("/v1/chat/completions", json=body)
        return reply.status_code == 200 and reply.text.count("Hello") == 1 and '"error"' not in reply.text

    assert sum(await asyncio.gather(*map(send_request, range(1000)))) == 1000
    assert upstream.models_called.count("b") == 1000
    stream_modes = {request.body.get("stream", False) for request in upstream.requests if request.model == "a"}
    assert stream_modes == {False, True}


async def test_unreachable_endpoint_is_skipped_for_all_models(start_harness, upstream, closed_port):
    harness = await start_harness(configure_three_models(upstream, url=closed_port))
    assert (await harness.chat()).model == "b@two"
    assert harness.get_circuit_state("other@one").failing


async def test_circuit_closes_after_one_successful_probe(start_harness, upstream, advance_clock):
    upstream.script = pipeline_config.build_script(a=MockResponse("down", status=500))
    harness = await start_harness(configure_three_models(upstream))
    await harness.chat()
    advance_clock(21)
    release = threading.Event()
    upstream.script = pipeline_config.build_script(a=MockResponse(ANSWER, release_event=release))
    probe = asyncio.create_task(harness.chat())
    await wait_until(lambda: upstream.models_called.count("a") == 2)
    assert (await harness.chat()).model == "b@two"
    release.set()
    assert [(await probe).model, (await harness.chat()).model] == ["a@one", "a@one"]


async def test_probe_excludes_other_calls_until_cancelled(start_harness, upstream, advance_clock):
    upstream.script = pipeline_config.build_script(a=MockResponse("down", status=500))
    harness = await start_harness(configure_three_models(upstream))
    await harness.chat()
    advance_clock(21)
    upstream.script = pipeline_config.build_script(a=MockResponse(ANSWER, delay=60))
    probe = asyncio.create_task(harness.chat())
    await wait_until(lambda: upstream.models_called.count("a") == 2)
    upstream.script = pipeline_config.build_script()
    advance_clock(100)
    assert (await harness.chat()).model == "b@two"
    probe.cancel()
    await asyncio.wait([probe])
    assert (await harness.chat()).model == "a@one"


async def test_local_model_timeout_fails_over_all_queued_calls(start_harness, upstream):
    upstream.script = pipeline_config.build_script(a=MockResponse(ANSWER, delay=60))
    settings = configure_three_models(upstream, max_concurrency=1) | {"tuning": {"local_failover_timeout_s": 0.5}}
    settings["endpoints"]["two"]["timeout_s"] = 60
    harness = await start_harness(settings)
    replies = await asyncio.gather(*(harness.chat() for _ in range(3)))
    assert [reply.model for reply in replies] == ["b@two"] * 3
    assert sorted(reply.attempts[0].reason[:7] for reply in replies) == ["backoff", "backoff", "failed:"]


async def test_failing_model_is_tried_when_no_fallback_exists(start_harness, upstream):
    upstream.script = pipeline_config.build_script(m=MockResponse("down", status=500))
    harness = await start_harness(configure_one_model(upstream))
    assert (await harness.expect_error()).code == "unavailable"
    upstream.script = pipeline_config.build_script()
    assert (await harness.chat()).text == ANSWER


async def test_429_backs_off_29_seconds_without_marking_failure(start_harness, upstream, advance_clock):
    upstream.script = pipeline_config.build_script(a=MockResponse("slow down", status=429))
    harness = await start_harness(configure_three_models(upstream))
    await harness.chat()
    circuit = harness.get_circuit_state("a@one")
    assert (circuit.failing, round(circuit.until - circuit.at)) == (False, 29)
    assert harness.get_circuit_state("other@one") is None
    upstream.script = pipeline_config.build_script()
    advance_clock(29)
    assert [reply.model for reply in await asyncio.gather(harness.chat(), harness.chat())] == ["a@one", "a@one"]


async def test_backoff_reaches_other_processes_after_failed_write(start_harness, upstream, monkeypatch):
    async def fail_once(*_):
        monkeypatch.setattr(SqliteStore, "set_field", set_field)
        raise StoreUnavailableError

    set_field = SqliteStore.set_field
    upstream.script = pipeline_config.build_script(a=MockResponse("slow down", status=429))
    first, second = (
        await start_harness(configure_three_models(upstream)),
        await start_harness(configure_three_models(upstream)),
    )
    monkeypatch.setattr(SqliteStore, "set_field", fail_once)
    await first.chat()
    await wait_until(lambda: second.get_circuit_state("a@one"))
    assert (await second.chat()).model == "b@two"
    assert upstream.models_called.count("a") == 1


@pytest.mark.parametrize(("priority", "calls"), [(Priority.INTERACTIVE, 2), (Priority.JOB, 4)])
async def test_short_backoff_is_retried_up_to_limit(start_harness, upstream, priority, calls):
    upstream.script = lambda request: MockResponse("slow down", status=429, headers={"retry-after": "0.2"})
    harness = await start_harness(configure_one_model(upstream))
    assert (await harness.expect_error(caller=Caller("ann", priority=priority))).code == "rate_limited"
    assert len(upstream.requests) == calls
    assert upstream.requests[1].received_at - upstream.requests[0].received_at >= 0.19


async def test_all_models_rate_limited_returns_shortest_retry_after(start_gateway, upstream):
    retry_delays = {"a": "90", "b": "40.5", "c": "300"}
    upstream.script = lambda request: MockResponse(
        "slow down", status=429, headers={"retry-after": retry_delays[request.model]}
    )
    gateway = await start_gateway(**configure_three_models(upstream), models=[], templates={})
    started_at = time.time()
    for _ in range(2):
        reply = await gateway.http.post("/v1/chat/completions", json=pipeline_config.build_chat_body("Hi", "all"))
        assert reply.status_code == 429
        assert 40.5 - (time.time() - started_at) <= int(reply.headers["retry-after"]) <= 41
    assert len(upstream.requests) == 3


async def test_pinned_model_does_not_fail_over(start_harness, upstream):
    upstream.script = pipeline_config.build_script(
        a=MockResponse("out of memory", status=500), typo=MockResponse("no such model", status=404)
    )
    harness = await start_harness(configure_three_models(upstream))
    assert "a@one: failed: HTTP 500: out of memory" in (await harness.expect_error("a@one")).message
    assert (await harness.expect_error("typo@one")).code == "model_not_found"
    assert upstream.models_called == ["a", "typo"]


async def test_invalid_request_does_not_fail_over(start_harness, upstream):
    upstream.script = pipeline_config.build_script(a=MockResponse("messages[0] is malformed", status=400))
    harness = await start_harness(configure_three_models(upstream))
    error = await harness.expect_error()
    assert (error.code, upstream.models_called, harness.get_circuit_state("a@one")) == ("invalid_request", ["a"], None)


@pytest.mark.parametrize("kind", ["openai", "ollama", "anthropic"])
async def test_stream_interrupted_after_first_token_does_not_fail_over(start_harness, upstream, kind):
    upstream.script = pipeline_config.build_script(a=MockResponse("one two three four", disconnect_after=2))
    harness, sink = await start_harness(configure_three_models(upstream, kind)), RecordingSink()
    assert (await harness.expect_error(sink=sink)).code == "interrupted"
    assert (sink.text, upstream.models_called) == ("one two", ["a"])


async def test_stream_without_finish_reason_is_interrupted(start_harness, upstream):
    upstream.script = pipeline_config.build_script(
        a=MockResponse(raw=[encode_event({"choices": [{"index": 0, "delta": {"content": "Half"}}]})])
    )
    assert (
        await (await start_harness(configure_three_models(upstream))).expect_error(sink=RecordingSink())
    ).code == "interrupted"


async def test_context_overflow_takes_precedence_over_other_failures(start_harness, upstream):
    too_long = MockResponse(
        "This model's maximum context length is 4096 tokens. However, you requested 5000 tokens", status=400
    )
    upstream.script = pipeline_config.build_script(
        a=too_long, b=MockResponse("down", status=500), c=MockResponse("down", status=500)
    )
    error = await (await start_harness(configure_three_models(upstream))).expect_error()
    assert (error.code, error.details["tokens"], error.details["limit"]) == ("context_overflow", 5000, 4096)


async def test_long_prompt_routes_to_larger_context_window(start_harness, upstream):
    models = [{"model": "a@one", "context_window": 100}, {"model": "b@two", "context_window": 1000}]
    harness = await start_harness(configure_three_models(upstream) | {"models": models})
    reply = await harness.chat(request=build_request("word " * 300))
    assert (reply.model, reply.attempts[0].reason) == ("b@two", "prompt 301 > max_ctx 100")


async def test_prompt_near_context_window_is_sent_upstream(start_harness, upstream):
    upstream.pages["/v1/models"] = {"data": [{"id": "m", "owned_by": "vllm", "max_model_len": 1000}]}
    harness = await start_harness(configure_one_model(upstream))
    assert (await harness.chat(request=build_request("word " * 1100))).text == ANSWER
    assert (await harness.expect_error(request=build_request("word " * 1400))).code == "context_overflow"


async def test_request_over_tpm_fails_over_without_backoff_or_overflow(start_harness, upstream):
    message = "Request too large for model on tokens per minute (TPM): Limit 8000, Requested 10000"
    upstream.script = pipeline_config.build_script(
        a=MockResponse(status=413, raw={"error": {"message": message, "code": "rate_limit_exceeded"}})
    )
    harness = await start_harness(configure_three_models(upstream))
    assert ((await harness.chat()).model, harness.get_circuit_state("a@one")) == ("b@two", None)
    assert (await harness.expect_error("a@one")).status == 503


@pytest.mark.parametrize("phase", ["plain", "before the first token", "mid-stream"])
async def test_cancellation_closes_upstream_and_releases_slot(start_harness, upstream, phase):
    blocked_response = (
        MockResponse(ANSWER, delay=60)
        if phase == "before the first token"
        else MockResponse(ANSWER, release_event=threading.Event())
    )
    upstream.script = lambda request: blocked_response if "stay" in request.text else ANSWER
    harness, sink = await start_harness(configure_one_model(upstream, max_concurrency=1)), RecordingSink()
    call = asyncio.create_task(harness.chat(request=build_request("stay"), sink=None if phase == "plain" else sink))
    await wait_until(lambda: upstream.requests and (sink.text or phase != "mid-stream"))
    call.cancel()
    await wait_until(lambda: upstream.requests[0].disconnected)
    assert (await harness.chat()).text == ANSWER


async def test_replicas_are_balanced_with_session_affinity(start_harness, upstream):
    release = threading.Event()
    upstream.script = lambda request: MockResponse(ANSWER, release_event=release)
    harness = await start_harness(
        configure_three_models(upstream) | {"models": [{"model": "m@one"}, {"model": "m@two"}]}
    )
    calls = [asyncio.create_task(harness.chat("m", build_request(f"Topic {number}"))) for number in range(10)]
    await wait_until(lambda: len(upstream.requests) == 10)
    release.set()
    models = [reply.model for reply in await asyncio.gather(*calls)]
    assert models.count("m@one") == 5
    for number, model in enumerate(models):
        follow_up = build_request(f"Topic {number}")
        follow_up.messages += build_request("And then?").messages
        assert (await harness.chat("m", follow_up)).model == model
