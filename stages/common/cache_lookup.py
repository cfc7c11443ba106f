"""Build cache queries and entries from requests, and run the exact and semantic lookups."""

import asyncio
import time
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any

from bus.events.memory import ExtractionInput
from bus.events.requests import Event, Request, RequestCompleted
from moebus.config.template_models import TemplateModels
from moebus.core.caller import Caller
from moebus.core.calls import Cause
from moebus.core.errors import MoebusError
from moebus.core.tasks import gather_or_cancel
from moebus.memory.cache.entry import CacheEntry, CacheQuery, extract_content, extract_parameters
from moebus.memory.cache.verifier import PROBE_TIMEOUT_S, VerifierRegistry, restrict_route, verify_paraphrase
from moebus.memory.durability import is_impersonal
from moebus.memory.graph.passage import CONVERSATION_SOURCE, Namespace
from moebus.memory.provenance import ProvenanceStore
from moebus.memory.question_heuristics import MAX_CHARS, is_about_wording, is_creative, is_time_sensitive
from moebus.providers.purposes import select_route
from moebus.providers.recorder import CallRecorder
from moebus.providers.registry import ModelRegistry
from moebus.providers.targets import Route
from moebus.store.protocols import StoreUnavailableError
from moebus.telemetry.metrics import CACHE_LOOKUP_COUNTER
from stages.common.conversation import (
    get_answer_scope,
    get_models,
    get_namespace,
    is_sampled,
    list_turns,
    resolve_models,
)
from stages.common.graph_lookup import RetrievedContext, get_graph_context, link_answers, run_lookup
from stages.common.revision import withdraw_answers
from stages.runtime.context import StageContext

MAX_CANDIDATES = 2  # semantic matches sent to the verifier


def build_query(request: Request, registry: ModelRegistry) -> CacheQuery:
    """The scope covers every input that can change the answer, and no delivery option such as streaming."""
    chat = request.chat
    *history, last = chat.messages
    context = [extract_content(message) for message in history], last.role, last.name, last.attachments
    scope = request.template, request.profile, resolve_models(request, registry), extract_parameters(chat), context
    # A follow-up's scope is a single conversation, so a semantic lookup would never match.
    is_standalone = (
        last.role == "user" and not last.attachments and all(message.role == "system" for message in history)
    )
    instructions = _get_instructions(request)
    fits_verifier = len(instructions) <= MAX_CHARS
    semantic = is_standalone and fits_verifier and not is_about_wording(instructions)
    # Without an end user, the semantic level puts this question into the verifier prompt of another user's request.
    semantic = semantic and bool(request.caller.end_user or is_impersonal(last.text[:MAX_CHARS]))
    # `literal`: earlier messages, in any language, may make the question's exact wording the input to process.
    return CacheQuery.from_question(get_namespace(request), scope, last.text, semantic=semantic, literal=bool(history))


def _get_instructions(request: Request) -> str:
    return "\n".join(message.text for message in request.chat.messages if message.role == "system")


def is_cacheable(event: RequestCompleted) -> bool:
    """Whether the answer is complete, newly generated, and not an independent sample."""
    is_complete = event.status == "ok" and event.finish == "stop" and not (event.partial or event.tool_calls)
    storable = event.request.remember and not is_sampled(event.request.chat)
    return is_complete and storable and not event.cached and bool((event.answer or "").strip())


def build_entry(
    event: RequestCompleted, query: CacheQuery, uses_graph: bool, *, short_lived: bool, confidence: float = 1
) -> CacheEntry:
    namespace, retrieved = query.namespace, RetrievedContext.from_trace(event)
    origins = [
        *namespace.origins,
        namespace.get_source_origin(CONVERSATION_SOURCE),
        namespace.get_request_origin(event.id),
        *retrieved.origins,
    ]
    origins += map(namespace.get_turn_origin, list_turns(event.request).own)
    return CacheEntry(
        query,
        event.answer or "",
        event.id,
        event.request.received_at,
        short_lived,
        list(dict.fromkeys(origins)),
        confidence,
        retrieved.documents if uses_graph else None,
        retrieved.found_at if retrieved.complete else 0.0,
    )


def build_extraction_input(event: RequestCompleted, question: str) -> ExtractionInput:
    """The result's `system_prompt` is None when extraction from this request is not allowed."""
    request, retrieved = event.request, RetrievedContext.from_trace(event)
    scope, user = get_answer_scope(request), request.caller.end_user
    # An answer based on an end user's own passages stays in that user's namespace.
    is_private = bool(user) and Namespace(event.owner, user).id in retrieved.origins
    return ExtractionInput(
        question,
        event.answer or "",
        retrieved.text,
        retrieved.origins,
        models=get_models(request),
        system_prompt=scope.system_prompt if user or scope.owner_wide else None,
        turns=list_turns(request).own,
        for_owner=scope.owner_wide and not is_private,
    )


def build_hit(entry: CacheEntry) -> dict[str, str]:
    return {"answer": entry.answer, "question": entry.query.question, "key": entry.query.key, "request": entry.request}


async def record_cache_lookup(
    event: Event, provenance: ProvenanceStore, query: CacheQuery, hit: dict[str, str] | None, result: str
) -> str | None:
    """Count the lookup, record its provenance for later feedback, and return the cached answer, if any."""
    CACHE_LOOKUP_COUNTER.labels(result).inc()
    with suppress(StoreUnavailableError):
        key, answered_by = (hit["key"], hit["request"]) if hit else (query.key, None)
        await provenance.record_cache_use(query.namespace, event.id, key, answered_by)
        if answered_by and key != query.key:
            await link_answers(event, provenance, [query.namespace.get_request_origin(answered_by)])
    return hit["answer"] if hit else None


async def lookup_answer(event: Event, context: StageContext) -> str | None:
    """Try the exact level, then the semantic level concurrently with the graph, which needs the same embedding."""
    request, memory, registry = event.request, context.services.memory, context.services.registry
    template, chat, timeout_s = event.template, request.chat, context.services.config.graph.timeout_s
    if not (template.enable_cache or template.enable_graphrag):
        return None
    query = build_query(request, registry)
    can_serve = await withdraw_answers(event, context.recorder, memory, (query.scope, chat.question), timeout_s)
    if not template.enable_cache:
        return None
    is_excluded = is_sampled(chat) or is_creative(chat.question) or is_time_sensitive(chat.question)
    if is_excluded or not (can_serve and request.use_cache):
        return await record_cache_lookup(event, memory.provenance, query, None, "skipped")

    async def lookup_exact() -> dict[str, Any]:
        if entry := await memory.cache.get(query):
            return {"hit": build_hit(entry)}
        verifier = query.semantic and await get_usable_verifier(registry, memory.verifiers, request)
        return {"hit": None, "verifier": verifier if verifier and await memory.cache.may_have_similar(query) else None}

    # Uses the graph's timeout, since a hit searches the graph if documents were ingested after the answer.
    lookup = await run_lookup(context.recorder, "cache", query.key, lookup_exact, timeout_s)
    if not lookup or lookup.get("regenerate"):  # a replay can reuse that value from an earlier release's log
        return await record_cache_lookup(event, memory.provenance, query, None, "skipped")
    if lookup["hit"] or not lookup["verifier"]:
        return await record_cache_lookup(
            event, memory.provenance, query, lookup["hit"], "exact" if lookup["hit"] else "miss"
        )
    lookups: list[Awaitable[Any]] = [_find_verified_hit(event, context, query), get_graph_context(event, context)]
    hit, _ = await gather_or_cancel(*lookups)
    return await record_cache_lookup(event, memory.provenance, query, hit, "semantic" if hit else "miss")


def select_verifier(registry: ModelRegistry, name: str | None, models: TemplateModels, caller: Caller) -> Route:
    """Return a route to the one model that verifies paraphrases and reviews conversations, or raise MoebusError."""
    route = registry.resolve_route(name) if name else select_route(registry, "verifier", models, caller)
    for target in route.targets:
        if not target.get_denial(caller):
            return restrict_route(route, target.name)
    raise MoebusError("model_not_found", "There is no verifier model that this key may use. Set `cache.verifier`.")


async def get_usable_verifier(registry: ModelRegistry, verifiers: VerifierRegistry, request: Request) -> str | None:
    """Return the verifier's name, or None if there is none or it failed its probe. None disables the semantic level."""
    try:
        target = select_verifier(registry, verifiers.configured_model, get_models(request), request.caller).targets[0]
    except MoebusError:
        return None
    return None if await verifiers.is_untrusted(target.name) else target.name


async def _find_verified_hit(event: Event, context: StageContext, query: CacheQuery) -> dict[str, str] | None:
    services, request, settings = context.services, event.request, context.services.config.cache

    def select_model() -> Route:
        return select_verifier(services.registry, settings.verifier, get_models(request), request.caller)

    def create_probe_recorder() -> CallRecorder:
        cause = Cause(event.id, request.received_at)
        return services.create_recorder(context.recorder.caller, time.time() + PROBE_TIMEOUT_S, cause=cause)

    async def find_candidates() -> list[dict[str, str]]:
        async with asyncio.timeout(services.config.tuning.cache_lookup_timeout_s):
            entries = await services.memory.cache.find_similar(query, MAX_CANDIDATES)
        trusted = entries and await services.memory.verifiers.is_trusted(select_model(), create_probe_recorder)
        return [build_hit(entry) for entry in entries] if trusted else []

    if hits := await run_lookup(
        context.recorder, "cache.similar", query.key, find_candidates, settings.verifier_timeout_s
    ):
        with suppress(MoebusError, TimeoutError):
            async with asyncio.timeout(settings.verifier_timeout_s):
                verifier, instructions = select_model(), _get_instructions(request)
                for candidate in hits:
                    if await verify_paraphrase(
                        context.recorder, verifier, candidate["question"], query.question, instructions
                    ):
                        return dict(candidate)
    return None
