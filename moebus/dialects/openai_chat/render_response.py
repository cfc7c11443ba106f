"""Render a response for an OpenAI Chat Completions client."""

import time

import orjson

from moebus.core.chat import ChatRequest, ToolCall
from moebus.core.errors import ErrorInfo
from moebus.core.response import CallDelta, Delta, Reply, Usage
from moebus.dialects.common.sse import encode_sse
from moebus.dialects.openai_chat.parse_request import DIALECT
from moebus.dialects.protocols import Json, StreamWriter, get_reply_fields, write_provenance

ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
ERROR_CODES = {
    "context_overflow": "context_length_exceeded",
    "unauthorized": "invalid_api_key",
    "rate_limited": "rate_limit_exceeded",
    "budget_exceeded": "insufficient_quota",
}


def write_error(error: ErrorInfo) -> Json:
    kind = ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    code = ERROR_CODES.get(error.code, error.code)
    return {"error": {"message": _format_error_message(error), "type": kind, "param": error.param, "code": code}}


def _format_error_message(error: ErrorInfo) -> str:
    """Some clients detect a context overflow only by OpenAI's wording."""
    tokens, limit = error.details.get("tokens"), error.details.get("limit")
    if error.code != "context_overflow" or not (tokens and limit):
        return error.message
    requested = tokens + (error.details.get("output") or 0)
    return f"This model's maximum context length is {limit} tokens. However, you requested {requested} tokens."


def write_usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cache_read_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def write_tool_call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _build_final_fields(reply: Reply) -> tuple[Json, Json, Json]:
    """The reply, choice and usage fields, merged with the upstream's unmodelled fields."""
    fields = get_reply_fields(reply, DIALECT)
    choice, usage = fields.pop("choice", {}), fields.pop("usage", {})
    merged = write_usage(reply.usage)
    for name in ("prompt_tokens_details", "completion_tokens_details"):
        merged[name] = (usage.get(name) or {}) | merged[name]
    return fields | write_provenance(reply), choice, usage | merged


def _build_envelope(kind: str, request: ChatRequest, request_id: str) -> Json:
    return {"id": f"chatcmpl-{request_id}", "object": kind, "created": int(time.time()), "model": request.model}


def write_call_delta(call: CallDelta) -> Json:
    if call.id:
        return {"index": call.index, **write_tool_call(ToolCall(call.id, call.name or "", call.arguments))}
    return {"index": call.index, "function": {"arguments": call.arguments}}


class ChatWriter(StreamWriter):
    def __init__(self, request: ChatRequest, request_id: str) -> None:
        self._envelope = _build_envelope("chat.completion.chunk", request, request_id)
        self._include_usage = request.extra.get("stream_options", {}).get("include_usage")
        # Only the delta changes between tokens, so the prefix is serialised once.
        self._prefix = b'data: %b,"choices":[{"index":0,"delta":' % orjson.dumps(self._envelope)[:-1]

    def write_start(self) -> bytes:
        return self._write_chunk({"role": "assistant", "content": ""})

    def write_delta(self, delta: Delta) -> bytes:
        if passthrough := delta.aside:
            if passthrough.dialect != DIALECT:
                return b""
            return encode_sse({**self._envelope, "choices": [{"index": 0, "finish_reason": None, **passthrough.body}]})
        body: Json = {}
        if delta.reasoning:
            body["reasoning_content"] = delta.reasoning
        if delta.text:
            body["content"] = delta.text
        if call := delta.call:
            body["tool_calls"] = [(call.extra or {}) | write_call_delta(call)]
        return self._write_chunk(body)

    def write_end(self, reply: Reply) -> bytes:
        fields, choice, usage = _build_final_fields(reply)
        fields |= self._envelope
        last = encode_sse({**fields, "choices": [{**choice, "index": 0, "delta": {}, "finish_reason": reply.finish}]})
        usage_chunk = encode_sse({**fields, "choices": [], "usage": usage}) if self._include_usage else b""
        return last + usage_chunk + b"data: [DONE]\n\n"

    def write_failure(self, error: ErrorInfo) -> bytes:
        return encode_sse(write_error(error))

    def _write_chunk(self, delta: Json) -> bytes:
        return b'%b%b,"finish_reason":null}]}\n\n' % (self._prefix, orjson.dumps(delta))


def write_reply(reply: Reply, request: ChatRequest, request_id: str) -> Json:
    fields, choice, usage = _build_final_fields(reply)
    message: Json = {**choice.get("message", {}), "role": "assistant", "content": reply.text}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.tool_calls:
        calls = [(call.extra or {}) | write_tool_call(call) for call in reply.tool_calls]
        message |= {"content": reply.text or None, "tool_calls": calls}
    return {
        **fields,
        **_build_envelope("chat.completion", request, request_id),
        "choices": [{**choice, "index": 0, "message": message, "finish_reason": reply.finish}],
        "usage": usage,
    }
