"""Errors, rate limits and cancellation in each client dialect."""

import asyncio
import os
import threading
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from tests.dialects.clients import (
    CLIENTS,
    UPSTREAMS,
    build_chunk,
    build_endpoints,
    build_minimal_body,
    parse_sse_events,
)
from tests.support.running import wait_until
from tests.support.scripted import MockResponse
from tests.support.scripted_dialects import encode_named_event

parametrize_clients = pytest.mark.parametrize("client", CLIENTS)
OVERFLOW_MESSAGES = {
    "chat": "This model's maximum context length is 8192 tokens. However, your messages resulted in 9000 tokens.",
    "messages": "prompt is too long: 9000 tokens > 8192 maximum",
}


@pytest.fixture
def start_failover_pair(start_gateway, upstream):
    """Start a gateway with the alias `both`: model `a` returns `first_response`, and model `b` returns "Hello."."""

    async def start_failover_pair(first_response, dialect="chat"):
        upstream.script = lambda request: first_response if request.model == "a" else "Hello."
        gateway = await start_gateway(endpoints=build_endpoints(upstream), aliases={"both": [f"a@{dialect}", "b@lab"]})
        return lambda client="chat", model="both", **overrides: gateway.http.post(
            CLIENTS[client].path, json=build_minimal_body(client, model, **overrides)
        )

    return start_failover_pair


def get_stream_error(client, events):
    last = events[-1]
    assert last.get("type") == {"chat": None, "messages": "error", "responses": "response.failed"}[client]
    return last.get("response", last)["error"]


@parametrize_clients
async def test_dropped_connection_is_an_error_and_is_not_cached(gateway, stream_events, upstream, client):
    upstream.script = lambda request: MockResponse("One two three four.", disconnect_after=2)
    for model in ("m@chat", "solo", "solo"):
        assert "was interrupted" in get_stream_error(client, await stream_events(client, model))["message"]
    assert len(upstream.requests) == 3


@pytest.mark.parametrize(("chunk_count", "expected_models"), [(0, ["a", "b"]), (2, ["a"])])
async def test_failover_occurs_only_before_first_content(start_failover_pair, upstream, chunk_count, expected_models):
    send_request = await start_failover_pair(MockResponse("One two three four.", disconnect_after=chunk_count))
    response = await send_request(stream=True)
    assert (upstream.models_called, "Hello." in response.text) == (expected_models, chunk_count == 0)


@pytest.mark.parametrize(
    ("dialect", "event"),
    [
        ("chat", build_chunk(None, error={"code": 429, "message": "slow down"})),
        ("chat", build_chunk({}, "error", usage=None)),
        (
            "messages",
            encode_named_event("novelty")
            + encode_named_event("error", error={"type": "overloaded_error", "message": "Overloaded"}),
        ),
        (
            "responses",
            encode_named_event(
                "response.failed", response={"error": {"code": "rate_limit_exceeded", "message": "wait"}}
            ),
        ),
    ],
)
async def test_error_event_in_200_stream_triggers_failover(start_failover_pair, upstream, dialect, event):
    send_request = await start_failover_pair(MockResponse(raw=[event]), dialect)
    response = await send_request(dialect, stream=True)
    assert ("Hello." in response.text, "novelty" in response.text) == (True, False)
    if b"429" in event or b"rate_limit" in event:
        assert (await send_request(model=f"a@{dialect}")).status_code == 429
        assert upstream.models_called == ["a", "b"]


@parametrize_clients
@pytest.mark.parametrize(
    "final_chunk", [b'data: {"choices": [{"del', build_chunk(None, error={"message": "GPU on fire"})]
)
async def test_mid_stream_failure_ends_with_complete_error_frame(stream_events, upstream, client, final_chunk):
    upstream.script = lambda request: MockResponse(raw=[build_chunk({"content": "One"}), final_chunk])
    message = get_stream_error(client, await stream_events(client))["message"]
    assert ("GPU on fire" if b"GPU" in final_chunk else "truncated") in message


@pytest.mark.parametrize("dialect", OVERFLOW_MESSAGES)
async def test_context_overflow_uses_error_format_that_triggers_client_compaction(
    post_request, stream_events, upstream, dialect
):
    upstream.script = lambda request: MockResponse(OVERFLOW_MESSAGES[dialect], status=400)
    for stream in (False, True):
        response = await post_request("messages", f"m@{dialect}", stream=stream)
        error = {"type": "invalid_request_error", "message": "prompt is too long: 9000 tokens > 8192 maximum"}
        assert (response.status_code, response.json()) == (400, {"type": "error", "error": error})
    for response in (
        await post_request("chat", f"m@{dialect}", stream=True),
        await post_request("responses", f"m@{dialect}"),
    ):
        assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")
        assert "maximum context length is 8192 tokens" in response.json()["error"]["message"]
    assert (
        get_stream_error("responses", await stream_events("responses", f"m@{dialect}"))["code"]
        == "context_length_exceeded"
    )


async def test_max_tokens_overflow_uses_anthropic_error_message(post_request, upstream):
    upstream_message = "This model's maximum context length is 8192 tokens. You requested 8250 tokens "
    upstream.script = lambda request: MockResponse(
        upstream_message + "(8150 in the messages, 100 in the completion).", status=400
    )
    message = (await post_request("messages")).json()["error"]["message"]
    assert message == "input length and `max_tokens` exceed context limit: 8150 + 100 > 8192"


async def test_anthropic_error_message_passes_through_to_messages_client(post_request, upstream):
    upstream_message = "messages.1.content.0: Invalid `signature` in `thinking` block"
    upstream.script = lambda request: MockResponse(upstream_message, status=400)
    assert (await post_request("messages", "m@messages")).json()["error"] == {
        "type": "invalid_request_error",
        "message": upstream_message,
    }


async def test_ollama_prompt_truncation_is_disabled(start_gateway, upstream):
    gateway = await start_gateway(endpoints={"lab": upstream.endpoint("ollama", num_ctx=2048)})
    short, long = [
        await gateway.http.post("/v1/messages", json=build_minimal_body("messages", "m@lab", "word " * n))
        for n in (1, 9000)
    ]
    assert (short.status_code, long.status_code) == (200, 400)
    assert long.json()["error"]["message"].endswith("tokens > 2048 maximum")
    (upstream_body,) = (request.body for request in upstream.requests)
    assert (upstream_body["options"]["num_ctx"], upstream_body["truncate"], upstream_body["shift"]) == (
        2048,
        False,
        False,
    )


async def test_413_for_tpm_limit_is_not_context_overflow(start_failover_pair, upstream):
    error = {"code": "rate_limit_exceeded", "message": "Request too large (TPM): Limit 8000, Requested 10000"}
    send_request = await start_failover_pair(MockResponse(status=413, raw={"error": error}))
    assert (await send_request()).json()["choices"][0]["message"]["content"] == "Hello."
    direct_response = await send_request(model="a@chat")
    assert direct_response.status_code not in (200, 413)
    assert direct_response.json()["error"]["code"] != "context_length_exceeded"


@pytest.mark.parametrize(("quota", "min_delay_s", "max_delay_s"), [("PerMinute", 10, 38), ("PerDay", 39, 86400)])
async def test_gemini_minute_limit_is_distinguished_from_daily_quota(
    start_failover_pair, quota, min_delay_s, max_delay_s
):
    details = [{"violations": [{"quotaId": f"GenerateRequests{quota}PerProject"}]}, {"retryDelay": "38s"}]
    error = {
        "code": 429,
        "message": "You exceeded your quota, check your plan and billing details.",
        "details": details,
    }
    send_request = await start_failover_pair(MockResponse(status=429, raw=[{"error": error}]))
    assert min_delay_s <= int((await send_request(model="a@chat")).headers["retry-after"]) <= max_delay_s


@pytest.mark.parametrize(
    ("header", "min_delay_s", "max_delay_s"),
    [("date", 200, 300), ("90.5", 40, 91), ("0", 1, 2), ("junk", 1, 60), (None, 1, 60), ("999999", 60, 86400)],
)
async def test_retry_after_formats_are_normalized_to_integer_seconds(
    start_failover_pair, header, min_delay_s, max_delay_s
):
    if header == "date":
        header = format_datetime(datetime.now(UTC) + timedelta(seconds=299), usegmt=True)
    send_request = await start_failover_pair(
        MockResponse("slow down", status=429, headers={"retry-after": header} if header else {})
    )
    response = await send_request("messages", "a@chat")
    assert (response.status_code, response.json()["error"]["type"]) == (429, "rate_limit_error")
    assert min_delay_s <= int(response.headers["retry-after"]) <= max_delay_s


@parametrize_clients
async def test_all_models_rate_limited_returns_shortest_retry_after(start_gateway, upstream, client):
    upstream.script = lambda request: MockResponse(
        "slow down", status=429, headers={"retry-after": {"a": "900", "b": "300"}[request.model]}
    )
    gateway = await start_gateway(endpoints=build_endpoints(upstream), aliases={"both": ["a@chat", "b@lab"]})
    for _ in range(2):
        response = await gateway.http.post(CLIENTS[client].path, json=build_minimal_body(client, "both"))
        assert response.status_code == 429
        assert 200 < int(response.headers["retry-after"]) <= 300
    assert upstream.models_called == ["a", "b"]


@parametrize_clients
async def test_client_disconnect_closes_upstream_and_releases_permit(start_gateway, upstream, client):
    gateway = await start_gateway(endpoints={"lab": upstream.endpoint(max_concurrency=1)})
    blocked_response = MockResponse("One two.", release_event=threading.Event())
    for stream, mock_response in [
        (False, blocked_response),
        (True, MockResponse("Late.", delay=600)),
        (True, blocked_response),
    ]:
        upstream.requests.clear()
        upstream.script = lambda recorded, mock_response=mock_response: mock_response
        request = gateway.http.build_request(
            "POST", CLIENTS[client].path, json=build_minimal_body(client, "m@lab", stream=stream)
        )
        pending = asyncio.create_task(gateway.http.send(request, stream=True))
        await wait_until(lambda: upstream.requests)
        if stream and mock_response is blocked_response:
            await (await pending).aclose()
        pending.cancel()
        await wait_until(lambda: upstream.requests[0].disconnected)
    upstream.script = lambda recorded: "Hi"
    assert (await gateway.http.post(CLIENTS[client].path, json=build_minimal_body(client, "m@lab"))).status_code == 200


@parametrize_clients
async def test_idle_stream_sends_heartbeats_that_sdk_accepts(start_gateway, upstream, client):
    gateway = await start_gateway(endpoints=build_endpoints(upstream), tuning={"stream_heartbeat_interval_s": 0.01})
    heartbeat = {"chat": b": waiting\n\n", "messages": b"event: ping", "responses": b"event: response.in_progress"}[
        client
    ]
    release_event, data = threading.Event(), b""
    upstream.script = lambda request: MockResponse(
        raw=[b": busy\n\n", build_chunk({"content": "Hi"}, "stop")], release_event=release_event
    )
    async with gateway.http.stream(
        "POST", CLIENTS[client].path, json=build_minimal_body(client, "m@chat", stream=True)
    ) as reply:
        async for received_chunk in reply.aiter_bytes():
            data += received_chunk
            if data.count(heartbeat) > 3:
                release_event.set()
    assert b'"Hi"' in data
    upstream.script = lambda request: MockResponse("One two three.", delay=0.05, chunk_delay=0.03)
    conversation = CLIENTS[client](gateway.url, stream=True)
    conversation.add_user_message("Hi")
    assert (await conversation.request_reply("m@chat")).text == "One two three."


async def test_chat_template_error_does_not_open_circuit(start_failover_pair, upstream):
    send_request = await start_failover_pair(
        MockResponse("TemplateError: Unexpected reasoning effort high", status=500)
    )
    assert [(await send_request()).status_code for _ in range(2)] == [200, 200]
    assert upstream.models_called == ["a", "b", "a", "b"]


async def test_codex_receives_short_retry_delay_as_stream_error(post_request, upstream):
    upstream.script = lambda request: MockResponse("slow down", status=429, headers={"retry-after": request.model})
    codex_headers = {"user-agent": "codex_exec/0.150.0"}
    error = get_stream_error(
        "responses", parse_sse_events((await post_request("responses", "7@chat", codex_headers, stream=True)).content)
    )
    assert (error["code"], error["message"].endswith("try again in 7s.")) == ("rate_limit_exceeded", True)
    assert (await post_request("responses", "600@chat", codex_headers, stream=True)).status_code == 429
    assert (await post_request("responses", "8@chat", stream=True)).status_code == 429


async def test_codex_websocket_upgrade_returns_426_and_model_list_is_compatible(gateway):
    upgrade = {"connection": "upgrade", "upgrade": "websocket", "sec-websocket-version": "13"}
    assert (await gateway.http.get("/v1/responses", headers=upgrade)).status_code == 426
    assert (await gateway.http.get("/v1/models?limit=1000")).json()["models"] == []


async def test_cache_is_isolated_by_key_and_system_prompt(start_gateway, upstream):
    os.environ["MOEBUS_API_KEY"] = "admin-key"
    gateway = await start_gateway()
    created = [
        await gateway.http.post("/v1/keys", json={"owner": owner}, headers={"x-api-key": "admin-key"}) for owner in "ab"
    ]
    first, second = (response.json()["secret"] for response in created)

    async def is_cache_hit(key, prompt="Be brief.", turn=0):
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={turn};", prompt)]
        body = build_minimal_body("messages", "solo", "What is the capital of France?", system=system)
        response = await gateway.http.post("/v1/messages", json=body, headers={"x-api-key": key})
        return response.raise_for_status().headers.get("x-moebus-cache") == "hit"

    await wait_until(lambda: is_cache_hit(first))
    assert await is_cache_hit(first, turn=1)
    assert not await is_cache_hit(second)
    assert not await is_cache_hit(first, "Answer in French.")


async def test_model_list_is_filtered_by_key_allowlist(start_gateway):
    os.environ["MOEBUS_API_KEY"] = "admin-key"
    gateway = await start_gateway()
    created = await gateway.http.post(
        "/v1/keys", json={"owner": "a", "models": ["solo"]}, headers={"x-api-key": "admin-key"}
    )
    headers = {"x-api-key": created.json()["secret"]}
    assert [model["id"] for model in (await gateway.http.get("/v1/models", headers=headers)).json()["data"]] == ["solo"]
    assert (await gateway.http.get("/v1/models/team", headers=headers)).status_code == 404


async def test_upstream_key_is_absent_from_replies_logs_and_traces(start_gateway, upstream, capfd):
    key = os.environ["LAB_KEY"] = "sk-very-secret-0123456789"
    gateway = await start_gateway(
        endpoints={name: endpoint | {"api_key_env": "LAB_KEY"} for name, endpoint in build_endpoints(upstream).items()}
    )
    replies = []
    for status in (400, 500, 401):
        upstream.script = lambda request, status=status: MockResponse(
            f"Bad key {key} in {request.path}?key={key}", status=status
        )
        for dialect in UPSTREAMS:
            replies.append(await gateway.http.post("/v1/messages", json=build_minimal_body("messages", f"m@{dialect}")))
    assert all(key in str(request.headers) for request in upstream.requests)
    assert "Bad key" in replies[0].text
    traces = await wait_until(lambda: gateway.read_events("direct.done"))
    assert key not in str([[reply.text for reply in replies], traces, capfd.readouterr()])
