"""An invalid request returns a 4xx error that names the field, in the client's dialect."""

import copy
import json
import random
import re

import orjson
import pytest

from moebus.core.chat import ToolCall
from moebus.core.errors import MoebusError
from moebus.core.response import Reply
from moebus.dialects.registry import CLIENT_DIALECTS
from tests.dialects.clients import CLIENTS, build_tool_result, build_tool_use, build_turns
from tests.dialects.samples import BODIES
from tests.dialects.test_splitting import UPSTREAMS

EDGE_CASE_VALUES = (
    None,
    "",
    "a",
    "\0",
    -1,
    2**63,
    0.5,
    True,
    [],
    [None],
    [[]],
    [{}],
    {},
    {"type": []},
    {"type": "text"},
)
INVALID_FIELDS = {
    "chat": [
        ({"messages": build_turns([{"type": "image_url"}])}, "messages[0].content[0].image_url"),
        ({"messages": [{"role": "tool", "content": "done"}]}, "messages[0].tool_call_id"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"stop": ["a"] * 257}, "stop"),
        ({"n": 2}, "n"),
    ],
    "messages": [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": ["Hi"]}, "messages[0]"),
        ({"messages": [{"role": "robot", "content": "Hi"}]}, "messages[0].role"),
        ({"messages": build_turns(7)}, "messages[0].content"),
        ({"messages": build_turns([{"type": "text"}])}, "messages[0].content[0].text"),
        (
            {"messages": build_turns([{"type": "image", "source": {"type": "url"}}])},
            "messages[0].content[0].source.url",
        ),
        ({"messages": build_turns("Hi", [build_tool_use("a") | {"input": "a"}])}, "messages[1].content[0].input"),
        (
            {"messages": build_turns([build_tool_result("a", [{"text": "a"}])])},
            "messages[0].content[0].content[0].type",
        ),
        ({"system": 7}, "system"),
        ({"stop_sequences": ["a"] * 257}, "stop_sequences"),
        ({"tools": [{"name": "read"}]}, "tools[0].input_schema"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"thinking": {"type": "enabled", "budget_tokens": "many"}}, "thinking.budget_tokens"),
    ],
    "responses": [
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": [{"role": "robot", "content": "Hi"}]}, "input[0].role"),
        ({"input": [{"type": "function_call", "name": "read", "arguments": "{}"}]}, "input[0].call_id"),
        ({"input": [{"type": "function_call_output", "call_id": "a", "output": 7}]}, "input[0].output"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        ({"input": [{"id": "a"}]}, "input[0].role"),
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"tools": [{"type": "namespace", "name": "a", "tools": [{"type": "function"}]}]}, "tools[0].tools[0].name"),
        ({"tool_choice": "sometimes"}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"reasoning": {"effort": "heroic"}}, "reasoning.effort"),
    ],
}


@pytest.mark.parametrize("client", INVALID_FIELDS)
async def test_invalid_field_returns_400_naming_field_in_dialect_format(post_request, upstream, client):
    for override, field in INVALID_FIELDS[client]:
        response = await post_request(client, body=override)
        error = response.json()["error"]
        assert (response.status_code, error["type"]) == (400, "invalid_request_error")
        assert error["message"].startswith(f"{field}: ")
        assert response.json()["type"] == "error" if client == "messages" else error["param"] == field
    assert not upstream.requests


def build_nested_object(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


@pytest.mark.parametrize("client", CLIENTS)
async def test_nesting_beyond_limit_returns_400_naming_field(post_request, client):
    for model in (f"m@{client}", "solo"):
        assert (await post_request(client, model, novelty=build_nested_object(99))).status_code == 200
        response = await post_request(client, model, novelty=build_nested_object(100))
        assert (response.status_code, response.json()["error"]["message"][:9]) == (400, "novelty: ")


async def test_deeply_nested_tool_arguments_are_accepted(post_request):
    call = {"id": "a", "function": {"name": "read", "arguments": json.dumps(build_nested_object(300))}}
    history = [*build_turns("Hi"), {"role": "assistant", "tool_calls": [call]}]
    history.append({"role": "tool", "tool_call_id": "a", "content": "done"})
    for dialect in ("messages", "ollama"):
        assert (await post_request("chat", f"m@{dialect}", messages=history)).status_code == 200


def iterate_fields(value):
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(child, dict | list):
            yield from iterate_fields(child)


def mutate_body(rng, body):
    """Copy `body` and mutate 1 to 4 fields: delete each, or set an edge-case value or a value from another field."""
    body, all_values = copy.deepcopy(body), [container[key] for container, key in iterate_fields(BODIES)]
    for _ in range(rng.randint(1, 4)):
        container, key = rng.choice(list(iterate_fields(body)))
        same_type_values = [value for value in all_values if type(value) is type(container[key])]
        if rng.random() < 0.25:
            del container[key]
        else:
            container[key] = copy.deepcopy(
                rng.choice(
                    rng.choice(
                        [EDGE_CASE_VALUES, same_type_values or EDGE_CASE_VALUES, same_type_values or EDGE_CASE_VALUES]
                    )
                )
            )
    return body


def is_rejected(client, body):
    """Translate `body` for every upstream and render a reply. The only permitted error is a 400 with `param` set."""
    dialect = CLIENT_DIALECTS[client]
    reply = Reply("Hi", tool_calls=[ToolCall("a", name, "{}") for name in ("read", "patch", "files__read")])
    try:
        request = dialect.read_request(body, {})
        orjson.dumps(dialect.write_reply(reply, request, "1"))
        for effort in (request.effort, "none"):
            request.effort = effort
            for upstream in UPSTREAMS.values():
                orjson.dumps(upstream.write_request(request).body)
    except MoebusError as error:
        assert (error.info.status, bool(error.info.param)) == (400, True)
        return True
    return False


@pytest.mark.parametrize("client", CLIENTS)
def test_invalid_value_in_any_field_causes_no_internal_error(client):
    body, rejected_count = copy.deepcopy(BODIES[client]), 0
    for container, key in list(iterate_fields(body)):
        original = container[key]
        for container[key] in EDGE_CASE_VALUES:
            rejected_count += is_rejected(client, body)
        container[key] = original
    assert rejected_count > 300


@pytest.mark.parametrize("client", CLIENTS)
def test_mutated_request_causes_no_internal_error(client):
    rng = random.Random(client)
    assert 100 < sum(is_rejected(client, mutate_body(rng, BODIES[client])) for _ in range(500)) < 450


@pytest.mark.parametrize("client", CLIENTS)
async def test_gateway_returns_200_or_400_for_mutated_request(gateway, client):
    rng, statuses = random.Random(client), set()
    for _ in range(40):
        model = rng.choice(["m@chat", "m@messages", "m@responses", "m@ollama", "solo"])
        body = mutate_body(rng, BODIES[client]) | {"model": model, "stream": rng.random() < 0.5}
        response = await gateway.http.post(CLIENTS[client].path, json=body)
        assert response.status_code == 400 or not re.search(r'"error":\{', response.text), body
        statuses.add(response.status_code)
    assert statuses == {200, 400}
