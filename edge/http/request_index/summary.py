"""The summary and the index row of one finished request."""

from dataclasses import dataclass, fields
from typing import Any

import orjson

from bus.events.decisions import ExpertResults
from bus.events.requests import RequestCompleted
from bus.events.usage import list_traced_calls
from moebus.core.calls import Spend
from stages.registry import REGISTRY

TIMED_STAGES = REGISTRY.step_names
MAX_DISPLAY_CHARS = 200
MAX_SEARCH_CHARS = 1000  # applies to the question and the answer separately


@dataclass(slots=True)
class Summary:
    id: str
    owner: str
    received_at: float
    duration_ms: float
    path: str  # pipeline, cache or direct
    status: str
    error: str | None
    model: str  # the requested model name
    template: str | None
    models: str  # the models that replied, separated by spaces
    calls: int
    input_tokens: int
    output_tokens: int
    cost: float | None  # USD; None when a price is unknown
    question: str
    known_cost: float  # of the calls whose price is known
    background_cost: float  # the part of `known_cost` that is outside the trace
    unpriced_models: str


SUMMARY_FIELDS = [field.name for field in fields(Summary)]


def compute_spend_fields(traced: Spend, background: Spend) -> dict[str, Any]:
    """The fields of `Summary` that change when a usage record arrives."""
    total = traced + background
    return {
        "calls": total.calls,
        "input_tokens": total.input_tokens,
        "output_tokens": total.output_tokens,
        "cost": total.cost,
        "known_cost": total.known_cost,
        "background_cost": background.known_cost,
        "unpriced_models": " ".join(total.unpriced_models),
    }


def compute_traced_spend(event: RequestCompleted) -> Spend:
    if calls := list_traced_calls(event):
        return Spend.from_calls(calls)
    # An oversized result of an earlier release has its totals but no calls.
    unpriced_models = [event.request.chat.model[:MAX_DISPLAY_CHARS]] if event.cost is None else []
    return Spend(0, event.usage.input_tokens, event.usage.output_tokens, event.cost or 0.0, unpriced_models)


def build_summary(event: RequestCompleted, background: Spend) -> Summary:
    request = event.request
    calls = list_traced_calls(event)
    ended_at = max((step.started_at + step.duration_ms / 1000 for step in event.trace), default=request.received_at)
    return Summary(
        id=event.id,
        owner=event.owner,
        received_at=request.received_at,
        duration_ms=max(0.0, round((ended_at - request.received_at) * 1000, 1)),
        path="cache" if event.cached else "direct" if request.direct else "pipeline",
        status=event.status,
        error=event.error.code if event.error else None,
        model=request.chat.model[:MAX_DISPLAY_CHARS],
        template=request.template_name,
        models=" ".join(dict.fromkeys(call.reply.model for call in calls if call.reply)),
        question=request.chat.question[:MAX_DISPLAY_CHARS],
        **compute_spend_fields(compute_traced_spend(event), background),
    )


def build_request_row(event: RequestCompleted) -> dict[str, Any]:
    """The columns of the `requests` table, except the record's position in the log."""
    summary = build_summary(event, Spend())
    names = (summary.id, summary.owner, summary.model, summary.template, summary.models, summary.error)
    texts = (event.request.chat.question[:MAX_SEARCH_CHARS], (event.answer or "")[:MAX_SEARCH_CHARS])
    durations_ms: dict[str, float] = {}
    for step in event.trace:
        durations_ms[step.stage] = durations_ms.get(step.stage, 0.0) + step.duration_ms
    results = [result for decision in event.get_decisions(ExpertResults) for result in decision.results]
    return {
        **{name: getattr(summary, name) for name in SUMMARY_FIELDS},
        "end_user": event.request.caller.end_user,
        "searched": "\n".join(filter(None, (*names, *texts))).casefold(),
        # These two let `update_request_spend` run without reading the log again.
        "traced_spend": orjson.dumps(compute_traced_spend(event)),
        "traced_keys": " ".join(call.compute_key() for call in list_traced_calls(event)),
        **{f"{stage}_ms": durations_ms.get(stage) for stage in TIMED_STAGES},
        "kept": sum(result.confidence is not None and not result.escalated for result in results),
        "escalated": sum(result.escalated for result in results),
        "saved": sum(result.saved or 0.0 for result in results),
    }
