"""Repair of a turn that stops before its tool call, tested through each official SDK."""

import threading

import orjson
import pytest

from tests.agents.support import CHAT_PATH, build_agent_request
from tests.dialects.clients import CLIENTS, UPSTREAMS, ChatConversation, build_endpoints, build_minimal_body
from tests.support import pipeline_config
from tests.support.pipeline_config import build_expert, respond_in_sequence
from tests.support.running import wait_until
from tests.support.scripted import MockResponse

TOOL_CALL = ("read", {"path": "a.py"})
MARKUP = '<tool_call>\n{"name": "read", "arguments": {"path": "a.py"}}\n</tool_call>'
TRUNCATED_MARKUP = '<tool_call>\n{"name": "read", "arguments": {"pa'
STATED_INTENT = "Let me read the file."
TOOL_CALL_RESPONSE = MockResponse("A second text.", "A second thought.", calls=[TOOL_CALL])
QUOTED_MARKUP = f"It looks like this:\n\n```xml\n{MARKUP}\n```"

# (upstream responses in order, expected text, expected tool calls)
CASES = [
    ([MockResponse("On it.", calls=[TOOL_CALL])], "On it.", [TOOL_CALL]),
    ([MARKUP], "", [TOOL_CALL]),
    ([MockResponse(f"First the file.\n{MARKUP}\n{MARKUP}", split=list)], "First the file.\n", [TOOL_CALL, TOOL_CALL]),
    ([QUOTED_MARKUP], QUOTED_MARKUP, []),
    (["Done: 1 < 2, and {x} is [y]."], "Done: 1 < 2, and {x} is [y].", []),
    ([STATED_INTENT, TOOL_CALL_RESPONSE], STATED_INTENT, [TOOL_CALL]),
    ([STATED_INTENT, MARKUP], STATED_INTENT, [TOOL_CALL]),
    ([STATED_INTENT, "Done."], STATED_INTENT, []),
    ([STATED_INTENT, MockResponse("No.", status=400)], STATED_INTENT, []),
    ([STATED_INTENT, MockResponse(calls=[("read", '{"pa')], finish="length")], STATED_INTENT, []),
    ([f"Sure.\n{TRUNCATED_MARKUP}", TOOL_CALL_RESPONSE], "Sure.\n", [TOOL_CALL]),
    ([f"Sure.\n{TRUNCATED_MARKUP}", TRUNCATED_MARKUP], f"Sure.\n{TRUNCATED_MARKUP}", []),
    ([MARKUP.replace("read", "erase"), TOOL_CALL_RESPONSE], "A second text.", [TOOL_CALL]),
    (["", TOOL_CALL_RESPONSE], "A second text.", [TOOL_CALL]),
    ([MockResponse("\n\n", "Only a thought."), "It is fixed."], "It is fixed.", []),
    (["", ""], "", []),
]


async def run_turn(conversation, model="general@lab"):
    conversation.history = []
    conversation.add_user_message("Fix the build.")
    return await conversation.request_reply(model, ["read"])


async def test_each_stop_kind_yields_expected_text_and_tool_calls(gateway, upstream, open_conversation):
    conversation = open_conversation(gateway)
    for replies, text, calls in CASES:
        upstream.script, upstream.requests = respond_in_sequence(*replies), []
        reply = await run_turn(conversation)
        assert (reply.text, reply.calls, reply.finish) == (text, calls, "tool_calls" if calls else "stop"), replies
        assert len(upstream.requests) == len(replies), replies
        assert "second thought" not in reply.reasoning
        assert len(set(conversation.call_ids)) == len(calls)


async def test_repair_works_for_every_upstream_and_history_stays_clean(start_gateway, upstream, open_conversation):
    conversation = open_conversation(await start_gateway(endpoints=build_endpoints(upstream)))
    for dialect in UPSTREAMS:
        for replies in ([MockResponse(MARKUP, "Hm.")], [MockResponse(STATED_INTENT, "Hm."), TOOL_CALL_RESPONSE]):
            upstream.script, upstream.requests = respond_in_sequence(*replies, "It is fixed."), []
            assert (await run_turn(conversation, f"m@{dialect}")).calls == [TOOL_CALL], dialect
            conversation.add_tool_results("print(1)")
            assert (await conversation.request_reply(f"m@{dialect}", ["read"])).text == "It is fixed."
            last_prompt = upstream.requests[-1].text
            assert ("print(1)" in last_prompt, "<tool_call>" in last_prompt, "called no tool" in last_prompt) == (
                True,
                False,
                False,
            )


async def test_retry_on_same_model_appends_reminder_to_original_request(gateway, upstream):
    upstream.script = respond_in_sequence(
        MockResponse(STATED_INTENT, usage=(100, 7)), MockResponse(calls=[TOOL_CALL], usage=(130, 9))
    )
    usage = (await gateway.http.post(CHAT_PATH, json=build_agent_request())).json()["usage"]
    first, second = (request.body["messages"] for request in upstream.requests)
    assert second[:-1] == [*first, {"role": "assistant", "content": STATED_INTENT}]
    assert "called no tool" in second[-1]["content"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (100, 16)
    assert 'moebus_premature_stops_total{fault="announcement",outcome="retried"}' in (
        (await gateway.http.get("/metrics")).text
    )


async def test_retry_on_other_tool_agent_sends_identical_request(start_gateway, upstream):
    template = pipeline_config.build_template(
        experts={"general": build_expert("general"), "tool_agent": build_expert("first", "second")}
    )
    gateway = await start_gateway(templates={"team": template})
    upstream.script = pipeline_config.build_script(first=STATED_INTENT, second=TOOL_CALL_RESPONSE)
    assert (await run_turn(ChatConversation(gateway.url, stream=True), "team")).calls == [TOOL_CALL]
    assert upstream.models_called == ["first", "second"]
    assert upstream.requests[0].body["messages"] == upstream.requests[1].body["messages"]


async def test_retry_timeout_returns_first_reply(start_gateway, upstream, tuning):
    tuning["tool_retry_margin_s"] = 59.8
    gateway = await start_gateway(request_timeout_s=60)
    upstream.script = respond_in_sequence(
        STATED_INTENT, MockResponse(calls=[TOOL_CALL], release_event=threading.Event())
    )
    assert (await run_turn(ChatConversation(gateway.url, stream=False))).text == STATED_INTENT


async def test_markup_after_long_text_is_parsed(gateway, upstream):
    upstream.script = respond_in_sequence("Words. " * 2000 + MARKUP)
    assert (await run_turn(ChatConversation(gateway.url, stream=False))).calls == [TOOL_CALL]


async def test_job_tool_call_is_repaired(gateway, upstream):
    upstream.script = respond_in_sequence(STATED_INTENT, MARKUP)
    await gateway.http.post("/v1/jobs", json=build_agent_request())
    (final_event,) = await wait_until(lambda: gateway.read_events("judge.done"))
    assert (final_event["answer"], [call["name"] for call in final_event["tool_calls"]]) == (STATED_INTENT, ["read"])


@pytest.mark.parametrize("dialect", CLIENTS)
async def test_text_streams_before_upstream_finishes(gateway, upstream, dialect):
    mock_response = MockResponse(f"Early words.\n{MARKUP}", release_event=threading.Event())
    upstream.script, body = (
        respond_in_sequence(mock_response),
        build_minimal_body(dialect, "general@lab", tools=["read"], stream=True),
    )
    received = b""
    async with gateway.http.stream("POST", CLIENTS[dialect].path, json=body) as response:
        async for data in response.aiter_bytes():
            received += data
            if b"Early" in received:
                mock_response.release_event.set()
    assert (b"a.py" in received, b"<tool_call>" in received) == (True, False)


async def test_repair_respects_client_request_options(gateway, upstream):
    summary = "Summarise the conversation. Do NOT call any tools."
    bash_tool_choice = {"type": "function", "function": {"name": "bash"}}
    for fields, mock_response, request_count, calls in [
        ({"tool_choice": "none"}, MARKUP, 1, 0),
        ({"tool_choice": "none"}, STATED_INTENT, 1, 0),
        ({"text": summary}, MARKUP, 1, 0),
        ({"tools": None}, STATED_INTENT, 1, 0),
        ({"response_format": {"type": "json_object"}}, '{"name": "read", "arguments": {"path": "a"}}', 1, 0),
        ({"max_tokens": 5}, MockResponse(TRUNCATED_MARKUP, finish="length"), 1, 0),
        ({"tool_choice": "required"}, "It is fixed.", 2, 0),
        ({"tool_choice": bash_tool_choice}, MARKUP, 2, 0),
        ({"parallel_tool_calls": False}, MARKUP * 2, 1, 1),
    ]:
        upstream.script, upstream.requests = respond_in_sequence(mock_response), []
        message = (await gateway.http.post(CHAT_PATH, json=build_agent_request(**fields))).json()["choices"][0][
            "message"
        ]
        assert (len(upstream.requests), len(message.get("tool_calls") or ())) == (request_count, calls), fields


@pytest.mark.parametrize(
    ("delta", "choice", "request_count"),
    [({"content": STATED_INTENT}, {"native_finish_reason": "stop"}, 2), ({"audio": {"data": "AAAA"}}, {}, 1)],
)
async def test_vendor_fields_suppress_retry_only_if_content(gateway, upstream, delta, choice, request_count):
    chunk = {"choices": [{"index": 0, "delta": delta, "finish_reason": "stop", **choice}]}
    upstream.script = respond_in_sequence(
        MockResponse(raw=[b"data: %b\n\ndata: [DONE]\n\n" % orjson.dumps(chunk)]), TOOL_CALL_RESPONSE
    )
    await gateway.http.post(CHAT_PATH, json=build_agent_request(stream=True))
    assert len(upstream.requests) == request_count
