"""Reply translation between dialects, covering bugs that are common in gateways."""

import json
import re

import pytest
from prometheus_client import REGISTRY

from edge.http import inference
from edge.http.routes.inference import chat as completions
from tests.dialects.clients import (
    CLIENTS,
    UPSTREAMS,
    build_chunk,
    build_endpoints,
    build_minimal_body,
    build_tool_delta,
    parse_sse_events,
)
from tests.support.scripted import MockResponse

parametrize_clients = pytest.mark.parametrize("client", CLIENTS)
READ_CALL = ("read", {"path": "a"})


def get_event_types(events):
    return [(event["type"], (event.get("content_block") or event.get("delta") or {}).get("type")) for event in events]


async def test_single_chunk_tool_call_keeps_arguments(stream_events, upstream):
    upstream.script = lambda request: MockResponse(
        raw=[build_chunk(build_tool_delta("read", '{"path":"a"}', index=0, id="c1"), "tool_calls")]
    )
    _, start, delta, *_ = await stream_events("messages", tools=["read"])
    assert start["content_block"] == {"type": "tool_use", "id": "c1", "name": "read", "input": {}}
    assert delta["delta"] == {"type": "input_json_delta", "partial_json": '{"path":"a"}'}


async def test_parallel_calls_after_text_are_indexed_from_zero_in_one_choice(stream_events, upstream):
    upstream.script = lambda request: MockResponse("Looking.", calls=[READ_CALL, READ_CALL])
    choices = [
        choice for event in await stream_events("chat", "m@messages", tools=["read"]) for choice in event["choices"]
    ]
    assert {choice["index"] for choice in choices} == {0}
    assert [call["index"] for choice in choices for call in choice["delta"].get("tool_calls", ()) if "id" in call] == [
        0,
        1,
    ]


@pytest.mark.parametrize("index_field", [{}, {"index": 0}])
@pytest.mark.parametrize("ids", [("", ""), ("a", "b"), ("a", "a")])
async def test_calls_without_usable_index_or_id_get_unique_ids(gateway, upstream, ids, index_field):
    fragments = [
        build_tool_delta("read", json.dumps({"path": path}), id=call_id, **index_field)
        for path, call_id in zip("xy", ids, strict=True)
    ]
    upstream.script = lambda request: MockResponse(raw=[*map(build_chunk, fragments), build_chunk({}, "stop")])
    for client in CLIENTS.values():
        conversation = client(gateway.url, stream=True)
        conversation.add_user_message("Hi")
        assert (await conversation.request_reply("m@chat", ["read"])).calls == [
            ("read", {"path": "x"}),
            ("read", {"path": "y"}),
        ]
        assert len(set(filter(None, conversation.call_ids))) == 2


@pytest.mark.parametrize("dialect", ["chat", "messages", "responses"])
async def test_call_ids_are_unique_within_conversation(gateway, upstream, dialect):
    def respond(request):
        request.id = "same"
        return MockResponse(calls=[READ_CALL])

    upstream.script = respond
    conversation, ids = CLIENTS["messages"](gateway.url, stream=True), set()
    conversation.add_user_message("Hi")
    for _ in range(3):
        await conversation.request_reply(f"m@{dialect}", ["read"])
        conversation.add_tool_results("done")
        ids.update(conversation.call_ids)
    assert len(ids) == 3


@parametrize_clients
async def test_time_to_first_token_is_recorded_once_per_stream(post_request, stream_events, upstream, client):
    def get_sample_count():
        return REGISTRY.get_sample_value("moebus_first_token_seconds_count", {"route": CLIENTS[client].path}) or 0

    initial_count = get_sample_count()
    for mock_response, tools in (
        (MockResponse("One two three.", "Hm."), []),
        (MockResponse(calls=[READ_CALL]), ["read"]),
    ):
        upstream.script = lambda request, mock_response=mock_response: mock_response
        await stream_events(client, tools=tools)
        await post_request(client, tools=tools)
    assert get_sample_count() == initial_count + 2


async def test_new_tool_name_starts_new_call_with_same_index(gateway, upstream):
    fragments = [("read", ""), (None, '{"path":"a"}'), ("bash", ""), (None, '{"path":"b"}')]
    chunks = [build_chunk(build_tool_delta(name, arguments, index=0)) for name, arguments in fragments]
    upstream.script = lambda request: MockResponse(raw=[*chunks, build_chunk({}, "stop")])
    conversation = CLIENTS["messages"](gateway.url, stream=True)
    conversation.add_user_message("Hi")
    assert (await conversation.request_reply("m@chat", ["read", "bash"])).calls == [
        ("read", {"path": "a"}),
        ("bash", {"path": "b"}),
    ]


async def test_name_and_id_repeated_in_every_delta_yield_one_call(gateway, upstream):
    fragments = [
        build_tool_delta("read", fragment, index=0, id="a") for fragment in ("", '{"path":', '{"b":1}', "}", "")
    ]
    upstream.script = lambda request: MockResponse(raw=[*map(build_chunk, fragments), build_chunk({}, "stop")])
    conversation = CLIENTS["messages"](gateway.url, stream=True)
    conversation.add_user_message("Hi")
    assert (await conversation.request_reply("m@chat", ["read"])).calls == [("read", {"path": {"b": 1}})]


@parametrize_clients
@pytest.mark.parametrize(("upstream_reason", "expected_reason"), [("stop", "tool_calls"), ("length", "length")])
async def test_finish_reason_is_tool_calls_unless_truncated(
    gateway, upstream, client, upstream_reason, expected_reason
):
    upstream.script = lambda request: MockResponse(
        raw=[build_chunk(build_tool_delta("read", '{"path":"a"}', index=0, id="c")), build_chunk({}, upstream_reason)]
    )
    conversation = CLIENTS[client](gateway.url, stream=True)
    conversation.add_user_message("Hi")
    assert (await conversation.request_reply("m@chat", ["read"])).finish == expected_reason


async def test_reasoning_is_streamed_in_separate_block(stream_events, upstream):
    upstream.script = lambda request: MockResponse("Yes.", "Hm.")
    assert get_event_types(await stream_events("messages")) == [
        ("message_start", None),
        *[("content_block_start", "thinking"), ("content_block_delta", "thinking_delta"), ("content_block_stop", None)],
        *[("content_block_start", "text"), ("content_block_delta", "text_delta"), ("content_block_stop", None)],
        ("message_delta", None),
        ("message_stop", None),
    ]


@parametrize_clients
async def test_think_tags_become_reasoning_even_when_split(gateway, upstream, client):
    upstream.script = lambda request: MockResponse(
        "<think>a</think>b", split=lambda text: ["<thi", "nk>a</th", "ink>b"] if text else []
    )
    for stream in (False, True):
        conversation = CLIENTS[client](gateway.url, stream)
        conversation.add_user_message("Hi")
        reply = await conversation.request_reply("m@chat")
        assert (reply.reasoning, reply.text) == ("a", "b")


async def test_responses_stream_adds_item_and_part_before_text(stream_events, upstream):
    upstream.script = lambda request: MockResponse("Yes.", "Hm.")
    assert [event["type"].removeprefix("response.") for event in await stream_events("responses")] == [
        *(
            "created",
            "in_progress",
            "output_item.added",
            "reasoning_summary_part.added",
            "reasoning_summary_text.delta",
        ),
        *("reasoning_summary_text.done", "reasoning_summary_part.done", "output_item.done", "output_item.added"),
        *("content_part.added", "output_text.delta", "output_text.done", "content_part.done", "output_item.done"),
        "completed",
    ]


@parametrize_clients
async def test_unstreamed_upstream_reply_is_streamed_completely(gateway, upstream, client, monkeypatch):
    monkeypatch.setattr(
        completions,
        "execute_request",
        lambda http_context, event, sink: inference.execute_request(http_context, event, None),
    )
    upstream.script = lambda request: MockResponse("Looking.", "Hm.", [READ_CALL], usage=(8, 3))
    conversation = CLIENTS[client](gateway.url, stream=True)
    conversation.add_user_message("Hi")
    reply = await conversation.request_reply("m@chat", ["read"])
    assert not upstream.requests[0].body["stream"]
    assert list(vars(reply).values()) == ["Looking.", "Hm.", [READ_CALL], "tool_calls", (8, 3)]


@pytest.mark.parametrize("dialect", ["chat", "messages", "responses"])
@pytest.mark.parametrize("arguments", ['{"path": "/tm', ""])
async def test_truncated_tool_call_is_never_marked_complete(post_request, stream_events, upstream, dialect, arguments):
    upstream.script = lambda request: MockResponse(calls=[("read", arguments)], finish="length")
    events = await stream_events("responses", f"m@{dialect}", tools=["read"])
    assert "response.output_item.done" not in [event["type"] for event in events]
    assert events[-1]["type"] == "response.incomplete"
    assert events[-1]["response"]["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [(item["status"], item["arguments"]) for item in events[-1]["response"]["output"]] == [
        ("incomplete", arguments)
    ]

    events = await stream_events("messages", f"m@{dialect}", tools=["read"])
    assert "".join(event.get("delta", {}).get("partial_json", "") for event in events) == arguments
    assert events[-2]["delta"]["stop_reason"] == "max_tokens"
    unstreamed = (await post_request("messages", f"m@{dialect}", tools=["read"])).json()
    assert (unstreamed["content"], unstreamed["stop_reason"]) == ([], "max_tokens")


@parametrize_clients
async def test_call_without_arguments_has_empty_object(gateway, upstream, client):
    upstream.script = lambda request: MockResponse(calls=[("now", ""), ("read", "")])
    for dialect in ("chat", "messages", "responses"):
        for stream in (False, True):
            conversation = CLIENTS[client](gateway.url, stream)
            conversation.add_user_message("Hi")
            assert (await conversation.request_reply(f"m@{dialect}", ["now", "read"])).calls == [
                ("now", {}),
                ("read", {}),
            ]


async def test_keep_alive_comments_are_skipped_and_do_not_prevent_failover(start_gateway, upstream):
    comments = [b": PROCESSING\n\n", b":\n\n", b"data: : keepalive\n\n"]
    replies = {
        "a": MockResponse(raw=[*comments, b""], disconnect_after=3),
        "b": MockResponse(raw=[*comments, build_chunk({"content": "Hi"}, "stop")]),
    }
    upstream.script = lambda request: replies[request.model]
    gateway = await start_gateway(endpoints=build_endpoints(upstream), aliases={"both": ["a@lab", "b@chat"]})
    response = await gateway.http.post("/v1/chat/completions", json=build_minimal_body("chat", "both", stream=True))
    assert [event["choices"][0]["delta"].get("content") for event in parse_sse_events(response.content)] == [
        "",
        "Hi",
        None,
    ]


@parametrize_clients
async def test_unicode_line_breaks_and_split_characters_are_preserved(gateway, upstream, client):
    data = build_chunk({"content": "a\u2028b\x85c🙂"}, "stop")
    middle = data.index("🙂".encode()) + 2
    upstream.script = lambda request: MockResponse(raw=[data[:middle], data[middle:]], chunk_delay=0.02)
    conversation = CLIENTS[client](gateway.url, stream=True)
    conversation.add_user_message("Hi")
    assert (await conversation.request_reply("m@chat")).text == "a\u2028b\x85c🙂"


async def test_messages_stream_starts_with_estimated_usage_and_ends_with_actual(stream_events, upstream):
    usage = {"prompt_tokens": 900, "completion_tokens": 4, "prompt_tokens_details": {"cached_tokens": 800}}
    upstream.script = lambda request: MockResponse(
        raw=[build_chunk({"content": "Hi"}, "stop"), build_chunk(None, usage=usage)], chunk_delay=0.02
    )
    events = await stream_events("messages", text="word " * 400)
    assert upstream.requests[0].body["stream_options"] == {"include_usage": True}
    assert 300 < events[0]["message"]["usage"]["input_tokens"] < 800
    expected = {
        "input_tokens": 100,
        "cache_read_input_tokens": 800,
        "cache_creation_input_tokens": 0,
        "output_tokens": 4,
    }
    assert events[-2]["usage"] == expected


async def test_anthropic_cached_tokens_count_as_input_for_openai_clients(post_request, upstream):
    usage = {"input_tokens": 5, "cache_read_input_tokens": 90, "cache_creation_input_tokens": 10, "output_tokens": 2}
    upstream.script = lambda request: MockResponse(raw={"content": [{"type": "text", "text": "Hi"}], "usage": usage})
    chat, responses = [(await post_request(client, "m@messages")).json()["usage"] for client in ("chat", "responses")]
    assert (chat["prompt_tokens"], chat["prompt_tokens_details"]["cached_tokens"]) == (105, 90)
    assert (responses["input_tokens"], responses["input_tokens_details"]["cached_tokens"]) == (105, 90)


@parametrize_clients
async def test_reply_reports_serving_model_and_failed_attempts(start_gateway, upstream, client):
    upstream.script = lambda request: MockResponse("out of memory", status=500) if request.model[0] == "a" else "Hi"
    aliases = {"whole": ["a1@lab", "b@chat"], "streamed": ["a2@ollama", "b@chat"]}
    gateway = await start_gateway(endpoints=build_endpoints(upstream), aliases=aliases)
    response = await gateway.http.post(CLIENTS[client].path, json=build_minimal_body(client, "whole"))
    streamed = await gateway.http.post(CLIENTS[client].path, json=build_minimal_body(client, "streamed", stream=True))
    (last,) = [
        body for event in parse_sse_events(streamed.content) if "moebus" in (body := event.get("response", event))
    ]
    assert (response.headers["x-moebus-model"], response.json()["model"]) == ("b@chat", "whole")
    assert re.fullmatch(r"a1@lab: .*out of memory", response.headers["x-moebus-attempts"])
    for body, first in ((response.json(), "a1@lab"), (last, "a2@ollama")):
        assert (body["moebus"]["model"], body["moebus"]["attempts"][0]["model"]) == ("b@chat", first)
        assert "out of memory" in body["moebus"]["attempts"][0]["reason"]


@pytest.mark.parametrize("dialect", UPSTREAMS)
async def test_malformed_upstream_reply_returns_502_or_503(post_request, upstream, dialect):
    shapes = [
        [],
        {"choices": [7], "content": [7], "output": [7], "message": 7},
        {"choices": [{"message": {"content": 7}}]},
    ]
    for shape in shapes:
        upstream.script = lambda request, shape=shape: MockResponse(raw=shape)
        assert (await post_request("chat", f"m@{dialect}")).status_code in (502, 503), shape
