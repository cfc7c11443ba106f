"""Render a response for an OpenAI Responses client."""

import math
import time
from typing import Any

import orjson

from moebus.core.chat import ChatRequest
from moebus.core.errors import ErrorInfo
from moebus.core.response import CallDelta, PassthroughEvent, Reply, Usage
from moebus.dialects.common.blocks import BlockWriter
from moebus.dialects.common.reasoning_signatures import encode_signature
from moebus.dialects.common.sse import encode_sse
from moebus.dialects.openai_chat.render_response import ERROR_CODES, write_error
from moebus.dialects.openai_responses.parse_request import DIALECT, ID_MARKER
from moebus.dialects.openai_responses.tools import get_declaration, unwrap_free_form, write_tool_choice, write_tools
from moebus.dialects.protocols import Json, get_reply_fields, write_provenance

# Codex retries on every unrecognised code.
FAILURE_CODES = ERROR_CODES | {"overloaded": "server_is_overloaded"}
MAX_RETRY_DELAY_S = 60  # a longer delay is reported to Codex's user immediately
INCOMPLETE_REASONS = {"length": "max_output_tokens", "content_filter": "content_filter"}
CUSTOM_CALL = ("custom_tool_call", "ctc", "input")  # item type, id prefix, content field
FUNCTION_CALL = ("function_call", "fc", "arguments")
ECHOED_FIELDS = ("metadata", "reasoning", "text", "user")
DELTA_EVENTS: dict[str, tuple[str, Json]] = {
    "message": ("response.output_text.delta", {"content_index": 0, "logprobs": []}),
    "reasoning": ("response.reasoning_summary_text.delta", {"summary_index": 0}),
    "function_call": ("response.function_call_arguments.delta", {}),
}


def _write_usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": {
            "cached_tokens": usage.cache_read_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
        },
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.total_tokens,
    }


def _write_text_part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


class ResponsesWriter(BlockWriter):
    dialect = DIALECT

    def __init__(self, request: ChatRequest, request_id: str, is_codex: bool = False) -> None:
        super().__init__()
        self._is_codex = is_codex
        self._request = request
        self._id = request_id
        self._created_at = int(time.time())
        self._sequence = 0
        self._prefix = b""  # serialised prefix of the open item's deltas
        self._announced: Json = {}  # the message or reasoning item that a Responses upstream last announced
        self._finished: Json = {}

    def write_start(self) -> bytes:
        self._emit_event("response.created", response=self._build_response("in_progress"))
        return self.write_heartbeat()

    def write_heartbeat(self) -> bytes:
        """Codex's idle timer counts events, not comments."""
        self._emit_event("response.in_progress", response=self._build_response("in_progress"))
        return self.drain_output()

    def write_end(self, reply: Reply) -> bytes:
        response = self._build_final_response(reply)
        self._emit_event(f"response.{response['status']}", response=response)
        return self.drain_output()

    def write_reply(self, reply: Reply) -> Json:
        for delta in reply.as_deltas():
            self.write_delta(delta)
        return self._build_final_response(reply)

    def write_failure(self, error: ErrorInfo) -> bytes:
        code = FAILURE_CODES.get(error.code, "invalid_prompt" if error.status < 500 else "server_error")
        message = write_error(error)["error"]["message"]
        if error.retry_after_s:
            message += f" Please try again in {math.ceil(error.retry_after_s)}s."
        self._emit_event(
            "response.failed", response=self._build_response("failed") | {"error": {"code": code, "message": message}}
        )
        return self.drain_output()

    def should_stream_error(self, error: ErrorInfo) -> bool:
        """Codex detects a context overflow, and honours a retry delay, only in a `response.failed` event."""
        is_short_delay = error.code == "rate_limited" and (error.retry_after_s or 0) <= MAX_RETRY_DELAY_S
        return error.code == "context_overflow" or (self._is_codex and is_short_delay)

    def open_block(self, call: CallDelta | None) -> Json:
        item: Json
        if call:
            free_form, names = get_declaration(call.name or "", self._request.tools)
            kind, prefix, field = CUSTOM_CALL if free_form else FUNCTION_CALL
            item = {"id": self._build_id(prefix), **(call.extra or {}), "type": kind, "call_id": call.id, **names}
            item |= {field: "", "status": "in_progress"}
        elif self.kind == "text":
            item = {"id": self._build_id("msg"), **self._pop_announced("message")}
            item |= {"type": "message", "role": "assistant", "content": [], "status": "in_progress"}
        else:
            upstream_id = self._pop_announced("reasoning").get("id")
            item = {"id": upstream_id} if upstream_id else {"id": self._build_id("rs"), "content": []}
            item |= {"type": "reasoning", "summary": []}
        self._emit_event("response.output_item.added", output_index=self.index, item=item)
        if self.kind == "text":
            self._emit_item(item, "response.content_part.added", content_index=0, part=_write_text_part(""))
        self._prefix = b""
        return item

    def extend_block(self, fragment: str) -> None:
        if not self._prefix:
            item = self.blocks[self.index]
            if item["type"] == "custom_tool_call":  # its input is inside a JSON string until the call is complete
                return
            if item["type"] == "reasoning":
                part = {"type": "summary_text", "text": ""}
                self._emit_item(item, "response.reasoning_summary_part.added", summary_index=0, part=part)
            name, fields = DELTA_EVENTS[item["type"]]
            self._prefix = encode_sse(
                {"type": name, "item_id": item["id"], "output_index": self.index, **fields}, name
            )[:-3]
        self.output.append(
            b'%b,"sequence_number":%d,"delta":%b}\n\n' % (self._prefix, self._sequence, orjson.dumps(fragment))
        )
        self._sequence += 1

    def close_block(self, content: str, signature: PassthroughEvent | None, truncated: bool) -> None:
        item = self.blocks[self.index]
        if self.kind == "reasoning":
            self._close_reasoning(item, content, signature)
        elif self.kind == "text":
            self._close_message(item, content)
            item["status"] = "incomplete" if truncated else "completed"
        elif truncated:
            # Codex runs a call as soon as it is done, whatever its status.
            item |= {"status": "incomplete"} | ({"arguments": content} if "arguments" in item else {})
            return
        elif "input" in item:
            item |= {"status": "completed", "input": unwrap_free_form(content)}
            self._emit_item(item, "response.custom_tool_call_input.delta", delta=item["input"])
            self._emit_item(item, "response.custom_tool_call_input.done", input=item["input"])
        else:
            if not content:
                self.extend_block(content := "{}")
            item |= {"status": "completed", "arguments": content}
            self._emit_item(item, "response.function_call_arguments.done", name=item["name"], arguments=content)
        self._emit_event("response.output_item.done", output_index=self.index, item=item)

    def forward_event(self, event: Json) -> None:
        kind, item, upstream_index = event["type"], event.get("item") or {}, event.get("output_index")
        added = kind == "response.output_item.added"
        if item.get("type") in ("message", "reasoning"):
            self._announced, self._finished = (item, {}) if added else ({}, item)
            self.close()
            self._finished = {}
            return
        if upstream_index is not None:
            if added:
                self.add_unknown_block(upstream_index, item)
            index = self.unknown_indexes.get(upstream_index)
            if item and index is not None:
                self.blocks[index] = item
            event = event | {"output_index": self.index if index is None else index}
        self._emit_event(kind, **event)

    def _close_message(self, item: Json, text: str) -> None:
        parts = self._finished.get("content") or [{}]
        part = _write_text_part(text) | (parts[0] if parts[0].get("text") == text else {})
        item |= self._finished | {"id": item["id"], "content": [part]}
        self._emit_item(item, "response.output_text.done", content_index=0, text=text, logprobs=[])
        self._emit_item(item, "response.content_part.done", content_index=0, part=part)

    def _close_reasoning(self, item: Json, text: str, signature: PassthroughEvent | None) -> None:
        if text:
            item["summary"] = [part := {"type": "summary_text", "text": text}]
            self._emit_item(item, "response.reasoning_summary_text.done", summary_index=0, text=text)
            self._emit_item(item, "response.reasoning_summary_part.done", summary_index=0, part=part)
            item |= self._finished | {"id": item["id"]}
        if signature and signature.dialect == DIALECT and signature.body.get("id") == item["id"]:
            emptied: Json = {name: [] for name in ("summary", "content") if name in signature.body and not text}
            item |= signature.body | emptied
        elif signature:
            item["encrypted_content"] = encode_signature(signature)

    def _build_final_response(self, reply: Reply) -> Json:
        self.end_blocks(reply)
        upstream, reason = get_reply_fields(reply, DIALECT), INCOMPLETE_REASONS.get(reply.finish)
        first = self._request.messages[0]
        return {
            **upstream,
            **self._build_response("incomplete" if reason else "completed"),
            "incomplete_details": reason and (upstream.get("incomplete_details") or {"reason": reason}),
            "instructions": first.text if first.role == "system" and not first.extra else None,
            "tools": [*write_tools(self._request.tools, same_dialect=True), *self._request.extra.get("tools", ())],
            "output": self.blocks,
            "usage": upstream.get("usage", {}) | _write_usage(reply.usage),
            **write_provenance(reply),
        }

    def _build_response(self, status: str) -> Json:
        """Only the last event repeats the instructions and tools, which are most of an agent's request."""
        request = self._request
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created_at,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "model": request.model,
            "output": [],
            "parallel_tool_calls": request.parallel_tool_calls is not False,
            "tool_choice": write_tool_choice(request) or "auto",
            "tools": [],
            "temperature": request.temperature,
            "top_p": request.top_p,
            "max_output_tokens": request.max_tokens,
            "store": False,
            **{name: request.extra[name] for name in ECHOED_FIELDS if name in request.extra},
        }

    def _build_id(self, prefix: str) -> str:
        return f"{prefix}{ID_MARKER}{self._id}{self.index}"

    def _pop_announced(self, kind: str) -> Json:
        announced, self._announced = self._announced, {}
        return announced if announced.get("type") == kind else {}

    def _emit_item(self, item: Json, kind: str, /, **fields: Any) -> None:
        self._emit_event(kind, item_id=item["id"], output_index=self.index, **fields)

    def _emit_event(self, kind: str, /, **fields: Any) -> None:
        self.output.append(encode_sse({"type": kind, **fields, "sequence_number": self._sequence}, kind))
        self._sequence += 1
