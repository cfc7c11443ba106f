"""A request parameter is forwarded to the model, or the request is rejected with the parameter's name."""

import json

import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsBase
from openai.types.chat.completion_create_params import CompletionCreateParamsBase
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from moebus.dialects.anthropic_messages.parse_request import MessagesBody
from moebus.dialects.openai_chat.parse_request import ChatBody
from moebus.dialects.openai_responses.parse_request import ResponsesBody
from moebus.dialects.parameters import SAMPLING, UNTRANSLATABLE
from tests.dialects.clients import SCHEMA, UPSTREAMS, build_endpoints
from tests.support import pipeline_config
from tests.support.scripted import MockResponse

DESTINATIONS = {"template": "solo"} | {name: f"m@{name}" for name in UPSTREAMS}
FILE_SEARCH = {"type": "file_search", "vector_store_ids": ["vs_1"]}
WEB_SEARCH = {"type": "web_search"}
CLAUDE_SEARCH = {"type": "web_search_20250305", "name": "web_search"}
# (client dialect, request fields, parameter named in the error, destinations that support it)
CASES = [
    ("chat", {"logprobs": True}, "logprobs", {"chat"}),
    ("chat", {"top_logprobs": 3}, "top_logprobs", {"chat"}),
    ("chat", {"modalities": ["text", "audio"]}, "modalities", {"chat"}),
    ("chat", {"web_search_options": {}}, "web_search_options", {"chat"}),
    ("chat", {"functions": [{"name": "read"}]}, "functions", {"chat"}),
    ("chat", {"prediction": {"type": "content", "content": "x"}}, "prediction", {"chat"}),
    ("chat", {"service_tier": "flex"}, "service_tier", {"chat"}),
    ("chat", {"guided_choice": ["yes", "no"]}, "guided_choice", {"chat"}),
    ("chat", {"tool_choice": "required"}, "tool_choice", set()),
    ("chat", {"seed": 0}, "seed", {"chat", "ollama", "template"}),
    ("chat", {"presence_penalty": 1.5}, "presence_penalty", {"chat", "ollama", "template"}),
    ("chat", {"logit_bias": {"1": 5}}, "logit_bias", {"chat", "template"}),
    ("chat", {"top_k": 7}, "top_k", {"chat", "ollama", "messages", "template"}),
    ("messages", {"top_k": 7}, "top_k", {"chat", "ollama", "messages", "template"}),
    ("messages", {"inference_geo": "us"}, "inference_geo", {"messages"}),
    ("messages", {"mcp_servers": [{"type": "url", "name": "shop"}]}, "mcp_servers", {"messages"}),
    ("messages", {"output_config": {"task_budget": {"total": 9}}}, "output_config.task_budget", {"messages"}),
    ("messages", {"tools": [{"type": "code_execution_20250825", "name": "run"}]}, "code_execution", {"messages"}),
    ("messages", {"tools": [CLAUDE_SEARCH], "tool_choice": {"type": "any"}}, "web_search", {"messages"}),
    ("responses", {"tools": [FILE_SEARCH]}, "file_search", {"responses"}),
    ("responses", {"tools": [WEB_SEARCH], "tool_choice": "required"}, "web_search", {"responses"}),
    ("responses", {"tools": [WEB_SEARCH], "tool_choice": WEB_SEARCH}, "web_search", {"responses"}),
    ("responses", {"include": ["message.output_text.logprobs"]}, "include", {"responses"}),
    ("responses", {"prompt": {"id": "pmpt_1"}}, "prompt", {"responses"}),
    ("responses", {"reasoning": {"mode": "pro"}}, "reasoning.mode", {"responses"}),
    ("responses", {"context_management": [{"type": "compaction"}]}, "context_management", {"responses"}),
]
# Accepted by every destination: hints, metadata, and fields that only affect hosted tools or context overflow.
IGNORED_FIELDS = {"store", "metadata", "safety_identifier", "cache_control", "diagnostics", "stream_options"}
IGNORED_FIELDS |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "max_tool_calls", "truncation"}
SENT_AS_HEADERS = {"betas", "user_profile_id", "workspace_id"}
HANDLED_IN_CODE = {"verbosity", "include", "context_management", "previous_response_id", "conversation", "background"}


@pytest.mark.parametrize(
    ("sdk_fields", "body"),
    [
        (CompletionCreateParamsBase, ChatBody),
        (MessageCreateParamsBase, MessagesBody),
        (ResponseCreateParamsBase, ResponsesBody),
    ],
)
def test_every_sdk_field_is_classified(sdk_fields, body):
    classified = {*body.model_fields, *SAMPLING, *UNTRANSLATABLE} | IGNORED_FIELDS | SENT_AS_HEADERS | HANDLED_IN_CODE
    assert set(sdk_fields.__annotations__) - classified == set()


@pytest.mark.parametrize("destination", DESTINATIONS)
async def test_parameter_is_forwarded_or_rejected_by_name(post_request, upstream, destination):
    for dialect, fields, name, supported_by in CASES:
        upstream.requests.clear()
        response = await post_request(dialect, DESTINATIONS[destination], {"cache-control": "no-cache"}, fields)
        if destination in supported_by:
            assert response.status_code == 200, (fields, response.text)
            upstream_body = upstream.requests[-1].body
            upstream_body |= upstream_body.get("options", {})
            for field, value in fields.items():
                assert upstream_body[field] == value or value.items() <= upstream_body[field].items()
        else:
            assert response.status_code == 400, (fields, response.text)
            assert name in response.json()["error"]["message"]
            assert not upstream.requests


@pytest.mark.parametrize("destination", DESTINATIONS)
async def test_default_values_and_hints_are_accepted(post_request, destination):
    hints = {"store": False, "prompt_cache_key": "k", "service_tier": "auto"}
    chat_fields = {"logprobs": False, "frequency_penalty": 0.0, "logit_bias": {}, "modalities": ["text"], "audio": None}
    chat_fields |= {"seed": -1}
    hosted_tools = [WEB_SEARCH, {"type": "image_generation"}]
    codex_fields = {"tools": hosted_tools, "tool_choice": "auto", "include": ["reasoning.encrypted_content"]}
    claude_fields = {"context_management": {"edits": [{"type": "clear_thinking_20251015"}]}, "tools": []}
    for dialect, fields in (
        ("chat", chat_fields | hints),
        ("responses", codex_fields | hints),
        ("messages", claude_fields),
    ):
        response = await post_request(dialect, DESTINATIONS[destination], body=fields)
        assert response.status_code == 200, response.text


@pytest.mark.parametrize("destination", ["template", "messages", "ollama"])
async def test_verbosity_becomes_an_instruction(post_request, upstream, destination):
    await post_request("chat", DESTINATIONS[destination], verbosity="low")
    await post_request("responses", DESTINATIONS[destination], body={"text": {"verbosity": "low"}})
    assert ["Keep your answer brief." in request.text for request in upstream.requests] == [True, True]


async def test_format_description_reaches_the_model(post_request, upstream):
    upstream.script = lambda request: json.dumps({"path": "a"})
    json_schema = {"name": "file", "description": "The file to open.", "schema": SCHEMA}
    await post_request("chat", response_format={"type": "json_schema", "json_schema": json_schema})
    assert upstream.requests[0].body["response_format"]["json_schema"]["schema"]["description"] == "The file to open."


async def test_parallel_tool_calls_false_is_enforced_for_ollama(post_request, upstream):
    upstream.script = lambda request: MockResponse(calls=[("read", {"path": "a"}), ("read", {"path": "b"})])
    for parallel, expected_count in ((False, 1), (True, 2)):
        response = await post_request("chat", "m@ollama", tools=["read"], parallel_tool_calls=parallel)
        assert len(response.json()["choices"][0]["message"]["tool_calls"]) == expected_count


async def test_alias_fails_over_to_model_that_supports_parameter(start_gateway, upstream):
    gateway = await start_gateway(
        endpoints=build_endpoints(upstream), aliases={"pair": ["first@messages", "second@chat"]}
    )
    await gateway.http.post("/v1/chat/completions", json=pipeline_config.build_chat_body("Why?", "pair", logprobs=True))
    assert [(request.model, request.body["logprobs"]) for request in upstream.requests] == [("second", True)]


async def test_rejected_seed_does_not_escalate(start_gateway, upstream):
    models = [{"model": "small@messages"}, {"model": "large@chat"}]
    templates = {"team": pipeline_config.build_template(experts={"general": {"models": models}})}
    gateway = await start_gateway(endpoints=build_endpoints(upstream), templates=templates)
    response = await gateway.http.post("/v1/chat/completions", json=pipeline_config.build_chat_body("Why?", seed=1))
    assert (response.status_code, response.json()["error"]["param"]) == (400, "seed")
    assert not upstream.requests


async def test_job_rejects_logprobs(gateway, upstream):
    response = await gateway.http.post(
        "/v1/jobs?wait=30", json=pipeline_config.build_chat_body("Why?", "m@chat", logprobs=True)
    )
    assert response.json()["error"]["param"] == "logprobs"
    assert not upstream.requests
