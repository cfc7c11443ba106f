"""Copies of events and their parts without any text of the request. Models, usage, cost and timings remain."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from bus.events.decisions import Classification, Decision, Draft, ExpertResults, Plan, ReplanRequest, Task, TaskResult
from moebus.core.calls import Call
from moebus.core.chat import ChatRequest
from moebus.core.errors import ErrorInfo
from moebus.core.no_store import redact_error_text
from moebus.core.response import Attempt, Reply

if TYPE_CHECKING:
    from bus.events.requests import Event, Outcome, RequestCompleted, Step

MAX_NAME_CHARS = 1000  # of client-supplied names, so that a redacted event is always small

ErrorFilter = Callable[[str], str]


def redact_event[E: Event](event: E, filter_error: ErrorFilter = redact_error_text) -> E:
    """For an event in flight. Use `redact_completed` for one that has a result."""
    chat, caller = event.request.chat, event.request.caller
    request = replace(
        event.request,
        caller=replace(caller, end_user=caller.end_user and caller.end_user[:MAX_NAME_CHARS]),
        chat=ChatRequest([], chat.model[:MAX_NAME_CHARS], chat.stream, dialect=chat.dialect),
        template=None,
        profile=None,
        expected=None,
    )
    return event.model_copy(update={"request": request, "trace": [redact_step(s, filter_error) for s in event.trace]})


def redact_completed(completed: RequestCompleted, filter_error: ErrorFilter = redact_error_text) -> RequestCompleted:
    return redact_event(completed, filter_error).model_copy(update=_redact_result_fields(completed.error, filter_error))


def redact_outcome(outcome: Outcome) -> Outcome:
    return replace(outcome, **_redact_result_fields(outcome.error, redact_error_text))


def redact_step(step: Step, filter_error: ErrorFilter = redact_error_text) -> Step:
    calls = [redact_call(call, filter_error) for call in step.calls]
    return replace(step, decision=_redact_decision(step.decision), calls=calls)


def redact_call(call: Call, filter_error: ErrorFilter = redact_error_text) -> Call:
    if reply := call.reply:
        attempts = [Attempt(attempt.model, filter_error(attempt.reason)) for attempt in reply.attempts]
        reply = Reply(finish=reply.finish, usage=reply.usage, model=reply.model, cost=reply.cost, attempts=attempts)
    error = redact_error(call.error, filter_error)
    return replace(call, name=call.name[:MAX_NAME_CHARS], reply=reply, value=None, error=error)


def redact_error(error: ErrorInfo | None, filter_error: ErrorFilter = redact_error_text) -> ErrorInfo | None:
    return error and ErrorInfo(error.code, filter_error(error.message), retry_after_s=error.retry_after_s)


def _redact_result_fields(error: ErrorInfo | None, filter_error: ErrorFilter) -> dict[str, Any]:
    return {"answer": None, "tool_calls": [], "error": redact_error(error, filter_error), "redacted": True}


def _redact_decision(decision: Decision | None) -> Decision | None:
    """Decisions are rebuilt from an allowlist, so that a new field or decision type is omitted by default."""
    match decision:
        case Classification():
            return Classification(decision.tier, decision.complexity, decision.tokens, decision.chore, decision.timely)
        case Plan():
            tasks = [_redact_task(task, index) for index, task in enumerate(decision.tasks)]
            return Plan(tasks, decision.chosen_by, probability=decision.probability)
        case ExpertResults():
            results = [_redact_task_result(result, index) for index, result in enumerate(decision.results)]
            return ExpertResults(results, decision.final)
        case ReplanRequest():
            return ReplanRequest("")
    return None


def _redact_task(task: Task, index: int) -> Task:
    """The planner writes task ids, so `index` replaces the id."""
    return Task(str(index + 1), task.category, "")


def _redact_task_result(result: TaskResult, index: int) -> TaskResult:
    return TaskResult(
        _redact_task(result.task, index),
        model=result.model,
        finish=result.finish,
        confidence=result.confidence,
        escalated=result.escalated,
        error=redact_error(result.error),
        doubt=result.doubt,
        drafts=[Draft(draft.model, "", draft.confidence) for draft in result.drafts],
        saved=result.saved,
        parts_read=result.parts_read,
        messages_left_out=result.messages_left_out,
    )
