"""Render a request for an OpenAI Chat Completions upstream."""

import re
from dataclasses import dataclass

from moebus.core.chat import ChatRequest, Image, Message, Part, ResponseFormat, Text, Tool, ToolCall, ToolChoice
from moebus.dialects.common.history import CallIdMapper, get_inline_file, normalize_turns, part_to_text
from moebus.dialects.common.reasoning_signatures import SIGNATURE_CACHE, get_signatures
from moebus.dialects.openai_chat.parse_request import DIALECT
from moebus.dialects.openai_chat.parse_response import ChatReader
from moebus.dialects.openai_chat.render_response import write_tool_call
from moebus.dialects.parameters import select_sampling
from moebus.dialects.protocols import Json, UpstreamRequest, drop_nulls

# OpenAI accepts 40 characters. The longer forms are vLLM's and Kimi's ids, which they require back unchanged.
CALL_ID = re.compile(r".{1,40}|chatcmpl-tool-\w{32}|functions\.[\w-]{1,64}:\d+")
# Gemini accepts this placeholder as the signature of a call that it did not generate.
PLACEHOLDER_SIGNATURE = {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}


def write_tool(tool: Tool) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function | drop_nulls({"strict": tool.strict})}


@dataclass(frozen=True)
class ChatUpstream:
    reasoning_field: str | None = None  # the field for earlier turns' reasoning; None if the server rejects it
    signs_calls: bool = False  # as Gemini does
    strict: bool = False  # the server rejects unknown fields in a message, part or tool

    def write_request(self, request: ChatRequest) -> UpstreamRequest:
        same_dialect = request.dialect == DIALECT
        forward = same_dialect and not self.strict
        ids = CallIdMapper(CALL_ID)
        fields = {
            **(request.extra if same_dialect else select_sampling(request.extra)),
            "model": request.model,
            "messages": [
                self._write_message(message, request.model, ids, forward) for message in normalize_turns(request)
            ],
            "stream": request.stream,
            "stream_options": {"include_usage": True} if request.stream else None,
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "seed": request.seed,
            "stop": request.stop or None,
            "response_format": request.response_format and _write_format(request.response_format),
            "reasoning_effort": request.effort,
            "user": request.user if same_dialect else None,
        }
        if request.tools:
            fields["tools"] = [
                tool.extra | write_tool(tool) if forward and tool.extra else write_tool(tool) for tool in request.tools
            ]
            fields["tool_choice"] = request.tool_choice and _write_tool_choice(request.tool_choice)
            fields["parallel_tool_calls"] = request.parallel_tool_calls
        return UpstreamRequest("/chat/completions", drop_nulls(fields))

    def create_reader(self, request: ChatRequest) -> ChatReader:
        return ChatReader(request, self.signs_calls)

    def _write_message(self, message: Message, model: str, ids: CallIdMapper, forward: bool) -> Json:
        output: Json = {"role": message.role, "content": _write_content(message.parts, forward)}
        if message.name:
            output["name"] = message.name
        if message.role == "tool":
            output["tool_call_id"] = ids.map_result(message.tool_call_id)
        if message.reasoning and self.reasoning_field:
            output[self.reasoning_field] = message.reasoning
        if message.tool_calls:
            calls = output["tool_calls"] = [self._write_call(call, model, ids, forward) for call in message.tool_calls]
            if self.signs_calls and "extra_content" not in calls[0]:
                calls[0] |= PLACEHOLDER_SIGNATURE
            for signature in () if self.strict else get_signatures(message, DIALECT, model):
                output |= signature
        return output | message.extra if forward and message.extra else output

    def _write_call(self, call: ToolCall, model: str, ids: CallIdMapper, forward: bool) -> Json:
        output = write_tool_call(ToolCall(ids.map_call(call.id), call.name, call.arguments or "{}"))
        if call.extra and (forward or self.signs_calls):
            output = call.extra | output
        if self.signs_calls and (signature := SIGNATURE_CACHE.get(model, call.id)):
            output["extra_content"] = signature
        return output


def _write_content(parts: list[Part], forward: bool) -> str | list[Json]:
    if len(parts) == 1 and isinstance(parts[0], Text) and not parts[0].extra:
        return parts[0].text
    output = [_write_part(part, forward) for part in parts]
    if all(part["type"] == "text" and len(part) == 2 for part in output):
        return "\n".join([part["text"] for part in output])
    return output


def _write_part(part: Part, forward: bool) -> Json:
    output: Json
    if isinstance(part, Text):
        output = {"type": "text", "text": part.text}
    elif isinstance(part, Image):
        output = {"type": "image_url", "image_url": drop_nulls({"url": part.url, "detail": part.detail})}
    elif part.dialect == DIALECT:
        return part.body
    else:
        return (
            {"type": "file", "file": file}
            if (file := get_inline_file(part))
            else {"type": "text", "text": part_to_text(part)}
        )
    return output | part.extra if forward and part.extra else output


def _write_tool_choice(choice: ToolChoice) -> Json | str:
    return {"type": "function", "function": {"name": choice.name}} if choice.name else choice.mode


def _write_format(output_format: ResponseFormat) -> Json:
    if output_format.schema is None:
        return {"type": "json_object"}
    schema = drop_nulls({"name": output_format.name, "schema": output_format.schema, "strict": output_format.strict})
    return {"type": "json_schema", "json_schema": schema}
