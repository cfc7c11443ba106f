"""Compare a request as it was served (the baseline) with its rerun (the candidate)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import orjson

from bus.events.decisions import ExpertResults
from bus.events.requests import RequestCompleted, Step
from moebus.core.calls import Call, Spend, select_model_calls
from replay.call_cache import CallSource
from replay.scoring.scorer import AnswerScorer

# `recorded` and `live` are measurements. `mixed` is a lower bound, for a step in which some calls were reused.
TimingSource = Literal["recorded", "live", "mixed"]


@dataclass(slots=True)
class RunSummary:
    text: str  # the answer, the error, or the decision of a stage that was rerun alone
    route: list[str]  # the models that answered, step by step
    error: str | None
    cached: bool
    escalated: bool
    calls: int  # model calls that returned a reply
    input_tokens: int
    output_tokens: int
    cost: float | None  # USD; None when a price is unknown
    known_cost: float  # of the calls whose price is known
    background_cost: float  # the part of `known_cost` that is from the recorded background calls
    correct: bool | None
    unscored: bool  # there is a gold answer, and `correct` is None


@dataclass(slots=True)
class RunComparison:
    id: str
    owner: str
    question: str
    expected: str | None
    baseline: RunSummary
    candidate: RunSummary
    preference: float | None = None  # the judge's, for the candidate

    @classmethod
    def from_event(cls, recorded: RequestCompleted, baseline: RunSummary, candidate: RunSummary) -> RunComparison:
        request = recorded.request
        return cls(recorded.id, recorded.owner, request.chat.question, request.expected, baseline, candidate)

    async def score_answers(self, scorer: AnswerScorer) -> None:
        """Score each distinct answer once, so that an unchanged answer has the same result on both sides."""
        if not self.expected:
            return
        results: dict[str, bool | None] = {}
        for run in (self.baseline, self.candidate):
            if run.unscored:
                if run.text not in results:
                    results[run.text] = await scorer.score_reply(run.text, self.expected, self.question)
                run.correct = results[run.text]
                run.unscored = run.correct is None

    @property
    def has_changed(self) -> bool:
        before, after = self.baseline, self.candidate
        return before.error != after.error or (not before.error and before.text != after.text)

    @property
    def verdict(self) -> Literal["worse", "better", "changed", "rerouted", "same"]:
        before, after = self.baseline, self.candidate
        if bool(before.error) != bool(after.error):
            return "worse" if after.error else "better"
        if before.correct != after.correct and None not in (before.correct, after.correct):
            return "better" if after.correct else "worse"
        if after.correct is None and self.preference in (0, 1):  # a gold answer outranks the judge
            return "better" if self.preference else "worse"
        if self.has_changed:
            return "changed"
        return "rerouted" if before.route != after.route else "same"


def summarize_run(
    trace: Sequence[Step], final_event: RequestCompleted | None, expected: str | None, background: Sequence[Call]
) -> RunSummary:
    """If `final_event` is None, `trace` ends before the answer, and its last decision is compared instead.

    Replay runs no background work, so both sides get the recorded `background` calls.
    """
    calls = select_model_calls([*(call for step in trace for call in step.calls), *background])
    spend = Spend.from_calls(calls)
    error = final_event.error if final_event else None
    text = (
        _format_answer(final_event)
        if final_event
        else orjson.dumps(trace[-1].decision, option=orjson.OPT_INDENT_2).decode()
    )
    results = [result for step in trace if isinstance(step.decision, ExpertResults) for result in step.decision.results]
    cached = bool(final_event and final_event.cached)
    return RunSummary(
        text=text,
        route=["cache"] if cached else [model for step in trace for model in _list_models(step)],
        error=error.code if error else None,
        cached=cached,
        escalated=any(result.escalated for result in results),
        calls=sum(call.reply is not None for call in calls),
        input_tokens=spend.input_tokens,
        output_tokens=spend.output_tokens,
        cost=spend.cost,
        known_cost=spend.known_cost,
        background_cost=Spend.from_calls(background).known_cost,
        correct=False if error and expected else None,
        unscored=bool(final_event and expected and not error),  # until RunComparison.score_answers
    )


def _format_answer(final_event: RequestCompleted) -> str:
    """Tool calls are compared by name and arguments, since their ids and whitespace are insignificant."""
    if final_event.error:
        return f"{final_event.error.code}: {final_event.error.message}"
    calls = [f"{call.name}({_canonicalize_json(call.arguments)})" for call in final_event.tool_calls]
    return "\n".join(filter(None, [final_event.answer, *calls]))


def _canonicalize_json(arguments: str) -> str:
    try:
        return orjson.dumps(orjson.loads(arguments), option=orjson.OPT_SORT_KEYS).decode()
    except orjson.JSONDecodeError, orjson.JSONEncodeError:
        return arguments


def _list_models(step: Step) -> list[str]:
    """Sorted, since concurrent calls finish in any order."""
    return sorted({f"{call.purpose} ({call.reply.model})" for call in step.calls if call.reply})


def iterate_timings(
    recorded: Sequence[Step], replayed: Sequence[Step], calls: Sequence[list[tuple[CallSource, Call]]]
) -> Iterator[tuple[str, TimingSource, float]]:
    """Yield (stage or call, timing source, ms). Steps without calls are omitted on both sides, for comparability."""
    for step in recorded:
        if step.calls:
            yield step.stage, "recorded", step.duration_ms
        for call in step.calls:
            if call.kind == "model":
                yield f"{step.stage}/{call.purpose}", "recorded", call.duration_ms
    for step, step_calls in zip(replayed, calls, strict=True):
        new_calls = [call for source, call in step_calls if source in ("live", "resumed")]
        for call in new_calls:
            if call.kind == "model":
                yield f"{step.stage}/{call.purpose}", "live", call.duration_ms
        if new_calls and all(source == "live" for source, _ in step_calls):
            yield step.stage, "live", step.duration_ms
        elif new_calls:
            yield step.stage, "mixed", max(step.duration_ms, *(call.duration_ms for _, call in step_calls))
