"""Render a response for an Anthropic Messages client."""

import orjson

from moebus.core.chat import ChatRequest
from moebus.core.errors import ErrorInfo
from moebus.core.response import CallDelta, PassthroughEvent, Reply, Usage
from moebus.core.tokens import estimate_request_tokens
from moebus.dialects.anthropic_messages.parse_request import DIALECT
from moebus.dialects.common.blocks import BlockWriter
from moebus.dialects.common.history import parse_arguments
from moebus.dialects.common.reasoning_signatures import encode_signature
from moebus.dialects.common.sse import encode_sse
from moebus.dialects.protocols import Json, get_reply_fields, write_provenance

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", "content_filter": "refusal"}
DELTA_FIELDS = {
    "text": b'"text_delta","text"',
    "reasoning": b'"thinking_delta","thinking"',
    "call": b'"input_json_delta","partial_json"',
}
DELTA_EVENT = b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,"delta":{"type":%b:%b}}\n\n'


def write_error(error: ErrorInfo) -> Json:
    kind = ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": _format_error_message(error)}}


def _format_error_message(error: ErrorInfo) -> str:
    """Claude Code compacts its context, or lowers `max_tokens`, only on Anthropic's exact wording."""
    details = error.details
    if error.code != "context_overflow":
        return details.get("said") or error.message
    tokens, limit, output = details.get("tokens"), details.get("limit"), details.get("output")
    if not (tokens and limit):
        return f"prompt is too long: {error.message}"
    if output:
        return f"input length and `max_tokens` exceed context limit: {tokens} + {output} > {limit}"
    return f"prompt is too long: {tokens} tokens > {limit} maximum"


def _write_usage(usage: Usage) -> Json:
    return {
        "input_tokens": max(usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens, 0),
        "cache_creation_input_tokens": usage.cache_write_tokens,
        "cache_read_input_tokens": usage.cache_read_tokens,
        "output_tokens": usage.output_tokens,
    }


def _build_final_fields(reply: Reply) -> Json:
    fields = get_reply_fields(reply, DIALECT)
    reason = "stop_sequence" if reply.finish == "stop" and reply.stop_sequence else STOP_REASONS[reply.finish]
    if reply.finish != "tool_calls" and fields.get("stop_reason") not in (None, "tool_use"):
        reason = fields["stop_reason"]  # the upstream's reason is more specific, such as `pause_turn`
    usage = fields.get("usage", {}) | _write_usage(reply.usage)
    return (
        fields | write_provenance(reply) | {"stop_reason": reason, "stop_sequence": reply.stop_sequence, "usage": usage}
    )


class MessagesWriter(BlockWriter):
    dialect = DIALECT

    def __init__(self, request: ChatRequest, request_id: str) -> None:
        super().__init__()
        self._request = request
        self._envelope = {"id": f"msg_{request_id}", "type": "message", "role": "assistant", "model": request.model}
        self._is_started = False  # whether `content_block_start` was sent for the open block
        self._pending_citations: list[Json] = []  # citations arrive before their text

    def write_start(self) -> bytes:
        usage = _write_usage(Usage(estimate_request_tokens(self._request)))
        message: Json = {**self._envelope, "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return encode_sse({"type": "message_start", "message": message}, "message_start")

    def write_heartbeat(self) -> bytes:
        return encode_sse({"type": "ping"}, "ping")

    def write_end(self, reply: Reply) -> bytes:
        self.end_blocks(reply)
        fields = _build_final_fields(reply)
        delta_names = ("stop_reason", "stop_sequence", "stop_details", "container")
        delta = {name: fields.pop(name) for name in delta_names if name in fields}
        self._emit_event({**fields, "type": "message_delta", "delta": delta})
        self._emit_event({"type": "message_stop"})
        return self.drain_output()

    def write_reply(self, reply: Reply) -> Json:
        for delta in reply.as_deltas():
            self.write_delta(delta)
        self.end_blocks(reply)
        return {**_build_final_fields(reply), **self._envelope, "content": [block for block in self.blocks if block]}

    def write_failure(self, error: ErrorInfo) -> bytes:
        return encode_sse(write_error(error), "error")

    def open_block(self, call: CallDelta | None) -> Json:
        block: Json
        if call:
            block = {**(call.extra or {}), "type": "tool_use", "id": call.id, "name": call.name, "input": {}}
        elif self.kind == "text":
            block = {"type": "text", "text": ""}
        else:
            # The start event waits for text, since a signature without text may be redacted thinking.
            self._is_started = False
            return {"type": "thinking", "thinking": "", "signature": ""}
        self._start_block(block)
        if self.kind == "text":
            pending, self._pending_citations = self._pending_citations, []
            for event in pending:
                self._add_to_text(block, event)
        return block

    def extend_block(self, fragment: str) -> None:
        if not self._is_started:
            self._start_block(self.blocks[self.index])
        self.output.append(DELTA_EVENT % (self.index, DELTA_FIELDS[self.kind or "text"], orjson.dumps(fragment)))

    def close_block(self, content: str, signature: PassthroughEvent | None, truncated: bool) -> None:
        block = self.blocks[self.index]
        if self.kind == "reasoning":
            self._close_thinking(block, content, signature)
        elif self.kind == "text":
            block["text"] = content
        else:
            block["input"] = parse_arguments(content)
            if truncated:
                block.clear()
        self._emit_event({"type": "content_block_stop", "index": self.index})

    def forward_event(self, event: Json) -> None:
        kind = event["type"]
        if kind == "content_block_start":
            self.add_unknown_block(event["index"], event["content_block"])
        if "index" not in event:
            self._emit_event(event)
        elif (index := self.unknown_indexes.get(event["index"])) is not None:
            self._emit_event(event | {"index": index})
        elif kind == "content_block_stop":
            self.close()
        elif self.kind == "text":
            self._add_to_text(self.blocks[self.index], event)
        else:
            self._pending_citations.append(event)

    def _close_thinking(self, block: Json, content: str, signature: PassthroughEvent | None) -> None:
        native = signature.body if signature and signature.dialect == DIALECT else {}
        if native.get("type") == "redacted_thinking" and not content:
            self.blocks[self.index] = native
            self._start_block(native)
            return
        if not self._is_started:
            self._start_block(block)
        block["thinking"] = content
        if signature:
            # A signature is valid only for its original text, which a profile may have hidden.
            block["signature"] = (
                native["signature"] if native.get("thinking") == content else encode_signature(signature)
            )
            self.output.append(
                DELTA_EVENT % (self.index, b'"signature_delta","signature"', orjson.dumps(block["signature"]))
            )

    def _add_to_text(self, block: Json, event: Json) -> None:
        if citation := event.get("delta", {}).get("citation"):
            block.setdefault("citations", []).append(citation)
        self._emit_event(event | {"index": self.index})

    def _start_block(self, block: Json) -> None:
        self._is_started = True
        self._emit_event({"type": "content_block_start", "index": self.index, "content_block": block})

    def _emit_event(self, event: Json) -> None:
        self.output.append(encode_sse(event, event["type"]))
