"""Execute one task: call the primary, and escalate to the fallback if its answer is unreliable."""

from dataclasses import dataclass, replace

from bus.events.decisions import Classification, Confidence, Draft, EscalationReason, Task, TaskResult
from bus.events.requests import Event
from moebus.config.template import VISION
from moebus.core.calls import sum_costs
from moebus.core.chat import ChatRequest
from moebus.core.errors import MoebusError
from moebus.core.tasks import gather_or_cancel
from moebus.core.text import truncate_middle
from moebus.dialects.parameters import is_sampling_error
from stages.common import prompts
from stages.common.control_lines import CONFIDENCE, parse_final_answer, strip_empty_final_answer
from stages.common.map_reduce import MAX_REQUEST_CHARS
from stages.common.model_selection import ExpertModels, ModelGroup
from stages.common.prompt_builder import PromptBuilder
from stages.common.stream_filter import StreamFilter
from stages.common.tool_loop import (
    ModelAnswer,
    ToolLoop,
    allows_control_line,
    build_final_settings,
    build_intermediate_settings,
)
from stages.common.toolset import Toolset
from stages.runtime.context import StageContext
from stages.runtime.reasoning_effort import select_effort

CONFIDENCE_LEVELS: dict[str, Confidence] = {"high": "high", "medium": "medium", "moderate": "medium", "low": "low"}


@dataclass(slots=True)
class EscalatingTask:
    event: Event
    context: StageContext
    task: Task
    models: ExpertModels
    prompt: PromptBuilder
    toolset: Toolset
    is_only_task: bool  # so its result may be the final answer
    has_judge: bool  # a judge always writes the final answer
    needs_merge: bool = False  # set on escalation: a judge must merge the fallback's answer with a draft

    async def execute_task(self) -> TaskResult:
        """Raises MoebusError if no model produced output."""
        models, settings = self.models, self._build_settings(self.is_only_task)
        primaries = [group for group in (models.primary, models.peer) if group]
        required_tokens = self.prompt.with_instructions(prompts.FINAL_ANSWER, prompts.CONFIDENCE).required_tokens
        # With no fallback, or a prompt that exceeds a primary's capacity, one model answers unchecked.
        if not models.fallback or any(group.get_capacity(settings) < required_tokens for group in primaries):
            groups = [models.fallback, models.primary, models.long_context]
            return self._build_result(
                await self._call_with_retry([group for group in groups if group], self.prompt, self.is_only_task)
            )
        has_control_line = allows_control_line(settings, self.prompt)
        by_agreement = models.peer is not None and has_control_line
        if by_agreement:
            answers = await gather_or_cancel(*(self._call_primary(group, prompts.FINAL_ANSWER) for group in primaries))
            confidence, reason = _check_agreement(answers)
        else:
            answers = [await self._call_primary(models.primary, prompts.CONFIDENCE if has_control_line else "")]
            confidence, reason = _check_confidence(answers[0], has_control_line)
        received = [answer for answer in answers if answer]
        if reason:
            # Short answers are not merged: a judge would add cost, and could override the fallback.
            self.needs_merge = not by_agreement and any(not answer.is_empty for answer in received)
            return await self._call_fallback(models.fallback, received, confidence, reason)
        received[0].text = strip_empty_final_answer(received[0].text) if by_agreement else received[0].text
        fallback_cost = self.context.services.pool.compute_cost(models.fallback.route.targets[0], received[0].usage)
        return replace(
            self._build_result(received[0]), confidence=confidence, saved=_compute_savings(fallback_cost, received)
        )

    async def _call_fallback(
        self, fallback: ModelGroup, received: list[ModelAnswer], confidence: Confidence | None, reason: EscalationReason
    ) -> TaskResult:
        self.context.send_progress(f"Asking the {self.task.category} expert's fallback ({reason.replace('_', ' ')})")
        drafts = [
            Draft(primary.model, primary.text, CONFIDENCE_LEVELS.get((primary.control_value or "").lower()))
            for primary in received
            if not primary.is_empty
        ]
        prompt = self.prompt
        if mutating_calls := self.toolset.mutating_calls:
            prompt = replace(prompt, notes=[*prompt.notes, prompts.format_completed_calls(mutating_calls)])
        groups = [fallback, *filter(None, [self.models.long_context])]
        try:
            answer = await self._call_with_retry(
                groups, prompt, self.is_only_task and not self.needs_merge, after_primary=True
            )
        except MoebusError as error:
            if not drafts or error.info.code == "interrupted":
                raise
            return TaskResult(self.task, error=error.info, doubt=reason, drafts=drafts, tools=self.toolset.calls)
        result = replace(self._build_result(answer), confidence=confidence, escalated=True)
        return replace(result, doubt=reason, drafts=drafts, saved=_compute_savings(0.0, received))

    async def _call_primary(self, group: ModelGroup, instruction: str) -> ModelAnswer | None:
        """Return None after a recoverable error. `instruction` requests a control line, or is empty."""
        sink = (
            self.context.sink
            if self.is_only_task and not self.has_judge and instruction != prompts.FINAL_ANSWER
            else None
        )
        stops = self._build_settings(self.is_only_task).stop
        if instruction == prompts.CONFIDENCE:
            stream_filter = StreamFilter(sink, CONFIDENCE, _is_confident, stops)
        else:
            stream_filter = StreamFilter(sink, stops=stops)
        try:
            answer = await self._run_tool_loop(
                [group], self.prompt.with_instructions(instruction), self.is_only_task, stream_filter, bool(instruction)
            )
        except MoebusError as error:
            # These errors must not escalate to another model.
            if error.info.code in ("interrupted", "cancelled") or is_sampling_error(error.info):
                raise
            return None
        if (
            stream_filter.committed_text
            and instruction == prompts.CONFIDENCE
            and not _is_confident(answer.control_value)
        ):
            answer.control_value = "medium"  # an earlier turn was accepted and already streamed
        return answer

    async def _call_with_retry(
        self, groups: list[ModelGroup], prompt: PromptBuilder, is_only_task: bool, *, after_primary: bool = False
    ) -> ModelAnswer:
        """No further fallback exists, so an empty reply is retried once."""
        settings = self._build_settings(is_only_task)
        for sample in range(2):
            sink = self.context.sink if is_only_task and not self.has_judge else None
            parser = CONFIDENCE if after_primary and not settings.response_format else None
            answer = await self._run_tool_loop(
                groups, prompt, is_only_task, StreamFilter(sink, parser, stops=settings.stop), False, sample
            )
            if not answer.is_empty or answer.finish != "stop" or settings.stop:
                return answer
        raise MoebusError("upstream_failed", f"{answer.model} gave an empty reply twice.")

    async def _run_tool_loop(
        self,
        groups: list[ModelGroup],
        prompt: PromptBuilder,
        is_only_task: bool,
        stream_filter: StreamFilter,
        has_control_line: bool,
        sample: int = 0,
    ) -> ModelAnswer:
        settings, is_peer = self._build_settings(is_only_task), groups[0] is self.models.peer
        question = truncate_middle(self.event.request.chat.question, MAX_REQUEST_CHARS)
        tool_loop = ToolLoop(
            self.context,
            f"expert:{self.task.category}",
            groups,
            prompt,
            settings,
            stream_filter,
            None if sample else self.toolset.copy_for_retry(read_only=is_peer),
            request="\n".join(filter(None, [question, self.task.task])),
            requires_vision=self.task.category == VISION,
            expects_control_line=has_control_line,
            allows_chunking=self.models.fallback is None or any(group is self.models.fallback for group in groups),
            sample=sample + 2 * is_peer,  # the peer may be the same model, sampled again
        )
        try:
            answer = await tool_loop.generate_answer()
        except MoebusError as error:
            if stream_filter.committed_text and is_only_task and not self.has_judge:
                raise MoebusError("interrupted", str(error)) from None
            raise
        if is_only_task and self.has_judge and settings.max_tokens and answer.finish == "length":
            # `max_tokens` limits the judge's answer, and must not truncate the expert result that it is based on.
            return await self._run_tool_loop(groups, prompt, False, stream_filter, has_control_line, sample)
        return answer

    def _build_settings(self, is_only_task: bool) -> ChatRequest:
        """A single expert gets the same settings with or without a judge, so a replay with a new judge reuses it."""
        chat = self.event.request.chat
        settings = (
            build_final_settings(chat)
            if is_only_task and not (self.has_judge and chat.stop)
            else build_intermediate_settings(chat)
        )
        is_auxiliary = self.event.get_decisions(Classification)[-1].chore
        settings.effort = (
            "none" if is_auxiliary else select_effort(self.event.template, self.task.category, chat.effort)
        )
        return settings

    def _build_result(self, answer: ModelAnswer) -> TaskResult:
        result = TaskResult(self.task, answer.text, answer.model, answer.finish, tools=self.toolset.calls)
        return replace(result, parts_read=answer.chunk_count, messages_left_out=answer.dropped_count)


def _is_confident(control_value: str | None) -> bool:
    return control_value is not None and control_value.lower() != "low"


def _check_confidence(
    answer: ModelAnswer | None, is_required: bool
) -> tuple[Confidence | None, EscalationReason | None]:
    if answer is None:
        return None, "error"
    confidence = CONFIDENCE_LEVELS.get((answer.control_value or "").lower())
    if answer.is_empty:
        return confidence, "empty"
    if is_required and confidence is None:
        return None, "unparseable"
    return confidence, "low_confidence" if confidence == "low" else None


def _check_agreement(answers: list[ModelAnswer | None]) -> tuple[Confidence | None, EscalationReason | None]:
    if reason := next(filter(None, (_check_confidence(answer, False)[1] for answer in answers)), None):
        return None, reason
    final_answers = {parse_final_answer(answer.text) for answer in answers if answer}
    if None in final_answers:
        return None, "unparseable"
    return ("high", None) if len(final_answers) == 1 else ("low", "disagreement")


def _compute_savings(avoided_usd: float | None, answers: list[ModelAnswer]) -> float | None:
    spent_usd = sum_costs(answer.cost for answer in answers)
    return None if avoided_usd is None or spent_usd is None else avoided_usd - spent_usd
