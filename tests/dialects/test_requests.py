"""Request translation between dialects, covering bugs that are common in gateways."""

import json
import re
import threading

import pytest

from edge.http.routes.inference import chat as completions
from moebus.core.tokens import estimate_request_tokens
from tests.dialects.clients import (
    CLIENTS,
    PNG,
    PNG_URL,
    SCHEMA,
    UPSTREAMS,
    build_chunk,
    build_endpoints,
    build_minimal_body,
    build_tool_delta,
    build_tool_result,
    build_tool_use,
    build_turns,
)
from tests.support.scripted import MockResponse
from tests.support.scripted_dialects import SIGNATURE

parametrize_clients = pytest.mark.parametrize("client", CLIENTS)
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
READ_CALL = ("read", {"path": "a"})


def build_system_message(text):
    return {"role": "system", "content": text}


def build_call_item(call_id, name="read", **fields):
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": '{"path":"a"}', **fields}


def build_output_item(call_id, output="done"):
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def get_roles(request):
    return [message["role"] for message in request.body["messages"]]


@pytest.fixture
def start_vendor_gateway(start_gateway, upstream):
    """Start a gateway whose endpoint `v` uses the vendor preset `kind` and points to the mock server."""
    return lambda kind: start_gateway(
        endpoints=build_endpoints(upstream) | {"v": upstream.endpoint(kind, limits={"rpm": 1000})}
    )


@parametrize_clients
@pytest.mark.parametrize("dialect", ["chat", "ollama"])
async def test_only_first_message_has_system_role(post_request, upstream, client, dialect):
    history = [
        build_system_message("One."),
        build_system_message("Two."),
        *build_turns("Hi"),
        build_system_message("Three."),
    ]
    await post_request(client, f"m@{dialect}", **{"input" if client == "responses" else "messages": history})
    first, *remaining_messages = upstream.requests[0].body["messages"]
    assert first == build_system_message("One.\nTwo.")
    assert {message["role"] for message in remaining_messages} == {"user"}
    assert "\n".join(message["content"] for message in remaining_messages) == "Hi\nThree."


@pytest.mark.parametrize("dialect", UPSTREAMS)
async def test_history_prefix_is_stable_when_system_messages_are_added(post_request, upstream, dialect):
    history, histories = [*build_turns("Hi"), build_system_message("Note 0.")], []
    for index in (1, 2, 3):
        await post_request("messages", f"m@{dialect}", system="Be brief.", messages=history, tools=["read"])
        histories.append(upstream.requests[-1].body.get("input") or upstream.requests[-1].body["messages"])
        history += [
            {"role": "assistant", "content": [build_tool_use(f"c{index}")]},
            build_system_message(f"Note {index}."),
            *build_turns([build_tool_result(f"c{index}")]),
        ]
    assert (histories[1][: len(histories[0])], histories[2][: len(histories[1])]) == (histories[0], histories[1])
    assert "done" in json.dumps(histories[2][-2])
    assert "Note 2." in json.dumps(histories[2][-1])


@pytest.mark.parametrize("dialect", UPSTREAMS)
async def test_billing_block_is_sent_only_to_anthropic(post_request, upstream, dialect):
    for request_number in (1, 2):
        system = [
            {"type": "text", "text": text}
            for text in (f"x-anthropic-billing-header: cch={request_number};", "Be brief.")
        ]
        await post_request("messages", f"m@{dialect}", system=system)
    first, second = (request.body for request in upstream.requests)
    if dialect == "messages":
        assert second["system"] == system
    else:
        assert first == second
        assert "billing" not in json.dumps(first)


async def test_ollama_receives_string_content_and_object_arguments(post_request, upstream):
    history = build_turns("Hi", [{"type": "text", "text": "Looking."}, build_tool_use("c")], [build_tool_result("c")])
    await post_request("messages", "m@ollama", messages=history, tools=["read"])
    assistant_message = upstream.requests[0].body["messages"][1]
    assert (assistant_message["content"], assistant_message["tool_calls"][0]["function"]["arguments"]) == (
        "Looking.",
        {"path": "a"},
    )


@pytest.mark.parametrize("client", ["messages", "responses"])
async def test_image_in_tool_result_is_forwarded_as_image(post_request, upstream, client):
    image_parts = [{"type": "input_image", "image_url": PNG_URL}]
    history = {
        "messages": {
            "messages": build_turns(
                "Hi",
                [build_tool_use("a"), build_tool_use("b")],
                [build_tool_result("a", [IMAGE]), build_tool_result("b")],
            )
        },
        "responses": {
            "input": [
                *build_turns("Hi"),
                build_call_item("a"),
                build_call_item("b"),
                build_output_item("a", image_parts),
                build_output_item("b"),
            ]
        },
    }[client]
    for dialect in UPSTREAMS:
        await post_request(client, f"m@{dialect}", tools=["read"], **history)
    chat, messages, responses, ollama = upstream.requests
    assert get_roles(chat) == get_roles(ollama) == ["user", "assistant", "tool", "tool", "user"]
    assert chat.body["messages"][-1]["content"] == [{"type": "image_url", "image_url": {"url": PNG_URL}}]
    assert ollama.body["messages"][-1]["images"] == [PNG]
    assert messages.body["messages"][2]["content"][0]["content"] == [IMAGE]
    assert responses.body["input"][3]["output"][0]["image_url"] == PNG_URL


@parametrize_clients
async def test_pdf_is_translated_and_audio_is_rejected_across_dialects(post_request, upstream, client):
    file = {"filename": "a.pdf", "file_data": "data:application/pdf;base64,JVBERi0="}
    source = {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0="}
    parts = {
        "chat": {"type": "file", "file": file},
        "messages": {"type": "document", "source": source, "title": "a.pdf"},
        "responses": {"type": "input_file", **file},
    }
    for dialect, part in parts.items():
        await post_request(client, f"m@{dialect}", text=[parts[client]])
        assert (upstream.requests[-1].body.get("input") or upstream.requests[-1].body["messages"])[0]["content"] == [
            part
        ]
        response = await post_request(client, f"m@{dialect}", text=[{"type": "input_audio"}])
        assert ("input_audio" in response.text, response.status_code) == (
            (False, 200) if dialect == client else (True, 400)
        )


@pytest.mark.parametrize("client", ["messages", "responses"])
async def test_reasoning_signature_is_sent_only_to_signing_dialect(gateway, upstream, client):
    conversation = CLIENTS[client](gateway.url, stream=True)
    for dialect in ("chat", "responses", "messages", "messages", "responses", "chat"):
        upstream.script = lambda request, dialect=dialect: MockResponse("Yes.", f"Thought by {dialect}.")
        conversation.add_user_message("Go on.")
        await conversation.request_reply(f"m@{dialect}")
    to_messages, to_responses, to_chat = upstream.requests[-3:]
    thinking = [block for turn in to_messages.body["messages"] for block in turn["content"] if "thinking" in block]
    assert thinking == [{"type": "thinking", "thinking": "Thought by messages.", "signature": SIGNATURE}]
    reasoning = [item for item in to_responses.body["input"] if item["type"] == "reasoning"]
    assert [(item["summary"][0]["text"], item["encrypted_content"]) for item in reasoning] == [
        ("Thought by responses.", SIGNATURE)
    ]
    assert SIGNATURE not in to_chat.text


@parametrize_clients
async def test_gemini_signature_round_trips_and_unsigned_call_gets_sentinel(start_vendor_gateway, upstream, client):
    extra_content = {"google": {"thought_signature": "sig"}}
    calls = [build_tool_delta("read", '{"path":"a"}', id=""), {"tool_calls": [{"extra_content": extra_content}]}]
    conversation = CLIENTS[client]((await start_vendor_gateway("gemini")).url, stream=True)
    conversation.add_user_message("Hi")
    for model, mock_response in [
        ("m@chat", MockResponse(calls=[READ_CALL])),
        ("m@v", MockResponse(raw=[*map(build_chunk, calls), build_chunk({}, "stop")])),
    ]:
        upstream.script = lambda request, mock_response=mock_response: mock_response
        await conversation.request_reply(model, ["read"])
        conversation.add_tool_results("done")
    upstream.script = lambda request: "Done."
    await conversation.request_reply("m@v", ["read"])
    unsigned_call, signed_call = [
        call for turn in upstream.requests[-1].body["messages"] for call in turn.get("tool_calls", ())
    ]
    assert unsigned_call["extra_content"] == {"google": {"thought_signature": "skip_thought_signature_validator"}}
    assert signed_call["extra_content"] == extra_content
    await conversation.request_reply("m@messages", ["read"])
    assert "signature" not in json.dumps(upstream.requests[-1].body)


async def test_openrouter_reasoning_details_round_trip_merged(gateway, upstream):
    fragments = [{"text": "H"}, {"text": "m."}, {"signature": "sig"}]
    deltas = [{"reasoning_details": [{"type": "reasoning.text", **fragment}]} for fragment in fragments]
    deltas.append(build_tool_delta("read", '{"path":"a"}', index=0, id="toolu_01A2b3C4d5E6f7G8h9"))
    upstream.script = lambda request: MockResponse(raw=[*map(build_chunk, deltas), build_chunk({}, "stop")])
    conversation = CLIENTS["messages"](gateway.url, stream=True)
    conversation.add_user_message("Hi")
    await conversation.request_reply("m@chat", ["read"])
    conversation.add_tool_results("done")
    await conversation.request_reply("m@chat", ["read"])
    details = upstream.requests[-1].body["messages"][2]["reasoning_details"]
    assert details == [{"type": "reasoning.text", "text": "Hm.", "signature": "sig"}]


@pytest.mark.parametrize(
    ("dialect", "id_pattern"), [("chat", ".{1,40}"), ("messages", r"[\w-]+"), ("responses", ".{1,64}")]
)
async def test_invalid_call_ids_are_replaced_consistently(post_request, upstream, dialect, id_pattern):
    long_id = "a+/=" * 225
    history = build_turns(
        "Hi",
        [build_tool_use(long_id)],
        [build_tool_result(long_id)],
        [build_tool_use("c")],
        [build_tool_result("c")],
        [build_tool_use("c")],
        [build_tool_result("c")],
    )
    for _ in range(2):
        await post_request("messages", f"m@{dialect}", messages=history, tools=["read"])
    assert upstream.requests[0].body == upstream.requests[1].body
    ids = re.findall(r'"(?:id|call_id|tool_call_id|tool_use_id)": "(.*?)"', json.dumps(upstream.requests[0].body))
    assert ids[::2] == ids[1::2]
    assert len(set(ids)) == 3
    assert all(re.fullmatch(id_pattern, call_id) for call_id in ids)


@pytest.mark.parametrize("dialect", ["chat", "messages", "responses"])
async def test_parallel_calls_with_duplicate_id_keep_their_results(post_request, upstream, dialect):
    history = build_turns(
        "Hi", [build_tool_use("c"), build_tool_use("c")], [build_tool_result("c"), build_tool_result("c")]
    )
    await post_request("messages", f"m@{dialect}", messages=history, tools=["read"])
    ids = re.findall(r'"(?:id|call_id|tool_call_id|tool_use_id)": "(.*?)"', json.dumps(upstream.requests[0].body))
    assert (ids[:2], len(set(ids))) == (ids[2:], 2)


async def test_ollama_tool_name_is_correct_when_call_id_is_reused(post_request, upstream):
    history = build_turns(
        "Hi",
        [build_tool_use("c") | {"name": "read"}],
        [build_tool_result("c")],
        [build_tool_use("c") | {"name": "bash"}],
        [build_tool_result("c")],
    )
    await post_request("messages", "m@ollama", messages=history, tools=["read", "bash"])
    assert [message["tool_name"] for message in upstream.requests[0].body["messages"] if message["role"] == "tool"] == [
        "read",
        "bash",
    ]


@pytest.mark.parametrize("kind", ["groq", "cerebras"])
async def test_strict_vendor_history_omits_reasoning_and_unknown_fields(start_vendor_gateway, upstream, kind):
    history = build_turns("Hi", "Yes.", "Go on.")
    history[1] |= {"reasoning_content": "Hm.", "provider_specific_fields": {"a": 1}}
    gateway = await start_vendor_gateway(kind)
    await gateway.http.post("/v1/chat/completions", json={"model": "m@v", "messages": history})
    assert set(upstream.requests[0].body["messages"][1]) <= {"role", "content", "reasoning"}


async def test_parallel_response_calls_are_one_assistant_message(post_request, upstream):
    await post_request(
        "responses",
        input=[
            *build_turns("Hi"),
            build_call_item("a"),
            build_call_item("b"),
            build_output_item("a"),
            build_output_item("b"),
        ],
        tools=["read"],
    )
    assert get_roles(upstream.requests[0]) == ["user", "assistant", "tool", "tool"]
    assert [call["id"] for call in upstream.requests[0].body["messages"][1]["tool_calls"]] == ["a", "b"]


async def request_tool_call(gateway, upstream, tools, arguments, **fields):
    """Mock a call to the first tool. Return the upstream's tool definition and the client's output item."""
    upstream.script = lambda request: MockResponse(calls=[(request.body["tools"][0]["function"]["name"], arguments)])
    sdk = CLIENTS["responses"](gateway.url, True).sdk
    stream = await sdk.responses.create(**{"model": "m@chat", "input": "Hi", "tools": tools, "stream": True} | fields)
    (item,) = [event.item async for event in stream if event.type == "response.output_item.done"]
    return upstream.requests[-1].body["tools"][0]["function"], item


async def test_custom_tool_is_translated_to_single_string_function(gateway, post_request, upstream):
    patch, grammar = '*** Begin Patch\n+"é"\n', {"type": "grammar", "syntax": "lark", "definition": "start: patch"}
    tools = [{"type": "custom", "name": "apply_patch", "description": "Edit.", "format": grammar}]
    upstream_tool, item = await request_tool_call(gateway, upstream, tools, {"input": patch})
    assert upstream_tool["parameters"]["required"] == ["input"]
    assert "start: patch" in upstream_tool["description"]
    assert (item.type, item.name, item.input) == ("custom_tool_call", "apply_patch", patch)
    output = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "done"}
    await request_tool_call(gateway, upstream, tools, {"input": ""}, input=[*build_turns("Hi"), item.to_dict(), output])
    _, assistant_message, tool_message = upstream.requests[-1].body["messages"]
    assert json.loads(assistant_message["tool_calls"][0]["function"]["arguments"]) == {"input": patch}
    assert tool_message == {"role": "tool", "tool_call_id": item.call_id, "content": "done"}


@pytest.mark.parametrize("namespace", ["files", "mcp__" + "long" * 20])
async def test_namespaced_tool_is_flattened_upstream_and_restored_for_client(gateway, upstream, namespace):
    nested_tools = [{"type": "function", "name": "read", "parameters": SCHEMA}]
    tools = [{"type": "web_search"}, {"type": "namespace", "name": namespace, "description": "", "tools": nested_tools}]
    history = [*build_turns("Hi"), build_call_item("a", namespace=namespace), build_output_item("a")]
    upstream_tool, item = await request_tool_call(gateway, upstream, tools, {"path": "a"}, input=history)
    assert re.fullmatch(r"[\w-]{1,64}", upstream_tool["name"])
    assert upstream.requests[0].body["messages"][1]["tool_calls"][0]["function"]["name"] == upstream_tool["name"]
    assert (item.namespace, item.name) == (namespace, "read")


async def test_tools_declared_in_input_are_forwarded(gateway, upstream):
    tools_item = {
        "type": "additional_tools",
        "role": "developer",
        "tools": build_minimal_body("responses", "", tools=["read"])["tools"],
    }
    upstream_tool, item = await request_tool_call(
        gateway, upstream, [], {"path": "a"}, input=[tools_item, *build_turns("Hi")]
    )
    assert (upstream_tool["name"], upstream_tool["parameters"], item.name) == ("read", SCHEMA, "read")


async def test_gemini_request_omits_unsupported_schema_keywords_and_fields(start_vendor_gateway, upstream):
    choice = {"anyOf": [{"type": "object", "additionalProperties": False, "propertyNames": {}}, {"const": "a"}]}
    schema = {"$schema": "draft", "type": "object", "properties": {"const": {"type": "string"}, "choice": choice}}
    tools = [{"type": "function", "function": {"name": "read", "parameters": schema}}]
    gateway = await start_vendor_gateway("gemini")
    await gateway.http.post(
        "/v1/chat/completions",
        json=build_minimal_body("chat", "m@v", store=False, metadata={"a": "b"}) | {"tools": tools},
    )
    body = upstream.requests[0].body
    upstream_body = body["tools"][0]["function"]["parameters"]
    assert upstream_body["properties"].pop("const") == {"type": "string"}
    assert not re.search("additionalProperties|propertyNames|const|schema", json.dumps(upstream_body))
    assert not {"store", "metadata"} & set(body)
    upstream.script = lambda request: MockResponse(
        status=400, raw=[{"error": {"code": 400, "message": "Unknown name 'x'"}}]
    )
    response = await gateway.http.post("/v1/chat/completions", json=build_minimal_body("chat", "m@v"))
    assert response.status_code == 400
    assert "Unknown name 'x'" in response.json()["error"]["message"]


async def test_reasoning_effort_is_mapped_to_supported_level(start_vendor_gateway, upstream):
    gateway = await start_vendor_gateway("vllm")
    body = build_minimal_body(
        "messages", "Qwen3.8-27B@v", thinking={"type": "adaptive"}, output_config={"effort": "high"}
    )
    await gateway.http.post("/v1/messages", json=body)
    upstream_body = upstream.requests[0].body
    assert (upstream_body | upstream_body.get("chat_template_kwargs", {}))["reasoning_effort"] in ("medium", "xhigh")


async def test_stop_sequences_are_forwarded_or_enforced_and_thinking_is_disabled(post_request, upstream):
    upstream.script = lambda request: "<block>no</block> because"
    for dialect in UPSTREAMS:
        reply = (await post_request("messages", f"qwen3@{dialect}", max_tokens=64, stop_sequences=["</block>"])).json()
        if dialect == "responses":
            assert reply["content"] == [{"type": "text", "text": "<block>no"}]
            assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", "</block>")
    chat, messages, _, ollama = (request.body for request in upstream.requests)
    assert chat["stop"] == messages["stop_sequences"] == ollama["options"]["stop"] == ["</block>"]
    assert (ollama["think"], "thinking" in messages) == (False, False)


@parametrize_clients
async def test_options_are_translated_between_all_dialects(post_request, upstream, client):
    options = {
        "chat": {
            "max_tokens": 99,
            "tool_choice": {"type": "function", "function": {"name": "read"}},
            "parallel_tool_calls": False,
        },
        "messages": {
            "max_tokens": 99,
            "tool_choice": {"type": "tool", "name": "read", "disable_parallel_tool_use": True},
        },
        "responses": {
            "max_output_tokens": 99,
            "tool_choice": {"type": "function", "name": "read"},
            "parallel_tool_calls": False,
        },
    }
    formats = {
        "chat": {"response_format": {"type": "json_schema", "json_schema": {"name": "response", "schema": SCHEMA}}},
        "messages": {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
        "responses": {"text": {"format": {"type": "json_schema", "name": "response", "schema": SCHEMA}}},
    }
    upstream.script = lambda request: MockResponse(calls=[READ_CALL]) if "tools" in request.body else '{"path": "a"}'
    for dialect in options:
        await post_request(client, f"m@{dialect}", tools=["read"], temperature=0.5, **options[client])
        upstream_body = upstream.requests[-1].body
        upstream_body["max_tokens"] = upstream_body.get("max_completion_tokens") or upstream_body.get("max_tokens")
        assert {name: upstream_body[name] for name in options[dialect]} == options[dialect]
        assert upstream_body["temperature"] == 0.5
        await post_request(client, f"m@{dialect}", body=formats[client])
        ((name, expected),) = formats[dialect].items()
        assert upstream.requests[-1].body[name] == expected


async def test_anthropic_prompt_caching_is_enabled_for_other_client_dialects(post_request, upstream):
    await post_request("responses", "m@messages", instructions="Be brief.", tools=["read"])
    cached_content = [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral", "ttl": "1h"}}]
    await post_request(
        "chat", "m@messages", messages=[build_system_message("Be brief."), *build_turns(cached_content)], tools=["read"]
    )
    await post_request("messages", "m@chat", text=cached_content)
    implicit_body, explicit_body, chat_body = (request.body for request in upstream.requests)
    assert (
        implicit_body["system"][0]["cache_control"]
        == implicit_body["messages"][0]["content"][0]["cache_control"]
        == {"type": "ephemeral"}
    )
    assert (explicit_body["messages"][0]["content"], "cache_control" in explicit_body["system"][0]) == (
        cached_content,
        False,
    )
    assert chat_body["messages"] == build_turns("Hi")


async def test_empty_tool_list_omits_tool_choice(gateway, upstream):
    for dialect in UPSTREAMS:
        body = build_minimal_body("messages", f"m@{dialect}") | {"tools": [], "tool_choice": {"type": "auto"}}
        (await gateway.http.post("/v1/messages?beta=true", json=body)).raise_for_status()
        assert not {"tools", "tool_choice"} & set(upstream.requests[-1].body)


async def test_token_count_includes_system_prompt_tools_and_images(gateway, upstream, monkeypatch):
    def count_tokens_off_event_loop(request):
        assert threading.current_thread() is not threading.main_thread()
        return estimate_request_tokens(request)

    monkeypatch.setattr(completions, "estimate_request_tokens", count_tokens_off_event_loop)
    sdk = CLIENTS["messages"](gateway.url, False).sdk
    fields, counts = {"model": "claude-any", "messages": build_turns("Hi")}, []
    image = {"messages": build_turns([{"type": "text", "text": "Hi"}, IMAGE])}
    for extra_fields in ({}, {"system": "Be brief."}, {"tools": [{"name": "read", "input_schema": SCHEMA}]}, image):
        fields |= extra_fields
        counts.append((await sdk.messages.count_tokens(**fields)).input_tokens)
    assert counts == sorted(set(counts))
    assert not upstream.requests
