"""The dialect of `/v1/chat`: flat requests and replies that name providers."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from moebus.core.chat import ChatRequest, Effort, Message, ResponseFormat, Text, Tool, ToolCall
from moebus.core.errors import ErrorInfo
from moebus.core.response import Delta, Reply
from moebus.dialects.anthropic_messages.render_request import CACHE_CONTROL
from moebus.dialects.common.event_reader import to_json_text
from moebus.dialects.common.history import parse_arguments
from moebus.dialects.common.reasoning_signatures import SIGNATURE_CACHE
from moebus.dialects.common.sse import encode_sse
from moebus.dialects.openai_chat import parse_request as chat_request
from moebus.dialects.openai_chat.render_response import write_call_delta, write_tool_call
from moebus.dialects.protocols import Json, StreamWriter, generate_call_id

DIALECT = "gateway"
MAX_CACHE_BREAKPOINTS = 4  # Anthropic's limit. One is reserved for `cache_system`.
STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens", "content_filter": "error"}
EFFORTS: dict[str | None, Effort] = {"off": "none", "low": "low", "medium": "medium", "high": "high"}

Name = Annotated[str, Field(max_length=300)]


class GatewayModel(BaseModel):
    model_config = ConfigDict(defer_build=True)


class _SystemBlock(GatewayModel):
    text: str
    cache: bool = False


def _to_system_blocks(system: Any) -> Any:
    return [{"text": system}] if isinstance(system, str) else system


class _CallMeta(GatewayModel):
    signature: str | None = Field(None, alias="thoughtSignature")


class _ToolCall(GatewayModel):
    id: str = ""
    name: str
    arguments: Any = None
    provider_meta: _CallMeta | None = None


class _Turn(GatewayModel):
    role: str = "user"
    content: Any = ""
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None


class _ToolSpec(GatewayModel):
    name: str = Field(min_length=1)
    description: str = ""
    input_schema: Json = {}

    def to_tool(self) -> Tool:
        return Tool(self.name, self.description, self.input_schema or {"type": "object", "properties": {}})


class _Format(GatewayModel):
    type: Literal["json_schema", "json_object"] = "json_schema"
    body: Json | None = Field(None, alias="schema")
    name: str = "out"
    strict: bool | None = None


class GatewayBody(GatewayModel):
    """A request of the gateway API."""

    prompt: str | None = None
    messages: list[_Turn] | None = None
    system: Annotated[
        list[_SystemBlock] | None,
        BeforeValidator(_to_system_blocks, json_schema_input_type=str | list[_SystemBlock] | None),
    ] = None
    provider: Name | None = None
    model: Name | None = None
    max_tokens: int = Field(2048, gt=0, lt=2**31)
    temperature: float = Field(0.7, ge=0, le=2)
    stream: bool = False
    tools: list[_ToolSpec] | None = None
    tool_choice: Any = None
    cache_system: bool | None = None
    reasoning: Literal["off", "low", "medium", "high"] | None = None
    response_format: _Format | None = None
    auto_route: Literal["perception", "memory", "decision"] | None = None


def read_request(body: GatewayBody) -> ChatRequest:
    output_format, choice = body.response_format, body.tool_choice
    messages = _to_chat_messages(body.messages) if body.messages else [{"role": "user", "content": body.prompt or ""}]
    choice = {"function": choice} if isinstance(choice, dict) and "name" in choice else choice
    parsed = chat_request.read_request({"messages": messages, "tool_choice": choice})
    return ChatRequest(
        _apply_system_prompt(parsed.messages, body),
        stream=body.stream,
        tools=[tool.to_tool() for tool in body.tools or ()],
        tool_choice=parsed.tool_choice,
        max_tokens=body.max_tokens,
        temperature=body.temperature,
        response_format=ResponseFormat(output_format.body or None, output_format.name, output_format.strict)
        if output_format
        else None,
        effort=EFFORTS.get(body.reasoning),
        dialect=DIALECT,
    )


def _apply_system_prompt(messages: list[Message], body: GatewayBody) -> list[Message]:
    if blocks := [block for block in body.system or () if block.text]:
        parts = [Text(block.text) for block in blocks]
        for part in [part for part, block in zip(parts, blocks, strict=True) if block.cache][
            1 - MAX_CACHE_BREAKPOINTS :
        ]:
            part.extra = CACHE_CONTROL
        messages = [Message("system", [*parts]), *(message for message in messages if message.role != "system")]
    if body.cache_system and messages[0].role == "system":
        for last in messages[0].parts[-1:]:
            if isinstance(last, Text):
                last.extra = CACHE_CONTROL
    return messages


def _to_chat_messages(turns: list[_Turn]) -> list[Json]:
    """A tool result without `tool_call_id` is assigned to the oldest unanswered call."""
    messages, unanswered = [], dict[str, None]()
    for turn in turns:
        message: Json = {"role": turn.role, "content": turn.content}
        if turn.tool_calls:
            message["tool_calls"] = [_to_chat_call(call) for call in turn.tool_calls]
            unanswered = dict.fromkeys(call["id"] for call in message["tool_calls"])
        if turn.role == "tool":
            call_id = turn.tool_call_id or next(iter(unanswered), "")
            unanswered.pop(call_id, None)
            message |= {"tool_call_id": call_id, "content": to_json_text(turn.content)}
        messages.append(message)
    return messages


def _to_chat_call(call: _ToolCall) -> Json:
    chat_call = write_tool_call(ToolCall(call.id or generate_call_id(), call.name, to_json_text(call.arguments)))
    if call.provider_meta and call.provider_meta.signature:
        chat_call["extra_content"] = {"google": {"thought_signature": call.provider_meta.signature}}
    return chat_call


def write_content(reply: Reply, request: ChatRequest) -> Json:
    """The response fields for the model's output and token usage."""
    model, _, provider = reply.model.rpartition("@")
    usage, output_format = reply.usage, request.response_format
    return {
        "provider": provider,
        "model": model,
        "text": reply.text,
        "tool_calls": [_write_call(call, model) for call in reply.tool_calls],
        "stop_reason": STOP_REASONS[reply.finish],
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cache_creation_input_tokens": usage.cache_write_tokens,
        "cache_read_input_tokens": usage.cache_read_tokens,
        # The text is already validated. It is embedded verbatim so that large numbers keep their precision.
        "parsed": orjson.Fragment(reply.text)
        if output_format and output_format.schema and reply.finish == "stop"
        else None,
        "attempted": write_attempts(reply),
    }


def write_attempts(reply: Reply) -> list[Json]:
    attempts = [(attempt.model.rpartition("@"), attempt.reason) for attempt in reply.attempts]
    return [{"provider": provider, "model": model, "reason": reason} for (model, _, provider), reason in attempts]


def _write_call(call: ToolCall, model: str) -> Json:
    meta = None
    match SIGNATURE_CACHE.get(model, call.id):
        case {"google": {"thought_signature": signature}}:
            meta = {"thoughtSignature": signature}
    return {"id": call.id, "name": call.name, "arguments": parse_arguments(call.arguments), "provider_meta": meta}


def write_error(error: ErrorInfo) -> Json:
    return {"detail": error.message}


def write_validation_error(error: ErrorInfo, location: str) -> Json:
    """The body of a 422 response, in FastAPI's format."""
    segments = [int(segment) if segment.isdigit() else segment for segment in re.findall(r"\w+", error.param or "")]
    message = error.message.removeprefix(f"{error.param}: ")
    return {
        "detail": [
            {"type": "value_error", "loc": [location, *(segments if segments != [location] else [])], "msg": message}
        ]
    }


@dataclass(slots=True)
class GatewayWriter(StreamWriter):
    """The caller adds the fields of the last event to `final_fields`."""

    final_fields: Json
    get_provider: Callable[[], str | None]  # the endpoint of the latest attempt

    def write_delta(self, delta: Delta) -> bytes:
        data = encode_sse({"provider": self.get_provider(), "delta": delta.text}) if delta.text else b""
        if call := delta.call:
            data += encode_sse(
                {"provider": self.get_provider(), "tool_call_delta": to_json_text([write_call_delta(call)])}
            )
        return data

    def write_end(self, reply: Reply) -> bytes:
        return encode_sse({"done": True} | self.final_fields)

    def write_failure(self, error: ErrorInfo) -> bytes:
        return encode_sse({"error": error.message})

    def should_stream_error(self, error: ErrorInfo) -> bool:
        """Once a model has been called, this API's clients expect errors as stream events."""
        return self.get_provider() is not None
