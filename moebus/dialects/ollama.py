"""Ollama's native API. Its OpenAI-compatible API ignores `num_ctx` and `think`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import orjson

from moebus.core.chat import ChatRequest, Image, Message, OpaquePart, Text, Tool, ToolChoice
from moebus.core.errors import build_field_error
from moebus.core.response import CallDelta, Delta, FinishReason, Usage
from moebus.dialects.common.event_reader import get_count
from moebus.dialects.common.history import normalize_turns, parse_arguments, part_to_text
from moebus.dialects.common.sse import LineDecoder
from moebus.dialects.openai_chat.render_request import write_tool
from moebus.dialects.protocols import (
    Json,
    UpstreamError,
    UpstreamRequest,
    convert_parse_errors,
    drop_nulls,
    generate_call_id,
)

# Chat Completions fields that map to Ollama options of the same name.
EXTRA_OPTIONS = ("top_k", "min_p", "presence_penalty", "frequency_penalty")


@dataclass(frozen=True)
class OllamaUpstream:
    num_ctx: int | None = None
    has_effort_levels: bool = False  # the model's `think` takes an effort level instead of a boolean

    def write_request(self, request: ChatRequest) -> UpstreamRequest:
        tool_names: dict[str, str] = {}
        fields = {
            **self.write_common_fields(request),
            "messages": [_write_message(message, tool_names) for message in normalize_turns(request)],
            "tools": [write_tool(tool) for tool in _select_tools(request)] or None,
            "format": request.response_format and (request.response_format.schema or "json"),
            "think": request.effort and (request.effort if self.has_effort_levels else request.effort != "none"),
        }
        return UpstreamRequest("/api/chat", drop_nulls(fields), is_json_lines=True)

    def write_common_fields(self, request: ChatRequest) -> Json:
        """The fields shared by chat and text completion requests."""
        options = {
            **{name: request.extra.get(name) for name in EXTRA_OPTIONS},
            "repeat_penalty": request.extra.get("repeat_penalty") or request.extra.get("repetition_penalty"),
            "num_ctx": self.num_ctx,
            "num_predict": request.max_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "seed": request.seed,
            "stop": request.stop or None,
        }
        return {
            "model": request.model,
            "stream": request.stream,
            "options": drop_nulls(options),
            # By default Ollama silently truncates a prompt that exceeds the context window.
            "truncate": False,
            "shift": False,
        }

    def create_reader(self, request: ChatRequest) -> OllamaReader:
        return OllamaReader()


def _select_tools(request: ChatRequest) -> list[Tool]:
    """Ollama has no `tool_choice`, so the tools that it excludes are not sent."""
    choice = request.tool_choice or ToolChoice()
    return [tool for tool in request.tools if choice.mode != "none" and choice.name in (None, tool.name)]


def _write_message(message: Message, tool_names: dict[str, str]) -> Json:
    tool_names |= {call.id: call.name for call in message.tool_calls}  # incremental: a later turn may reuse an id
    texts = [
        p.text if isinstance(p, Text) else part_to_text(p) for p in message.parts if isinstance(p, Text | OpaquePart)
    ]
    calls = [{"function": {"name": c.name, "arguments": parse_arguments(c.arguments)}} for c in message.tool_calls]
    optional = {
        "images": [_get_image_data(part) for part in message.parts if isinstance(part, Image)] or None,
        "thinking": message.reasoning or None,
        "tool_calls": calls or None,
        "tool_name": tool_names.get(message.tool_call_id or ""),
    }
    return {"role": message.role, "content": "\n".join(texts), **drop_nulls(optional)}


def _get_image_data(image: Image) -> str:
    if not image.url.startswith("data:"):
        raise build_field_error("messages", "Ollama takes images only as base64 data: URLs")
    return image.url.partition(",")[2]


class JsonLinesReader(ABC):
    """Ollama streams one JSON object per line, each with the schema of a complete reply."""

    def __init__(self) -> None:
        self._lines = LineDecoder()

    @abstractmethod
    def read_object(self, body: Json) -> Iterator[Delta]: ...

    def feed(self, data: bytes) -> Iterator[Delta]:
        for line in self._lines.feed(data):
            if line:
                with convert_parse_errors():
                    yield from self._read_body(orjson.loads(line))

    def parse_body(self, body: Any) -> Iterator[Delta]:
        with convert_parse_errors():
            yield from self._read_body(body)

    def _read_body(self, body: Any) -> Iterator[Delta]:
        if not isinstance(body, dict) or body.get("error"):
            raise UpstreamError(body)
        return self.read_object(body)


def read_finish(body: Json) -> tuple[FinishReason, Usage]:
    usage = Usage(get_count(body, "prompt_eval_count"), get_count(body, "eval_count"))
    return "length" if body.get("done_reason") == "length" else "stop", usage


class OllamaReader(JsonLinesReader):
    _call_count = 0

    def read_object(self, body: Json) -> Iterator[Delta]:
        message = body.get("message") or {}
        thinking, text = message.get("thinking") or "", message.get("content") or ""
        if not (isinstance(thinking, str) and isinstance(text, str)):
            raise UpstreamError("the reply's content is not text")
        if thinking:
            yield Delta(reasoning=thinking)
        if text:
            yield Delta(text)
        for call in message.get("tool_calls") or ():
            arguments = orjson.dumps(call["function"].get("arguments") or {}).decode()
            yield Delta(call=CallDelta(self._call_count, arguments, generate_call_id(), str(call["function"]["name"])))
            self._call_count += 1
        if body.get("done"):
            finish, usage = read_finish(body)
            yield Delta(finish=finish, usage=usage)
