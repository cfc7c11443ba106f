"""The chat dialects of clients. Routes, 404 responses and the OpenAPI document are built from these records."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from moebus.core.chat import ChatRequest
from moebus.core.errors import ErrorInfo
from moebus.core.response import Reply
from moebus.dialects.anthropic_messages import parse_request as messages_request
from moebus.dialects.anthropic_messages import render_response as messages_response
from moebus.dialects.openai_chat import parse_request as chat_request
from moebus.dialects.openai_chat import render_response as chat_response
from moebus.dialects.openai_responses import parse_request as responses_request
from moebus.dialects.openai_responses.render_response import ResponsesWriter
from moebus.dialects.protocols import Json, StreamWriter

type Headers = Mapping[str, str]


@dataclass(frozen=True, slots=True, kw_only=True)
class ClientDialect:
    name: str  # the value of `ChatRequest.dialect`
    path: str
    description: str  # of its OpenAPI operation
    body_model: type[BaseModel]
    read_request: Callable[[Any, Headers], ChatRequest]  # raises MoebusError, naming the field
    write_reply: Callable[[Reply, ChatRequest, str], Json]  # the string is the request id
    create_stream_writer: Callable[[ChatRequest, str, Headers], StreamWriter]
    write_error: Callable[[ErrorInfo], Json] = chat_response.write_error
    stream_media_type: str = "text/event-stream"


OPENAI_CHAT = ClientDialect(
    name="chat",
    path="/v1/chat/completions",
    description="Answer in OpenAI's Chat Completions dialect.",
    body_model=chat_request.ChatBody,
    read_request=lambda body, _: chat_request.read_request(body),
    write_reply=chat_response.write_reply,
    create_stream_writer=lambda request, request_id, _: chat_response.ChatWriter(request, request_id),
)
ANTHROPIC_MESSAGES = ClientDialect(
    name="messages",
    path="/v1/messages",
    description="Answer in Anthropic's Messages dialect.",
    body_model=messages_request.MessagesBody,
    read_request=messages_request.read_request,
    write_reply=lambda reply, request, request_id: messages_response.MessagesWriter(request, request_id).write_reply(
        reply
    ),
    create_stream_writer=lambda request, request_id, _: messages_response.MessagesWriter(request, request_id),
    write_error=messages_response.write_error,
)
OPENAI_RESPONSES = ClientDialect(
    name="responses",
    path="/v1/responses",
    description="Answer in OpenAI's Responses dialect. Nothing is stored, so a request holds its whole conversation.",
    body_model=responses_request.ResponsesBody,
    read_request=lambda body, _: responses_request.read_request(body),
    write_reply=lambda reply, request, request_id: ResponsesWriter(request, request_id).write_reply(reply),
    create_stream_writer=lambda request, request_id, headers: ResponsesWriter(
        request, request_id, headers.get("user-agent", "").startswith("codex")
    ),
)
CLIENT_DIALECTS = {dialect.name: dialect for dialect in (OPENAI_CHAT, ANTHROPIC_MESSAGES, OPENAI_RESPONSES)}


def find_dialect(path: str) -> ClientDialect:
    """The dialect whose error format a client of `path` expects. OpenAI Chat is the default."""
    return next((dialect for dialect in CLIENT_DIALECTS.values() if path.startswith(dialect.path)), OPENAI_CHAT)
