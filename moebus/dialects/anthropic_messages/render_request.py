"""Render a request for an Anthropic Messages upstream."""

import re
from dataclasses import dataclass

from moebus.core.chat import ChatRequest, Image, Message, OpaquePart, Part, Text, Tool
from moebus.dialects.anthropic_messages.parse_request import DIALECT, THINKING_BUDGETS, read_effort
from moebus.dialects.anthropic_messages.parse_response import MessagesReader
from moebus.dialects.common.history import (
    CallIdMapper,
    build_unsupported_error,
    get_inline_file,
    parse_arguments,
    reorder_system_turns,
    split_system_prompt,
)
from moebus.dialects.common.reasoning_signatures import get_signatures
from moebus.dialects.parameters import SAMPLING_BY_DIALECT, requires_tool_call, select_sampling
from moebus.dialects.protocols import Json, UpstreamRequest, drop_nulls

DEFAULT_MAX_TOKENS = 16384  # the field is required
CALL_ID = re.compile(r"[a-zA-Z0-9_-]{1,128}")
CACHE_CONTROL = {"cache_control": {"type": "ephemeral"}}
JSON_INSTRUCTION = "Reply with one JSON object and nothing else."


@dataclass(frozen=True)
class MessagesUpstream:
    uses_budget: bool = False  # the model takes a thinking budget, as Claude did up to 4.5, and no effort

    def write_request(self, request: ChatRequest) -> UpstreamRequest:
        same_dialect = request.dialect == DIALECT
        extra = request.extra if same_dialect else select_sampling(request.extra, SAMPLING_BY_DIALECT[DIALECT])
        system_parts, turns = split_system_prompt(request.messages)
        system = [*extra.get("system", ()), *_write_parts(system_parts, same_dialect)]
        if request.response_format and request.response_format.schema is None:
            system.append({"type": "text", "text": JSON_INSTRUCTION})
        messages = _write_turns(turns, request)
        if request.tools and not same_dialect and not _has_cache_control(request):
            _add_cache_control(system, messages)
        tools = [*(_write_tool(tool, same_dialect) for tool in request.tools), *extra.get("tools", ())]
        fields = {
            **extra,
            "model": request.model,
            "system": system or None,
            "messages": messages,
            "max_tokens": request.max_tokens or DEFAULT_MAX_TOKENS,
            "stream": request.stream,
            "temperature": request.temperature and min(request.temperature, 1),
            "top_p": request.top_p,
            "stop_sequences": request.stop or None,
            "tools": tools or None,
            "tool_choice": _write_tool_choice(request) if tools else None,
        }
        if not same_dialect or self._overrides_thinking(request):
            self._set_thinking(fields, request)
        _fit_budget(fields)
        if not same_dialect and request.response_format and (schema := request.response_format.schema):
            output_format = {"type": "json_schema", "schema": schema}
            fields["output_config"] = {**(fields.get("output_config") or {}), "format": output_format}
        return UpstreamRequest("/messages", drop_nulls(fields), dict(request.headers) if same_dialect else {})

    def create_reader(self, request: ChatRequest) -> MessagesReader:
        return MessagesReader(request)

    def _overrides_thinking(self, request: ChatRequest) -> bool:
        """Whether to replace the client's thinking fields, because of the gateway's effort or an older model."""
        adaptive = request.extra.get("thinking", {}).get("type") == "adaptive"
        forced = request.extra.get("thinking") and requires_tool_call(request)  # Anthropic rejects the combination
        return (
            bool(forced) or request.effort not in (None, read_effort(request.extra)) or (self.uses_budget and adaptive)
        )

    def _set_thinking(self, fields: Json, request: ChatRequest) -> None:
        config = {name: value for name, value in fields.get("output_config", {}).items() if name != "effort"}
        effort = request.effort
        fields["thinking"] = None
        if effort not in (None, "none") and not requires_tool_call(request):
            if not self.uses_budget:
                fields["thinking"] = {"type": "adaptive"}
                config["effort"] = "low" if effort == "minimal" else effort
            elif _can_enable_thinking(fields["messages"]):
                fields["thinking"] = {
                    "type": "enabled",
                    "budget_tokens": THINKING_BUDGETS.get(effort, THINKING_BUDGETS["high"]),
                }
        if fields["thinking"]:
            fields["temperature"] = fields["top_p"] = None
        elif edits := (fields.get("context_management") or {}).get("edits"):
            remaining = [edit for edit in edits if "clear_thinking" not in str(edit)]  # rejected without thinking
            fields["context_management"] = {**fields["context_management"], "edits": remaining} if remaining else None
        fields["output_config"] = config or None


def _can_enable_thinking(messages: list[Json]) -> bool:
    """With `budget_tokens`, a tool loop must have started with signed thinking."""
    has_thinking = True
    for message in reversed(messages):
        kinds = {block.get("type") for block in message["content"] if isinstance(block, dict)}
        if message["role"] == "assistant":
            has_thinking = bool(kinds & {"thinking", "redacted_thinking"})
        elif message["role"] == "user" and "tool_result" not in kinds:
            break
    return has_thinking


def _fit_budget(fields: Json) -> None:
    """`budget_tokens` must be below `max_tokens`, which the gateway may have lowered."""
    if ((fields.get("thinking") or {}).get("budget_tokens") or 0) >= fields["max_tokens"]:
        budget = fields["max_tokens"] // 2
        fields["thinking"] = (
            {**fields["thinking"], "budget_tokens": budget} if budget >= THINKING_BUDGETS["minimal"] else None
        )


def _write_turns(turns: list[Message], request: ChatRequest) -> list[Json]:
    same_dialect, ids = request.dialect == DIALECT, CallIdMapper(CALL_ID)
    output: list[Json] = []
    for message in reorder_system_turns(turns):
        if same_dialect and message.role == "system" and message.native:
            output += message.native
            continue
        role, extra = "user", message.extra if same_dialect else None
        if message.role == "assistant":
            role, blocks = "assistant", _write_assistant_blocks(message, request, ids)
        elif message.role == "tool":
            result = {"type": "tool_result", "tool_use_id": ids.map_result(message.tool_call_id), **(extra or {})}
            blocks, extra = [result | _write_result_content(message.parts, same_dialect)], None
        else:
            blocks = _write_parts(message.parts, same_dialect)
        if output and output[-1]["role"] == role and not extra:
            output[-1]["content"] += blocks
        elif blocks:
            output.append({**(extra or {}), "role": role, "content": blocks})
    return output


def _write_assistant_blocks(message: Message, request: ChatRequest, ids: CallIdMapper) -> list[Json]:
    if request.dialect == DIALECT and message.native is not None:
        return [b | {"id": ids.map_call(b["id"])} if b.get("type") == "tool_use" else b for b in message.native]
    calls = [
        {"type": "tool_use", "id": ids.map_call(call.id), "name": call.name, "input": parse_arguments(call.arguments)}
        for call in message.tool_calls
    ]
    return [*get_signatures(message, DIALECT, request.model), *_write_parts(message.parts, False), *calls]


def _write_result_content(parts: list[Part], same_dialect: bool) -> Json:
    match _write_parts(parts, same_dialect):
        case []:
            return {}
        case [{"type": "text", "text": text} as block] if len(block) == 2:
            return {"content": text}
        case blocks:
            return {"content": blocks}


def _write_parts(parts: list[Part], same_dialect: bool) -> list[Json]:
    """Anthropic rejects a blank text block."""
    return [_write_part(part, same_dialect) for part in parts if not isinstance(part, Text) or part.text.strip()]


def _write_part(part: Part, same_dialect: bool) -> Json:
    if isinstance(part, OpaquePart):
        if part.dialect == DIALECT:
            return part.body
        if not (file := get_inline_file(part)):
            raise build_unsupported_error(part)
        return {"type": "document", "source": _write_source(file["file_data"]), "title": file["filename"]}
    if isinstance(part, Image):
        return {"type": "image", "source": _write_source(part.url), **_filter_extra(part.extra, same_dialect)}
    block = {"type": "text", "text": part.text}
    return block | _filter_extra(part.extra, same_dialect) if part.extra else block


def _filter_extra(extra: Json | None, same_dialect: bool) -> Json:
    """Chat clients also send `cache_control`, for gateways that forward it."""
    return {name: value for name, value in (extra or {}).items() if same_dialect or name == "cache_control"}


def _write_source(url: str) -> Json:
    if not url.startswith("data:"):
        return {"type": "url", "url": url}
    header, _, data = url.partition(",")
    return {"type": "base64", "media_type": header[5:].partition(";")[0], "data": data}


def _has_cache_control(request: ChatRequest) -> bool:
    fields = (p.body if isinstance(p, OpaquePart) else p.extra for message in request.messages for p in message.parts)
    return any("cache_control" in extra for extra in fields if extra)


def _add_cache_control(system: list[Json], messages: list[Json]) -> None:
    """OpenAI clients rely on automatic prefix caching and omit `cache_control`, so every turn would cost full price."""
    if system:
        system[-1] = system[-1] | CACHE_CONTROL
    if messages and messages[-1]["role"] == "user":
        messages[-1]["content"][-1] = messages[-1]["content"][-1] | CACHE_CONTROL


def _write_tool(tool: Tool, same_dialect: bool) -> Json:
    schema = tool.parameters if "type" in tool.parameters else {"type": "object", **tool.parameters}
    # Anthropic's strict mode accepts fewer schemas and fewer tools than OpenAI's.
    optional = drop_nulls({"description": tool.description or None, "strict": tool.strict if same_dialect else None})
    return {"name": tool.name, **optional, "input_schema": schema, **_filter_extra(tool.extra, same_dialect)}


def _write_tool_choice(request: ChatRequest) -> Json | None:
    choice, serial = request.tool_choice, request.parallel_tool_calls is False
    if choice and choice.mode == "none":
        return {"type": "none"}
    if not (choice or serial):
        return None
    kind = "auto" if not choice or choice.mode == "auto" else "tool" if choice.name else "any"
    return drop_nulls({"type": kind, "name": choice and choice.name, "disable_parallel_tool_use": serial or None})
