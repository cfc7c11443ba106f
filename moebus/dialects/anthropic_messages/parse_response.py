"""Parse the reply of a Messages upstream."""

from collections.abc import Iterator
from typing import Any

from moebus.core.chat import ChatRequest
from moebus.core.response import CallDelta, Delta, FinishReason, PassthroughEvent, Usage
from moebus.dialects.anthropic_messages.parse_request import DIALECT
from moebus.dialects.common.event_reader import EventReader, get_count, to_json_text
from moebus.dialects.common.reasoning_signatures import cache_signatures
from moebus.dialects.common.validation import get_extra
from moebus.dialects.protocols import Json, drop_nulls

FINISH_REASONS: dict[str, FinishReason] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
}
REPLY_FIELDS = {"id", "type", "role", "model", "content", "usage", "delta"}


class MessagesReader(EventReader):
    dialect = DIALECT

    def __init__(self, request: ChatRequest) -> None:
        super().__init__(request)
        self._blocks: dict[int, Json] = {}
        self._thinking: list[str] = []
        self._signatures: list[Json] = []
        self._calls: dict[int, int] = {}  # block index to tool call index
        self._initial_input = ""  # the last call's initial `input`, used if no fragments follow
        self._usage: Json = {}
        self._fields: Json = {}

    def get_plain_text(self, event: Any) -> Any:
        delta = event["delta"]
        return delta["text"] if event["type"] == "content_block_delta" and delta["type"] == "text_delta" else None

    def read_body(self, body: Json) -> Iterator[Delta]:
        for index, block in enumerate(body["content"]):
            yield from self._start_block({"type": "content_block_start", "index": index, "content_block": block})
            yield from self._stop_block({"type": "content_block_stop", "index": index})
        self._record_fields(body)
        yield from self._read_finish()

    def read_event(self, event: Json) -> Iterator[Delta]:
        match event["type"]:
            case "content_block_delta":
                yield from self._extend_block(event)
            case "content_block_start":
                yield from self._start_block(event)
            case "content_block_stop":
                yield from self._stop_block(event)
            case "message_start":
                self._record_fields(event["message"])
            case "message_delta":
                self._record_fields(event)
                self._fields |= drop_nulls(event["delta"])
                if self._fields.get("stop_reason"):
                    yield from self._read_finish()
            case "ping" | "message_stop":
                pass
            case _:
                yield from self._forward_event(event)

    def _start_block(self, event: Json) -> Iterator[Delta]:
        index, block = event["index"], event["content_block"]
        self._blocks[index] = block
        yield from self._flush_input()
        match block["type"]:
            case "text":
                for citation in block.get("citations") or ():
                    delta = {"type": "citations_delta", "citation": citation}
                    yield from self._forward_event({"type": "content_block_delta", "index": index, "delta": delta})
                yield Delta(block.get("text") or "")
            case "thinking":
                self._thinking = [block.get("thinking") or ""]
                yield Delta(reasoning=self._thinking[0])
            case "redacted_thinking":
                pass
            case "tool_use":
                call_id, call_index = self.allocate_call_id(block.get("id")), len(self._calls)
                self._calls[index], self._initial_input = call_index, to_json_text(block.get("input") or {})
                if call_index == 0 and not self._same_dialect:
                    cache_signatures(DIALECT, self._request.model, call_id, self._signatures)
                extra = get_extra(block, ("type", "id", "name", "input")) if self._same_dialect else None
                yield Delta(call=CallDelta(call_index, "", call_id, str(block["name"]), extra))
            case _:
                yield from self._forward_event(event, is_output=True)

    def _extend_block(self, event: Json) -> Iterator[Delta]:
        index, delta = event["index"], event["delta"]
        match delta["type"]:
            case "text_delta":
                yield Delta(delta["text"])
            case "thinking_delta":
                self._thinking.append(delta["thinking"])
                yield Delta(reasoning=delta["thinking"])
            case "signature_delta":
                self._blocks[index]["signature"] = delta["signature"]
            case "input_json_delta" if index in self._calls:
                if delta["partial_json"]:
                    self._initial_input = ""
                    yield Delta(call=CallDelta(self._calls[index], to_json_text(delta["partial_json"])))
            case _:
                yield from self._forward_event(event)

    def _stop_block(self, event: Json) -> Iterator[Delta]:
        index = event["index"]
        block = self._blocks[index]
        if block["type"] not in ("thinking", "redacted_thinking", "tool_use"):
            yield from self._forward_event(event)
        elif block.get("signature") or block.get("data"):
            self._signatures.append(block | {"thinking": "".join(self._thinking)} if "signature" in block else block)
            yield Delta(aside=PassthroughEvent(DIALECT, "seal", self._signatures[-1]))

    def _flush_input(self) -> Iterator[Delta]:
        if self._initial_input:
            yield Delta(call=CallDelta(len(self._calls) - 1, self._initial_input))
            self._initial_input = ""

    def _record_fields(self, fields: Json) -> None:
        """Usage counts are cumulative, and a later event omits unchanged ones."""
        self._usage |= drop_nulls(fields.get("usage") or {})
        self._fields |= get_extra(fields, REPLY_FIELDS) or {}

    def _read_finish(self) -> Iterator[Delta]:
        finish = FINISH_REASONS.get(self._fields.get("stop_reason", ""), "stop")
        if finish == "stop":  # otherwise the last call was truncated, and its initial `input` is incomplete
            yield from self._flush_input()
        if self._same_dialect:
            yield Delta(aside=PassthroughEvent(DIALECT, "fields", self._fields | {"usage": self._usage}))
        yield Delta(
            finish=finish,
            usage=_read_usage(self._usage) if self._usage else None,
            stop_sequence=self._fields.get("stop_sequence"),
        )


def _read_usage(usage: Json) -> Usage:
    read, written = get_count(usage, "cache_read_input_tokens"), get_count(usage, "cache_creation_input_tokens")
    thinking = get_count(usage.get("output_tokens_details"), "thinking_tokens")
    return Usage(
        get_count(usage, "input_tokens") + read + written, get_count(usage, "output_tokens"), read, written, thinking
    )
