"""Rerun one past request through the production stage handlers."""

from dataclasses import dataclass, field, replace

from bus.events.requests import Event, Request, RequestCompleted
from bus.topics import DIRECT_LOG
from moebus.config.template import Template
from moebus.core.calls import Call
from moebus.dialects.gateway import DIALECT as GATEWAY
from replay.call_cache import CallSource, RecordedCallCache, is_cancelled_call
from stages.classify import CLASSIFY, classify_request
from stages.registry import REGISTRY
from stages.runtime.context import StageContext
from stages.runtime.definition import Complete
from stages.runtime.executor import execute_step
from stages.runtime.request_factory import build_replay_request
from stages.runtime.services import Services


@dataclass(frozen=True)
class ReplayOverrides:
    """The changes under test. Endpoints, models, aliases and roles always come from the configuration."""

    from_stage: str = REGISTRY.first.name
    stage_only: bool = False  # stop after `from_stage`
    template: Template | None = None
    model: str | None = None  # for the direct path
    as_recorded: bool = False  # use each request's recorded template and profile, ignoring later edits

    def applies_to(self, request: Request) -> bool:
        return bool((self.template and request.template) or (self.model and request.direct))


@dataclass(slots=True)
class RerunResult:
    event: Event
    calls: list[list[tuple[CallSource, Call]]] = field(default_factory=list)  # per rerun step


def find_first_step(recorded: RequestCompleted, overrides: ReplayOverrides, live: bool) -> int | None:
    """Return the trace index at which the rerun starts, or None if `overrides` cannot affect the request."""
    if recorded.request.chat.dialect == GATEWAY and not (overrides.model or live):
        return None  # the request chose its own candidates, and the log has only the one that answered
    if recorded.type == DIRECT_LOG:  # for a job, its single call runs in the expert stage
        return (
            0
            if overrides.from_stage == "expert" or (overrides.from_stage != "judge" and not overrides.stage_only)
            else None
        )
    names = list(REGISTRY.pipeline)
    stage_names = [overrides.from_stage] if overrides.stage_only else names[names.index(overrides.from_stage) :]
    return next((index for index, step in enumerate(recorded.trace) if step.stage in stage_names), None)


async def rerun_request(
    recorded: RequestCompleted,
    start: int,
    overrides: ReplayOverrides,
    services: Services,
    call_cache: RecordedCallCache,
) -> RerunResult:
    request = _apply_overrides(recorded.request, overrides, services)
    stage = REGISTRY.pipeline.get(recorded.trace[start].stage) or (
        REGISTRY.direct if request.direct else REGISTRY.first
    )
    outcome = RerunResult(
        stage.event_type(id=recorded.id, owner=recorded.owner, request=request, trace=recorded.trace[:start])
    )
    while True:
        if stage is CLASSIFY:  # the log can hold requests that were served before their parameters were validated
            stage = replace(stage, handler=classify_request)
        # An answer that was learned later may be the one that this rerun is compared with.
        context = StageContext(stage, outcome.event, services, call_cache, learned_before=request.received_at)
        result = await execute_step(context)
        outcome.event = REGISTRY.build_next_event(context, result)
        outcome.calls.append(calls := call_cache.take_calls())
        outcome.event.trace[-1].calls += [
            call for _, call in calls if is_cancelled_call(call)
        ]  # cancelled calls are billed too
        if isinstance(result, Complete) or overrides.stage_only or call_cache.has_missed:
            return outcome
        stage = REGISTRY.get_next_stage(stage, request, result)


def _apply_overrides(recorded: Request, overrides: ReplayOverrides, services: Services) -> Request:
    request = build_replay_request(services, recorded, resolve_model=not overrides.as_recorded)
    # Only a profile's mode moves a request to the other path: its headers may have selected the recorded one.
    mode_changed = recorded.profile and request.profile and recorded.profile.moe_mode != request.profile.moe_mode
    if not (mode_changed and overrides.from_stage == REGISTRY.first.name and not overrides.stage_only):
        request.direct = recorded.direct
    if request.template and overrides.template:
        request.template = overrides.template
    if request.direct and overrides.model:
        if request.profile:
            request.profile = request.profile.model_copy(update={"tool_model": overrides.model, "tool_endpoint": None})
        else:
            request.chat, request.template = replace(request.chat, model=overrides.model), None
    return request
