"""Tool calling for a model without native support: the prompt describes the tools, and a call is a JSON reply."""

import json
import re
from dataclasses import replace
from typing import Any

import orjson

from moebus.core.chat import ChatRequest, Message, Text, ToolCall, ToolChoice
from moebus.core.response import Reply
from moebus.dialects.common.history import normalize_turns, parse_arguments
from moebus.dialects.protocols import generate_call_id
from moebus.providers.upstream.structured_output import add_instruction

INSTRUCTION = """\
You can use these tools, each given with the JSON Schema of its arguments:
{tools}
To use one, reply with only this JSON, and wait for the result:
{{"tool_call": {{"name": "TOOL", "arguments": {{}}}}}}
{choice}"""
_CALL_START = re.compile(r'(?:```\w*\s*|<tool_call>\s*)?(\{\s*"(?:tool_call|name)")')
MAX_CANDIDATES = 16


def move_tools_to_prompt(request: ChatRequest) -> ChatRequest:
    names = {call.id: call.name for message in request.messages for call in message.tool_calls}
    messages = [_convert_to_text(message, names) for message in normalize_turns(request)]
    stripped = replace(request, messages=messages, tools=[], tool_choice=None, parallel_tool_calls=None)
    choice = request.tool_choice or ToolChoice()
    if not request.tools or choice.mode == "none":
        return stripped
    tools = "\n".join(f"- {t.name}: {t.description} {orjson.dumps(t.parameters).decode()}" for t in request.tools)
    directive = (
        f"You must use {choice.name or 'a tool'} now." if choice.mode == "required" else "Otherwise just answer."
    )
    return add_instruction(replace(stripped, response_format=None), INSTRUCTION.format(tools=tools, choice=directive))


def extract_tool_call(reply: Reply, request: ChatRequest) -> None:
    """Convert a JSON call in `reply.text` to a ToolCall. Invalid or truncated JSON stays text, and is never run."""
    if request.tool_choice and request.tool_choice.mode == "none":
        return
    for match, _ in zip(_CALL_START.finditer(reply.text), range(MAX_CANDIDATES), strict=False):
        try:
            parsed: Any = json.JSONDecoder().raw_decode(reply.text, match.start(1))[0]
            call = parsed.get("tool_call", parsed)
            arguments = call.get("arguments", call.get("parameters", {} if "tool_call" in parsed else None))
            if isinstance(arguments, dict) and call["name"] in [tool.name for tool in request.tools]:
                reply.tool_calls = [ToolCall(generate_call_id(), call["name"], orjson.dumps(arguments).decode())]
                reply.text, reply.finish = reply.text[: match.start()].strip(), "tool_calls"
                return
        except ValueError, AttributeError, KeyError, TypeError, RecursionError:
            continue


def _convert_to_text(message: Message, names: dict[str, str]) -> Message:
    if message.role == "tool":
        return Message.from_text(
            "user", f"Result of {names.get(message.tool_call_id or '', 'the tool')}:\n{message.text}"
        )
    if not message.tool_calls:
        return message
    calls = [{"tool_call": {"name": c.name, "arguments": parse_arguments(c.arguments)}} for c in message.tool_calls]
    return Message("assistant", [*message.parts, *(Text(orjson.dumps(call).decode()) for call in calls)])
