"""Parse an Anthropic Messages request."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal

import orjson
from pydantic import Field, SkipValidation

from moebus.core.chat import (
    ChatRequest,
    Effort,
    Image,
    Message,
    OpaquePart,
    Part,
    ResponseFormat,
    Text,
    Tool,
    ToolCall,
    ToolChoice,
)
from moebus.core.errors import build_field_error
from moebus.dialects.common.reasoning_signatures import decode_signature
from moebus.dialects.common.validation import (
    MAX_STOP_SEQUENCES,
    JsonObjects,
    RequestModel,
    build_turn_schema,
    get_extra,
    get_field,
    parse_items,
    parse_object,
    read_content,
    require_field,
    require_text_or_list,
    validate_body,
)
from moebus.dialects.protocols import Json

DIALECT = "messages"
# Claude Code starts its system prompt with a block that changes on every turn. Only Anthropic ignores it.
BILLING_BLOCK = "x-anthropic-billing-header"
THINKING_BUDGETS: dict[Effort, int] = {"minimal": 1024, "low": 4096, "medium": 12288, "high": 32768}
VALIDATED_EXTRAS = ("thinking", "output_config", "context_management", "metadata")
# These select an account of the upstream key's owner, which a client must not control.
OPERATOR_HEADERS = ("anthropic-workspace-id", "anthropic-user-profile-id", "anthropic-dangerous-direct-browser-access")


class _Thinking(RequestModel):
    type: str
    budget_tokens: int | None = Field(None, gt=0)


class _Format(RequestModel):
    body: Json = Field(alias="schema")


class _OutputConfig(RequestModel):
    effort: Effort | None = None
    format: _Format | None = None


class _ToolChoice(RequestModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _ContextManagement(RequestModel):
    edits: list[Any] | None = None


class _Metadata(RequestModel):
    user_id: str | None = None


class CountBody(RequestModel):
    """A Messages request. Other fields are passed on to upstreams that speak the same dialect."""

    model: str = "auto"
    messages: JsonObjects = Field(
        min_length=1, json_schema_extra={"items": build_turn_schema(["user", "assistant", "system"])}
    )
    system: Annotated[str | list[Json] | None, SkipValidation] = None
    max_tokens: int | None = Field(None, gt=0, lt=2**31)
    stream: bool | None = None
    tools: JsonObjects | None = None
    tool_choice: _ToolChoice | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    stop_sequences: list[str] | None = Field(None, max_length=MAX_STOP_SEQUENCES)
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    context_management: _ContextManagement | None = None
    metadata: _Metadata | None = None


class MessagesBody(CountBody):
    """A Messages request. Other fields are passed on to upstreams that speak the same dialect."""

    max_tokens: int = Field(gt=0, lt=2**31)


def read_request(document: Any, headers: Mapping[str, str], body_model: type[CountBody] = MessagesBody) -> ChatRequest:
    body = validate_body(body_model, document)
    extra = body.model_extra or {}
    extra |= {name: document[name] for name in VALIDATED_EXTRAS if document.get(name)}
    system = [] if body.system is None else read_content(document, "system", _read_part)
    if system and isinstance(system[0], Text) and system[0].text.startswith(BILLING_BLOCK):
        billing, _, remainder = system[0].text.partition("\n")
        extra["system"] = [{"type": "text", "text": billing, **(system[0].extra or {})}]
        system = [Text(remainder), *system[1:]] if remainder.strip() else system[1:]
    turns = [message for turn in parse_items("messages", body.messages, _read_turn) for message in turn]
    tools = parse_items("tools", body.tools or [], _read_tool)
    if hosted := [tool for tool in tools if isinstance(tool, dict)]:
        extra["tools"] = hosted
    choice, output_format = body.tool_choice, body.output_config and body.output_config.format
    return ChatRequest(
        [Message("system", system), *turns] if system else turns,
        model=body.model,
        stream=bool(body.stream),
        tools=[tool for tool in tools if isinstance(tool, Tool)],
        tool_choice=_read_tool_choice(choice) if choice else None,
        parallel_tool_calls=False if choice and choice.disable_parallel_tool_use else None,
        max_tokens=body.max_tokens,
        temperature=body.temperature,
        top_p=body.top_p,
        stop=[stop for stop in body.stop_sequences or () if stop],
        response_format=ResponseFormat(output_format.body) if output_format else None,
        effort=read_effort(extra),
        user=_read_user(body.metadata.user_id) if body.metadata else None,
        dialect=DIALECT,
        extra=extra,
        headers={n: v for n, v in headers.items() if n.startswith("anthropic-") and n not in OPERATOR_HEADERS},
    )


def read_effort(fields: Json) -> Effort | None:
    """In this dialect, thinking is off unless the request enables it."""
    thinking = fields.get("thinking") or {}
    explicit: Effort | None = fields.get("output_config", {}).get("effort")
    if thinking.get("type") == "disabled" or not (thinking or explicit):
        return "none"
    if explicit or not (budget := thinking.get("budget_tokens")):
        return explicit
    return next(
        (effort for effort in THINKING_BUDGETS if effort != "minimal" and budget <= THINKING_BUDGETS[effort]), "high"
    )


def _read_user(user_id: str | None) -> str | None:
    """Claude Code embeds its session id in `user_id`, which would make every session a new user."""
    with suppress(orjson.JSONDecodeError):
        match orjson.loads(user_id or ""):
            case {"device_id": str(device)}:
                return device
    return user_id and user_id.partition("_session_")[0]


def _read_turn(turn: Json) -> list[Message]:
    role, content = turn.get("role"), require_text_or_list(turn, "content")
    extra = get_extra(turn, ("role", "content")) if len(turn) > 2 else None
    if role == "system":
        return [Message(role, read_content(turn, "content", _read_part), native=[turn])]
    if role == "assistant":
        message = Message(role, extra=extra)
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        message.native = list(
            filter(None, parse_items("content", blocks, lambda block: _read_assistant_block(block, message)))
        )
        return [message]
    if role != "user":
        raise build_field_error("role", "Input should be 'user', 'assistant' or 'system'")
    items = [Text(content)] if isinstance(content, str) else parse_items("content", content, _read_user_block)
    results = [item for item in items if isinstance(item, Message)]
    parts = [item for item in items if not isinstance(item, Message)]
    return [*results, Message(role, parts, extra=extra)] if parts or not results else results


def _read_assistant_block(block: Json, message: Message) -> Json | None:
    """Add `block` to an assistant message. Return the form of the block that Anthropic accepts, if any."""
    kind = require_field(block, "type", str)
    if kind == "text":
        message.parts.append(Text(require_field(block, "text", str)))
        return block if block["text"].strip() else None
    if kind == "tool_use":
        arguments = orjson.dumps(require_field(block, "input", dict)).decode()
        message.tool_calls.append(
            ToolCall(require_field(block, "id", str), require_field(block, "name", str), arguments)
        )
    elif kind in ("thinking", "redacted_thinking"):
        message.reasoning += get_field(block, "thinking", str) or ""
        if signature := decode_signature(
            get_field(block, "signature" if kind == "thinking" else "data", str), DIALECT, block
        ):
            message.seals.append(signature)
        return signature.body if signature and signature.dialect == DIALECT else None
    return block


def _read_user_block(block: Json) -> Part | Message:
    if block.get("type") != "tool_result":
        return _read_part(block)
    parts = [] if block.get("content") is None else read_content(block, "content", _read_part)
    extra = get_extra(block, ("type", "tool_use_id", "content"))
    return Message("tool", parts, tool_call_id=require_field(block, "tool_use_id", str), extra=extra)


def _read_part(block: Json) -> Part:
    kind = require_field(block, "type", str)
    if kind == "text":
        return Text(require_field(block, "text", str), get_extra(block, ("type", "text")) if len(block) > 2 else None)
    if kind == "image" and (url := parse_object(block, "source", _read_image_url)):
        return Image(url, extra=get_extra(block, ("type", "source")))
    return OpaquePart(DIALECT, block)


def _read_image_url(source: Json) -> str | None:
    kind = require_field(source, "type", str)
    if kind == "base64":
        return f"data:{require_field(source, 'media_type', str)};base64,{require_field(source, 'data', str)}"
    return require_field(source, "url", str) if kind == "url" else None


def _read_tool(tool: Json) -> Tool | Json:
    """A tool that Anthropic defines, such as its web search, is returned unchanged."""
    if get_field(tool, "type", str) not in (None, "custom"):
        return tool
    return Tool(
        require_field(tool, "name", str),
        get_field(tool, "description", str) or "",
        require_field(tool, "input_schema", dict),
        get_field(tool, "strict", bool),
        get_extra(tool, ("name", "description", "input_schema", "strict")),
    )


def _read_tool_choice(choice: _ToolChoice) -> ToolChoice:
    if choice.type == "tool" and not choice.name:
        raise build_field_error("tool_choice.name", "Field required")
    if choice.type == "auto" or choice.type == "none":
        return ToolChoice(choice.type)
    return ToolChoice("required", choice.name if choice.type == "tool" else None)
