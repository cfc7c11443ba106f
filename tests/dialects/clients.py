"""A conversation client for each official SDK. The SDKs validate every reply and event against their types."""

import json
from dataclasses import dataclass

import anthropic
import httpx2
import openai

from tests.support.running import create_sdk_http_client

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
PNG_URL = f"data:image/png;base64,{PNG}"
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
UPSTREAMS = ("chat", "messages", "responses", "ollama")


def build_endpoints(upstream):
    """Return one endpoint per dialect, named after the dialect."""
    openai_endpoints = {name: upstream.endpoint("openai", dialect=name) for name in ("chat", "responses")}
    return openai_endpoints | {
        "lab": openai_endpoints["chat"],
        "messages": upstream.endpoint("anthropic"),
        "ollama": upstream.endpoint("ollama"),
    }


@dataclass
class ParsedReply:
    text: str
    reasoning: str
    calls: list  # of (name, arguments)
    finish: str
    usage: tuple


class Conversation:
    def __init__(self, url, stream):
        self.stream = stream
        self.history = []
        self.call_ids = []
        http = create_sdk_http_client()
        self.sdk = self.create_sdk_client(
            url, api_key="none", max_retries=0, http_client=http, _strict_response_validation=True
        )

    def create_sdk_client(self, url, **options):
        return openai.AsyncOpenAI(base_url=f"{url}/v1", **options)


class ChatConversation(Conversation):
    path = "/v1/chat/completions"

    def add_user_message(self, text, image=False):
        parts = [{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": PNG_URL}}]
        self.history.append({"role": "user", "content": parts if image else text})

    def add_tool_results(self, *results):
        for call_id, result in zip(self.call_ids, results, strict=True):
            self.history.append({"role": "tool", "tool_call_id": call_id, "content": result})

    async def request_reply(self, model, tools=()):
        fields = {"model": model, "messages": [{"role": "system", "content": "Be brief."}, *self.history]}
        if tools:
            fields["tools"] = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in tools]
        if self.stream:
            async with self.sdk.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
                await stream.until_done()
                reply = stream.current_completion_snapshot
        else:
            reply = await self.sdk.chat.completions.create(**fields)
        (choice,) = reply.choices
        message, calls = choice.message, choice.message.tool_calls or []
        self.call_ids = [call.id for call in calls]
        # Like most clients, send back only fields that OpenAI's API defines.
        history_calls = [
            {"id": c.id, "type": "function", "function": c.function.model_dump(include={"name", "arguments"})}
            for c in calls
        ]
        self.history.append({"role": "assistant", "content": message.content, "tool_calls": history_calls or None})
        return ParsedReply(
            message.content or "",
            getattr(message, "reasoning_content", ""),
            [(call.function.name, json.loads(call.function.arguments)) for call in calls],
            choice.finish_reason,
            (reply.usage.prompt_tokens, reply.usage.completion_tokens),
        )


class MessagesConversation(Conversation):
    path = "/v1/messages"
    FINISH_REASONS = {"end_turn": "stop", "tool_use": "tool_calls", "max_tokens": "length", "refusal": "content_filter"}

    def create_sdk_client(self, url, **options):
        return anthropic.AsyncAnthropic(base_url=url, **options)

    def add_user_message(self, text, image=False):
        source = {"type": "base64", "media_type": "image/png", "data": PNG}
        parts = [{"type": "text", "text": text}, {"type": "image", "source": source}]
        self.history.append({"role": "user", "content": parts if image else text})

    def add_tool_results(self, *results):
        pairs = zip(self.call_ids, results, strict=True)
        blocks = [{"type": "tool_result", "tool_use_id": call_id, "content": result} for call_id, result in pairs]
        self.history.append({"role": "user", "content": blocks})

    async def request_reply(self, model, tools=()):
        fields = {"model": model, "system": "Be brief.", "messages": self.history, "max_tokens": 2000}
        fields["thinking"] = {"type": "adaptive"}
        if tools:
            fields["tools"] = [{"name": name, "input_schema": SCHEMA} for name in tools]
        if self.stream:
            async with self.sdk.messages.stream(**fields) as stream:
                reply = await stream.get_final_message()
        else:
            reply = await self.sdk.messages.create(**fields)
        calls = [block for block in reply.content if block.type == "tool_use"]
        self.call_ids = [call.id for call in calls]
        self.history.append({"role": "assistant", "content": reply.content})
        return ParsedReply(
            "".join(block.text for block in reply.content if block.type == "text"),
            "".join(block.thinking for block in reply.content if block.type == "thinking"),
            [(call.name, call.input) for call in calls],
            self.FINISH_REASONS[reply.stop_reason],
            (reply.usage.input_tokens, reply.usage.output_tokens),
        )


class ResponsesConversation(Conversation):
    path = "/v1/responses"
    FINISH_REASONS = {"max_output_tokens": "length", "content_filter": "content_filter"}

    def add_user_message(self, text, image=False):
        parts = [{"type": "input_text", "text": text}, {"type": "input_image", "image_url": PNG_URL, "detail": "auto"}]
        self.history.append({"role": "user", "content": parts if image else text})

    def add_tool_results(self, *results):
        for call_id, result in zip(self.call_ids, results, strict=True):
            self.history.append({"type": "function_call_output", "call_id": call_id, "output": result})

    async def request_reply(self, model, tools=()):
        fields = {"model": model, "instructions": "Be brief.", "input": self.history}
        if tools:
            fields["tools"] = [{"type": "function", "name": name, "parameters": SCHEMA} for name in tools]
        if self.stream:
            async with self.sdk.responses.stream(**fields) as stream:
                events = [event async for event in stream]
            assert [event.sequence_number for event in events] == list(range(len(events)))
            reply = events[-1].response
            if reply.status == "failed":
                raise openai.APIError(
                    reply.error.message, httpx2.Request("POST", self.path), body={"code": reply.error.code}
                )
            assert (
                "".join(
                    stream_event.delta for stream_event in events if stream_event.type == "response.output_text.delta"
                )
                == reply.output_text
            )
        else:
            reply = await self.sdk.responses.create(**fields)
        calls = [item for item in reply.output if item.type == "function_call"]
        self.call_ids = [call.call_id for call in calls]
        self.history += [item.model_dump(exclude_none=True, by_alias=True) for item in reply.output]
        finish = "tool_calls" if calls else "stop"
        return ParsedReply(
            reply.output_text,
            "".join(part.text for item in reply.output if item.type == "reasoning" for part in item.summary),
            [(call.name, json.loads(call.arguments)) for call in calls],
            self.FINISH_REASONS[reply.incomplete_details.reason] if reply.status == "incomplete" else finish,
            (reply.usage.input_tokens, reply.usage.output_tokens),
        )


CLIENTS = {"chat": ChatConversation, "messages": MessagesConversation, "responses": ResponsesConversation}


def build_minimal_body(dialect, model, text="Hi", tools=(), **fields):
    """Build a minimal request body in `dialect`, for tests that inspect raw HTTP."""
    build_tool = {
        "chat": lambda name: {"type": "function", "function": {"name": name, "parameters": SCHEMA}},
        "messages": lambda name: {"name": name, "input_schema": SCHEMA},
        "responses": lambda name: {"type": "function", "name": name, "parameters": SCHEMA},
    }[dialect]
    body = {"model": model, "input" if dialect == "responses" else "messages": [{"role": "user", "content": text}]}
    if tools:
        body["tools"] = list(map(build_tool, tools))
    return body | ({"max_tokens": 100} if dialect == "messages" else {}) | fields


def parse_sse_events(data):
    """Parse the JSON of each SSE frame, and assert that its `event` name equals its `type` field."""
    *frames, tail = data.split(b"\n\n")
    assert tail == b""
    events = []
    for frame in frames:
        fields = dict(line.split(b": ", 1) for line in frame.split(b"\n"))
        if fields.get(b"data", b"[DONE]") != b"[DONE]":
            events.append(json.loads(fields[b"data"]))
            assert fields.get(b"event", b"").decode() == events[-1].get("type", "")
    return events


def build_chunk(delta, finish=None, **fields):
    """Encode one Chat Completions SSE frame, for a raw mock response."""
    choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
    return b"data: %b\n\n" % json.dumps({"choices": choices, **fields}, ensure_ascii=False).encode()


def build_tool_delta(name, arguments, **fields):
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}, **fields}]}


def build_tool_use(call_id, name="read"):
    return {"type": "tool_use", "id": call_id, "name": name, "input": {"path": "a"}}


def build_tool_result(call_id, content="done", **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **fields}


def build_turns(*contents):
    """Build messages that alternate between the user and assistant roles, starting with user."""
    return [
        {"role": "assistant" if index % 2 else "user", "content": content} for index, content in enumerate(contents)
    ]
