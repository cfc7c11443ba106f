"""API key limits, request logging and secret redaction on each route of the gateway API."""

import json

import pytest

from bus.topics import DIRECT_LOG
from replay.selection import RequestSelection, RequestSource
from tests.edge.gateway.support import build_completion_response, get_json, post_chat, post_json
from tests.support import pipeline_config
from tests.support.running import wait_until
from tests.support.scripted import MockResponse

ADMIN_HEADERS = {"x-api-key": "the-admin-key"}
SECRET = "the-vendors-secret"
STATUS_PATHS = [f"/v1/{name}" for name in ("providers", "capabilities", "status", "routers", "embedders", "calls")]
EMBEDDERS = [{"model": "e@groq", "price": {"input": 1000, "output": 0}}]
# Each request calls only the endpoint `groq`.
CALLS = [
    ("/v1/chat", {"prompt": "Private words", "provider": "gr"}),
    ("/v1/chat", {"prompt": "Private words", "model": "other@groq", "stream": True}),
    ("/v1/embed", {"text": "Private words"}),
    ("/v1/embeddings", {"input": "Private words", "model": "e"}),
    ("/v1/completions", {"prompt": "Private words", "model": "groq"}),
    ("/v1/completions", {"prompt": "Private words", "model": "groq", "stream": True}),
]


@pytest.fixture
def start_authenticated_gateway(start_vendor_pool, upstream, embedding_server, monkeypatch):
    monkeypatch.setenv("MOEBUS_API_KEY", ADMIN_HEADERS["x-api-key"])
    monkeypatch.setenv("KEY", SECRET)
    upstream.pages["/v1/completions"] = build_completion_response
    upstream.script = pipeline_config.build_script(router="TINY")

    def start(groq=None, **overrides):
        settings = {"groq": {"api_key_env": "KEY", **(groq or {})}}
        return start_vendor_pool(["groq", "vllm"], settings, routers=["router@groq"], embedders=EMBEDDERS, **overrides)

    return start


async def create_key(gateway, owner="ann", **settings):
    return {
        "x-api-key": (await post_json(gateway, "/v1/keys", ADMIN_HEADERS, owner=owner, **settings)).json()["secret"]
    }


async def collect_status_codes(gateway, key):
    return [(await post_json(gateway, path, key, **body)).status_code for path, body in CALLS]


async def test_every_route_requires_a_key(start_authenticated_gateway):
    gateway = await start_authenticated_gateway()
    assert {
        *await collect_status_codes(gateway, None),
        *[(await gateway.http.get(path)).status_code for path in STATUS_PATHS],
    } == {401}


@pytest.mark.parametrize(
    ("groq", "settings"), [({}, {"models": ["vllm@vllm"]}), ({}, {"local_only": True}), ({"owners": ["bob"]}, {})]
)
async def test_key_can_use_and_list_only_permitted_models(
    start_authenticated_gateway, upstream, embedding_server, groq, settings
):
    gateway = await start_authenticated_gateway(groq)
    key = await create_key(gateway, **settings)
    assert (
        set(await collect_status_codes(gateway, key)) == {403} and upstream.requests == embedding_server.requests == []
    )
    for fields in ({}, {"auto_route": "memory"}):
        reply = (await post_chat(gateway, key=key, **fields)).json()
        assert reply["provider"] == "vllm"
    # The operator configures the router, so a key's `models` allowlist does not apply to it.
    assert upstream.models_called == ["vllm", *["router"] * ("models" in settings), "vllm"]
    assert [(await get_json(gateway, f"/v1/{name}", key))["order"] for name in ("status", "embedders")] == [
        ["vllm"],
        [],
    ]
    assert (await get_json(gateway, "/v1/routers", key))["tier_to_order"]["TINY"] == ["vllm"]
    assert set(await collect_status_codes(gateway, await create_key(gateway, "bob"))) == {200}


async def test_model_allowlist_cannot_be_bypassed_by_unqualified_model_name(start_authenticated_gateway):
    gateway = await start_authenticated_gateway()
    key = await create_key(gateway, models=["vllm@vllm", "e"])
    for fields in ({"model": "other"}, {"model": "other", "provider": "vllm"}, {"model": "role:planner"}):
        assert (await post_chat(gateway, key=key, **fields)).status_code == 403
    for fields, status in [({}, 200), ({"provider": "builtin"}, 403), ({"provider": "gr", "model": "other"}, 403)]:
        assert (await post_json(gateway, "/v1/embed", key, text="x", **fields)).status_code == status


async def test_every_call_is_charged_and_exhausted_budget_returns_429(start_authenticated_gateway):
    gateway = await start_authenticated_gateway()
    key = await create_key(gateway, tokens_per_day=78)
    assert set(await collect_status_codes(gateway, key)) == {200}
    assert (await post_chat(gateway, key=key, auto_route="memory")).status_code == 200

    async def get_settled_usage():
        day = (await get_json(gateway, "/v1/me", key))["key"]["usage"]["day"]
        return day["tokens"] == 15 + 15 + 3 + 3 + 6 + 6 + 30 and day

    assert (await wait_until(get_settled_usage))["usd"] == pytest.approx(0.006)
    assert set(await collect_status_codes(gateway, key)) == {429}


async def test_call_log_is_filtered_by_owner(start_authenticated_gateway, upstream):
    gateway = await start_authenticated_gateway()
    ann, bob = await create_key(gateway), await create_key(gateway, "bob")
    upstream.script = pipeline_config.build_script(groq=MockResponse("cannot read 'Private words'", status=500))
    await post_chat(gateway, "Private words", ann)
    assert [len(await get_json(gateway, "/v1/calls", key)) for key in (ann, bob, ADMIN_HEADERS)] == [2, 0, 2]
    bob_status = await get_json(gateway, "/v1/status", bob)
    assert bob_status["today"] == {} and bob_status["live"]["groq"]["healthy"] is False
    assert "Private" not in json.dumps(bob_status)


@pytest.mark.parametrize("log_bodies", [False, True])
async def test_request_log_includes_bodies_only_with_log_bodies(start_authenticated_gateway, log_bodies):
    gateway = await start_authenticated_gateway(log_bodies=log_bodies)
    await collect_status_codes(gateway, await create_key(gateway))

    async def get_complete_log():
        events = await gateway.read_events(DIRECT_LOG)
        return len(events) == len(CALLS) and sorted(events, key=lambda event: event["request"]["received_at"])

    logged = await wait_until(get_complete_log)
    assert [event["request"]["chat"]["model"] for event in logged] == [
        "groq@groq",
        "other@groq",
        "e",
        "e",
        "groq",
        "groq",
    ]
    assert all(event["owner"] == "ann" and event["usage"]["input_tokens"] for event in logged)
    assert {"Private words" in json.dumps(event) for event in logged} == {log_bodies}
    assert ("One two" in json.dumps(logged)) == log_bodies
    request_source = RequestSource(RequestSelection(), gateway.edge.log)
    assert (len([event async for event in request_source.read_events()]), request_source.skipped["no_chat"]) == (
        2 * log_bodies,
        4,
    )


@pytest.mark.parametrize("status", [200, 400, 401, 429, 500])
async def test_key_echoed_in_upstream_error_is_redacted_everywhere(
    start_authenticated_gateway, upstream, embedding_server, capfd, status
):
    echo_response = MockResponse(status=status, raw={"error": {"message": f"Refused {SECRET}"}})
    upstream.script = upstream.pages["/v1/completions"] = lambda request: echo_response
    embedding_server.response_overrides["openai"] = echo_response
    gateway = await start_authenticated_gateway(log_bodies=True)
    calls = [("/v1/chat", {"prompt": "Hi", "auto_route": "memory", "model": "routed@groq"}), *CALLS]
    replies = [(await post_json(gateway, path, ADMIN_HEADERS, **body)).text for path, body in calls]
    assert all("Refused [secret]" in reply or "backoff: " in reply for reply in replies), replies
    assert "Refused [secret]" in replies[0] and "Refused [secret]" in replies[3]
    pages = [
        (await gateway.http.get(path, headers=ADMIN_HEADERS)).text
        for path in (*STATUS_PATHS, "/metrics", "/v1/requests")
    ]

    async def get_complete_log():
        return len(events := await gateway.read_events(DIRECT_LOG)) == len(calls) and events

    assert SECRET not in json.dumps([replies, pages, await wait_until(get_complete_log), capfd.readouterr()])


@pytest.mark.parametrize("stream", [False, True])
async def test_key_in_completion_text_is_redacted(start_authenticated_gateway, upstream, stream):
    choices = [{"text": f"Bad key {SECRET}", "finish_reason": "stop"}]
    raw_response = [b"data: %b\n\n" % json.dumps({"choices": choices}).encode()] if stream else {"choices": choices}
    upstream.pages["/v1/completions"] = MockResponse(raw=raw_response)
    response = await post_json(
        await start_authenticated_gateway(), "/v1/completions", ADMIN_HEADERS, model="groq", prompt="x", stream=stream
    )
    assert "Bad key [secret]" in response.text
