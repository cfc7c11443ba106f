"""The learn stage: the ingestion steps that call a model. It has its own topic, so that it blocks no write."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from bus.events.memory import MAX_ORIGINS, ExtractionInput, ExtractionResult, Ingest, Learn, PassageRecord, ReviewInput
from bus.events.requests import Envelope
from moebus.config.template_models import TemplateModels
from moebus.core.calls import Cause
from moebus.core.chat import ChatRequest
from moebus.core.errors import MoebusError
from moebus.core.response import Reply
from moebus.core.retry import RETRYABLE_ERROR_CODES, RetryPolicy
from moebus.memory.cache.entry import FLAGGED, PROMOTED
from moebus.memory.graph import fact_extraction
from moebus.memory.graph.passage import CONVERSATION_SOURCE, Fact
from moebus.memory.review import ReviewVerdict, review_transcript
from moebus.memory.service import MemoryService
from moebus.providers.gateway import ModelGateway
from moebus.providers.purposes import Purpose, select_route
from moebus.providers.recorder import CallRecorder
from moebus.providers.registry import ModelRegistry
from moebus.store.protocols import KeyValueStore
from stages.common.cache_lookup import select_verifier
from stages.runtime.definition import BackgroundStageDefinition
from stages.runtime.services import Services

POLL_INTERVAL_S = 0.1
IDLE_TIMEOUT_S = 120.0  # after this, the call is made at the lowest priority even if the models are busy
RETRY_POLICY = RetryPolicy(5.0, 120.0, multiplier=6)
MAX_ATTEMPTS = 4
RETRIED_CODES = RETRYABLE_ERROR_CODES | {"deadline_exceeded"}  # each attempt has its own deadline
# Expected errors that a retry cannot fix. The event is skipped.
SKIPPED_CODES = ("budget_exceeded", "unauthorized", "forbidden", "model_not_found", "context_overflow")


@dataclass
class _ModelCaller:
    """Makes the model calls of one event, at background priority."""

    event: Learn
    memory: MemoryService
    registry: ModelRegistry
    gateway: ModelGateway
    timeout_s: float
    create_recorder: Callable[[], CallRecorder]

    async def wait_until_idle(self, waited_s: float = 0) -> None:
        deadline = time.monotonic() + IDLE_TIMEOUT_S - waited_s
        # Polls, since idleness depends on other processes.
        while not (self.gateway.is_idle() and self.memory.is_learner_ready()) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(POLL_INTERVAL_S)

    async def extract_facts(self, text: str) -> tuple[list[Fact], str]:
        reply = await self.call_with_retries("learner", fact_extraction.build_extraction_request(text))
        return await fact_extraction.parse_facts(reply.text, text, is_truncated=reply.finish == "length"), reply.model

    async def call_with_retries(self, role: Purpose, request: ChatRequest) -> Reply:
        """It holds the learner's semaphore during the backoff, so that an outage does not fail the whole queue."""
        attempt = 0
        while True:
            try:
                return await self._call_once(role, request)
            except MoebusError as error:
                if source := self.event.source:
                    await self.memory.record_extraction_error(
                        self.event.namespace.get_source_origin(source), str(error)
                    )
                if error.info.code not in RETRIED_CODES or (attempt := attempt + 1) == MAX_ATTEMPTS:
                    raise
                await RETRY_POLICY.back_off(attempt, min(error.info.retry_after_s or 0, RETRY_POLICY.max_delay_s))

    async def _call_once(self, role: Purpose, request: ChatRequest) -> Reply:
        models, caller = TemplateModels(), self.event.caller
        if extraction := self.event.lesson:
            models = extraction.models or TemplateModels(
                [extraction.model] if extraction.model else [], extraction.roles
            )
        route = select_route(self.registry, role, models, caller)
        if all(target.get_denial(caller) for target in route.targets):
            raise MoebusError("model_not_found", f"There is no model for the {role} role. List one under `models`.")
        try:
            async with asyncio.timeout(self.timeout_s):
                return await self.create_recorder().chat(role, route, request)
        except TimeoutError:
            raise MoebusError("deadline_exceeded", f"The {role} did not reply within {self.timeout_s:g} s.") from None


async def run_extraction(event: Learn, services: Services) -> list[Envelope]:
    def create_recorder() -> CallRecorder:
        return services.create_recorder(event.caller, time.time() + timeout_s, cause=Cause(event.id, event.at))

    memory, timeout_s = services.memory, services.config.request_timeout_s
    models = _ModelCaller(event, memory, services.registry, services.pool, timeout_s, create_recorder)
    if event.review:  # outside the learner's semaphore, so that no cache entry waits behind a document
        return await _review_conversation(event, event.review, memory, services.store, models)
    async with memory.learner_semaphore:
        await models.wait_until_idle()
        try:
            return await (
                _extract_from_answer(event, event.lesson, memory, models)
                if event.lesson
                else _extract_from_passage(event, memory, models)
            )
        except MoebusError as error:
            if error.info.code in SKIPPED_CODES:
                return []
            raise


async def _review_conversation(
    event: Learn, review: ReviewInput, memory: MemoryService, store: KeyValueStore, models: _ModelCaller
) -> list[Envelope]:
    """Without a verdict, nothing is stored and the suspended answers are retired."""
    await models.wait_until_idle(waited_s=time.time() - event.at)
    verdict = ReviewVerdict()
    if not await memory.tombstones.is_invalidated(_list_origins(event), event.at):
        with suppress(MoebusError, TimeoutError):
            async with asyncio.timeout(models.timeout_s):
                route = select_verifier(models.registry, memory.verifiers.configured_model, review.models, event.caller)
                verdict = await review_transcript(store, models.create_recorder(), route, review.transcript)
    for origin in review.suspended:
        if not verdict.earlier_answers_valid:
            await memory.tombstones.write_tombstone(origin, event.at)
        await memory.tombstones.end_suspension(origin, review.turn_id, event.at)
    if verdict.is_durable and (event.answer or event.lesson):
        return [event.derive_event(Ingest, answer=event.answer, lesson=event.lesson)]
    return (
        [event.derive_event(Ingest, retire=review.suspended)]
        if review.suspended and not verdict.earlier_answers_valid
        else []
    )


def _list_origins(event: Learn) -> list[str]:
    namespace = event.namespace
    return [
        *namespace.origins,
        namespace.get_source_origin(CONVERSATION_SOURCE),
        namespace.get_request_origin(event.id),
    ]


async def _extract_from_passage(event: Learn, memory: MemoryService, models: _ModelCaller) -> list[Envelope]:
    for passage in await memory.graph.get([event.passage]):
        if passage.facts is None:
            facts, model = await models.extract_facts(f"{passage.title}\n{passage.text}")
            return [event.derive_event(Ingest, reading=ExtractionResult(passage.id, facts, model))]
    return []


async def _extract_from_answer(
    event: Learn, extraction: ExtractionInput, memory: MemoryService, models: _ModelCaller
) -> list[Envelope]:
    origins = [*_list_origins(event), *extraction.origins, *map(event.namespace.get_turn_origin, extraction.turns)]
    if await memory.tombstones.is_invalidated(origins, event.at):
        return []
    if extraction.judge_first:
        return await _score_answer(event, extraction, models)
    # Above MAX_ORIGINS, a note could not list every origin whose erasure must remove it.
    if extraction.system_prompt is None or len(origins) > MAX_ORIGINS:
        return []
    extracted, model = await models.extract_facts(
        fact_extraction.format_exchange(extraction.question, extraction.answer)
    )
    text, facts = fact_extraction.select_sentences(
        fact_extraction.filter_new_facts(extracted, extraction.told), extraction.answer
    )
    if not facts:
        return []
    note = PassageRecord(
        source=CONVERSATION_SOURCE,
        kind="answer",
        title=fact_extraction.make_title(extraction.question),
        text=text,
        facts=facts,
        model=model,
        request=event.id,
        derived_from=extraction.origins,
        system_prompt=extraction.system_prompt,
        turns=extraction.turns,
    )
    return [event.derive_event(Ingest, notes=[note], for_owner=extraction.for_owner)]


async def _score_answer(event: Learn, extraction: ExtractionInput, models: _ModelCaller) -> list[Envelope]:
    """An agent's answer is served and used for extraction only after the judge scores it at least GOOD_SCORE."""
    reply = await models.call_with_retries(
        "judge", fact_extraction.build_scoring_request(extraction.question, extraction.answer)
    )
    score = fact_extraction.parse_score(reply.text)
    if score is None or fact_extraction.BAD_SCORE < score < fact_extraction.GOOD_SCORE:
        return []
    is_good = score >= fact_extraction.GOOD_SCORE
    next_events: list[Envelope] = []
    if is_good and extraction.system_prompt:
        next_events.append(event.derive_event(Learn, lesson=replace(extraction, judge_first=False)))
    if event.answer:
        next_events.append(
            event.derive_event(Ingest, answer=replace(event.answer, confidence=PROMOTED if is_good else FLAGGED))
        )
    return next_events


LEARN = BackgroundStageDefinition(
    name="learn",
    event_type=Learn,
    handler=run_extraction,
    process_group="ingest",
    drain_timeout_s=0,
    waits_for_idle=True,
)
