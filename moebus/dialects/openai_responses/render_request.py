"""Render a request for an OpenAI Responses upstream."""

import re
from itertools import takewhile

from moebus.core.chat import ChatRequest, Image, Message, Part, ResponseFormat, Text
from moebus.dialects.common.history import (
    CallIdMapper,
    convert_result_parts,
    get_inline_file,
    part_to_text,
    reorder_system_turns,
)
from moebus.dialects.common.reasoning_signatures import get_signatures
from moebus.dialects.openai_responses.parse_request import DIALECT
from moebus.dialects.openai_responses.parse_response import ResponsesReader
from moebus.dialects.openai_responses.tools import CALL_TYPES, write_tool_choice, write_tools
from moebus.dialects.protocols import Json, UpstreamRequest, drop_nulls

CALL_ID = re.compile(r".{1,64}")
MIN_OUTPUT_TOKENS = 16  # OpenAI rejects lower values


class ResponsesUpstream:
    def write_request(self, request: ChatRequest) -> UpstreamRequest:
        same_dialect = request.dialect == DIALECT
        extra = request.extra if same_dialect else {}
        leading = takewhile(lambda message: _is_instruction(message, same_dialect), request.messages[:-1])
        instructions = [message.text for message in leading]
        turns = request.messages[len(instructions) :]
        ids = CallIdMapper(CALL_ID)
        tools = [*write_tools(request.tools, same_dialect), *extra.get("tools", ())]
        fields = {
            "store": False,  # OpenAI stores conversations by default, and moebus never retrieves them
            **extra,
            "model": request.model,
            "instructions": "\n".join(instructions) or None,
            "input": [item for message in reorder_system_turns(turns) for item in _write_items(message, request, ids)],
            "stream": request.stream,
            "max_output_tokens": request.max_tokens and max(request.max_tokens, MIN_OUTPUT_TOKENS),
            "temperature": request.temperature,
            "top_p": request.top_p,
            "tools": tools or None,
        }
        if tools:
            fields["tool_choice"] = write_tool_choice(request, same_dialect)
            fields["parallel_tool_calls"] = request.parallel_tool_calls
        reasoning = drop_nulls({**extra.get("reasoning", {}), "effort": request.effort})
        if not same_dialect and request.effort not in (None, "none"):
            reasoning["summary"] = "auto"
        fields["reasoning"] = reasoning or None
        if request.response_format and not extra.get("text", {}).get("format"):
            fields["text"] = {**extra.get("text", {}), "format": _write_format(request.response_format)}
        return UpstreamRequest("/responses", drop_nulls(fields))

    def create_reader(self, request: ChatRequest) -> ResponsesReader:
        return ResponsesReader(request)


def _is_instruction(message: Message, same_dialect: bool) -> bool:
    return message.role == "system" and not (message.attachments or (same_dialect and message.extra))


def _write_items(message: Message, request: ChatRequest, ids: CallIdMapper) -> list[Json]:
    same_dialect = request.dialect == DIALECT
    extra = (message.extra or {}) if same_dialect else {}
    if message.role == "assistant":
        return _write_assistant_items(message, request, ids)
    parts = convert_result_parts(message) if message.role == "tool" and not same_dialect else message.parts
    content = [_write_part(part, same_dialect) for part in parts]
    if message.role != "tool":
        role = "user" if message.role == "user" else "developer"
        return [{"type": "message", "role": role, **extra, "content": content}]
    is_text_only = all(part["type"] == "input_text" and len(part) == 2 for part in content)
    output = "\n".join(part["text"] for part in content) if is_text_only else content
    return [
        {"type": "function_call_output", **extra, "call_id": ids.map_result(message.tool_call_id), "output": output}
    ]


def _write_assistant_items(message: Message, request: ChatRequest, ids: CallIdMapper) -> list[Json]:
    if request.dialect == DIALECT and message.native is not None:
        return [
            i | {"call_id": ids.map_call(i["call_id"])} if i.get("type") in CALL_TYPES else i for i in message.native
        ]
    items: list[Json] = [{"type": "message", "role": "assistant", "content": message.text}] if message.text else []
    items += [
        {
            "type": "function_call",
            "call_id": ids.map_call(call.id),
            "name": call.name,
            "arguments": call.arguments or "{}",
        }
        for call in message.tool_calls
    ]
    # OpenAI rejects a reasoning item with no following item.
    return [*get_signatures(message, DIALECT, request.model), *items] if items else []


def _write_part(part: Part, same_dialect: bool) -> Json:
    if isinstance(part, Text):
        output = {"type": "input_text", "text": part.text}
    elif isinstance(part, Image):
        output = {"type": "input_image", "image_url": part.url, "detail": part.detail or "auto"}
    elif part.dialect == DIALECT:
        return part.body
    elif file := get_inline_file(part):
        return {"type": "input_file", **file}
    else:
        return {"type": "input_text", "text": part_to_text(part)}
    return output | part.extra if same_dialect and part.extra else output


def _write_format(output_format: ResponseFormat) -> Json:
    if output_format.schema is None:
        return {"type": "json_object"}
    return drop_nulls(
        {
            "type": "json_schema",
            "name": output_format.name,
            "schema": output_format.schema,
            "strict": output_format.strict,
        }
    )
