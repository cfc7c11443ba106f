"""The ingest stage: write to the cache and the graph. It calls no model, so it can also rebuild both from the log."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass

from pydantic import ValidationError

from bus.erasures import Erasure, FilteredLog
from bus.events.memory import TOPIC, Document, Ingest, Learn, PassageRecord
from bus.events.requests import Envelope
from bus.protocols import LogReader
from moebus.core.digest import digest
from moebus.core.tasks import gather_or_cancel
from moebus.memory.graph.documents import MAX_TITLE_CHARS, split_passages
from moebus.memory.graph.passage import Namespace, Passage
from moebus.memory.service import MemoryService
from stages.runtime.definition import BackgroundStageDefinition
from stages.runtime.services import Services

REBUILD_BATCH_SIZE = 2048
REBUILD_BATCH_BYTES = 16 * 1024 * 1024


async def ingest_event(event: Ingest, services: Services) -> list[Envelope]:
    memory = services.memory
    memory.start_sweeper()
    await _write_tombstones(event, memory)
    pending_passages = await _write_records(event, memory)
    await _apply_updates(event, memory)
    next_events: list[Envelope] = [
        event.derive_event(Learn, source=passage.source, passage=passage.id) for passage in pending_passages
    ]
    if extraction := event.lesson:
        next_events.append(
            event.derive_event(Learn, lesson=extraction, answer=event.answer if extraction.judge_first else None)
        )
    if event.forget and not event.forget.source:
        next_events.append(Erasure.create(event.owner, event.user, min(event.at, time.time())))
    return next_events


async def _write_tombstones(event: Ingest, memory: MemoryService) -> None:
    for origin in event.invalidated_origins:
        await memory.tombstones.write_tombstone(origin, event.at)


async def _write_records(event: Ingest, memory: MemoryService) -> list[Passage]:
    """Return the passages whose fact extraction is pending."""
    if event.answer:
        await memory.store_answer(event.answer)
    if event.notes:
        await memory.store_passages([_build_passage(event, note) for note in event.notes])
    if not (document := event.document):
        return []
    # Add the new version before purging the old one, so that unchanged passages keep their facts.
    passages = await asyncio.to_thread(_build_passages, event, document)
    stored = await memory.graph.add(passages)
    await memory.graph.purge_origin(event.namespace.get_source_origin(document.source), event.at)
    return [passage for passage in stored if passage.facts is None and document.extract]


async def _apply_updates(event: Ingest, memory: MemoryService) -> None:
    if result := event.reading:
        await memory.graph.attach_facts(result.passage, result.facts, result.model)
    if event.forget:
        await memory.delete_origin(event.owner, event.forget.get_origin(event.namespace), event.at)
    if event.bad_feedback:
        await memory.reject_answer(event.owner, event.id, event.bad_feedback, event.at)
    for origin in event.retire:
        await memory.graph.purge_origin(origin, event.at)


def split_document(document: Document) -> list[tuple[str, str]]:
    """The title and text of each distinct passage."""
    title = document.title or document.source.rpartition("/")[2][:MAX_TITLE_CHARS]
    return list(dict.fromkeys(split_passages(document.text, title)))


def _build_passages(event: Ingest, document: Document) -> list[Passage]:
    notes = [PassageRecord(source=document.source, title=title, text=text) for title, text in split_document(document)]
    return [_build_passage(event, note) for note in notes]


def _build_passage(event: Ingest, note: PassageRecord) -> Passage:
    author = Namespace.from_owner(event.owner, event.user or note.user, event.local_only or note.local)
    namespace = Namespace(author.owner, None, author.local) if event.for_owner else author
    origins = [
        origin for scope in (namespace, author) for origin in (*scope.origins, scope.get_source_origin(note.source))
    ]
    origins += [*note.derived_from, *map(namespace.get_turn_origin, note.turns)]
    if note.request:
        origins.append(namespace.get_request_origin(note.request))
    return Passage(
        digest(namespace.id, note.source, note.kind, note.title, note.text, *filter(None, [note.system_prompt])),
        namespace.owner,
        namespace.user,
        note.source,
        note.kind,
        note.title,
        note.text,
        event.at,
        min(note.learned_at or event.at, event.at),
        list(dict.fromkeys(origins)),
        note.facts,
        note.model,
        note.request,
        note.doubts,
        namespace.local,
        system_prompt=note.system_prompt,
        turns=note.turns,
    )


@dataclass(slots=True)
class RebuildResult:
    events: int = 0
    unreadable: int = 0
    log_starts_at: float | None = None  # set when retention has removed older events


async def rebuild_stores(log: FilteredLog, memory: MemoryService) -> RebuildResult:
    """Restore missing records from the log. Tombstones are written first, so that deleted data never reappears."""
    await log.erasures.refresh_markers()
    for marker in list(log.erasures.markers.values()):
        await memory.tombstones.write_tombstone(marker.origin, marker.at)
    await _apply_to_log(log, memory, _write_tombstones)
    await _apply_to_log(log, memory, _write_records)
    result = await _apply_to_log(log, memory, _apply_updates)
    result.log_starts_at = (
        max((partition.removed_before for partition in await log.get_ranges(TOPIC)), default=0) or None
    )
    return result


async def _apply_to_log(
    log: LogReader, memory: MemoryService, step: Callable[[Ingest, MemoryService], Awaitable[object]]
) -> RebuildResult:
    counts, batch_bytes = RebuildResult(), 0
    events: list[Ingest] = []
    async with aclosing(log.read(TOPIC)) as records:
        async for record in records:
            try:
                events.append(Ingest.model_validate_json(record.value, context={"timestamp": record.timestamp}))
            except ValidationError:
                counts.unreadable += 1
                continue
            counts.events += 1
            batch_bytes += len(record.value)
            if len(events) == REBUILD_BATCH_SIZE or batch_bytes > REBUILD_BATCH_BYTES:
                await gather_or_cancel(*(step(event, memory) for event in events))
                events, batch_bytes = [], 0
    await gather_or_cancel(*(step(event, memory) for event in events))
    return counts


INGEST = BackgroundStageDefinition(name="ingest", event_type=Ingest, handler=ingest_event)
