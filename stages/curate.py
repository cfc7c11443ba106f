"""The curate stage: select the answers to store in the cache and the graph. It calls no model."""

from bus.events.decisions import Classification
from bus.events.memory import ExtractionInput
from bus.events.requests import Envelope, RequestCompleted
from moebus.core.chat import ChatRequest
from moebus.memory.cache.entry import CacheEntry
from moebus.memory.graph.passage import SHARED_OWNER
from moebus.memory.question_heuristics import (
    MAX_CHARS,
    extract_numbers,
    is_about_wording,
    is_creative,
    is_time_sensitive,
)
from moebus.memory.service import MemoryService
from moebus.providers.registry import ModelRegistry
from stages.common.cache_lookup import (
    build_entry,
    build_extraction_input,
    build_query,
    get_usable_verifier,
    is_cacheable,
)
from stages.common.conversation import list_calls, list_results
from stages.common.revision import build_events, unlink_unused_answers
from stages.direct.agent_memory import build_turn_events
from stages.runtime.definition import BackgroundStageDefinition
from stages.runtime.services import Services

DATE_TOOLS = ("date_", "timezone_")  # their arguments often come from today's date


async def curate_answer(event: RequestCompleted, services: Services) -> list[Envelope]:
    if event.request.direct:
        return build_turn_events(event, services.registry)
    await unlink_unused_answers(event, services.memory)
    entry, extraction = await _select_candidates(event, services.registry, services.memory)
    needs_review = any(result.task.category == "creative_writing" for result in list_results(event))
    return build_events(event, entry, extraction, needs_review=needs_review)


async def _select_candidates(
    event: RequestCompleted, registry: ModelRegistry, memory: MemoryService
) -> tuple[CacheEntry | None, ExtractionInput | None]:
    """Return the cache entry and the extraction input, each None if a rule excludes it."""
    request = event.request
    template, question = request.template, request.chat.question
    if not (template and (template.enable_cache or template.enable_graphrag) and is_cacheable(event)):
        return None, None
    if _has_low_confidence(event) or _is_volatile(event) or is_creative(question) or is_time_sensitive(question):
        return None, None
    entry = await _build_entry(event, registry, memory) if template.enable_cache else None
    if not template.enable_graphrag or event.owner == SHARED_OWNER or _is_hypothetical(request.chat):
        return entry, None
    extraction = build_extraction_input(event, question)
    return entry, extraction if extraction.system_prompt else None


async def _build_entry(event: RequestCompleted, registry: ModelRegistry, memory: MemoryService) -> CacheEntry | None:
    query = build_query(event.request, registry)
    provenance = await memory.provenance.get(event.owner, event.id)
    if provenance and provenance.key not in (None, query.key):  # an alias or a role has changed since the lookup
        return None
    query.semantic = query.semantic and await get_usable_verifier(registry, memory.verifiers, event.request) is not None
    return build_entry(event, query, event.template.enable_graphrag, short_lived=bool(list_calls(event, "search")))


def _is_hypothetical(chat: ChatRequest) -> bool:
    """The answer to a word problem or a translation is true only of the user's hypothetical input."""
    system_prompts = [message.text for message in chat.messages if message.role == "system"]
    return len(extract_numbers(chat.question[:MAX_CHARS])) > 1 or any(
        map(is_about_wording, [chat.question, *system_prompts])
    )


def _has_low_confidence(event: RequestCompleted) -> bool:
    return any(
        result.error or result.finish != "stop" or (result.confidence == "low" and not result.escalated)
        for result in list_results(event)
    )


def _is_volatile(event: RequestCompleted) -> bool:
    """Whether the same request may correctly get a different answer later."""
    if any(decision.chore or decision.timely for decision in event.get_decisions(Classification)):
        return True
    return bool(list_calls(event, "mcp")) or any(call.name.startswith(DATE_TOOLS) for call in list_calls(event, "tool"))


CURATE = BackgroundStageDefinition(name="curate", event_type=RequestCompleted, handler=curate_answer)
