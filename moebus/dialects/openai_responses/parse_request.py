"""Parse an OpenAI Responses request."""

from typing import Annotated, Any, Literal

from pydantic import Field, SkipValidation

from moebus.core.chat import ChatRequest, Effort, Image, Message, OpaquePart, Part, Text, Tool, ToolCall, ToolChoice
from moebus.core.errors import build_field_error
from moebus.dialects.common.reasoning_signatures import decode_signature
from moebus.dialects.common.validation import (
    JsonObjects,
    RequestModel,
    get_extra,
    get_field,
    parse_items,
    read_content,
    require_field,
    require_text_or_list,
    validate_body,
)
from moebus.dialects.openai_chat.parse_request import JsonSchemaFormat
from moebus.dialects.openai_responses.tools import CALL_TYPES, read_flat_name, read_tools, wrap_free_form
from moebus.dialects.protocols import Json

DIALECT = "responses"
ID_MARKER = "_moebus"  # marks item ids that moebus generated, which no upstream can resolve
NOT_STORED_MESSAGE = "moebus stores no responses. Send the whole conversation in `input`, with `store` set to false"


class _Reasoning(RequestModel):
    effort: Effort | None = None


class _Format(JsonSchemaFormat):
    type: Literal["text", "json_object", "json_schema"]


class _TextOptions(RequestModel):
    format: _Format | None = None


class ResponsesBody(RequestModel):
    """A Responses request. Other fields are passed on to upstreams that speak the same dialect."""

    model: str = "auto"
    input: Annotated[str | list[Json], SkipValidation]
    instructions: str | None = None
    stream: bool | None = None
    tools: JsonObjects | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: int | None = Field(None, gt=0, lt=2**31)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    reasoning: _Reasoning | None = None
    text: _TextOptions | None = None
    user: str | None = None
    safety_identifier: str | None = None


def read_request(document: Any) -> ChatRequest:
    body = validate_body(ResponsesBody, document)
    extra = body.model_extra or {}
    for name in ("previous_response_id", "conversation", "background"):
        if extra.get(name):
            raise build_field_error(name, NOT_STORED_MESSAGE)
    extra |= {name: document[name] for name in ("reasoning", "text", "user", "safety_identifier") if document.get(name)}
    reader = _InputReader()
    reader.tools = read_tools("tools", body.tools or [], reader.hosted_tools)
    items = require_text_or_list(document, "input")
    parse_items("input", [{"role": "user", "content": items}] if isinstance(items, str) else items, reader.read_item)
    system = [Message.from_text("system", body.instructions)] if body.instructions else []
    if not (reader.messages or system):
        raise build_field_error("input", "Input should have at least one message")
    if reader.hosted_tools:
        extra["tools"] = reader.hosted_tools
    text_format = body.text.format if body.text else None
    tool_choice = _read_tool_choice(body.tool_choice, extra)
    if text_format and text_format.type == "json_schema" and text_format.body is None:
        raise build_field_error("text.format.schema", "Field required")
    return ChatRequest(
        [*system, *reader.messages],
        model=body.model,
        stream=bool(body.stream),
        tools=list({tool.name: tool for tool in reader.tools}.values()),
        tool_choice=tool_choice,
        parallel_tool_calls=body.parallel_tool_calls,
        max_tokens=body.max_output_tokens,
        temperature=body.temperature,
        top_p=body.top_p,
        response_format=text_format.to_response_format() if text_format and text_format.type != "text" else None,
        effort=body.reasoning.effort if body.reasoning else None,
        user=body.safety_identifier or body.user,
        dialect=DIALECT,
        extra=extra,
    )


class _InputReader:
    """Input items are a flat list. Consecutive assistant items are merged into one message."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.tools: list[Tool] = []
        self.hosted_tools: list[Json] = []

    def read_item(self, item: Json) -> None:
        kind = get_field(item, "type", str) or "message"
        if kind == "item_reference":
            raise build_field_error("type", NOT_STORED_MESSAGE)
        if kind == "additional_tools":
            self.tools += read_tools("tools", require_field(item, "tools", list), self.hosted_tools)
        elif kind in ("function_call_output", "custom_tool_call_output"):
            call_id, parts = require_field(item, "call_id", str), read_content(item, "output", _read_part)
            extra = get_extra(item, ("id", "call_id", "output"))
            self.messages.append(Message("tool", parts, tool_call_id=call_id, extra=extra))
        elif kind == "message" and (role := item.get("role")) != "assistant":
            if role not in ("user", "system", "developer"):
                raise build_field_error("role", "Input should be 'user', 'assistant', 'system' or 'developer'")
            parts = read_content(item, "content", _read_part)
            self.messages.append(
                Message("user" if role == "user" else "system", parts, extra=get_extra(item, ("content",)))
            )
        else:
            if not self.messages or self.messages[-1].role != "assistant":
                self.messages.append(Message("assistant", native=[]))
            message = self.messages[-1]
            if (native := _read_assistant_item(kind, item, message)) and message.native is not None:
                message.native.append(native)


def _read_assistant_item(kind: str, item: Json, message: Message) -> Json | None:
    """Add `item` to an assistant message. Return the form of the item that an OpenAI upstream accepts, if any."""
    is_local_id = ID_MARKER in (get_field(item, "id", str) or "")
    if kind == "message":
        parts = read_content(item, "content", _read_part)
        message.parts += [Text(part.text) for part in parts if isinstance(part, Text)]
    elif kind in CALL_TYPES:
        free_form = kind == "custom_tool_call"
        arguments = (
            wrap_free_form(require_field(item, "input", str)) if free_form else require_field(item, "arguments", str)
        )
        message.tool_calls.append(ToolCall(require_field(item, "call_id", str), read_flat_name(item), arguments))
    elif kind == "reasoning":
        name = "content" if item.get("content") else "summary"
        texts = parse_items(name, get_field(item, name, list) or [], lambda part: require_field(part, "text", str))
        message.reasoning += "\n\n".join(texts)
        if signature := decode_signature(get_field(item, "encrypted_content", str), DIALECT, item):
            message.seals.append(signature)
            return signature.body if signature.dialect == DIALECT else None
        return None if is_local_id else item
    elif kind == "compaction" or kind.endswith(("_output", "_response")):
        # It represents history or a tool result, so an upstream that cannot parse it must reject it, not skip it.
        message.parts.append(OpaquePart(DIALECT, item))
    return get_extra(item, ("id",)) if is_local_id else item


def _read_part(part: Json) -> Part:
    kind = require_field(part, "type", str)
    if kind in ("input_text", "output_text", "text"):
        return Text(require_field(part, "text", str), get_extra(part, ("type", "text")) if len(part) > 2 else None)
    if kind == "refusal":
        return Text(require_field(part, "refusal", str))
    if kind == "input_image" and not part.get("file_id"):
        extra = get_extra(part, ("type", "image_url", "detail"))
        return Image(require_field(part, "image_url", str), get_field(part, "detail", str), extra)
    return OpaquePart(DIALECT, part)


def _read_tool_choice(choice: Any, extra: Json) -> ToolChoice | None:
    match choice:
        case None:
            return None
        case "auto" | "none" | "required":
            return ToolChoice(choice)
        case {"type": "function" | "custom", "name": str()}:
            return ToolChoice("required", read_flat_name(choice))
        case {"type": str(kind)} if kind not in ("function", "custom"):
            extra["tool_choice"] = choice
            return ToolChoice("required") if choice.get("mode") == "required" else None
    raise build_field_error("tool_choice", "Input should be 'auto', 'none', 'required' or name a tool")
