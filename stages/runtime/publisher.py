"""Publish the event that a step leads to, and deliver the result of a completed request."""

import asyncio
from dataclasses import dataclass, replace

from bus.events.redaction import redact_call, redact_completed
from bus.events.requests import Envelope, Event, RequestCompleted
from bus.protocols import Bus, Record, RecordRejectedError
from moebus.core.chat import ChatRequest
from moebus.core.errors import ErrorInfo
from moebus.store.protocols import KeyValueStore, retry_until_available
from stages.runtime.checkpoints import CheckpointStore
from stages.runtime.dead_letters import publish_or_dead_letter
from stages.runtime.definition import StageDefinition
from stages.runtime.jobs.service import JobService
from stages.runtime.no_store import mark_no_store
from stages.runtime.step_runner import StepRunner

# Replay matches stored results by this message, so it must not change.
TOO_LARGE_ERROR = ErrorInfo(
    "too_large", "The request and its trace have outgrown the largest record that the bus takes."
)


@dataclass(frozen=True)
class EventPublisher:
    bus: Bus
    store: KeyValueStore
    jobs: JobService
    steps: StepRunner

    async def publish_event(self, stage: StageDefinition, event: Event) -> None:
        if isinstance(event, RequestCompleted):
            await self._publish_result(stage, event)
            return
        record = Record.from_event(event)
        try:
            await self.bus.publish([record])
        except RecordRejectedError:
            await self.publish_event(stage, await self.steps.fail_request(stage, event, record, TOO_LARGE_ERROR))

    async def publish_reply(self, stage: StageDefinition, result: Envelope, topic: str, *, no_store: bool) -> None:
        record = Record.from_event(result, topic)
        if no_store:
            mark_no_store(record)
        await publish_or_dead_letter(self.bus, record, stage.name, result)

    async def _publish_result(self, stage: StageDefinition, event: RequestCompleted) -> None:
        request, no_store = event.request, not event.request.remember
        if request.is_job:
            self.jobs.notify_watchers(event.key)
        publications = [self._publish_completed(stage, redact_completed(event) if no_store else event)]
        # A redacted outcome means a redelivery. The edge has had the whole result, which this must not replace.
        if request.reply_to and (request.is_job or not event.redacted):
            publications.insert(0, self.publish_reply(stage, event.to_result(), request.reply_to, no_store=no_store))
        await asyncio.gather(*publications)
        if no_store:
            await retry_until_available(CheckpointStore.from_event(self.store, event).delete_checkpoint_text)

    async def _publish_completed(self, stage: StageDefinition, event: RequestCompleted) -> None:
        record = Record.from_event(event)
        try:
            await self.bus.publish([record])
        except (
            RecordRejectedError
        ):  # too large: keep the result and the billed calls, and drop the chat and earlier steps
            request = replace(event.request, chat=ChatRequest([], event.request.chat.model), direct=True)
            billed = [redact_call(call) for step in event.trace for call in step.calls if call.kind == "model"]
            reduced = event.model_copy(update={"request": request, "trace": [replace(event.trace[-1], calls=billed)]})
            await publish_or_dead_letter(self.bus, Record.from_event(reduced), stage.name, event)
