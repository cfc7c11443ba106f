"""`/v1/chat`: a call to the worker pool, to one provider, or to the tier that the router picks."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from starlette.responses import Response

from bus.events.requests import Event
from edge.http.inference import build_event, execute_request, get_access_policy
from edge.http.request import RequestContext
from edge.http.routes.gateway.common import ATTEMPTED, map_validation_errors, recode_error
from edge.http.routing import Routes, build_json_response, define_object
from edge.http.streaming import EventStream, build_reply_headers
from moebus.core.errors import ErrorInfo, MoebusError
from moebus.core.response import DeltaSink, Reply
from moebus.core.tokens import estimate_message_tokens
from moebus.dialects.gateway import GatewayBody, GatewayWriter, read_request, write_content, write_error
from moebus.dialects.protocols import Json
from moebus.providers.call_log import CallLogEntry
from moebus.providers.size_router import HUGE_OVER_TOKENS, UNAVAILABLE, choose_tier, select_workers
from moebus.providers.targets import Route
from moebus.providers.worker_selection import WorkerSelector, prefer_reasoning_models
from stages.direct.handler import answer_directly
from stages.runtime.context import StageContext
from stages.runtime.model_resolution import list_model_names

routes = Routes()

INPUT_TOO_LARGE = f"input exceeds {HUGE_OVER_TOKENS} tokens"
INPUT_TOO_LARGE_HINT = "Split the input, name a `provider`, or send it to a template on /v1/chat/completions."
CONTENT = define_object("Content", text=str, tool_calls=list[Json], stop_reason=str, parsed=Any)
REPLY = define_object("ChatReply", ATTEMPTED, CONTENT, input_tokens=int, output_tokens=int, router_decision=Json | None)


@routes("POST", "/v1/chat", body=GatewayBody, errors=write_error, response=REPLY, media=("text/event-stream",))
@map_validation_errors
async def complete_chat(http_context: RequestContext) -> Response | None:
    """Complete a chat in the gateway API's dialect, which can select a provider or route by input size."""
    call = _GatewayCall(http_context, await http_context.parse_body(GatewayBody))
    event = build_event(http_context, call.chat, resolve_model=False)
    produce_reply = partial(execute_request, http_context, event, responder=call.generate_reply)
    try:
        if call.chat.stream:
            await EventStream(http_context, call.writer).stream_reply(produce_reply)
            return None
        reply = await produce_reply(None)
    except MoebusError as error:
        if not call.is_too_large:
            raise
        detail = {"error": INPUT_TOO_LARGE, "hint": INPUT_TOO_LARGE_HINT, "router_decision": call.decision}
        return build_json_response({"detail": detail}, error.info.status)
    return build_json_response(call.writer.final_fields, headers=build_reply_headers(reply))


class _GatewayCall:
    """One request's route selection, and the routing fields of its reply."""

    def __init__(self, http_context: RequestContext, body: GatewayBody) -> None:
        self._http_context = http_context
        self._body = body
        self._registry = http_context.services.registry
        self._get_last_attempt: Callable[[], CallLogEntry | None] = lambda: None  # until the route is chosen
        self.chat = read_request(body)
        self.writer = GatewayWriter({}, self._get_provider)
        self.decision: Json | None = None
        self.is_too_large = False
        policy, owner = get_access_policy(http_context), http_context.principal.owner
        list_all_names = partial(list_model_names, http_context.services, owner)
        self._selector = WorkerSelector(self._registry, owner, policy.allows_model, policy.list_names, list_all_names)
        self._route = self._selector.select_route(body.provider, body.model)
        self.chat.model = self._route.name

    async def generate_reply(self, event: Event, context: StageContext, sink: DeltaSink | None) -> Reply:
        route = self._route
        if self._body.auto_route and not self._body.provider:
            route = await self._select_route_by_size(context, self._body.auto_route)
        if self.chat.effort not in (None, "none") and len(route.targets) > 1:
            route = await prefer_reasoning_models(
                self._http_context.services.pool, route, self._http_context.get_caller()
            )
        self._get_last_attempt = partial(context.recorder.get_last_attempt, route.name)
        try:
            reply = await answer_directly(event, context, sink, route)
        except MoebusError as error:
            raise self._map_error(error.info) from None
        finally:
            if row := self._get_last_attempt():  # so that the log names a model, and a replay can call it
                self.chat.model = f"{row.model}@{row.provider}"
        self.writer.final_fields = self._build_reply_fields(reply)
        return reply

    async def _select_route_by_size(self, context: StageContext, role: str) -> Route:
        token_count = sum(
            estimate_message_tokens(message) for message in self.chat.messages if message.role != "system"
        )
        choice = await choose_tier(context.recorder, self._registry, token_count, self.chat.question, role)
        model, _, provider = choice.router.rpartition("@")
        self.decision = {
            "role": role,
            "tier": choice.tier,
            "estimated_tokens": token_count,
            "router_provider": provider,
            "router_model": model or provider,
            "router_latency_ms": choice.latency_ms,
            "chosen_worker_provider": None,
            "chosen_worker_model": None,
            "fallback_used": not model,
        }
        if choice.router == UNAVAILABLE:
            row = CallLogEntry(time.time(), UNAVAILABLE, UNAVAILABLE, f"router_{role}", "fallback", None, "")
            context.services.pool.failover.log.add(context.recorder.caller, row)
        if not (route := select_workers(self._registry, choice.tier)):
            self.is_too_large = True
            raise MoebusError("unavailable", INPUT_TOO_LARGE)
        return replace(self._route, tier=choice.tier) if self._body.model else self._selector.filter_route(route)

    def _get_provider(self) -> str | None:
        return row.provider if (row := self._get_last_attempt()) else None

    def _map_error(self, error_info: ErrorInfo) -> MoebusError:
        """502 if the requested provider failed or an upstream rejected the request; 503 if no model was available."""
        details = error_info.details
        if error_info.code == "forbidden" or not ("attempts" in details or "upstream_status" in details):
            return error_info.to_exception()
        was_called = any(attempt["reason"].startswith("failed:") for attempt in details.get("attempts", ()))
        pinned_failed = self._body.provider and was_called and details.get("kinds") != ["malformed"]
        return recode_error(
            error_info, "upstream_failed" if pinned_failed or "upstream_status" in details else "unavailable"
        )

    def _build_reply_fields(self, reply: Reply) -> Json:
        fields, row = write_content(reply, self.chat), self._get_last_attempt()
        if self.decision:
            self.decision |= {"chosen_worker_provider": fields["provider"], "chosen_worker_model": fields["model"]}
        if self.chat.stream:
            del fields["text"], fields["parsed"]
        return fields | {
            "latency_ms": round(self._http_context.elapsed_s * 1000),
            "tool_call_dialect": row.tool_dialect if row else "none",
            "reasoning_applied": bool(row and row.reasoning_applied),
            "router_decision": self.decision,
        }
