"""Normalise a conversation for an upstream. Later turns never change earlier output, so prefix caches stay valid."""

import re
from collections import Counter, deque
from dataclasses import replace
from itertools import takewhile

import orjson

from moebus.core.chat import ChatRequest, Message, OpaquePart, Part, Text
from moebus.core.digest import digest
from moebus.core.errors import MoebusError, build_field_error
from moebus.dialects.common.validation import MAX_DEPTH, is_too_deep
from moebus.dialects.protocols import Json

ATTACHMENT_PLACEHOLDER = "(The attachment follows.)"


def split_system_prompt(messages: list[Message]) -> tuple[list[Part], list[Message]]:
    """Return the parts of the leading system messages, and the remaining turns."""
    leading = list(takewhile(lambda message: message.role == "system", messages))
    return [part for message in leading for part in message.parts], messages[len(leading) :]


def reorder_system_turns(turns: list[Message]) -> list[Message]:
    """Move system messages after the tool results that they interrupt: a result must directly follow its call."""
    ordered: list[Message] = []
    system_turns: list[Message] = []
    for message in turns:
        if message.role == "system":
            system_turns.append(message)
        elif message.role == "tool" or not system_turns:
            ordered.append(message)
        else:
            ordered += [*system_turns, message]
            system_turns = []
    return ordered + system_turns


def normalize_turns(request: ChatRequest) -> list[Message]:
    """The form that every chat template accepts: a system message only at index 0, and text-only tool results."""
    system, turns = split_system_prompt(request.messages)
    normalized = [Message("system", system)] if system else []
    attachments: list[Part] = []
    mutable: Message | None = None  # not the client's object, so it may be mutated

    def add_to_user(parts: list[Part]) -> None:
        nonlocal mutable
        if not normalized or normalized[-1].role != "user":
            normalized.append(mutable := Message("user"))
        elif normalized[-1] is not mutable:
            normalized[-1] = mutable = replace(normalized[-1], parts=list(normalized[-1].parts))
        normalized[-1].parts += parts

    for message in reorder_system_turns(turns):
        if message.role == "tool":
            normalized.append(_extract_attachments(message, attachments))
            continue
        if attachments:
            add_to_user(attachments)
            attachments.clear()
        if message.role == "assistant":
            if message.parts or message.tool_calls:
                normalized.append(message)
        elif request.dialect == "chat" and message.role == "user":
            normalized.append(message)
        else:
            add_to_user(message.parts)
    if attachments:
        add_to_user(attachments)
    return normalized


def _extract_attachments(message: Message, attachments: list[Part]) -> Message:
    if not (message.attachments or message.extra):
        return message
    parts = convert_result_parts(message)
    attachments += [part for part in parts if not isinstance(part, Text)]
    texts: list[Part] = [part for part in parts if isinstance(part, Text)]
    return replace(message, parts=texts or ([Text(ATTACHMENT_PLACEHOLDER)] if parts else []))


def convert_result_parts(message: Message) -> list[Part]:
    """A tool result for an upstream of another dialect. Parts with no equivalent there become text."""
    parts = [
        Text(orjson.dumps(part.body).decode()) if isinstance(part, OpaquePart) and not get_inline_file(part) else part
        for part in message.parts
    ]
    return [Text("The tool failed."), *parts] if message.extra and message.extra.get("is_error") else parts


def get_inline_file(part: OpaquePart) -> Json | None:
    """Return a part's inline file in the format of both OpenAI dialects."""
    match part.body:
        case {"type": "document", "source": {"type": "base64", "media_type": str(kind), "data": str(data)}}:
            return {"filename": part.body.get("title") or "document.pdf", "file_data": f"data:{kind};base64,{data}"}
        case {"type": "file", "file": {"file_data": str(url)} as file} | (
            {"type": "input_file", "file_data": str(url)} as file
        ):
            return {"filename": file.get("filename") or "document.pdf", "file_data": url}
    return None


def part_to_text(part: OpaquePart) -> str:
    """Convert a non-file part to text for an upstream of another dialect."""
    match part.body:
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return text
        case {"type": "search_result"}:
            return orjson.dumps(part.body).decode()
    raise build_unsupported_error(part)


def build_unsupported_error(part: OpaquePart) -> MoebusError:
    return build_field_error("messages", f"this model does not support a '{str(part.body.get('type'))[:50]}' part")


def parse_arguments(arguments: str) -> Json:
    """Invalid `arguments` are preserved under `invalid_json`, so that no tool accepts them as valid."""
    try:
        value = orjson.loads(arguments or "{}")
    except orjson.JSONDecodeError:
        value = None
    is_deep = arguments.count("{") + arguments.count("[") > MAX_DEPTH and is_too_deep(value)
    return value if isinstance(value, dict) and not is_deep else {"invalid_json": arguments}


class CallIdMapper:
    """Maps the tool call ids of one conversation to unique ids that the upstream accepts."""

    def __init__(self, allowed: re.Pattern[str]) -> None:
        self._allowed = allowed
        self._use_counts: Counter[str] = Counter()
        self._unanswered: dict[str, deque[int]] = {}  # parallel calls may share an id; their results come in order

    def map_call(self, call_id: str) -> str:
        self._use_counts[call_id] += 1
        self._unanswered.setdefault(call_id, deque()).append(self._use_counts[call_id])
        return self._build_id(call_id, self._use_counts[call_id])

    def map_result(self, call_id: str | None) -> str:
        pending = self._unanswered.get(call_id := call_id or "")
        return self._build_id(call_id, pending.popleft() if pending else max(self._use_counts[call_id], 1))

    def _build_id(self, call_id: str, use_count: int) -> str:
        if call_id and use_count == 1 and self._allowed.fullmatch(call_id):
            return call_id
        return f"call_{digest(call_id, use_count)}"
