"""Parse the reply of a Chat Completions upstream."""

from collections.abc import Iterator
from typing import Any

from moebus.core.chat import ChatRequest
from moebus.core.response import CallDelta, Delta, FinishReason, PassthroughEvent, Usage
from moebus.dialects.common.event_reader import EventReader, get_count, is_complete_object, to_json_text
from moebus.dialects.common.reasoning_signatures import RANDOM_ID, SIGNATURE_CACHE, cache_signatures
from moebus.dialects.common.validation import get_extra
from moebus.dialects.openai_chat.parse_request import DIALECT
from moebus.dialects.protocols import Json, UpstreamError

FINISH_REASONS: dict[str, FinishReason] = {
    "length": "length",
    "max_tokens": "length",
    "model_length": "length",
    "content_filter": "content_filter",
}
REPLY_FIELDS = {"id", "object", "created", "model", "choices", "obfuscation"}
CHOICE_FIELDS = {"index", "delta", "message", "finish_reason"}
MESSAGE_FIELDS = {"role", "content", "refusal", "reasoning", "reasoning_content", "tool_calls"}
OUTPUT_FIELDS = ("audio", "images", "function_call")
CALL_FIELDS = {"index", "id", "type", "function"}


class ChatReader(EventReader):
    dialect = DIALECT

    def __init__(self, request: ChatRequest, signs_calls: bool = False) -> None:
        super().__init__(request)
        self._signs_calls = signs_calls
        self._fields: Json = {}
        self._has_output = False  # whether `_fields` contains model output
        self._details: list[tuple[Json, list[str]]] = []  # OpenRouter's signed reasoning, with its text fragments
        self._arguments: list[list[str]] = []  # the fragments of each call
        self._names: list[str] = []
        self._ids: list[str] = []  # as the client sees them
        self._call_indexes: dict[tuple[int | None, str | None], int] = {}  # an upstream may omit or reuse index and id

    def get_plain_text(self, event: Any) -> Any:
        choices = event["choices"]
        choice = choices[0]
        delta = choice["delta"]
        if len(choices) > 1 or event.get("usage") or event.get("error"):
            return None
        # Servers pad their chunks with empty fields.
        for name, value in choice.items():
            if value and name != "delta":
                return None
        for name, value in delta.items():
            if value and name != "content" and name != "role":
                return None
        if self._same_dialect:
            self._record_fields(event)
        return delta.get("content")

    def read_body(self, body: Json) -> Iterator[Delta]:
        return self.read_event(body, is_body=True)

    def read_event(self, event: Json, is_body: bool = False) -> Iterator[Delta]:
        is_final = bool(event.get("usage"))
        for choice in event.get("choices") or ():
            content, finish = choice.get("message" if is_body else "delta") or {}, choice.get("finish_reason")
            if finish == "error":
                raise UpstreamError(choice)
            yield from self._read_content(content, is_body)
            if self._same_dialect:
                yield from self._read_unknown_fields(choice, content, is_body)
            if finish or is_body:
                is_final = True
                yield from self._read_finish(choice)
        if self._same_dialect:
            self._record_fields(event)
        if usage := event.get("usage"):
            yield Delta(usage=_read_usage(usage))
        if is_final and self._fields:
            yield Delta(aside=PassthroughEvent(DIALECT, "fields", self._fields, is_output=self._has_output))

    def _record_fields(self, body: Json) -> None:
        if not body.keys() <= REPLY_FIELDS:
            self._fields |= get_extra(body, REPLY_FIELDS) or {}

    def _read_content(self, content: Json, is_body: bool) -> Iterator[Delta]:
        if reasoning := content.get("reasoning_content") or content.get("reasoning"):
            yield Delta(reasoning=reasoning)
        if details := content.get("reasoning_details"):
            self._add_details(details)
        if text := content.get("content") or content.get("refusal"):
            yield from _read_parts(text) if isinstance(text, list) else (Delta(text),)
        for call in content.get("tool_calls") or ():
            yield Delta(call=self._read_call(call, is_body))

    def _read_unknown_fields(self, choice: Json, content: Json, is_body: bool) -> Iterator[Delta]:
        choice_extra, content_extra = get_extra(choice, CHOICE_FIELDS) or {}, get_extra(content, MESSAGE_FIELDS) or {}
        is_output = any(map(content_extra.get, OUTPUT_FIELDS))
        if is_body:
            self._fields["choice"] = choice_extra | {"message": content_extra}
            self._has_output = is_output
        elif any(choice_extra.values()) or any(content_extra.values()):
            yield from self._forward_event(choice_extra | {"delta": content_extra}, is_output)

    def _read_call(self, call: Json, is_body: bool) -> CallDelta:
        function, index, raw_id = call.get("function") or {}, call.get("index"), call.get("id") or None
        extra, name = get_extra(call, CALL_FIELDS), function.get("name")
        fragment = CallDelta(0, to_json_text(function.get("arguments")), extra=extra if self._same_dialect else None)
        slot = None if is_body or (name and index is None and not raw_id) else self._call_indexes.get((index, raw_id))
        if slot is None and not name and self._ids:
            slot = self._call_indexes.get((index, None), len(self._ids) - 1)
        if slot is None or (name and self._is_new_call(slot, name, fragment.arguments)):
            slot = len(self._ids)
            guessable = self._signs_calls and not RANDOM_ID.search(raw_id or "")
            fragment.id, fragment.name = self.allocate_call_id(None if guessable else raw_id), str(name or "")
            self._ids.append(fragment.id)
            self._names.append(fragment.name)
            self._arguments.append([])
        if fragment.arguments:
            self._arguments[slot].append(fragment.arguments)
        fragment.index = self._call_indexes[index, raw_id] = self._call_indexes[index, None] = slot
        if self._signs_calls and extra and "extra_content" in extra:
            SIGNATURE_CACHE.put(self._request.model, self._ids[slot], extra["extra_content"])
        return fragment

    def _is_new_call(self, slot: int, name: str, fragment: str) -> bool:
        """Some servers repeat a call's name in every fragment, and some give all calls the same index and id."""
        previous = self._arguments[slot]
        starts_call = fragment.startswith("{") or name != self._names[slot]
        return bool(previous) and starts_call and previous[-1].rstrip().endswith("}") and is_complete_object(previous)

    def _add_details(self, details: list[Json]) -> None:
        """A stream sends one entry in fragments, with its signature last."""
        for detail in details:
            last, fragments = self._details[-1] if self._details else ({}, [])
            if detail.get("type") == last.get("type") == "reasoning.text" and not last.get("signature"):
                fragments.append(detail.get("text") or "")
                last |= get_extra(detail, {"text"}) or {}
            else:
                self._details.append((dict(detail), [detail.get("text") or ""]))

    def _read_finish(self, choice: Json) -> Iterator[Delta]:
        if self._details and self._ids:
            details = [
                entry | {"text": "".join(fragments)} if any(fragments) else entry for entry, fragments in self._details
            ]
            cache_signatures(DIALECT, self._request.model, self._ids[0], [{"reasoning_details": details}])
        matched = choice.get("stop_reason") or choice.get("matched_stop")  # reported by vLLM and SGLang
        finish = FINISH_REASONS.get(choice.get("finish_reason") or "", "stop")
        for slot, fragments in enumerate(self._arguments):
            if finish == "stop" and not fragments:  # clients parse `arguments` even if the tool has none
                fragments.append("{}")
                yield Delta(call=CallDelta(slot, "{}"))
        yield Delta(finish=finish, stop_sequence=matched if matched in self._request.stop else None)


def _read_parts(parts: list[Json]) -> Iterator[Delta]:
    """Mistral's reasoning models send `content` as a list of parts."""
    for part in parts:
        if part.get("type") == "thinking":
            yield Delta(reasoning="".join(fragment.get("text", "") for fragment in part["thinking"]))
        else:
            yield Delta(part.get("text") or "")


def _read_usage(usage: Json) -> Usage:
    prompt, input_tokens = usage.get("prompt_tokens_details"), get_count(usage, "prompt_tokens")
    return Usage(
        input_tokens,
        # Gemini counts thinking only in the total.
        max(get_count(usage, "completion_tokens"), get_count(usage, "total_tokens") - input_tokens),
        cache_read_tokens=get_count(prompt, "cached_tokens") or get_count(usage, "prompt_cache_hit_tokens"),
        cache_write_tokens=get_count(prompt, "cache_write_tokens"),
        reasoning_tokens=get_count(usage.get("completion_tokens_details"), "reasoning_tokens"),
    )
