"""Embedding routes: the gateway API's `/v1/embed`, and OpenAI's `/v1/embeddings`."""

import asyncio
import base64
import struct
from dataclasses import replace
from typing import Any, Literal

import orjson
from pydantic import Field, StrictInt
from starlette.responses import Response

from bus.events.requests import Event
from edge.http.inference import build_event, execute_request, get_access_policy
from edge.http.request import RequestContext
from edge.http.routes.gateway.common import ATTEMPTED, Inputs, map_validation_errors, recode_error, validate_inputs
from edge.http.routing import Routes, build_json_response, define_list, define_object
from edge.http.streaming import build_reply_headers
from moebus.core.errors import ErrorInfo, MoebusError, build_field_error
from moebus.core.response import DeltaSink, Reply
from moebus.dialects.embeddings import EmbeddingTask, to_chat_request
from moebus.dialects.gateway import GatewayModel, Name, write_attempts, write_error
from moebus.dialects.protocols import Json
from moebus.providers.adapters.base import EmbeddingRequest, Vectors
from moebus.providers.embedding import BATCH_SIZE, BUILT_IN, MAX_INPUT_CHARS, build_embed_route
from moebus.providers.targets import Route, Target
from moebus.providers.worker_selection import get_provider
from stages.runtime.context import StageContext

routes = Routes()

EMBED_REPLY = define_object("EmbedReply", ATTEMPTED, embedding=list[float], dim=int)
EMBEDDING = define_object("Embedding", index=int, embedding=list[float] | str)
EMBEDDINGS = define_object("Embeddings", data=define_list(EMBEDDING), model=str, usage=Json)


class EmbedBody(GatewayModel):
    """One text to embed."""

    text: str = Field(min_length=1)
    task_type: EmbeddingTask = "retrieval_document"
    provider: Name | None = None
    model: Name | None = None
    allow_other_model: bool = False


class EmbeddingsBody(GatewayModel):
    """An OpenAI embeddings request."""

    model: Name
    input: Inputs
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: StrictInt | None = Field(None, gt=0, lt=2**31)
    task_type: EmbeddingTask | None = None
    user: str | None = None


@routes("POST", "/v1/embed", body=EmbedBody, errors=write_error, response=EMBED_REPLY)
@map_validation_errors
async def embed_text(http_context: RequestContext) -> Response:
    """Embed one text with the first available embedder. It never waits for a rate limit."""
    body = await http_context.parse_body(EmbedBody)
    if len(body.text) > MAX_INPUT_CHARS:
        message = f"The text has {len(body.text)} characters, and the limit is {MAX_INPUT_CHARS}. Embed it in parts."
        raise MoebusError("too_large", message)
    batch, targets = EmbeddingRequest([body.text], body.task_type), _select_targets(http_context, body)
    route = build_embed_route(targets[0].model, targets, override=body.provider)
    try:
        reply, vectors = await _embed_batch(http_context, route, batch)
    except MoebusError as error:
        raise _map_error(error.info, body, len(http_context.services.embedders.failover_order) > len(targets)) from None
    (vector,), (model, _, provider) = vectors, reply.model.rpartition("@")
    fields = {"provider": provider, "model": model, "embedding": vector, "dim": len(vector)}
    fields |= {"latency_ms": round(http_context.elapsed_s * 1000), "attempted": write_attempts(reply)}
    return build_json_response(fields, headers=build_reply_headers(reply))


@routes("POST", "/v1/embeddings", body=EmbeddingsBody, response=EMBEDDINGS)
async def create_embeddings(http_context: RequestContext) -> Response:
    """Embed texts in OpenAI's dialect. It fails over only between endpoints of the model that is named."""
    body = await http_context.parse_body(EmbeddingsBody)
    batch = EmbeddingRequest(validate_inputs("input", body.input), body.task_type, body.dimensions)
    if "" in batch.inputs:
        raise build_field_error(f"input[{batch.inputs.index('')}]", "an empty text has no embedding")
    route = build_embed_route(body.model, http_context.services.embedders.resolve_name(body.model), waits=True)
    reply, vectors = await _embed_batch(http_context, route, batch, body.user)
    data = []
    for index, vector in enumerate(vectors):
        data.append({"object": "embedding", "index": index, "embedding": _encode_vector(vector, body.encoding_format)})
        if index % BATCH_SIZE == BATCH_SIZE - 1:
            await asyncio.sleep(0)  # millions of numbers would otherwise block the event loop
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), reply.usage.input_tokens)
    fields = {"object": "list", "data": data, "model": body.model, "usage": usage}
    return build_json_response(fields, headers=build_reply_headers(reply))


def _select_targets(http_context: RequestContext, body: EmbedBody) -> tuple[Target, ...]:
    embedders = http_context.services.embedders
    if body.provider and body.provider.lower() == BUILT_IN:
        return embedders.resolve_name(BUILT_IN)
    if body.provider:
        provider = get_provider(http_context.services.registry, body.provider, http_context.principal.owner)
        if body.model:
            return embedders.resolve_name(f"{body.model}@{provider.name}")
        if first_target := next((target for target in embedders.failover_order if target.provider is provider), None):
            return (first_target,)
        raise MoebusError("invalid_request", f"The provider '{provider.name}' has no embedder. Name a `model`.")
    if not (body.model or embedders.failover_order):
        message = f"No embedder is set up. List one under `embedders`, or name the provider '{BUILT_IN}'."
        raise MoebusError("unavailable", message)
    compatible = (
        embedders.resolve_name(body.model) if body.model else embedders.find_compatible(embedders.failover_order[0])
    )
    return compatible + tuple(
        target for target in embedders.failover_order if body.allow_other_model and target not in compatible
    )


async def _embed_batch(
    http_context: RequestContext, route: Route, batch: EmbeddingRequest, user: str | None = None
) -> tuple[Reply, Vectors]:
    targets = tuple(filter(get_access_policy(http_context).allows_embedder, route.targets))
    if not targets:
        raise MoebusError("forbidden", f"This key may not use '{route.targets[0].name}'.", param="model")
    vectors: Vectors = []

    async def generate_reply(event: Event, context: StageContext, sink: DeltaSink | None) -> Reply:
        nonlocal vectors
        reply, vectors = await http_context.services.embedders.embed(
            context.recorder, replace(route, targets=targets), batch
        )
        return reply

    chat = replace(to_chat_request(batch.inputs), model=route.name, user=user)
    reply = await execute_request(
        http_context, build_event(http_context, chat, resolve_model=False), None, generate_reply
    )
    return reply, vectors


def _map_error(error_info: ErrorInfo, body: EmbedBody, has_other_models: bool) -> MoebusError:
    if error_info.code == "context_overflow":
        return recode_error(error_info, "too_large")
    if error_info.code == "forbidden" or not (
        "attempts" in error_info.details or "upstream_status" in error_info.details
    ):
        return error_info.to_exception()
    if body.provider:
        return recode_error(error_info, "rate_limited" if error_info.code == "rate_limited" else "upstream_failed")
    if has_other_models and not body.allow_other_model:
        hint = "Other models were not tried, as their vectors are incompatible. Set `allow_other_model` to try them."
        error_info = replace(error_info, message=f"{error_info.message}. {hint}")
    return recode_error(error_info, "unavailable")


def _encode_vector(vector: list[float], encoding: str | None) -> Any:
    if encoding == "base64":
        return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
    return orjson.Fragment(orjson.dumps(vector))
