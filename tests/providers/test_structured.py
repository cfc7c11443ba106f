"""JSON extraction and schema validation for structured output."""

import json
import re

import jsonschema
import pytest

from moebus.core.chat import ResponseFormat
from moebus.core.errors import MoebusError
from moebus.providers.upstream import json_schema
from moebus.providers.upstream.structured_output import extract_json
from tests.providers.support import build_request, configure_one_model

DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('Here: ["x", {"a": 1}, 3]', '["x", {"a": 1}, 3]'),
        ('As [1] says: {"a": [1]} See [2].', '{"a": [1]}'),
        ('Here: {"code": "```[1]```"}', '{"code": "```[1]```"}'),
        ('```json\n{"code": "```[1]```"}\n```', '{"code": "```[1]```"}'),
        ("Use {this}:\r\n```json\r\n[1]\r\n```", "[1]"),
        ("```json [1, 2]```", "[1, 2]"),
        ('Here: ```["a"]```\n', '["a"]'),
        ('{"code": "```[1]```", "b', None),
        ('[{"a": 1}, {"b', None),
        ("I cannot say [1].", None),
    ],
)
async def test_json_fragment_is_not_accepted_as_document(text, expected):
    assert await extract_json(text, ResponseFormat()) == (
        (expected, None) if expected else (text, "it is not valid JSON")
    )


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"multipleOf": 0.01}, 19.99, 19.995),
        ({"items": DRAFT_7 | {"multipleOf": 0.1}}, [0.3, "text"], [0.35]),
        ({"pattern": r"^\p{L}+$"}, "é", "1"),
        ({"items": DRAFT_7 | {"pattern": r"^\p{L}+$"}}, ["é"], ["1"]),
        ({"patternProperties": {r"^\p{L}+$": {}}, "additionalProperties": False}, {"é": 1}, {"1": 1}),
        ({"patternProperties": {"^(a+)+$": {}}, "additionalProperties": False}, {"a": 1}, {"a" * 60 + "!": 1}),
        ({"pattern": r"^(\d{64}|\d{40}|(\d{32}-){99}|\({9}.{1,99999})$"}, "1" * 40, "1"),
        ({"allOf": [{"patternProperties": {r"^\p{L}+$": {}}}], "unevaluatedProperties": False}, {"é": 1}, {"1": 1}),
    ],
)
async def test_decimals_and_patterns_follow_json_schema(schema, valid, invalid):
    assert await json_schema.find_schema_violation(valid, schema) is None
    assert await json_schema.find_schema_violation(invalid, schema)


async def test_schema_violation_names_cause_without_value():
    schema = {"properties": {"note": {"maxLength": 9}}}
    assert (
        await json_schema.find_schema_violation({"note": "private " * 99}, schema) == "at $.note, the value is too long"
    )


@pytest.mark.parametrize(
    ("schema", "reply"),
    [({"items": False}, ["private"]), ({"additionalProperties": {"type": "string"}}, {"private": 1})],
)
async def test_violation_quoting_reply_is_returned_but_not_logged(start_harness, upstream, schema, reply):
    upstream.script = lambda request: json.dumps(reply)
    harness = await start_harness(configure_one_model(upstream))
    error = await harness.expect_error(request=build_request(response_format=ResponseFormat(schema)))
    logged = str(await harness.model_gateway.failover.log.list_entries(None, 10, None, None))
    assert "private" in error.message and "response format" in logged and "private" not in logged


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"patternProperties": {"^(a|aa)+$": {}}}, "takes too long"),
        ({"patternProperties": {"(": {}}}, "broken pattern"),
        ({"patternProperties": {"(x{300}[)]){300}": {}}}, "too many repeats"),
        ({"$ref": "#/$defs/missing"}, "/$defs/missing"),
        ({"$ref": "#/required", "required": []}, "cannot be applied"),
    ],
)
async def test_inapplicable_schema_is_a_request_error(start_harness, upstream, monkeypatch, schema, cause):
    monkeypatch.setattr(json_schema, "CHECK_TIMEOUT_S", 0.05 if cause == "takes too long" else 60)
    upstream.script = lambda request: json.dumps({"a" * 60 + "!": 1})
    error = await (await start_harness(configure_one_model(upstream))).expect_error(
        request=build_request(response_format=ResponseFormat(schema))
    )
    assert error.param == "response_format" and cause in error.message


HOSTILE_PATTERN = "^(a|aa)+$"
HOSTILE_TEXT = "a" * 60 + "!"
METASCHEMA = "https://json-schema.org/draft/2020-12/schema"


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"items": DRAFT_7 | {"pattern": HOSTILE_PATTERN}}, [HOSTILE_TEXT]),
        ({"$ref": "#/default", "default": DRAFT_7 | {"pattern": HOSTILE_PATTERN}}, HOSTILE_TEXT),
        ({"unevaluatedProperties": False, "allOf": [{"patternProperties": {HOSTILE_PATTERN: {}}}]}, {HOSTILE_TEXT: 1}),
        (
            {"$id": "urn:a", "$dynamicAnchor": "meta", "pattern": HOSTILE_PATTERN, "$ref": METASCHEMA},
            {"not": HOSTILE_TEXT},
        ),
    ],
)
async def test_no_keyword_bypasses_the_timeout(monkeypatch, schema, value):
    monkeypatch.setattr(json_schema, "CHECK_TIMEOUT_S", 0.05)
    with pytest.raises(MoebusError, match="takes too long"):
        await json_schema.find_schema_violation(value, schema)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"const": DRAFT_7}, DRAFT_7, {}),
        ({"enum": [{"patternProperties": {"^a": 1}}]}, {"patternProperties": {"^a": 1}}, {"patternProperties": {}}),
        ({"$ref": METASCHEMA}, {"items": {"type": "string"}}, {"items": {"type": 7}}),
        (
            {"properties": {"patternProperties": {"type": "object"}}},
            {"patternProperties": {}},
            {"patternProperties": 1},
        ),
        ({"patternProperties": {r"^(a|\))": {"type": "null"}, "b$": {}}}, {"ab": None, "b": 1}, {")b": 1}),
    ],
)
async def test_rewriting_a_schema_preserves_its_meaning(schema, valid, invalid):
    assert await json_schema.find_schema_violation(valid, schema) is None
    assert await json_schema.find_schema_violation(invalid, schema)


async def test_other_users_of_jsonschema_are_unaffected():
    await json_schema.find_schema_violation("a", {"pattern": "a"})
    with pytest.raises(re.PatternError):  # only the `regex` package supports this character class
        jsonschema.Draft202012Validator({"pattern": r"\p{L}"}).is_valid("a")
