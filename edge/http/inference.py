"""Execute a chat request of any dialect: through the pipeline, or on the direct path."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from bus.erasures import DataSubject
from bus.events.requests import Event, RequestReceived
from edge.http.request import RequestContext
from edge.http.routing import SHUTTING_DOWN
from moebus.core.chat import ChatRequest
from moebus.core.errors import ErrorInfo, MoebusError
from moebus.core.response import Delta, DeltaSink, Reply
from stages.registry import REGISTRY
from stages.runtime.cancellation import CANCELLED_ERROR
from stages.runtime.context import StageContext
from stages.runtime.definition import Complete, StageDefinition
from stages.runtime.executor import run_inline
from stages.runtime.permissions import ModelAccessPolicy
from stages.runtime.request_factory import RequestOptions, build_request

Responder = Callable[[Event, StageContext, DeltaSink | None], Awaitable[Reply]]

CODING_AGENT_USER_AGENTS = ("claude-cli/", "opencode/", "codex_", "codex-")  # prefixes


def get_access_policy(http_context: RequestContext) -> ModelAccessPolicy:
    return ModelAccessPolicy(http_context.services, http_context.principal.owner, http_context.principal.key)


def read_request_options(http_context: RequestContext, **overrides: Any) -> RequestOptions:
    """Call this after reading the body. `overrides` are fields of RequestOptions."""
    options: dict[str, Any] = {
        "id": http_context.id,
        "owner": http_context.principal.owner,
        "key": http_context.principal.key,
        "end_user": http_context.get_caller().end_user,
        "cache_control": http_context.headers.get("cache-control", ""),
        "body_size": http_context.body_size,
    }
    return RequestOptions(**options | overrides)


def build_event(http_context: RequestContext, chat: ChatRequest, **overrides: Any) -> RequestReceived:
    """Build an interactive request. `overrides` are fields of RequestOptions."""
    options = read_request_options(http_context, force_direct=_is_auxiliary_request(http_context.headers), **overrides)
    return build_request(http_context.services, chat, options, "interactive")


def _is_auxiliary_request(headers: Mapping[str, str]) -> bool:
    """A coding agent's main requests carry tools. Its title, summary and safety requests skip the pipeline."""
    if request_class := headers.get("x-claude-code-request-class"):
        return request_class in ("compaction", "auxiliary")
    return headers.get("user-agent", "").startswith(CODING_AGENT_USER_AGENTS)


@dataclass(slots=True)
class _ReasoningFilter:
    sink: DeltaSink

    async def send(self, delta: Delta) -> None:
        if delta.reasoning:
            delta = replace(delta, reasoning="")
        if delta.has_content or delta.aside:
            await self.sink.send(delta)

    def restart(self) -> bool:
        return self.sink.restart()


async def execute_request(
    http_context: RequestContext, event: RequestReceived, sink: DeltaSink | None, responder: Responder | None = None
) -> Reply:
    """A client disconnect cancels this and its model calls. `responder` replaces the direct handler."""
    edge = http_context.edge
    if edge.open_request_count >= (limit := http_context.services.config.max_open_requests):
        raise MoebusError("rate_limited", f"Too many concurrent requests: max_open_requests={limit}.", retry_after_s=1)
    hide_reasoning = event.request.profile is not None and not event.request.profile.stream_think
    sink = _ReasoningFilter(sink) if hide_reasoning and sink else sink
    edge.open_request_count += 1
    disconnect_task = http_context.cancel_on_disconnect()
    try:
        explain_cancellation = partial(_explain_cancellation, http_context, event)
        async with edge.log.erasures.guard_request(event):
            if event.request.direct:
                stage = _build_stage(responder) if responder else REGISTRY.direct
                reply = await run_inline(
                    stage, event, http_context.services, sink, edge.publish_buffer.add, explain_cancellation
                )
            else:
                reply = await edge.pipeline_client.send_request(event, sink, explain_cancellation)
        return replace(reply, reasoning="") if hide_reasoning else reply
    finally:
        disconnect_task.cancel()
        edge.open_request_count -= 1


def _explain_cancellation(http_context: RequestContext, event: RequestReceived) -> ErrorInfo:
    """A handler is cancelled by a client disconnect, an erasure or a shutdown."""
    is_erased = http_context.edge.log.erasures.is_erased(DataSubject.from_event(event))
    return CANCELLED_ERROR if http_context.client_disconnected or is_erased else SHUTTING_DOWN


def _build_stage(responder: Responder) -> StageDefinition:
    async def handle_request(event: Event, context: StageContext) -> Complete:
        return Complete.from_reply(await responder(event, context, context.sink))

    return replace(REGISTRY.direct, handler=handle_request)
