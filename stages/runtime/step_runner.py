"""Add checkpoints, cancellation and retries to `execute_step`, so that a redelivery repeats no finished work."""

import asyncio
from dataclasses import dataclass
from functools import partial
from itertools import count

from pydantic_core import PydanticSerializationError

from bus.events.redaction import redact_call
from bus.events.requests import Event, Outcome
from bus.protocols import Bus, Record
from bus.pubsub.protocols import PubSub
from moebus.core.errors import ErrorInfo, MoebusError
from moebus.core.retry import RETRYABLE_ERROR_CODES, RetryPolicy
from moebus.core.tasks import TaskSet
from moebus.store.protocols import retry_until_available
from stages.runtime.answer_stream import AnswerWriter
from stages.runtime.cancellation import CancellationRegistry
from stages.runtime.checkpoints import CheckpointStore
from stages.runtime.context import StageContext
from stages.runtime.dead_letters import publish_dead_letter
from stages.runtime.definition import Complete, StageDefinition, StageRegistry, StageResult
from stages.runtime.executor import MAX_ATTEMPTS, convert_exception, execute_step
from stages.runtime.jobs.event_stream import JobEventWriter
from stages.runtime.jobs.service import JobService
from stages.runtime.services import Services

RETRY_POLICY = RetryPolicy()
TEXT_LOST_ERROR = ErrorInfo(
    "cancelled", "The text of this no-store request is gone: moebus restarted, or the job expired."
)


@dataclass(frozen=True)
class StepRunner:
    services: Services
    bus: Bus
    pubsub: PubSub
    jobs: JobService
    registry: StageRegistry
    cancellations: CancellationRegistry
    background_writes: TaskSet

    async def run_step(self, stage: StageDefinition, event: Event, record: Record) -> Event:
        """Execute the step that follows `event`, or load its checkpoint. Returns the next event."""
        call_delay_s = self.services.config.tuning.checkpoint_call_delay_s
        checkpoints = CheckpointStore.from_event(self.services.store, event, self.background_writes, call_delay_s)
        context = StageContext(stage, event, self.services, checkpoints, self._create_answer_writer(event))
        try:
            # Enter the scope first, so that a cancellation is either received or already checkpointed.
            async with self.cancellations.open_scope(event.key, event.request.edge):
                if event.trace or record.may_be_redelivered or event.request.is_job:  # otherwise it has no checkpoints
                    await retry_until_available(checkpoints.load)
                if step := checkpoints.step:
                    return await checkpoints.resume_from_step(event, step)
                if outcome := checkpoints.outcome:
                    context.recorder.calls += checkpoints.calls
                    result: StageResult = Complete(outcome)
                elif not (event.request.remember or event.request.chat.messages):
                    result = Complete.from_error(TEXT_LOST_ERROR)
                else:
                    result = await self._execute_with_retries(context, record)
        except MoebusError as error:
            result = Complete.from_error(error.info)
        proposed = self.registry.build_next_event(context, result)
        try:
            return await retry_until_available(lambda: checkpoints.commit_step(event, proposed))
        except PydanticSerializationError as error:
            problem = convert_exception(error, stage.name, event.id)
            await publish_dead_letter(self.bus, record, stage.name, problem, event)
            context.recorder.calls = [redact_call(call) for call in context.recorder.calls if call.charges]
            return await retry_until_available(
                lambda: checkpoints.commit_step(event, context.build_final_event(Complete.from_error(problem)))
            )

    async def fail_request(self, stage: StageDefinition, event: Event, record: Record, problem: ErrorInfo) -> Event:
        await publish_dead_letter(self.bus, record, stage.name, problem, event)
        await retry_until_available(
            lambda: CheckpointStore.from_event(self.services.store, event).commit_outcome(Outcome(error=problem))
        )
        return await self.run_step(stage, event, record)

    async def _execute_with_retries(self, context: StageContext, record: Record) -> StageResult:
        """Retry an internal error, and for a job a transient model error. Finished calls come from checkpoints."""
        is_job = context.event.request.is_job
        for attempt in count(1):
            result = await execute_step(context)
            error = result.outcome.error if isinstance(result, Complete) else None
            if not (error and (error.code == "internal" or (is_job and error.code in RETRYABLE_ERROR_CODES))):
                break
            max_attempts = MAX_ATTEMPTS if error.code == "internal" else self.services.config.job_attempts
            tuning = self.services.config.tuning
            job_policy = RetryPolicy(tuning.job_retry_initial_delay_s, tuning.job_retry_max_delay_s)
            delay_s = (job_policy if is_job else RETRY_POLICY).get_delay(attempt, error.retry_after_s)
            exceeds_deadline = delay_s >= context.recorder.remaining_s
            if attempt >= max_attempts or exceeds_deadline or (context.sink and not context.sink.restart()):
                await publish_dead_letter(self.bus, record, context.stage.name, error, context.event)
                break
            context.recorder.calls = [call for call in context.recorder.calls if call.error or call.charges]
            await asyncio.sleep(delay_s)
            await retry_until_available(self.services.store.ping)  # a store outage must not use up the attempts
        return result

    def _create_answer_writer(self, event: Event) -> AnswerWriter | None:
        if not event.request.chat.stream:
            return None
        if edge_id := event.request.edge:
            return AnswerWriter(event.key, partial(self.pubsub.send, edge_id), can_reset=False)
        if not event.request.remember:  # a job's stream events are stored
            return None
        event_writer = JobEventWriter(self.jobs, event.key, self.background_writes)
        return AnswerWriter(event.key, event_writer.add_message, can_reset=True)
