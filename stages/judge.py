"""The judge stage: write the answer from the experts' results, or request another round."""

from dataclasses import replace

from bus.events.decisions import Classification, ExpertResults, ReplanRequest, TaskResult
from bus.events.requests import Event, ExpertResult, Outcome
from moebus.core.chat import ChatRequest, OpaquePart
from moebus.core.errors import MoebusError
from moebus.core.response import FinishReason
from moebus.core.tokens import estimate_tokens
from moebus.dialects.common.stop_sequences import StopSequenceFilter
from moebus.dialects.parameters import is_sampling_error
from moebus.providers.recorder import CallRecorder
from stages.common import prompts
from stages.common.control_lines import NEEDS_MORE
from stages.common.conversation import list_results
from stages.common.model_selection import select_group
from stages.common.prompt_builder import PromptBuilder
from stages.common.stream_filter import StreamFilter
from stages.common.tool_loop import ModelAnswer, ToolLoop, allows_control_line, build_final_settings
from stages.common.web_search import format_sources
from stages.runtime.context import StageContext
from stages.runtime.definition import Complete, Repeat, StageDefinition, StageResult

MAX_REPLAN_CHARS = 1000


async def judge_results(event: Event, context: StageContext) -> StageResult:
    rounds, results = event.get_decisions(ExpertResults), list_results(event)
    is_auxiliary = event.get_decisions(Classification)[-1].chore
    if rounds[-1].final and (is_auxiliary or not event.template.judge_prompt):
        return _complete_request(event, context, results[0].text, results[0].finish, results[0].model, partial=False)
    partial = any(result.error or result.finish != "stop" for result in results)
    try:
        verdict = await _call_judge(event, context, results)
    except MoebusError as error:
        if is_sampling_error(error.info):
            return Complete.from_error(error.info)
        # A job is retried. A waiting client gets the concatenated results instead of an error.
        if event.request.is_job or error.info.code == "interrupted" or not _can_concatenate(event, results):
            raise
        context.send_progress(f"The judge failed, so the experts' results follow as they are. {error}")
        verdict, partial = None, True
    if isinstance(verdict, ReplanRequest):
        context.send_progress(f"Another round, for: {verdict.missing}")
        return Repeat(verdict)
    effective = _get_effective_results(rounds)
    if verdict:
        # The judge may omit a failure, so it is always appended, unless `judge_prompt` fixes the format.
        missing = "".join(dict.fromkeys(f"\n\n{_format_failure(result)}" for result in effective if result.error))
        text = _append_footer(event, verdict.text, verdict.finish, "" if event.template.judge_prompt else missing)
        return _complete_request(
            event, context, text, verdict.finish, verdict.model, partial or verdict.control_value is not None
        )
    first_model = next((result.model for result in effective if result.model and not result.error), None)
    return _complete_request(event, context, *_concatenate_results(event.request.chat, effective), first_model, partial)


async def _call_judge(
    event: Event, context: StageContext, results: list[TaskResult]
) -> ModelAnswer | ReplanRequest | None:
    """Return None if the results exceed the judge's capacity and can be concatenated instead."""
    template, chat, config = event.template, event.request.chat, context.services.config
    group = await select_group(context, template, "generator", template.judge_model)
    settings = replace(build_final_settings(chat), effort=chat.effort or "none")
    max_tokens = group.get_capacity(settings)
    prompt = _build_prompt(
        event, results, config.history_max_turns, max_tokens - estimate_tokens(prompts.NEEDS_MORE) - 1
    )
    if prompt.required_tokens > max_tokens and _can_concatenate(event, results):
        return None
    offers_replan = allows_control_line(settings, prompt) and await _can_replan(
        event, context.recorder, config.tuning.replan_time_factor
    )
    prompt = prompt.with_instructions(prompts.NEEDS_MORE) if offers_replan else prompt
    parser = None if settings.response_format else NEEDS_MORE
    stream_filter = StreamFilter(
        context.sink, parser, lambda missing: missing is None or not offers_replan, settings.stop
    )
    context.send_progress("Writing the answer")
    answer = await ToolLoop(
        context,
        "judge",
        [group],
        prompt,
        settings,
        stream_filter,
        request=chat.question,
        expects_control_line=offers_replan,
    ).generate_answer()
    if offers_replan and answer.control_value is not None:
        return ReplanRequest(
            f"{answer.control_value}\n{answer.text}".strip()[:MAX_REPLAN_CHARS] or "A fuller answer to the request"
        )
    if answer.is_empty and answer.finish == "stop" and not (settings.stop and answer.control_value is None):
        raise MoebusError("upstream_failed", f"{answer.model} wrote no answer.")
    return answer


def _build_prompt(
    event: Event, results: list[TaskResult], default_max_turns: int | None, max_tokens: int
) -> PromptBuilder:
    """Over `max_tokens`, superseded drafts are dropped, then the request is truncated. Results are always kept."""
    prompt = PromptBuilder.from_event(event, default_max_turns).remove_attachments(OpaquePart)
    if any(result.drafts for result in results):
        prompt = prompt.with_instructions(prompts.JUDGE_DRAFTS)
    if any(result.error for result in results):
        prompt = prompt.with_instructions(prompts.JUDGE_FAILURES)
    notes = [note for result in results for note in (prompts.format_result(result), *prompts.format_drafts(result))]
    prompt = replace(prompt, role_prompt=event.template.judge_prompt or prompts.JUDGE, notes=notes)
    if prompt.required_tokens > max_tokens:
        superseded = {draft for result in results if not result.error for draft in prompts.format_drafts(result)}
        prompt = replace(prompt, notes=[note for note in prompt.notes if note not in superseded])
    return prompt.truncate_parts() if prompt.required_tokens > max_tokens else prompt


async def _can_replan(event: Event, recorder: CallRecorder, time_factor: float) -> bool:
    *earlier, latest = event.get_decisions(ExpertResults)
    max_rounds = event.template.max_agentic_rounds
    earlier_texts = {result.text for round_results in earlier for result in round_results.results}
    has_new_result = any(not result.error and result.text not in earlier_texts for result in latest.results)
    if not has_new_result or (max_rounds != "unlimited" and len(earlier) >= max_rounds):
        return False

    async def has_time() -> bool:
        round_s = sum(step.active_duration_s for step in event.trace[-2:])
        return recorder.remaining_s > time_factor * round_s

    # The result is recorded, so that a replay, whose timing differs, sends the judge the same prompt.
    return bool(await recorder.fetch("memory", "clock", len(earlier), has_time))


def _get_effective_results(rounds: list[ExpertResults]) -> list[TaskResult]:
    """Return the results of all rounds, without the failures of experts that succeeded in a later round."""
    effective: list[TaskResult] = []
    for round_results in rounds:
        recovered = {result.task.category for result in round_results.results if not result.error}
        effective = [result for result in effective if not (result.error and result.task.category in recovered)]
        effective += round_results.results
    return effective


def _can_concatenate(event: Event, results: list[TaskResult]) -> bool:
    is_free_form = not (event.request.chat.response_format or event.template.judge_prompt)
    return is_free_form and any(result.text for result in results)


def _concatenate_results(chat: ChatRequest, results: list[TaskResult]) -> tuple[str, FinishReason]:
    """Join the results, with a notice for each failed task."""
    text = "\n\n".join(dict.fromkeys(_format_failure(result) if result.error else result.text for result in results))
    if chat.max_tokens and (tokens := estimate_tokens(text)) > chat.max_tokens:
        return text[: len(text) * chat.max_tokens // tokens], "length"
    return text, "length" if any(result.finish == "length" for result in results) else "stop"


def _format_failure(result: TaskResult) -> str:
    action = "checked" if result.drafts else "done"
    return (
        f"This part could not be {action}: {result.task.task}" if result.task.task else f"This could not be {action}."
    )


def _append_footer(event: Event, text: str, finish: FinishReason, footer: str) -> str:
    """Append `footer` only if the client's `response_format` and `max_tokens` allow it."""
    chat = event.request.chat
    if not footer or finish != "stop" or chat.response_format:
        return text
    return text if chat.max_tokens and estimate_tokens(text + footer) > chat.max_tokens else text + footer


def _complete_request(
    event: Event, context: StageContext, text: str, finish: FinishReason, model: str | None, partial: bool
) -> Complete:
    text, stop_filter = (
        _append_footer(event, text, finish, format_sources(event, text)),
        StopSequenceFilter(event.request.chat.stop),
    )
    text = stop_filter.feed(text) + stop_filter.flush()
    return Complete(
        Outcome(text, finish="stop" if stop_filter.matched else finish, partial=partial, model=model or None)
    )


JUDGE = StageDefinition(name="judge", event_type=ExpertResult, handler=judge_results)
