"""`/v1/completions`, for editors' autocomplete and other clients that send a bare prompt."""

from dataclasses import replace

from pydantic import Field
from starlette.responses import Response

from bus.events.requests import Event
from edge.http.inference import build_event, execute_request
from edge.http.request import RequestContext
from edge.http.routes.gateway.common import Inputs, validate_inputs
from edge.http.routing import Routes, build_json_response, define_object
from edge.http.streaming import EventStream, build_reply_headers
from moebus.core.errors import build_field_error
from moebus.core.response import DeltaSink, Reply
from moebus.dialects.common.validation import RequestModel, validate_body
from moebus.dialects.embeddings import to_chat_request
from moebus.dialects.protocols import Json
from moebus.dialects.text_completions import DIALECT, CompletionWriter, write_reply
from moebus.providers.failover.executor import FailoverCall
from moebus.providers.text_completion import CompletionOperation
from moebus.providers.usage_meter import MAX_OUTPUT_TOKENS
from stages.runtime.context import StageContext

routes = Routes()

MAX_CHOICES = 128
COMPLETION = define_object("Completion", model=str, choices=list[Json], usage=Json)


class CompletionBody(RequestModel):
    """A Completions request. Other fields are passed on."""

    model: str
    prompt: Inputs
    stream: bool | None = None
    stream_options: Json | None = None
    max_tokens: int | None = Field(None, ge=0, lt=2**31)
    n: int | None = Field(None, gt=0, le=MAX_CHOICES)
    best_of: int | None = Field(None, gt=0, le=MAX_CHOICES)
    user: str | None = None


@routes("POST", "/v1/completions", body=CompletionBody, response=COMPLETION, media=("text/event-stream",))
async def complete_text(http_context: RequestContext) -> Response | None:
    """Forward a prompt to a model, an alias or a role, with the pool's limits and failover."""
    document = await http_context.read_json()
    body = validate_body(CompletionBody, document)
    prompts = validate_inputs("prompt", body.prompt)
    choice_count = len(prompts) * max(body.n or 1, body.best_of or 1)  # the budget reservation covers every choice
    max_tokens = (body.max_tokens or MAX_OUTPUT_TOKENS) * choice_count if choice_count > 1 else body.max_tokens
    chat = replace(to_chat_request(prompts), model=body.model, max_tokens=max_tokens, user=body.user, dialect=DIALECT)
    chat.stream = bool(body.stream)
    event = build_event(http_context, chat, upstream_fields=document)
    if event.request.template:
        raise build_field_error("model", "a template or profile answers chats only. Name a model, an alias or a role")
    route, gateway = http_context.services.registry.resolve_route(body.model), http_context.services.pool

    async def generate_reply(event: Event, context: StageContext, sink: DeltaSink | None) -> Reply:
        call = FailoverCall(route, context.recorder.caller, CompletionOperation(gateway.client, document, chat), sink)
        return await context.recorder.run_metered("completion", chat, call)

    if body.stream:
        writer = CompletionWriter(body.model, bool((body.stream_options or {}).get("include_usage")))
        await EventStream(http_context, writer).stream_reply(
            lambda sink: execute_request(http_context, event, sink, generate_reply)
        )
        return None
    reply = await execute_request(http_context, event, None, generate_reply)
    return build_json_response(write_reply(reply, body.model), headers=build_reply_headers(reply))
