"""Parse the reply of a Responses upstream."""

from collections.abc import Iterator
from typing import Any

from moebus.core.chat import ChatRequest
from moebus.core.response import CallDelta, Delta, FinishReason, PassthroughEvent, Usage
from moebus.dialects.common.event_reader import EventReader, get_count, to_json_text
from moebus.dialects.common.reasoning_signatures import cache_signatures
from moebus.dialects.common.stop_sequences import StopSequenceFilter
from moebus.dialects.common.validation import get_extra
from moebus.dialects.openai_responses.parse_request import DIALECT
from moebus.dialects.openai_responses.tools import CALL_TYPES, flatten_name, wrap_free_form
from moebus.dialects.protocols import Json, UpstreamError

CALL_FIELDS = {"type", "call_id", "name", "namespace", "arguments", "input", "status"}
# Events that only duplicate the deltas and the completed item.
REDUNDANT_EVENTS = {
    f"response.{name}"
    for name in (
        *("created", "queued", "in_progress", "content_part.added", "content_part.done", "output_text.done"),
        *("refusal.done", "reasoning_summary_part.done", "reasoning_summary_text.done", "reasoning_text.done"),
        *("function_call_arguments.done", "custom_tool_call_input.delta", "custom_tool_call_input.done"),
        *("reasoning_part.added", "reasoning_part.done"),
    )
} | {"keepalive"}


class ResponsesReader(EventReader):
    dialect = DIALECT

    def __init__(self, request: ChatRequest) -> None:
        super().__init__(request)
        self._stop_filter = StopSequenceFilter(request.stop)  # the API has no `stop` parameter
        self._added: set[int] = set()
        self._streamed: set[int] = set()  # items whose content came as deltas
        self._calls: dict[int, int] = {}  # item index to tool call index
        self._signatures: list[Json] = []

    def get_plain_text(self, event: Any) -> Any:
        is_text_delta = event["type"] == "response.output_text.delta" and event["output_index"] in self._streamed
        return event["delta"] if is_text_delta and not self._request.stop else None

    def read_event(self, event: Json) -> Iterator[Delta]:
        kind, index = event["type"], event.get("output_index", 0)
        if kind == "response.output_text.delta" or kind == "response.refusal.delta":
            self._streamed.add(index)
            yield Delta(self._stop_filter.feed(event["delta"]))
        elif kind == "response.reasoning_summary_text.delta" or kind == "response.reasoning_text.delta":
            self._streamed.add(index)
            yield Delta(reasoning=event["delta"])
        elif kind == "response.function_call_arguments.delta":
            if event["delta"] and index in self._calls:
                self._streamed.add(index)
                yield Delta(call=CallDelta(self._calls[index], to_json_text(event["delta"])))
        elif kind == "response.reasoning_summary_part.added":
            yield Delta(reasoning="\n\n" if event.get("summary_index") else "")
        elif kind == "response.output_item.added":
            yield from self._add_item(index, event["item"])
        elif kind == "response.output_item.done":
            yield from self._complete_item(index, event["item"])
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            yield from self.read_body({"status": kind.removeprefix("response."), **event["response"]})
        elif kind == "error":
            raise UpstreamError({"error": event})
        elif kind not in REDUNDANT_EVENTS:
            yield from self._forward_event(event)

    def _add_item(self, index: int, item: Json) -> Iterator[Delta]:
        self._added.add(index)
        if item["type"] not in CALL_TYPES:
            event = {"type": "response.output_item.added", "output_index": index, "item": item}
            yield from self._forward_event(event, is_output=item["type"] not in ("message", "reasoning"))
            return
        yield Delta(self._stop_filter.flush())
        if not self._stop_filter.matched:
            call_id, call_index = self.allocate_call_id(item.get("call_id")), len(self._calls)
            self._calls[index] = call_index
            if call_index == 0 and not self._same_dialect:
                cache_signatures(DIALECT, self._request.model, call_id, self._signatures)
            name = flatten_name(item.get("namespace"), str(item["name"]))
            yield Delta(
                call=CallDelta(
                    call_index, "", call_id, name, get_extra(item, CALL_FIELDS) if self._same_dialect else None
                )
            )

    def _complete_item(self, index: int, item: Json) -> Iterator[Delta]:
        if index not in self._added:
            yield from self._add_item(index, item)
        if index not in self._streamed:
            yield from self._read_content(index, item)
        if item["type"] == "reasoning" and item.get("encrypted_content"):
            self._signatures.append(item)
            yield Delta(aside=PassthroughEvent(DIALECT, "seal", item))
        elif item["type"] not in CALL_TYPES:
            yield from self._forward_event({"type": "response.output_item.done", "output_index": index, "item": item})

    def _read_content(self, index: int, item: Json) -> Iterator[Delta]:
        truncated = item.get("status") == "incomplete"
        if item["type"] == "message":
            yield Delta(
                self._stop_filter.feed("".join(p.get("text") or p.get("refusal") or "" for p in item["content"]))
            )
        elif item["type"] == "reasoning":
            yield Delta(reasoning="\n\n".join(p["text"] for p in item.get("content") or item.get("summary") or ()))
        elif index in self._calls and item["type"] == "function_call":
            arguments = to_json_text(item.get("arguments"))
            yield Delta(call=CallDelta(self._calls[index], arguments if arguments or truncated else "{}"))
        elif index in self._calls:
            arguments = wrap_free_form(item["input"])
            # Truncated input must not become valid JSON by being wrapped.
            yield Delta(call=CallDelta(self._calls[index], arguments[:-2] if truncated else arguments))

    def read_body(self, body: Json) -> Iterator[Delta]:
        status = body.get("status") or "completed"
        if status not in ("completed", "incomplete"):
            raise UpstreamError({"error": body.get("error") or {"message": f"the response is {status}"}})
        if not self._added and not self._streamed:
            for index, item in enumerate(body["output"]):
                yield from self._complete_item(index, item)
        yield Delta(self._stop_filter.flush())
        if self._same_dialect:
            yield Delta(
                aside=PassthroughEvent(DIALECT, "fields", get_extra(body, ("output", "instructions", "tools")) or {})
            )
        finish: FinishReason = "stop"
        if status == "incomplete" and not self._stop_filter.matched:
            filtered = (body.get("incomplete_details") or {}).get("reason") == "content_filter"
            finish = "content_filter" if filtered else "length"
        usage = body.get("usage")
        yield Delta(finish=finish, usage=_read_usage(usage) if usage else None, stop_sequence=self._stop_filter.matched)


def _read_usage(usage: Json) -> Usage:
    return Usage(
        get_count(usage, "input_tokens"),
        get_count(usage, "output_tokens"),
        get_count(usage.get("input_tokens_details"), "cached_tokens"),
        get_count(usage.get("input_tokens_details"), "cache_write_tokens"),
        get_count(usage.get("output_tokens_details"), "reasoning_tokens"),
    )
