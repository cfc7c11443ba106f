"""Parse an OpenAI Chat Completions request."""

from collections.abc import Container
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field

from moebus.core.chat import (
    ChatRequest,
    Effort,
    Image,
    Message,
    OpaquePart,
    Part,
    ResponseFormat,
    Role,
    Text,
    Tool,
    ToolCall,
    ToolChoice,
)
from moebus.core.errors import build_field_error
from moebus.dialects.common.validation import (
    MAX_STOP_SEQUENCES,
    JsonObjects,
    RequestModel,
    build_turn_schema,
    get_field,
    parse_items,
    parse_object,
    read_content,
    require_field,
    validate_body,
)
from moebus.dialects.protocols import Json

DIALECT = "chat"

ROLES: dict[Any, Role] = {role: role for role in get_args(Role)} | {"developer": "system"}
MESSAGE_FIELDS = {"role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content", "reasoning"}

_TOOL_FIELDS: Json = {"tool_calls": {"type": ["array", "null"]}, "tool_call_id": {"type": ["string", "null"]}}
_NO_CONTENT_SCHEMA: Json = {
    "type": "object",
    "required": ["role"],
    "properties": {"role": {"const": "assistant"}, "content": {"type": "null"}, **_TOOL_FIELDS},
}


class _Function(RequestModel):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(RequestModel):
    type: Literal["function"] = "function"
    function: _Function


class JsonSchemaFormat(RequestModel):
    name: str = "response"
    description: str | None = None
    body: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None

    def to_response_format(self) -> ResponseFormat:
        """Moves `description` into the schema, where every upstream dialect accepts it."""
        schema = self.body
        if schema and (description := self.description):
            own = schema.get("description")
            schema = schema | {"description": f"{description}\n{own}" if own and own != description else description}
        return ResponseFormat(schema, self.name, self.strict)


class _ResponseFormat(RequestModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None


class _StreamOptions(RequestModel):
    include_usage: bool | None = None


_StopSequences = Annotated[list[str], Field(max_length=MAX_STOP_SEQUENCES)]


def _to_list(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop


class ChatBody(RequestModel):
    """A Chat Completions request. Other fields are passed on to upstreams that speak the same dialect."""

    model: str = "auto"
    messages: JsonObjects = Field(
        min_length=1,
        json_schema_extra={"items": {"anyOf": [build_turn_schema(ROLES, **_TOOL_FIELDS), _NO_CONTENT_SCHEMA]}},
    )
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    tools: list[_Tool] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    max_tokens: int | None = Field(None, gt=0, lt=2**31)
    max_completion_tokens: int | None = Field(None, gt=0, lt=2**31)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    stop: Annotated[
        _StopSequences | None, BeforeValidator(_to_list, json_schema_input_type=str | _StopSequences | None)
    ] = None
    response_format: _ResponseFormat | None = None
    reasoning_effort: Effort | None = None
    user: str | None = None
    n: Literal[1] | None = None


def read_request(document: Any) -> ChatRequest:
    body = validate_body(ChatBody, document)
    extra = body.model_extra or {}
    if body.stream_options:
        extra["stream_options"] = {"include_usage": bool(body.stream_options.include_usage)}
    return ChatRequest(
        parse_items("messages", body.messages, _read_message),
        model=body.model,
        stream=bool(body.stream),
        tools=[_read_tool(tool) for tool in body.tools or ()],
        tool_choice=_read_tool_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        temperature=body.temperature,
        top_p=body.top_p,
        seed=body.seed,
        stop=[stop for stop in body.stop or () if stop],
        response_format=_read_format(body.response_format),
        effort=body.reasoning_effort,
        user=body.user,
        dialect=DIALECT,
        extra=extra,
    )


def _read_message(turn: Json) -> Message:
    if not (role := ROLES.get(require_field(turn, "role", str))):
        raise build_field_error("role", "Input should be 'system', 'developer', 'user', 'assistant' or 'tool'")
    no_content = role == "assistant" and turn.get("content") is None
    message = Message(role, [] if no_content else read_content(turn, "content", _read_part))
    if len(turn) > 2 or no_content:
        message.tool_calls = parse_items("tool_calls", get_field(turn, "tool_calls", list) or [], _read_call)
        message.tool_call_id, message.name = get_field(turn, "tool_call_id", str), get_field(turn, "name", str)
        message.reasoning = get_field(turn, "reasoning_content", str) or get_field(turn, "reasoning", str) or ""
        message.extra = _get_extra(turn, MESSAGE_FIELDS)
    if role == "tool" and not message.tool_call_id:
        raise build_field_error("tool_call_id", "Field required")
    return message


def _read_call(call: Json) -> ToolCall:
    name, arguments = parse_object(
        call, "function", lambda function: (require_field(function, "name", str), get_field(function, "arguments", str))
    )
    return ToolCall(
        require_field(call, "id", str), name, arguments or "", _get_extra(call, ("id", "type", "index", "function"))
    )


def _get_extra(fields: Json, known: Container[str] = ()) -> Json | None:
    """Omits empty values: SDKs resend a reply with its empty fields, which strict servers reject."""
    return {name: value for name, value in fields.items() if name not in known and value not in (None, [], {})} or None


def _read_part(part: Json) -> Part:
    kind, known = require_field(part, "type", str), ("type", "text", "image_url")
    if kind == "text":
        return Text(require_field(part, "text", str), _get_extra(part, known))
    if kind == "image_url":
        url, detail = parse_object(
            part, kind, lambda image: (require_field(image, "url", str), get_field(image, "detail", str))
        )
        return Image(url, detail, _get_extra(part, known))
    return OpaquePart(DIALECT, part)


def _read_tool(declared: _Tool) -> Tool:
    function = declared.function
    extra = _get_extra(declared.model_extra or {})
    tool = Tool(function.name, function.description or "", strict=function.strict, extra=extra)
    if function.parameters is not None:
        tool.parameters = function.parameters
    return tool


def _read_tool_choice(choice: Any) -> ToolChoice | None:
    match choice:
        case None:
            return None
        case "auto" | "none" | "required":
            return ToolChoice(choice)
        case {"function": {"name": str(name)}}:
            return ToolChoice("required", name)
    raise build_field_error("tool_choice", "Input should be 'auto', 'none', 'required' or name a function")


def _read_format(output_format: _ResponseFormat | None) -> ResponseFormat | None:
    if output_format is None or output_format.type == "text":
        return None
    if output_format.type == "json_object":
        return ResponseFormat()
    if output_format.json_schema is None:
        raise build_field_error("response_format.json_schema", "Field required")
    return output_format.json_schema.to_response_format()
