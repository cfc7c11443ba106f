"""The chat APIs and the list of models."""

import asyncio
from functools import partial

from starlette.responses import Response

from edge.http.inference import build_event, execute_request, get_access_policy
from edge.http.request import RequestContext
from edge.http.routing import Routes, build_error_response, build_json_response, define_list, define_object
from edge.http.streaming import EventStream, build_reply_headers
from moebus.core.errors import ErrorInfo
from moebus.core.tokens import estimate_request_tokens
from moebus.dialects.anthropic_messages import parse_request as messages_request
from moebus.dialects.anthropic_messages.parse_request import CountBody
from moebus.dialects.openai_chat.render_response import write_error
from moebus.dialects.protocols import Json
from moebus.dialects.registry import ANTHROPIC_MESSAGES, CLIENT_DIALECTS, ClientDialect

routes = Routes()

LARGE_BODY_BYTES = 1024 * 1024  # a larger body is parsed in a thread, to keep the event loop responsive
EPOCH = "1970-01-01T00:00:00Z"
CHAT_REPLIES = {  # by dialect name
    "chat": define_object("ChatCompletion", id=str, model=str, choices=list[Json], usage=Json),
    "messages": define_object("MessagesReply", id=str, content=list[Json], stop_reason=str, usage=Json),
    "responses": define_object("ResponsesReply", id=str, status=str, output=list[Json], usage=Json),
}
TOKEN_COUNT = define_object("TokenCount", input_tokens=int)
MODEL = define_object("Model", id=str, object=str, owned_by=str, display_name=str)


def _add_chat_route(dialect: ClientDialect) -> None:
    async def complete_chat(http_context: RequestContext) -> Response | None:
        parse_request = partial(dialect.read_request, await http_context.read_json(), http_context.headers)
        chat = await asyncio.to_thread(parse_request) if http_context.body_size > LARGE_BODY_BYTES else parse_request()
        event = build_event(http_context, chat)
        if chat.stream:
            writer = dialect.create_stream_writer(chat, http_context.id, http_context.headers)
            await EventStream(http_context, writer, dialect.stream_media_type).stream_reply(
                lambda sink: execute_request(http_context, event, sink)
            )
            return None
        reply = await execute_request(http_context, event, None)
        return build_json_response(
            dialect.write_reply(reply, chat, http_context.id), headers=build_reply_headers(reply)
        )

    # The OpenAPI operation takes its id and summary from the handler.
    complete_chat.__name__ = dialect.path.removeprefix("/v1/").replace("/", "_")
    complete_chat.__doc__ = dialect.description
    response, media = CHAT_REPLIES.get(dialect.name, Json), (dialect.stream_media_type,)
    options = {"errors": dialect.write_error, "body": dialect.body_model, "response": response, "media": media}
    routes("POST", dialect.path, **options)(complete_chat)


for client_dialect in CLIENT_DIALECTS.values():
    _add_chat_route(client_dialect)


@routes("GET", "/v1/responses", response=define_object("Error", error=Json), statuses=(426,))
async def reject_websocket(http_context: RequestContext) -> Response:
    """Refuse a WebSocket with 426, which makes Codex fall back to HTTP at once."""
    return build_json_response(write_error(ErrorInfo("invalid_request", "There is no WebSocket here. Use POST.")), 426)


@routes(
    "POST", "/v1/messages/count_tokens", body=CountBody, errors=ANTHROPIC_MESSAGES.write_error, response=TOKEN_COUNT
)
async def count_tokens(http_context: RequestContext) -> Json:
    """Estimate the tokens of a Messages request, with its system prompt, tools and images. No model is called."""
    body = await http_context.read_json()
    token_count = await asyncio.to_thread(
        lambda: estimate_request_tokens(messages_request.read_request(body, {}, CountBody))
    )
    return {"input_tokens": token_count}


@routes("GET", "/v1/models", response=define_object("Models", data=define_list(MODEL)))
async def list_models(http_context: RequestContext) -> Json:
    """List this key's valid `model` values, in a format that both OpenAI's and Anthropic's SDKs parse."""
    names = get_access_policy(http_context).list_names()
    page_bounds = {"first_id": names[0] if names else None, "last_id": names[-1] if names else None}
    # Codex requires its own catalog under `models`, and accepts an empty one.
    return {
        "object": "list",
        "data": [_describe_model(name) for name in names],
        "has_more": False,
        **page_bounds,
        "models": [],
    }


@routes("GET", "/v1/models/{name:path}", response=MODEL)
async def get_model(http_context: RequestContext) -> Json | Response:
    """Describe one of the listed models."""
    name = http_context.request.path_params["name"]
    if name in get_access_policy(http_context).list_names():
        return _describe_model(name)
    error_info = ErrorInfo(
        "model_not_found", f"Unknown model '{name[:200]}'. GET /v1/models lists the choices.", "model"
    )
    render_error = ANTHROPIC_MESSAGES.write_error if "anthropic-version" in http_context.headers else write_error
    return build_error_response(error_info, render_error)


def _describe_model(name: str) -> Json:
    openai_fields = {"id": name, "object": "model", "created": 0, "owned_by": "moebus"}
    anthropic_fields = {"type": "model", "display_name": name, "created_at": EPOCH, "lifecycle": "active"}
    return openai_fields | anthropic_fields
