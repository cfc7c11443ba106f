"""When client and upstream use the same dialect, unknown fields pass through in both directions."""

import anthropic
import orjson
import pytest
from pydantic import TypeAdapter

from moebus.core.chat import ChatRequest
from moebus.core.digest import digest
from moebus.core.response import PassthroughEvent, Reply
from moebus.dialects.registry import CLIENT_DIALECTS
from tests.dialects.clients import CLIENTS, parse_sse_events
from tests.dialects.samples import BODIES, CACHE_CONTROL
from tests.support.running import create_sdk_http_client
from tests.support.scripted import MockResponse
from tests.support.scripted_dialects import encode_event, encode_named_event

SEARCH_BLOCK = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "a"}}
CITATION = {"type": "char_location", "cited_text": "a", "document_index": 0, "start_char_index": 0, "end_char_index": 1}
BLOCKS = [
    {"type": "thinking", "thinking": "", "signature": "omitted"},
    {"type": "redacted_thinking", "data": "secret"},
    {"type": "text", "text": "Searching."},
    SEARCH_BLOCK,
    {"type": "thinking", "thinking": "Hm.", "signature": "sig"},
    {"type": "text", "text": "It is "},
    {"type": "text", "text": "so.", "citations": [CITATION]},
    {"type": "tool_use", "id": "toolu_1", "name": "read", "input": {}, "caller": {"type": "direct"}},
]
URL_CITATION = {"type": "url_citation", "url": "https://example.org", "title": "a", "start_index": 0, "end_index": 1}
ITEMS = [
    {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "first"},
    {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search", "query": "a"}},
    {
        "type": "reasoning",
        "id": "rs_2",
        "summary": [{"type": "summary_text", "text": text} for text in "ab"],
        "encrypted_content": "second",
    },
    {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "phase": "commentary"}
    | {"content": [{"type": "output_text", "text": "So.", "annotations": [URL_CITATION], "logprobs": []}]},
    {"type": "custom_tool_call", "id": "ctc_1", "call_id": "c1", "name": "patch", "input": "+a", "status": "completed"},
    {"type": "function_call", "id": "fc_1", "call_id": "c2", "namespace": "files", "name": "read"}
    | {"arguments": "{}", "status": "completed"},
]


@pytest.mark.parametrize("dialect", CLIENTS)
async def test_same_dialect_request_is_forwarded_unchanged(gateway, upstream, dialect):
    body = BODIES[dialect] | {"model": f"m@{dialect}"}
    (await gateway.http.post(CLIENTS[dialect].path, json=body)).raise_for_status()
    assert upstream.requests[0].body == body | {"model": "m"}


@pytest.mark.parametrize("client", CLIENTS)
async def test_unknown_fields_are_dropped_across_dialects(gateway, upstream, client):
    for dialect in {*CLIENTS, "ollama"} - {client}:
        body = BODIES[client] | {"model": f"m@{dialect}"}
        body.pop("seed", None)  # rejected for dialects that have no `seed`
        (await gateway.http.post(CLIENTS[client].path, json=body)).raise_for_status()
        assert b"novelty" not in orjson.dumps(upstream.requests[-1].body)


async def test_anthropic_headers_are_forwarded_except_client_key(post_request, upstream):
    headers = {
        "anthropic-beta": "a,b",
        "anthropic-version": "2099-01-01",
        "anthropic-workspace-id": "w",
        "x-api-key": "k",
    }
    for dialect in ("messages", "chat"):
        await post_request("messages", f"m@{dialect}", headers=headers)
    forwarded_headers = [
        {name: request.headers[name] for name in headers if name in request.headers} for request in upstream.requests
    ]
    assert forwarded_headers == [{"anthropic-beta": "a,b", "anthropic-version": "2099-01-01"}, {}]


def generate_messages_stream(message):
    yield encode_named_event("message_start", message=message | {"content": [], "stop_reason": None})
    for index, block in enumerate(message["content"]):
        start, deltas = block, []
        if block["type"] == "thinking":
            start = block | {"thinking": "", "signature": ""}
            deltas = [{"type": f"{name}_delta", name: block[name]} for name in ("thinking", "signature")]
        elif block["type"] == "text":
            start = {"type": "text", "text": ""}
            deltas = [{"type": "citations_delta", "citation": citation} for citation in block.get("citations", ())]
            deltas.append({"type": "text_delta", "text": block["text"]})
        elif block is SEARCH_BLOCK:
            start, deltas = block | {"input": {}}, [{"type": "input_json_delta", "partial_json": '{"query":"a"}'}]
        yield encode_named_event("content_block_start", index=index, content_block=start)
        yield from (encode_named_event("content_block_delta", index=index, delta=delta) for delta in deltas)
        yield encode_named_event("content_block_stop", index=index)
    yield encode_named_event("novelty", size=1)
    yield encode_named_event(
        "message_delta", delta={"stop_reason": "tool_use"}, usage={"output_tokens": 2}
    ) + encode_named_event("message_stop")


async def test_messages_reply_preserves_blocks_order_and_unknown_events(gateway, post_request, stream_events, upstream):
    usage = {"input_tokens": 1, "output_tokens": 2, "server_tool_use": {"web_search_requests": 1}}
    message = {
        "content": BLOCKS,
        "stop_reason": "tool_use",
        "usage": usage,
        "context_management": {"applied_edits": []},
    }
    upstream.script = lambda request: MockResponse(
        raw=list(generate_messages_stream(message)) if request.body["stream"] else message
    )
    unstreamed = (await post_request("messages", "m@messages", tools=["read"])).json()
    assert (unstreamed["content"], unstreamed["context_management"]) == (BLOCKS, {"applied_edits": []})
    assert usage.items() <= unstreamed["usage"].items()
    assert {"type": "novelty", "size": 1} in await stream_events("messages", "m@messages", tools=["read"])
    assert "novelty" not in str(await stream_events("responses", "m@messages", tools=["read"]))

    sdk = anthropic.AsyncAnthropic(base_url=gateway.url, api_key="none", http_client=create_sdk_http_client())
    async with sdk.messages.stream(
        model="m@messages", max_tokens=9, messages=[{"role": "user", "content": "Hi"}]
    ) as stream:
        final = await stream.get_final_message()
    assert [block.to_dict() for block in final.content] == BLOCKS


async def test_responses_reply_preserves_items_order_and_unknown_events(gateway, upstream):
    response = {"status": "completed", "output": ITEMS, "service_tier": "flex"}
    events = [encode_named_event("novelty", size=1)]
    for index, item in enumerate(ITEMS):
        events.append(encode_named_event("response.output_item.added", output_index=index, item=item))
        if item["type"] == "web_search_call":
            events.append(encode_named_event("response.web_search_call.searching", output_index=index, item_id="ws_1"))
        events.append(encode_named_event("response.output_item.done", output_index=index, item=item))
    events.append(encode_named_event("response.completed", response=response))
    upstream.script = lambda request: MockResponse(raw=events if request.body["stream"] else response)
    body = BODIES["responses"] | {"model": "m@responses"}
    unstreamed = (await gateway.http.post("/v1/responses", json=body)).json()
    streamed = parse_sse_events((await gateway.http.post("/v1/responses", json=body | {"stream": True})).content)
    assert (
        [stream_event["item"] for stream_event in streamed if stream_event["type"] == "response.output_item.done"]
        == unstreamed["output"]
        == ITEMS
    )
    assert streamed[-1]["response"]["service_tier"] == unstreamed["service_tier"] == "flex"
    assert {"novelty", "response.web_search_call.searching"} <= {stream_event["type"] for stream_event in streamed}


async def test_chat_reply_preserves_unknown_fields(post_request, stream_events, upstream):
    logprobs, message = (
        {"content": [{"token": "Hi", "logprob": -0.1}]},
        {"content": "Hi", "annotations": [CACHE_CONTROL]},
    )
    reply = {"system_fingerprint": "fp", "usage": {"prompt_tokens": 1, "completion_tokens": 1, "cost": 0.5}}
    choice = {"logprobs": logprobs, "finish_reason": "stop"}
    upstream.script = lambda request: MockResponse(
        raw=[encode_event(reply | {"choices": [choice | {"delta": message}]})]
        if request.body["stream"]
        else reply | {"choices": [choice | {"message": message}]}
    )
    unstreamed = (await post_request("chat")).json()
    assert unstreamed["choices"] == [choice | {"index": 0, "message": message | {"role": "assistant"}}]
    events = await stream_events("chat", stream_options={"include_usage": True})
    assert events[2]["choices"] == [
        {"index": 0, "finish_reason": None, "logprobs": logprobs, "delta": {"annotations": [CACHE_CONTROL]}}
    ]
    for body in (unstreamed, events[-1]):
        assert (body["system_fingerprint"], body["usage"]["cost"]) == ("fp", 0.5)


def test_hidden_thinking_round_trips_through_signature():
    """When a profile hides reasoning from the client, the signature contains the thinking block."""
    client, block = CLIENT_DIALECTS["messages"], BLOCKS[4]
    reply = client.write_reply(Reply("So.", asides=[PassthroughEvent("messages", "seal", block)]), ChatRequest([]), "1")
    assert reply["content"][0]["thinking"] == ""
    request = client.read_request(
        {"max_tokens": 1, "messages": [{"role": "assistant", "content": reply["content"]}]}, {}
    )
    assert request.messages[0].native == [block, {"type": "text", "text": "So."}]


@pytest.mark.parametrize("dialect", CLIENTS)
def test_request_is_unchanged_by_json_round_trip(dialect):
    client = CLIENT_DIALECTS[dialect]
    request, adapter = client.read_request(BODIES[dialect], {"anthropic-beta": "a"}), TypeAdapter(ChatRequest)
    restored = adapter.validate_json(adapter.dump_json(request))
    assert (restored, digest(restored)) == (request, digest(request))
