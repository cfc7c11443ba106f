"""The classify stage: look up the answer cache, then determine the request's size tier and complexity."""

from bus.events.decisions import Classification, Plan
from bus.events.requests import Event, Outcome, RequestReceived
from moebus.classification.heuristics import classify_complexity, is_auxiliary_request
from moebus.core.tokens import estimate_request_tokens
from moebus.dialects.parameters import check_for_job, check_for_template
from moebus.memory.question_heuristics import is_time_sensitive
from moebus.providers.size_router import choose_tier
from stages.common.cache_lookup import lookup_answer
from stages.runtime.context import StageContext
from stages.runtime.definition import Complete, Forward, StageDefinition, StageResult


async def validate_and_classify(event: Event, context: StageContext) -> StageResult:
    (check_for_job if event.request.direct else check_for_template)(event.request.chat)
    return await classify_request(event, context)


async def classify_request(event: Event, context: StageContext) -> StageResult:
    chat = event.request.chat
    if event.request.direct:
        return Forward(Plan([], "direct"))
    question = chat.question
    if is_auxiliary_request(question):
        return Forward(Classification("TINY", "trivial", estimate_request_tokens(chat), chore=True))
    if (answer := await lookup_answer(event, context)) is not None:
        return Complete(Outcome(answer, cached=True))
    await context.services.classifier.precompute_topic(context.recorder, event.template, question)
    tokens = estimate_request_tokens(chat)
    choice = await choose_tier(context.recorder, context.services.registry, tokens, question, "classify")
    classification = Classification(
        choice.tier, classify_complexity(question), tokens, timely=is_time_sensitive(question)
    )
    return Forward(classification)


CLASSIFY = StageDefinition(
    name="classify", event_type=RequestReceived, handler=validate_and_classify, handles_direct=True
)
