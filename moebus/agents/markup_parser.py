"""Parse tool calls that a model wrote as text, in the markup of its chat template."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

import orjson

from moebus.agents.malformed_calls import ends_in_malformed_call, get_properties, is_filler
from moebus.agents.markup_detector import BARE_JSON, MarkupDetector
from moebus.core.chat import Tool
from moebus.dialects.common.lenient_json import to_list

ParsedCall = tuple[str, dict[str, Any]]  # a tool's name and its arguments

MAX_CALLS = 128
# Tags and separators around calls, which contain no data.
_WRAPPER_TAGS = re.compile(
    r"(?:\s*(?:</?(?:\w+:)?(?:tool_calls?|tool_use|function_calls?)>|</function>|\[TOOL_CALLS\]"
    r"|<\|(?:python_tag|call|eo[mt]_id|tool_calls?(?:_section)?_(?:begin|end))\|>|<｜tool▁calls?▁(?:begin|end)｜>))*\s*"
)
# A model that writes its calls as text may also hallucinate their results.
_HALLUCINATED_RESULT = re.compile(r"<(?:tool_response|tool_result|function_results?)>")
_NAME_THEN_JSON = re.compile(
    r"(?:<function=|(?:(?:<\|start\|>assistant)?<\|channel\|>\w+ to=)?functions\.)?([\w.-]+)(?::\d+)?\s*"
    r"(?:>|\[ARGS\]|<\|tool_call_argument_begin\|>|<｜tool▁sep｜>|(?:(?:<\|constrain\|>)?json)?<\|message\|>)?\s*(?=\{)"
)
# Patterns for a call's start, one argument, and its end. Only a value's enclosing line breaks are stripped.
_TAGGED_FORMATS = [
    tuple(re.compile(part, re.DOTALL) for part in form)
    for form in (
        (r"<function=([\w.-]+)>", r"\s*<parameter=([^>\s]+)>\n?(.*?)\n?</parameter>", r"\s*</function>"),
        (r'<invoke name="([\w.-]+)">', r'\s*<parameter name="([^"]+)">(.*?)</parameter>', r"\s*</invoke>"),
        (r"([\w.-]+)", r"\s*<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>", r"\s*</tool_call>"),
    )
]
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def _reject_constant(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON, and would be written as null")


_JSON = json.JSONDecoder(
    strict=False, parse_constant=_reject_constant
)  # not strict: models put raw line breaks in strings


@dataclass(slots=True)
class ParsedMarkup:
    """`prose` is the text without its markup. If `is_invalid` is true, `calls` is empty."""

    prose: str
    calls: list[tuple[str, str]] = field(default_factory=list)  # of (name, arguments as JSON)
    is_invalid: bool = False
    has_malformed_call: bool = False

    @property
    def stop_reason(self) -> Literal["markup", "near_call", "empty"] | None:
        """The defect of a reply that has no calls, regardless of any stated intent."""
        if self.is_invalid:
            return "markup"
        if self.has_malformed_call:
            return "near_call"
        return "empty" if not self.prose.strip() or is_filler(self.prose) else None


def parse_markup(text: str, tools: Mapping[str, Tool]) -> ParsedMarkup:
    prose: list[str] = []
    calls: list[ParsedCall] = []
    while len(calls) <= MAX_CALLS:
        detector = MarkupDetector()
        prose.append(detector.feed(text))
        if not detector.has_markup:
            prose.append(detector.buffered)
            break
        markup = detector.buffered
        parsed, end = _read_calls(markup, tools)
        text = markup[end:]
        # JSON without tags may be data. It is a call only if it names a tool and nothing follows it.
        if BARE_JSON.match(markup) and (text or not (parsed or _has_tool_name(markup, tools))):
            prose.append(markup)
            break
        if not parsed or not all(_is_valid_call(call, tools) for call in parsed):
            return ParsedMarkup(prose[0], is_invalid=True)
        calls += parsed
        if _HALLUCINATED_RESULT.match(text):
            break
    try:
        serialized = [(name, orjson.dumps(arguments).decode()) for name, arguments in calls]
    except orjson.JSONEncodeError:
        return ParsedMarkup(prose[0], is_invalid=True)
    if len(calls) > MAX_CALLS:
        return ParsedMarkup(prose[0], is_invalid=True)
    text = "".join(prose)
    return ParsedMarkup(text, serialized, has_malformed_call=not serialized and ends_in_malformed_call(text, tools))


def _has_tool_name(markup: str, tools: Mapping[str, Tool]) -> bool:
    head = re.match(r'[^{]*\{[^{]*?"name"\s*:\s*"([^"]*)"\s*,\s*"(?:arguments|parameters|input)"', markup)
    return bool(head and head[1] in tools)


def _read_calls(markup: str, tools: Mapping[str, Tool]) -> tuple[list[ParsedCall], int]:
    """Return the consecutive calls at the start of `markup` and their end offset, or `len(markup)` if none."""
    calls: list[ParsedCall] = []
    offset = _skip_wrapper_tags(markup, 0)
    while len(calls) <= MAX_CALLS and (read := _read_tagged(markup, offset, tools) or _read_json(markup, offset)):
        calls += read[0]
        offset = _skip_wrapper_tags(markup, read[1])
    # An opened call that cannot be parsed invalidates the preceding calls.
    return (calls, offset) if calls and not _is_unclosed(markup, offset) else ([], len(markup))


def _skip_wrapper_tags(markup: str, offset: int) -> int:
    match = _WRAPPER_TAGS.match(markup, offset)
    assert match is not None
    return match.end()


def _is_unclosed(markup: str, offset: int) -> bool:
    before = markup[:offset].rstrip()
    tag = before[before.rfind("<") :]
    return before.endswith("[TOOL_CALLS]") or bool(
        re.fullmatch(r"<(?:\w+:)?(?:tool_calls?|tool_use|function_calls?)>|<[|｜]\S+begin[|｜]>", tag)
    )


def _read_tagged(markup: str, offset: int, tools: Mapping[str, Tool]) -> tuple[list[ParsedCall], int] | None:
    for head_pattern, argument_pattern, end_pattern in _TAGGED_FORMATS:
        if not (head := head_pattern.match(markup, offset)):
            continue
        tool, arguments, position = tools.get(head[1]), {}, head.end()
        while argument := argument_pattern.match(markup, position):
            arguments[argument[1]] = _parse_value(argument[2], _get_types(get_properties(tool).get(argument[1])))
            position = argument.end()
        if end := end_pattern.match(markup, position):
            return [(head[1], arguments)], end.end()
    return None


def _read_json(markup: str, offset: int) -> tuple[list[ParsedCall], int] | None:
    """JSON is never repaired: a truncated call must not become executable."""
    named = _NAME_THEN_JSON.match(markup, offset)
    try:
        value, end = _JSON.raw_decode(markup, named.end() if named else offset)
        calls = [(named[1], value)] if named else list(map(_parse_call, value if isinstance(value, list) else [value]))
    except ValueError, RecursionError:
        return None
    return (calls, end) if calls else None


def _parse_call(value: Any) -> ParsedCall:
    if isinstance(value, dict) and isinstance(value.get("name"), str):
        arguments = next((value[key] for key in ("arguments", "parameters", "input") if key in value), None)
        arguments = _JSON.decode(arguments) if isinstance(arguments, str) else arguments
        if isinstance(arguments, dict):
            return value["name"], arguments
    raise ValueError("not a call")


def _get_types(schema: Any) -> list[Any]:
    """The JSON types that `schema` allows. Empty if they are unspecified."""
    if not isinstance(schema, dict):
        return []
    options = [schema] if "type" in schema else to_list(schema.get("anyOf") or schema.get("oneOf"))
    types = [to_list(option.get("type")) if isinstance(option, dict) else [] for option in options]
    return [name for names in types for name in names] if all(types) else []


def _parse_value(text: str, types: list[Any]) -> Any:
    """Tags contain only text, so the schema's `types` determine how it is parsed."""
    if "string" in types:
        return text
    try:
        return _JSON.decode(text.lower() if text in ("True", "False") else text)
    except ValueError, RecursionError:
        return text


def _is_valid_call(call: ParsedCall, tools: Mapping[str, Tool]) -> bool:
    """Validates only top-level arguments, so that a client's schema is never executed as code."""
    name, arguments = call
    if (tool := tools.get(name)) is None:
        return False
    properties = get_properties(tool)
    if tool.parameters.get("additionalProperties") is False and not arguments.keys() <= properties.keys():
        return False
    has_required = all(isinstance(key, str) and key in arguments for key in to_list(tool.parameters.get("required")))
    return has_required and all(_is_allowed(value, properties.get(key)) for key, value in arguments.items())


def _is_allowed(value: Any, schema: Any) -> bool:
    kind, types = _JSON_TYPES.get(type(value), "null"), _get_types(schema)
    if types and kind not in types and not (kind == "integer" and "number" in types):
        return False
    return not (isinstance(schema, dict) and "enum" in schema) or value in to_list(schema["enum"])
