"""The fields and status codes of /v1/chat."""

import asyncio
import json
import threading

import pytest

from moebus.dialects.common.reasoning_signatures import SIGNATURE_CACHE
from tests.edge.gateway.support import (
    ADD_TOOL,
    CITY_SCHEMA,
    SERVER_ERROR,
    WORKERS,
    generate_words,
    get_attempt_reasons,
    parse_events,
    post_chat,
    post_json,
)
from tests.support import pipeline_config
from tests.support.running import wait_until
from tests.support.scripted import MockResponse

SHORTCUTS = {"o": "ollama", "oll": "ollama", "g": "gemini", "GEM": "gemini", "n": "nvidia", "nv": "nvidia"}
SHORTCUTS |= {"gr": "groq", "c": "cerebras", "cer": "cerebras", "or": "openrouter", "opr": "openrouter"}
SHORTCUTS |= {"gh": "github", "ghb": "github", "Groq": "groq"}


def get_turns(request):
    return [(message["role"], message["content"]) for message in request.body["messages"]]


async def test_minimal_request_returns_all_fields_and_uses_defaults(gateway, upstream):
    reply = (await post_chat(gateway)).json()
    assert isinstance(reply.pop("latency_ms"), int)
    assert reply == {
        "provider": "ollama",
        "model": "ollama",
        "text": "Hello there.",
        "tool_calls": [],
        "stop_reason": "end_turn",
        "input_tokens": 10,
        "output_tokens": 5,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": 0,
        "tool_call_dialect": "none",
        "reasoning_applied": False,
        "parsed": None,
        "attempted": [],
        "router_decision": None,
    }
    await post_chat(gateway, max_tokens=9, temperature=0)
    options = [
        (request.body["options"]["num_predict"], request.body["options"]["temperature"])
        for request in upstream.requests
    ]
    assert options == [(2048, 0.7), (9, 0)]


async def test_prompt_messages_and_system_combine(gateway, upstream):
    messages = [{"role": "system", "content": "Inline."}, {"role": "user", "content": "Hi"}]
    for body, expected_turns in [
        ({}, [("user", "")]),
        ({"prompt": "P", "messages": []}, [("user", "P")]),
        ({"prompt": "P", "messages": messages}, [("system", "Inline."), ("user", "Hi")]),
        ({"messages": messages, "system": "Own."}, [("system", "Own."), ("user", "Hi")]),
        ({"prompt": "P", "system": [{"text": "A", "cache": True}, {"text": "B"}]}, [("system", "A\nB"), ("user", "P")]),
        (dict.fromkeys(["messages", "system", "model", "tools", "reasoning"]) | {"prompt": "P"}, [("user", "P")]),
    ]:
        assert (await post_json(gateway, "/v1/chat", provider="gr", **body)).status_code == 200
        assert get_turns(upstream.requests[-1]) == expected_turns


async def test_provider_shortcuts_resolve(gateway, upstream):
    for shortcut, name in SHORTCUTS.items():
        assert (await post_chat(gateway, provider=shortcut)).json()["provider"] == name == upstream.requests[-1].model


async def test_model_routes_to_its_provider_or_tries_each_in_order(start_vendor_pool, upstream):
    gateway = await start_vendor_pool(["groq", "cerebras"], aliases={"fast": ["cerebras@cerebras"]})
    for fields, expected in [
        ({"provider": "c", "model": "other"}, ("cerebras", "other")),
        ({"model": "cerebras"}, ("cerebras", "cerebras")),
        ({"model": "fast"}, ("cerebras", "cerebras")),
        ({"model": "other@cerebras"}, ("cerebras", "other")),
        ({"model": "role:planner"}, ("groq", "groq")),
    ]:
        reply = (await post_chat(gateway, **fields)).json()
        assert (reply["provider"], reply["model"]) == expected
    replies = iter([MockResponse("no such model", status=404), "Here."])
    upstream.script = lambda request: next(replies)
    reply = (await post_chat(gateway, model="rare")).json()
    assert (reply["provider"], reply["model"], list(get_attempt_reasons(reply))) == ("cerebras", "rare", ["groq"])


async def test_unknown_provider_or_model_is_rejected_before_upstream_call(start_vendor_pool, upstream):
    gateway = await start_vendor_pool(["groq"])
    for fields, status, expected_message in [
        ({"provider": "nobody"}, 400, "Use one of: groq"),
        ({"provider": "g"}, 400, "Unknown provider 'g'"),
        ({"model": "auto"}, 400, "/v1/chat/completions"),
        ({"model": "role:nobody"}, 404, "Unknown role"),
    ]:
        response = await post_chat(gateway, **fields)
        assert response.status_code == status and expected_message in response.json()["detail"]
    assert upstream.requests == []


async def test_invalid_field_returns_422_with_location(gateway, upstream):
    for fields, field_path in [
        ({"auto_route": "action"}, ["auto_route"]),
        ({"reasoning": "max"}, ["reasoning"]),
        ({"max_tokens": 0}, ["max_tokens"]),
        ({"temperature": "warm"}, ["temperature"]),
        ({"system": 7}, ["system"]),
        ({"tool_choice": "always"}, ["tool_choice"]),
        ({"tools": [{"description": "x"}]}, ["tools", 0, "name"]),
        ({"response_format": {"type": "xml"}}, ["response_format", "type"]),
        ({"response_format": {"schema": {"type": 7}}}, ["response_format"]),
        ({"messages": [{"role": "robot"}]}, ["messages", 0, "role"]),
        ({"messages": [{"content": 7}]}, ["messages", 0, "content"]),
        ({"messages": [{"role": "tool", "content": "12"}]}, ["messages", 0, "tool_call_id"]),
    ]:
        response = await post_chat(gateway, **fields)
        assert (response.status_code, response.json()["detail"][0]["loc"]) == (422, ["body", *field_path])
    for body in (b"{", b"[]"):
        response = await gateway.http.post("/v1/chat", content=body)
        assert (response.status_code, response.json()["detail"][0]["loc"]) == (422, ["body"])
    assert upstream.requests == []


async def test_failover_follows_configured_order_and_reports_attempts(gateway, upstream):
    upstream.script = pipeline_config.build_script(
        ollama=SERVER_ERROR, gemini=MockResponse("slow down", status=429), nvidia=MockResponse("bad key", status=401)
    )
    reply = (await post_chat(gateway)).json()
    assert (reply["provider"], upstream.models_called) == ("groq", WORKERS[:4])
    assert [reason[:16] for reason in get_attempt_reasons(reply).values()] == [
        f"failed: HTTP {code}" for code in (500, 429, 401)
    ]
    retry_reasons = get_attempt_reasons((await post_chat(gateway)).json())
    assert list(retry_reasons) == WORKERS[:3] and all(
        reason.startswith("backoff: ") for reason in retry_reasons.values()
    )


@pytest.mark.parametrize(
    ("limits", "reason"),
    [
        ({"cooldown_s": 600}, "cooldown ("),
        ({"rpm": 1}, "RPM limit"),
        ({"rpd": 1}, "RPD limit"),
        ({"tpm": 2000}, "TPM limit"),
        ({"tpd": 2000}, "daily token cap"),
    ],
)
async def test_rate_limited_worker_is_skipped_or_returns_503_if_pinned(start_vendor_pool, limits, reason):
    gateway = await start_vendor_pool(["groq", "cerebras"], {"groq": {"limits": limits, "max_wait_s": 0}})
    assert (await post_chat(gateway)).json()["provider"] == "groq"
    reply = (await post_chat(gateway)).json()
    assert reply["provider"] == "cerebras" and get_attempt_reasons(reply)["groq"].startswith(reason)
    pinned = await post_chat(gateway, provider="gr")
    assert pinned.status_code == 503 and reason in pinned.json()["detail"] and int(pinned.headers["retry-after"])


async def test_pinned_provider_waits_for_cooldown(start_vendor_pool):
    gateway = await start_vendor_pool(["groq"], {"groq": {"limits": {"cooldown_s": 0.3}}})
    replies = await asyncio.gather(post_chat(gateway, provider="gr"), post_chat(gateway, provider="gr"))
    assert [reply.status_code for reply in replies] == [200, 200]


async def test_worker_with_insufficient_context_window_is_skipped(start_vendor_pool):
    gateway = await start_vendor_pool(["github", "gemini"])
    reply = (await post_chat(gateway, generate_words(12_000))).json()
    assert reply["provider"] == "gemini" and get_attempt_reasons(reply)["github"].endswith("> max_ctx 8000")


@pytest.mark.parametrize(
    ("fields", "upstream_status", "status", "call_count"),
    [
        ({"provider": "gr"}, 500, 502, 1),
        ({"provider": "gr"}, 429, 502, 1),
        ({"provider": "gr"}, 401, 502, 1),
        ({"provider": "gr"}, 404, 502, 1),
        ({}, 400, 502, 1),
        ({}, 500, 503, 2),
        ({}, 429, 503, 2),
    ],
)
async def test_upstream_failure_maps_to_status_code(
    start_vendor_pool, upstream, fields, upstream_status, status, call_count
):
    gateway = await start_vendor_pool(["groq", "cerebras"])
    upstream.script = lambda request: MockResponse("its own words", status=upstream_status)
    response = await post_chat(gateway, **fields)
    assert (response.status_code, len(upstream.requests)) == (status, call_count)
    assert "its own words" in response.json()["detail"]


async def test_empty_worker_pool_returns_503(start_vendor_pool):
    response = await post_chat(await start_vendor_pool(["vllm"], models=[]))
    assert response.status_code == 503 and "none is configured" in response.json()["detail"]


async def test_tool_definitions_calls_and_results_round_trip(gateway, upstream):
    upstream.script = lambda request: MockResponse(calls=[("add", {"a": 7})])
    reply = (await post_chat(gateway, provider="gr", tools=[ADD_TOOL], tool_choice="auto")).json()
    (call,) = reply["tool_calls"]
    assert (reply["stop_reason"], reply["tool_call_dialect"]) == ("tool_use", "native")
    assert call == {"id": call["id"], "name": "add", "arguments": {"a": 7}, "provider_meta": None}
    upstream_tool = upstream.requests[-1].body["tools"][0]["function"]
    assert upstream_tool == {"name": "add", "description": "a+b", "parameters": ADD_TOOL["input_schema"]}
    await post_chat(gateway, provider="gr", tools=[{"name": "add"}], tool_choice={"name": "add"})
    assert upstream.requests[-1].body["tool_choice"] == {"type": "function", "function": {"name": "add"}}

    upstream.script = lambda request: "It is 12."
    base_history = [{"role": "user", "content": "7+5?"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    for result in ({"tool_call_id": call["id"], "content": '{"sum":12}'}, {"content": {"sum": 12}}):
        history = [*base_history, {"role": "tool", "tool_name": "add", **result}]
        reply = (await post_chat(gateway, provider="gr", messages=history, tools=[ADD_TOOL], tool_choice="none")).json()
        _, assistant_message, tool_message = upstream.requests[-1].body["messages"]
        assert (reply["text"], upstream.requests[-1].body["tool_choice"]) == ("It is 12.", "none")
        assert assistant_message["tool_calls"][0]["function"] == {"name": "add", "arguments": '{"a":7}'}
        assert tool_message == {"role": "tool", "tool_call_id": call["id"], "content": '{"sum":12}'}


async def test_model_without_tool_support_uses_prompted_fallback(start_vendor_pool, upstream):
    gateway = await start_vendor_pool(["ollama"], models=[{"model": "plain@ollama", "capabilities": {"tools": False}}])
    upstream.script = lambda request: json.dumps({"tool_call": {"name": "add", "arguments": {"a": 7}}})
    reply = (await post_chat(gateway, tools=[ADD_TOOL])).json()
    assert (reply["tool_call_dialect"], reply["tool_calls"][0]["arguments"]) == ("prompted_fallback", {"a": 7})
    assert "tools" not in upstream.requests[0].body and "a+b" in upstream.requests[0].text


async def test_signature_round_trips_through_provider_meta_without_cache(gateway, upstream, monkeypatch):
    signature_fields = {"extra_content": {"google": {"thought_signature": "signed"}}}
    upstream_call = {"id": "c", "function": {"name": "add", "arguments": "{}"}, **signature_fields}
    upstream.script = lambda request: MockResponse(raw={"choices": [{"message": {"tool_calls": [upstream_call]}}]})
    (call,) = (await post_chat(gateway, provider="g", tools=[ADD_TOOL])).json()["tool_calls"]
    assert call["provider_meta"] == {"thoughtSignature": "signed"}
    monkeypatch.setattr(SIGNATURE_CACHE, "get", lambda model, call_id: None)
    history = [{"content": "Add"}, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "12"}]
    await post_chat(gateway, provider="g", messages=history, tools=[ADD_TOOL])
    assert (
        upstream.requests[-1].body["messages"][1]["tool_calls"][0]["extra_content"] == signature_fields["extra_content"]
    )


async def test_structured_output_is_parsed_repaired_once_or_rejected(gateway, upstream):
    async def request_structured_output(*responses, **response_format):
        replies = iter(responses)
        upstream.script = lambda request: next(replies)
        return await post_chat(gateway, provider="c", response_format=response_format)

    reply = (await request_structured_output('```json\n{"city": "Oslo"}\n```', schema=CITY_SCHEMA)).json()
    assert reply["parsed"] == {"city": "Oslo"}
    assert upstream.requests[-1].body["response_format"]["json_schema"] == {"name": "out", "schema": CITY_SCHEMA}
    reply = (
        await request_structured_output(
            "{}", '{"city": "Bern"}', type="json_schema", schema=CITY_SCHEMA, name="n", strict=True
        )
    ).json()
    assert (reply["parsed"], upstream.requests[-1].body["temperature"]) == ({"city": "Bern"}, 0)
    assert upstream.requests[-1].body["response_format"]["json_schema"] == {
        "name": "n",
        "schema": CITY_SCHEMA,
        "strict": True,
    }
    assert (await request_structured_output("{}", "{}", schema=CITY_SCHEMA)).status_code == 503
    reply = (await request_structured_output('{"any": 1}', type="json_object")).json()
    assert (reply["text"], reply["parsed"]) == ('{"any": 1}', None)
    reply = (await request_structured_output(MockResponse('{"ci', finish="length"), schema=CITY_SCHEMA)).json()
    assert (reply["stop_reason"], reply["parsed"]) == ("max_tokens", None)


async def test_filtered_reply_has_error_stop_reason(gateway, upstream):
    upstream.script = lambda request: MockResponse("I", finish="content_filter")
    assert (await post_chat(gateway, provider="gr")).json()["stop_reason"] == "error"


async def test_reasoning_option_is_forwarded_and_prefers_capable_model(start_vendor_pool, upstream):
    models = [{"model": "plain@groq", "capabilities": {"reasoning": False}}, {"model": "thinker@cerebras"}]
    gateway = await start_vendor_pool(["groq", "cerebras"], models=models)
    upstream.script = lambda request: MockResponse("Done.", reasoning="Hmm.")
    for fields, model, expected_effort, applied in [
        *(({"reasoning": level}, "thinker", level, True) for level in ("low", "medium", "high")),
        ({"reasoning": "off", "provider": "c"}, "thinker", "none", False),
        ({"reasoning": "high", "provider": "gr"}, "plain", None, False),
        ({}, "plain", None, False),
    ]:
        reply = (await post_chat(gateway, **fields)).json()
        assert (reply["model"], upstream.requests[-1].body.get("reasoning_effort")) == (model, expected_effort)
        assert (reply["text"], reply["reasoning_applied"]) == ("Done.", applied)


async def test_system_prompt_gets_cache_control_and_cache_tokens_are_reported(start_vendor_pool, upstream):
    gateway = await start_vendor_pool(["anthropic"])
    usage = {"input_tokens": 1, "output_tokens": 2, "cache_creation_input_tokens": 30, "cache_read_input_tokens": 40}
    upstream_reply = {
        "type": "message",
        "content": [{"type": "text", "text": "Hi"}],
        "stop_reason": "end_turn",
        "usage": usage,
    }
    upstream.script = lambda request: MockResponse(raw=upstream_reply)
    for fields, expected_cache_flags in [
        ({"system": "Long."}, [False]),
        ({"system": "Long.", "cache_system": True}, [True]),
        ({"system": [{"text": "Long.", "cache": True}, {"text": "Today."}]}, [True, False]),
        ({"system": [{"text": "Part.", "cache": True}] * 5}, [False, False, True, True, True]),
    ]:
        reply = (await post_chat(gateway, **fields)).json()
        assert ["cache_control" in block for block in upstream.requests[-1].body["system"]] == expected_cache_flags
    assert (reply["cache_creation_input_tokens"], reply["cache_read_input_tokens"]) == (30, 40)


async def test_stream_fails_over_and_names_provider_in_every_event(gateway, upstream):
    upstream.script = pipeline_config.build_script(ollama=SERVER_ERROR)
    response = await post_chat(gateway, stream=True)
    *deltas, last = parse_events(response)
    assert all(list(event) == ["provider", "delta"] and event["provider"] == "gemini" for event in deltas)
    assert "".join(event["delta"] for event in deltas) == "Hello there."
    assert (last["done"], last["provider"], last["output_tokens"], list(get_attempt_reasons(last))) == (
        True,
        "gemini",
        5,
        ["ollama"],
    )
    assert "[DONE]" not in response.text


async def test_stream_encodes_tool_call_deltas_as_json_text(gateway, upstream):
    upstream.script = lambda request: MockResponse(calls=[("add", {"a": 7})])
    *deltas, last = parse_events(await post_chat(gateway, stream=True, provider="gr", tools=[ADD_TOOL]))
    fragments = [json.loads(event["tool_call_delta"])[0] for event in deltas]
    assert (fragments[0]["index"], fragments[0]["id"], fragments[0]["function"]["name"]) == (
        0,
        last["tool_calls"][0]["id"],
        "add",
    )
    assert json.loads("".join(fragment["function"]["arguments"] for fragment in fragments)) == {"a": 7}


@pytest.mark.parametrize("mock_response", [SERVER_ERROR, MockResponse("One two three four.", disconnect_after=3)])
async def test_failed_stream_ends_with_error_event(gateway, upstream, mock_response):
    upstream.script = lambda request: mock_response
    response = await post_chat(gateway, stream=True, provider="gr")
    assert (response.status_code, list(parse_events(response)[-1])) == (200, ["error"])
    assert '"done"' not in response.text


async def test_client_disconnect_cancels_upstream_stream(gateway, upstream):
    upstream.script = lambda request: MockResponse("One two.", release_event=threading.Event())
    async with gateway.http.stream("POST", "/v1/chat", json={"prompt": "Hi", "stream": True}) as response:
        assert b'"One"' in await anext(response.aiter_bytes())
    await wait_until(lambda: upstream.requests[0].disconnected)
