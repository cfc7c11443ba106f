"""Adaptation of requests to each provider, and post-processing of responses."""

import random

import pytest

from moebus.core.chat import Image, Message, ResponseFormat, Tool, ToolCall
from moebus.core.response import Delta
from moebus.providers.upstream.think_tags import ThinkTagParser
from tests.providers.support import ADD_TOOL, RecordingSink, build_request, configure_one_model, configure_three_models
from tests.support.scripted import MockResponse
from tests.support.scripted_dialects import encode_event

CITY_FORMAT = ResponseFormat({"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]})
PARIS = '{"city": "Paris"}'
REASONING_FIELDS = "reasoning_effort", "chat_template_kwargs", "reasoning", "think", "thinking"


def respond_in_sequence(*responses):
    remaining = iter(responses)
    return lambda request: next(remaining)


@pytest.mark.parametrize(
    ("kind", "model", "effort", "expected"),
    [
        ("ollama", "qwen3:4b", "none", {"think": False}),
        ("ollama", "qwen3:4b", "high", {"think": True}),
        ("ollama", "gpt-oss:20b", "none", {"think": "low"}),
        ("ollama", "qwen3:4b", None, {}),
        (
            "vllm",
            "qwen3.6-27b",
            "none",
            {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": False}},
        ),
        ("vllm", "qwen3.8", "high", {"reasoning_effort": "xhigh", "chat_template_kwargs": {"enable_thinking": True}}),
        ("nvidia", "deepseek-v3.2", "none", {"reasoning_effort": "none", "chat_template_kwargs": {"thinking": False}}),
        ("gemini", "gemini-3.1-pro", "none", {"reasoning_effort": "low"}),
        ("gemini", "gemini-2.5-flash", "none", {"reasoning_effort": "none"}),
        ("groq", "openai/gpt-oss-120b", "none", {"reasoning_effort": "low"}),
        ("groq", "qwen/qwen3.6-27b", "high", {"reasoning_effort": "default"}),
        ("openrouter", "some/model", "none", {"reasoning": {"enabled": False}}),
        ("openrouter", "some/model", "low", {"reasoning": {"effort": "low"}}),
        ("openai", "gpt-5", "none", {"reasoning_effort": "minimal"}),
        ("openai", "gpt-4.1", "high", {}),
    ],
)
async def test_reasoning_effort_maps_to_provider_fields(start_harness, upstream, kind, model, effort, expected):
    await (await start_harness(configure_one_model(upstream, kind, model))).chat(request=build_request(effort=effort))
    assert {name: value for name, value in upstream.requests[0].body.items() if name in REASONING_FIELDS} == expected


@pytest.mark.parametrize(("model", "expected"), [("qwen3-8b", True), ("qwen3.5-9b", False), ("llama-3", False)])
async def test_no_think_is_sent_only_to_supporting_family(start_harness, upstream, model, expected):
    await (await start_harness(configure_one_model(upstream, model=model))).chat(request=build_request(effort="none"))
    assert ("/no_think" in upstream.requests[0].text) == expected


async def test_no_think_is_not_appended_to_assistant_prefill(start_harness, upstream):
    request = build_request(effort="none")
    request.messages.append(Message.from_text("assistant", "It is"))
    await (await start_harness(configure_one_model(upstream, model="qwen3-8b"))).chat(request=request)
    assert upstream.requests[0].body["messages"][-1]["content"] == "It is" and "/no_think" in upstream.requests[0].text


async def test_model_effort_overrides_request_effort(start_harness, upstream):
    await (await start_harness(configure_one_model(upstream, spec={"reasoning_effort": "high"}))).chat(
        request=build_request(effort="none")
    )
    assert upstream.requests[0].body["reasoning_effort"] == "high"


@pytest.mark.parametrize("message", ["Reasoning is mandatory", "Unknown field reasoning_effort, expected temperature"])
async def test_rejected_reasoning_field_is_omitted_from_later_calls(start_harness, upstream, message):
    upstream.script = lambda request: MockResponse(message, status=400) if "reasoning_effort" in request.body else "Hi"
    harness = await start_harness(configure_one_model(upstream))
    for _ in range(2):
        assert (await harness.chat(request=build_request(effort="none", temperature=0))).text == "Hi"
    assert len(upstream.requests) == 3


async def test_rejected_schema_does_not_affect_other_schemas(start_harness, upstream):
    upstream.script = respond_in_sequence(
        MockResponse("Invalid schema for response_format: 'oneOf' is not permitted", status=400), *["{}"] * 3
    )
    harness = await start_harness(configure_one_model(upstream))
    for schema in ({"oneOf": [{}]}, {"type": "object"}, {"oneOf": [{}]}):
        await harness.chat(request=build_request(response_format=ResponseFormat(schema)))
    assert [request.body["response_format"]["type"] for request in upstream.requests] == [
        "json_schema",
        "json_object",
    ] * 2


async def test_rejected_temperature_does_not_affect_other_values(start_harness, upstream):
    upstream.script = respond_in_sequence(MockResponse("temperature 1.9 is not supported", status=400), "Hi", "Hi")
    harness = await start_harness(configure_one_model(upstream))
    (
        await harness.chat(request=build_request(temperature=1.9)),
        await harness.chat(request=build_request(temperature=0.2)),
    )
    assert [request.body.get("temperature") for request in upstream.requests] == [1.9, None, 0.2]


async def test_rejected_temperature_does_not_disable_reasoning(start_harness, upstream):
    rejection = MockResponse("temperature is not supported with reasoning", status=400)
    upstream.script = lambda request: rejection if {"temperature", "reasoning_effort"} <= request.body.keys() else "Hi"
    harness = await start_harness(configure_one_model(upstream))
    (
        await harness.chat(request=build_request(temperature=0.2, effort="high")),
        await harness.chat(request=build_request(effort="high")),
    )
    assert [request.body.get("reasoning_effort") for request in upstream.requests] == ["high"] * 3


@pytest.mark.parametrize(("dialect", "expected"), [("", 1.0), ("chat", 0)])
async def test_minimum_temperature_applies_only_to_internal_calls(start_harness, upstream, dialect, expected):
    await (await start_harness(configure_one_model(upstream, "gemini", "gemini-3.1-pro"))).chat(
        request=build_request(temperature=0, dialect=dialect)
    )
    assert upstream.requests[0].body["temperature"] == expected


async def test_gemini_request_omits_unsupported_fields_and_keywords(start_harness, upstream):
    properties = {"const": {"anyOf": [{"type": "object", "additionalProperties": False}, {"const": 1}]}}
    tool = Tool("t", "", {"$schema": "x", "type": "object", "properties": properties})
    request = build_request(tools=[tool], dialect="chat", extra={"store": False, "metadata": {"a": "b"}})
    await (await start_harness(configure_one_model(upstream, "gemini"))).chat(request=request)
    body = upstream.requests[0].body
    assert not {"store", "metadata"} & body.keys()
    expected = {"type": "object", "properties": {"const": {"anyOf": [{"type": "object"}, {"enum": [1]}]}}}
    assert body["tools"][0]["function"]["parameters"] == expected


@pytest.mark.parametrize(
    ("kind", "field", "expected"), [("groq", "max_completion_tokens", 9000), ("github", "max_tokens", 4000)]
)
async def test_output_limit_uses_vendor_field_and_cap(start_harness, upstream, kind, field, expected):
    await (await start_harness(configure_one_model(upstream, kind))).chat(request=build_request(max_tokens=9000))
    assert {name: value for name, value in upstream.requests[0].body.items() if name.startswith("max_")} == {
        field: expected
    }


async def test_model_output_limit_caps_max_tokens(start_harness, upstream):
    harness = await start_harness(configure_one_model(upstream, spec={"max_output_tokens": 300}))
    for max_tokens in (None, 100, 9000):
        await harness.chat(request=build_request(max_tokens=max_tokens))
    assert [request.body["max_tokens"] for request in upstream.requests] == [300, 100, 300]


async def test_max_tokens_is_reduced_to_fit_context_window(start_harness, upstream):
    message = (
        "maximum context length is 4096 tokens. However, you requested 9096 tokens (96 in the messages, 9000 in the c"
    )
    upstream.script = respond_in_sequence(MockResponse(message, status=400), "Hi")
    await (await start_harness(configure_one_model(upstream))).chat(request=build_request(max_tokens=9000))
    assert upstream.requests[1].body["max_tokens"] == 4000


@pytest.mark.parametrize(
    ("output", "maybe_open", "text", "reasoning"),
    [
        ("<think>a < b</think>\n\nYes", False, "Yes", "a < b"),
        ("\n<thought>Hm</thought>Yes", False, "Yes", "Hm"),
        ("<think>never closed", False, "", "never closed"),
        ("Hm.\n</think>\nYes", True, "Yes", "Hm.\n"),
        ("Use `<think>` and `</think>` tags", True, "Use `<think>` and `</think>` tags", ""),
        ("<table> <thin", False, "<table> <thin", ""),
    ],
)
def test_reasoning_is_separated_for_any_chunking(output, maybe_open, text, reasoning):
    rng = random.Random(2)
    for _ in range(100):
        offsets = sorted(rng.sample(range(1, len(output)), rng.randrange(len(output))))
        chunks = [Delta(output[start:end]) for start, end in zip([0, *offsets], [*offsets, None], strict=True)]
        tags = ThinkTagParser(maybe_open)
        deltas = [delta for chunk in [*chunks, Delta(finish="stop")] for delta in tags.feed(chunk)]
        assert ("".join(d.text for d in deltas), "".join(d.reasoning for d in deltas)) == (text, reasoning)


async def test_think_tags_become_reasoning_in_a_stream(start_harness, upstream):
    upstream.script = lambda request: "<think> Let me see </think> Yes it is"
    harness, sink = await start_harness(configure_one_model(upstream)), RecordingSink()
    reply = await harness.chat(sink=sink)
    assert (sink.text, reply.text, reply.reasoning.strip()) == ("Yes it is", "Yes it is", "Let me see")


@pytest.mark.parametrize(("kind", "text"), [("openai", "is the tag"), ("groq", "It</think>is the tag")])
async def test_missing_opening_tag_is_assumed_only_for_local_server(start_harness, upstream, kind, text):
    upstream.script = lambda request: "It</think>is the tag"
    harness = await start_harness(configure_one_model(upstream, kind=kind, api_key_env="TEST_KEY"))
    assert (await harness.chat()).text == text


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("responses", [[PARIS], [f"Here:\n```json\n{PARIS}\n```"], ["Paris", PARIS]])
async def test_structured_output_is_unwrapped_or_repaired(start_harness, upstream, responses, streamed):
    upstream.script = respond_in_sequence(*responses)
    harness, sink = await start_harness(configure_one_model(upstream)), RecordingSink()
    reply = await harness.chat(request=build_request(response_format=CITY_FORMAT), sink=sink if streamed else None)
    assert (reply.text, sink.text, reply.usage.output_tokens) == (PARIS, PARIS * streamed, 5 * len(responses))


async def test_json_call_is_not_retried_after_streamed_reasoning(start_harness, upstream):
    reasoning_chunk = encode_event({"choices": [{"index": 0, "delta": {"reasoning_content": "First thoughts"}}]})
    rejection = encode_event({"error": {"code": 400, "message": "response_format is not supported"}})
    upstream.script = respond_in_sequence(
        MockResponse(raw=[reasoning_chunk, rejection]), MockResponse(PARIS, reasoning="Second thoughts")
    )
    error = await (await start_harness(configure_one_model(upstream))).expect_error(
        request=build_request(response_format=CITY_FORMAT), sink=RecordingSink()
    )
    assert (error.code, len(upstream.requests)) == ("interrupted", 1)


async def test_failed_json_repair_fails_over(start_harness, upstream):
    upstream.script = lambda request: '{"city": 7}' if request.model == "a" else PARIS
    harness = await start_harness(configure_three_models(upstream))
    assert (await harness.chat(request=build_request(response_format=CITY_FORMAT))).text == PARIS
    assert upstream.models_called == ["a", "a", "b"] and "$.city" in upstream.requests[1].text
    assert (await harness.expect_error("a@one", build_request(response_format=CITY_FORMAT))).code == "upstream_failed"


async def test_unsupported_schema_falls_back_to_json_mode_and_prompt(start_harness, upstream):
    upstream.script = respond_in_sequence(
        MockResponse("response_format json_schema is not supported", status=400), PARIS
    )
    await (await start_harness(configure_one_model(upstream))).chat(request=build_request(response_format=CITY_FORMAT))
    assert upstream.requests[1].body["response_format"] == {"type": "json_object"}
    assert '"required":["city"]' in upstream.requests[1].text


async def test_invalid_schema_and_remote_reference_are_rejected(start_harness, upstream):
    upstream.script, upstream.pages["/schema"] = lambda request: PARIS, {}
    harness = await start_harness(configure_one_model(upstream))
    for schema in ({"type": "banana"}, {"$ref": f"{upstream.url}/schema"}):
        assert (
            await harness.expect_error(request=build_request(response_format=ResponseFormat(schema)))
        ).param == "response_format"


@pytest.mark.parametrize("is_declared", [True, False])
async def test_model_without_tool_support_gets_tools_in_prompt(start_harness, upstream, is_declared):
    output = 'Adding.\n```json\n{"tool_call": {"name": "add", "arguments": {"a": 7}}}\n```'
    upstream.script = lambda recorded: (
        MockResponse("m does not support tools", status=400) if "tools" in recorded.body else output
    )
    harness = await start_harness(
        configure_one_model(upstream, spec={"capabilities": {"tools": False}} if is_declared else {})
    )
    request, sink = build_request(tools=[ADD_TOOL]), RecordingSink()
    reply = await harness.chat(request=request, sink=sink)
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("add", '{"a":7}')]
    assert (reply.finish, sink.text, sink.deltas[-1].call.name) == ("tool_calls", "Adding.", "add")
    result = Message("tool", Message.from_text("tool", "12").parts, tool_call_id="c1")
    request.messages += [Message("assistant", tool_calls=[ToolCall("c1", "add", '{"a":7}')]), result]
    await harness.chat(request=request)
    assert upstream.requests[-1].body["messages"][-1] == {"role": "user", "content": "Result of add:\n12"}


async def test_prompt_with_tools_also_includes_schema(start_harness, upstream):
    upstream.script = lambda request: PARIS
    harness = await start_harness(configure_one_model(upstream, spec={"capabilities": {"tools": False}}))
    await harness.chat(request=build_request(tools=[ADD_TOOL], response_format=CITY_FORMAT))
    assert '"required":["city"]' in upstream.requests[0].text and "response_format" not in upstream.requests[0].body


async def test_vision_and_tools_are_required_capabilities(start_harness, upstream):
    models = [
        {"model": "a@one", "capabilities": {"vision": False, "tools": False}},
        {"model": "b@two", "tags": ["tools"], "capabilities": {"parallel_tools": False}},
        {"model": "c@three", "tags": ["vision"]},
    ]
    harness, image_request = await start_harness(configure_three_models(upstream) | {"models": models}), build_request()
    image_request.messages[0].parts.append(Image("data:image/png;base64,AAAA"))
    assert (await harness.chat("role:judge", image_request)).model == "c@three"
    assert "no_vision" in (await harness.expect_error("a@one", image_request)).message
    assert (await harness.chat("role:judge", build_request(tools=[ADD_TOOL]))).model == "b@two"
    assert upstream.requests[-1].body["parallel_tool_calls"] is False
