"""Withdraw the stored answers that a request regenerates or may be correcting, before it reads the cache or the graph.

A regenerate retires the old answer. A follow-up suspends the conversation's earlier answers until the reviewer has
read it, and they are retired unless the reviewer confirms that they stand.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from bus.events.memory import MAX_ORIGINS, ExtractionInput, Ingest, Learn, ReviewInput
from bus.events.requests import Envelope, Event, Request, RequestCompleted
from moebus.core.tasks import gather_or_cancel
from moebus.core.text import truncate_middle
from moebus.memory.cache.entry import CacheEntry
from moebus.memory.durability import is_clearly_durable
from moebus.memory.question_heuristics import MAX_CHARS
from moebus.memory.review import format_transcript
from moebus.memory.service import MemoryService
from moebus.memory.terms import extract_terms
from moebus.providers.recorder import CallRecorder
from stages.common.conversation import get_models, get_namespace, list_exchanges, list_system_prompts, list_turns
from stages.common.graph_lookup import ANSWER_LABEL, RetrievedContext, run_lookup

CALL_NAME = "revision"
EXCERPT_CHARS = 1200  # per message in the reviewer's transcript, so that it fits a small context window


@dataclass(slots=True)
class Revision:
    """The origins that a request has withdrawn."""

    retired: list[str] = field(default_factory=list)
    suspended: list[str] = field(default_factory=list)

    @classmethod
    def from_trace(cls, event: Event) -> Revision:
        for step in event.trace:
            for call in step.calls:
                if (call.kind, call.name) == ("memory", CALL_NAME):
                    return cls(**call.value) if call.value else cls.from_request(event.request, is_repeat=False)
        return cls()

    @classmethod
    def from_request(cls, request: Request, *, is_repeat: bool) -> Revision:
        """Excludes the linked origins, which are in the key-value store."""
        namespace, turns = get_namespace(request), list_turns(request)
        regenerates = request.remember and (is_repeat or not request.use_cache)
        return cls(
            [namespace.get_turn_origin(turns.current)] * regenerates, [*map(namespace.get_turn_origin, turns.earlier)]
        )


async def withdraw_answers(
    event: Event, recorder: CallRecorder, memory: MemoryService, fingerprint: object, timeout_s: float
) -> bool:
    """Return whether the request may be served from the cache. Equal values of `fingerprint` make a repeat."""
    request = event.request
    detects_repeat = bool(request.caller.end_user and request.remember and request.repeat_regenerates)
    if not (detects_repeat or Revision.from_request(request, is_repeat=False) != Revision()):
        return True

    async def add_linked_origins(origins: list[str]) -> list[str]:
        return [*origins, *await memory.provenance.get_linked_origins(origins)][:MAX_ORIGINS]

    async def withdraw_origins() -> dict[str, Any]:
        is_repeat = detects_repeat and await memory.record_request(get_namespace(request), event.id, fingerprint)
        revision = Revision.from_request(request, is_repeat=is_repeat)
        revision = Revision(await add_linked_origins(revision.retired), await add_linked_origins(revision.suspended))
        turn_id, timestamp = list_turns(request).current, request.received_at
        if not request.remember:  # its logged event is redacted, so no reviewer or ingest stage will follow
            await gather_or_cancel(
                *(memory.tombstones.write_tombstone(origin, timestamp) for origin in revision.suspended)
            )
            for origin in revision.suspended:
                await memory.graph.purge_origin(origin, timestamp)
            return asdict(Revision())
        await gather_or_cancel(
            *(memory.tombstones.write_tombstone(origin, timestamp) for origin in revision.retired),
            *(memory.tombstones.suspend_origin(origin, turn_id, timestamp) for origin in revision.suspended),
        )
        return asdict(revision)

    withdrawn = await run_lookup(recorder, CALL_NAME, None, withdraw_origins, timeout_s)
    return withdrawn is not None and not withdrawn["retired"]


async def unlink_unused_answers(event: RequestCompleted, memory: MemoryService) -> None:
    """A learned answer that was in the prompt is withdrawn with this answer only if this one may have repeated it."""
    request, retrieved = event.request, RetrievedContext.from_trace(event)
    if not (retrieved.answer_origins and event.answer) or event.cached:
        return
    question_terms, answer_terms = (
        set(extract_terms(request.chat.question[:MAX_CHARS])),
        set(extract_terms(event.answer)),
    )
    unused = []
    for passage in await memory.graph.get(retrieved.passages):
        new_terms = set(extract_terms(passage.text)) - question_terms
        if passage.request and new_terms and new_terms.isdisjoint(answer_terms):
            unused.append(passage.namespace.get_request_origin(passage.request))
    await memory.provenance.unlink_origins(get_namespace(request), list_turns(request), unused)


def build_events(
    event: RequestCompleted, entry: CacheEntry | None, extraction: ExtractionInput | None, *, needs_review: bool = False
) -> list[Envelope]:
    """Store `entry` and `extraction`, immediately or after review, and resolve the request's withdrawn origins."""
    request = event.request
    if not request.remember:
        return []
    revision = Revision.from_trace(event)
    event_fields: dict[str, Any] = {"id": event.id, "at": request.received_at}
    events: list[Envelope] = []
    if revision.suspended or ((entry or extraction) and (needs_review or not _can_skip_review(event))):
        review = ReviewInput(
            _build_transcript(event), get_models(request), list_turns(request).current, revision.suspended
        )
        events.append(Learn.from_caller(request.caller, **event_fields, review=review, answer=entry, lesson=extraction))
        entry = extraction = None
    if entry or extraction or revision.retired:
        events.append(
            Ingest.from_caller(request.caller, **event_fields, answer=entry, lesson=extraction, retire=revision.retired)
        )
    return events


def _can_skip_review(event: RequestCompleted) -> bool:
    request = event.request
    (question, _), *later = list_exchanges(request)
    if later or any(message.attachments for message in request.chat.messages):
        return False
    retrieved_text = RetrievedContext.from_trace(event).text
    has_searched = any(call.kind == "search" for step in event.trace for call in step.calls)
    documents = "" if has_searched or ANSWER_LABEL in retrieved_text else retrieved_text
    return is_clearly_durable(question, event.answer or "", list_system_prompts(request), documents)


def _build_transcript(event: RequestCompleted) -> str:
    """Include the system prompt, the first exchange, and the last two."""
    *earlier, (question, _) = list_exchanges(event.request)
    exchanges: Sequence[tuple[str, str]] = [*earlier[:1], *earlier[1:][-1:], (question, event.answer or "")]
    messages = [("system", "\n".join(list_system_prompts(event.request)))]
    messages += [pair for exchange in exchanges for pair in zip(("user", "assistant"), exchange, strict=True)]
    return format_transcript([(role, truncate_middle(text, EXCERPT_CHARS)) for role, text in messages if text])
