"""The knowledge graph, and feedback on answers."""

import asyncio
import re
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import replace
from itertools import batched
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.responses import Response, StreamingResponse

from bus.erasures import Erasure
from bus.events.memory import DeleteCommand, Document, DocumentSource, Ingest, PassageRecord, SourceName
from bus.protocols import Record, publish_for_client
from edge.http.request import RequestContext
from edge.http.routing import Routes, build_json_response, define_list, define_object
from moebus.core.caller import Caller
from moebus.core.errors import MoebusError, build_body_error, build_field_error
from moebus.dialects.protocols import Json
from moebus.memory.errors import MemoryUnavailableError
from moebus.memory.graph import documents
from moebus.memory.graph.passage import SHARED_OWNER, Namespace, Passage
from moebus.memory.graph.retrieval import DEFAULT_LIMIT, PassageMatch
from moebus.memory.terms import normalize_entity
from stages.ingest import RebuildResult, rebuild_stores, split_document

routes = Routes()

PASSAGES_PER_EVENT = 64
BINARY, NDJSON = "application/octet-stream", "application/x-ndjson"
_DIALECT_PREFIX = re.compile("^(?:chatcmpl-|msg_|resp_)")
QUEUED = define_object("QueuedPassages", passages=int)
DOCUMENT = define_object("QueuedDocument", QUEUED, id=str, source=str, learned_at=float)
SOURCE = define_object(
    "Source", QUEUED, source=str, kind=str, unread=int, facts=int, learned_at=float, problem=str | None
)
PASSAGE = define_object("Passage", id=str, source=str, title=str, text=str, shared=bool, score=float, trust=float)
ENTITY = define_object("Entity", id=str, name=str)
EDGE = define_object("Edge", **{"from": str}, to=str, relation=str, source=str, trust=float, contradicted=bool)
MATCHES = define_object("Matches", passages=define_list(PASSAGE), entities=define_list(ENTITY), edges=define_list(EDGE))
REMOVED = define_object("Removed", removed=Json | None)
RATED = define_object("Rated", request_id=str, rejected=bool)


class OwnerQuery(BaseModel):
    # A misspelt `source` must not turn a small deletion into a large one.
    model_config = ConfigDict(extra="forbid", defer_build=True)

    owner: str = Field("", description="For admins: another owner, or * for the knowledge that all share")
    user: str = Field("", description="An end user")


class SourceQuery(OwnerQuery):
    source: SourceName | None = None


class ExportQuery(SourceQuery):
    all_users: bool = False


class DeleteQuery(SourceQuery):
    everything: bool = Field(False, description="Needed when there is no source")


class SearchQuery(OwnerQuery):
    q: str = Field("", description="With none, some passages of the caller's own")
    limit: int = Field(DEFAULT_LIMIT, ge=1, le=50)


class UploadQuery(OwnerQuery):
    source: DocumentSource | None = Field(None, description="With this, the body is the file itself")
    extract: bool = True


class NewDocument(Document):
    format: Literal["text", "markdown", "html"] | None = Field(None, description="By default as the source's name ends")
    shared: bool = False


class ExportLine(PassageRecord):
    owner: Annotated[str, Field(min_length=1)] | None = None  # only in an export of all owners


class Feedback(BaseModel):
    request_id: str = Field(min_length=1, description="The x-request-id, the reply's id or a job's id")
    rating: Literal["good", "bad"] | Annotated[int, Field(ge=1, le=5, strict=True)] = Field(
        description="1 and 2 are bad"
    )


def _resolve_caller(
    http_context: RequestContext, query: OwnerQuery, *, shared: bool = False, read_only: bool = False
) -> Caller:
    """Everyone may read the shared knowledge. Only an admin may write it, or access another owner's."""
    caller = http_context.get_caller(query.user or None)
    if not shared and query.owner != SHARED_OWNER:
        return replace(caller, owner=http_context.principal.resolve_owner(query.owner))
    if not (read_only or http_context.principal.admin):
        raise MoebusError("forbidden", "Changes to the shared knowledge need an admin key.")
    return replace(caller, owner=SHARED_OWNER, end_user=None)


def _resolve_namespace(http_context: RequestContext, query: OwnerQuery, *, is_inventory: bool = False) -> Namespace:
    """An admin's inventory includes the passages of local-only keys, so that a backup is complete."""
    caller = _resolve_caller(http_context, query, read_only=True)
    return Namespace.from_owner(
        caller.owner, caller.end_user, caller.local_only or (is_inventory and http_context.principal.admin)
    )


async def _publish_event(http_context: RequestContext, event: Ingest) -> None:
    await publish_for_client(http_context.edge.bus, Record.from_event(event))


@routes("POST", "/v1/memory", body=NewDocument, query=UploadQuery, raw_body=BINARY, response=DOCUMENT, statuses=(202,))
async def ingest_document(http_context: RequestContext) -> Response:
    """Queue a document. It replaces any earlier one with the same source."""
    query = http_context.parse_query(UploadQuery)
    if query.source:
        caller = _resolve_caller(http_context, query)
        text = await asyncio.to_thread(
            documents.extract_text, await http_context.read_body(), documents.detect_format(query.source)
        )
        document = Document(source=query.source, text=text, extract=query.extract)
    else:
        body = await http_context.parse_body(NewDocument)
        caller = _resolve_caller(http_context, query, shared=body.shared)
        text = await asyncio.to_thread(
            documents.extract_text, body.text, body.format or documents.detect_format(body.source)
        )
        document = Document(source=body.source, text=text, title=body.title, extract=body.extract and query.extract)
    event = Ingest.from_caller(caller, id=http_context.id, document=document)
    passage_count = len(await asyncio.to_thread(split_document, document))
    await _publish_event(http_context, event)
    return build_json_response(
        {"id": event.id, "source": document.source, "passages": passage_count, "learned_at": event.at}, 202
    )


@routes("GET", "/v1/memory", query=SourceQuery, response=define_object("Sources", sources=define_list(SOURCE)))
async def list_sources(http_context: RequestContext) -> Json:
    """List the sources, with their extraction progress. `problem` is the last extraction error."""
    query, memory = http_context.parse_query(SourceQuery), http_context.services.memory
    namespace = _resolve_namespace(http_context, query, is_inventory=True)
    sources: dict[str, Json] = {}
    async for passage in memory.graph.list_passages(namespace, query.source):
        empty_row = {"source": passage.source, "kind": passage.kind, "passages": 0, "unread": 0, "facts": 0}
        row = sources.setdefault(passage.source, empty_row | {"learned_at": passage.learned_at})
        row["passages"] += 1
        row["unread"] += passage.facts is None
        row["facts"] += len(passage.facts or ())
        row["learned_at"] = min(row["learned_at"], passage.learned_at)
    for name, row in sources.items():
        row["problem"] = (
            await memory.get_extraction_error(namespace.get_source_origin(name), row["learned_at"])
            if row["unread"]
            else None
        )
    return {"sources": [sources[name] for name in sorted(sources)]}


@routes("GET", "/v1/memory/search", query=SearchQuery, response=MATCHES)
async def search_memory(http_context: RequestContext) -> Json:
    """Find the passages that are relevant to a question, with their facts as a graph."""
    query, memory = http_context.parse_query(SearchQuery), http_context.services.memory
    namespace = _resolve_namespace(http_context, query)
    if query.q.strip():
        result = await memory.retriever.search(
            namespace, query.q, query.limit, lambda answer: answer.user == namespace.user
        )
        matches = result.matches
    else:
        matches = []
        async with aclosing(memory.graph.list_passages(namespace)) as passages:
            while len(matches) < query.limit and (passage := await anext(passages, None)):
                matches.append(PassageMatch(passage, 0.0))
        await memory.retriever.assign_trust(matches, namespace.list_visible())
    facts = [(match, fact) for match in matches for fact in match.passage.facts or ()]
    names = {normalize_entity(name): name for _, fact in reversed(facts) for name in (fact.subject, fact.object)}
    return {
        "passages": [_describe_match(match) for match in matches],
        "entities": [{"id": key, "name": name} for key, name in names.items()],
        "edges": [
            {"from": normalize_entity(fact.subject), "to": normalize_entity(fact.object), "relation": fact.relation}
            | {"source": match.passage.source, "trust": match.trust, "contradicted": fact in match.contradicted}
            for match, fact in facts
        ],
    }


def _describe_match(match: PassageMatch) -> Json:
    names = ("id", "source", "kind", "title", "text", "learned_at", "model", "request")
    fields = {name: getattr(match.passage, name) for name in names}
    if shared := match.passage.owner == SHARED_OWNER:
        fields["request"] = None
    return fields | {"shared": shared, "score": match.score, "trust": match.trust}


@routes("DELETE", "/v1/memory", query=DeleteQuery, response=REMOVED, statuses=(200, 202))
async def delete_memory(http_context: RequestContext) -> Response:
    """Delete one source and its derived data, or erase everything. `pending` lists what is still being purged."""
    query = http_context.parse_query(DeleteQuery)
    if bool(query.source) == query.everything:
        raise build_field_error("source", "name one source, or else set everything=true")
    deletion = DeleteCommand(source=query.source)
    event = Ingest.from_caller(_resolve_caller(http_context, query), id=http_context.id, forget=deletion)
    for name, value in (("owner", query.owner), ("user", event.user)):
        if query.everything and name in query.model_fields_set and not value:  # it would widen the erasure
            raise build_field_error(name, "`owner` and `user` cannot be empty, and the owner * has no end users")
    removed = None
    with suppress(MemoryUnavailableError):  # the ingest stage finishes it when the store is back
        removed = await http_context.services.memory.delete_origin(
            event.owner, deletion.get_origin(event.namespace), event.at
        )
    if not query.everything:
        await _publish_event(http_context, event)
        return build_json_response({"removed": removed}, 200 if removed else 202)
    status = await http_context.edge.eraser.erase_data(Erasure.create(event.owner, event.user, event.at))
    if status.errors:
        reasons = "; ".join(status.errors)
        message = f"The requests are hidden, but not erased: {reasons}. moebus retries until that is corrected."
        raise MoebusError("unavailable", message)
    return build_json_response({"removed": removed, "pending": sorted(status.pending)}, 200 if removed else 202)


@routes("GET", "/v1/memory/export", query=ExportQuery, media=(NDJSON,))
async def export_passages(http_context: RequestContext) -> Response:
    """Send the passages with their facts, one JSON object a line. An admin who names no owner gets every owner's."""
    query = http_context.parse_query(ExportQuery)
    namespace = _resolve_namespace(http_context, query, is_inventory=True)
    if query.all_users and namespace.user:
        raise MoebusError("forbidden", "A request that names an end user cannot export the others.")
    graph, all_owners = (
        http_context.services.memory.graph,
        http_context.principal.admin and not (query.owner or namespace.user),
    )
    passages = (
        graph.scan_passages(query.source)
        if all_owners
        else graph.list_passages(namespace, query.source, query.all_users)
    )
    first_passage = await anext(passages, None)  # so that an outage returns an error status, not an empty file

    async def generate_lines() -> AsyncIterator[str]:
        if first_passage:
            yield _format_export_line(first_passage, all_owners)
        async for passage in passages:
            yield _format_export_line(passage, all_owners)

    return StreamingResponse(generate_lines(), media_type=NDJSON)


def _format_export_line(passage: Passage, with_owner: bool) -> str:
    namespace = passage.namespace
    own_origins = {*namespace.origins, namespace.get_source_origin(passage.source), *passage.answer_origins}
    fields = {name: getattr(passage, name) for name in ExportLine.model_fields if hasattr(passage, name)}
    derived_from = [origin for origin in passage.origins if origin not in own_origins]
    line = ExportLine.model_construct(**fields, derived_from=derived_from)
    return line.model_dump_json(exclude=None if with_owner else {"owner"}) + "\n"


@routes("POST", "/v1/memory/import", query=OwnerQuery, raw_body=NDJSON, response=QUEUED, statuses=(202,))
async def import_passages(http_context: RequestContext) -> Response:
    """Queue the lines of an export, each for its own owner unless `owner` is given. An invalid line rejects all."""
    query = http_context.parse_query(OwnerQuery)
    caller = _resolve_caller(http_context, query)
    lines = await asyncio.to_thread(_parse_export_lines, await http_context.read_body())
    if (query.owner or caller.end_user) and len({line.owner for line in lines} - {None}) > 1:
        raise build_field_error(
            "owner", "the lines have several owners, so import them with no `owner` and no end user"
        )
    groups: dict[tuple[str, str | None], list[PassageRecord]] = {}
    for line in lines:
        record = PassageRecord.model_construct(**{name: getattr(line, name) for name in PassageRecord.model_fields})
        owner = http_context.principal.resolve_owner(query.owner or line.owner)
        groups.setdefault((owner, caller.end_user or line.user), []).append(record)
    for (owner, user), records in groups.items():
        for batch in batched(records, PASSAGES_PER_EVENT, strict=False):
            await _publish_event(http_context, Ingest.from_caller(caller, owner=owner, user=user, notes=list(batch)))
            await asyncio.sleep(0)
    return build_json_response({"passages": len(lines)}, 202)


def _parse_export_lines(body: bytes) -> list[ExportLine]:
    records = []
    for line_number, line in enumerate(body.removeprefix(b"\xef\xbb\xbf").splitlines(), 1):
        try:
            records += [ExportLine.model_validate_json(line)] if line.strip() else []
        except ValidationError as error:
            raise build_field_error(f"line {line_number}", str(build_body_error(error))) from None
    return records


@routes("POST", "/v1/memory/rebuild", access="admin", response=RebuildResult)
async def rebuild_memory(http_context: RequestContext) -> object:
    """Apply the `ingest` log again, to restore what the cache and the graph have lost. It calls no model."""
    return await rebuild_stores(http_context.edge.log, http_context.services.memory)


@routes("POST", "/v1/feedback", body=Feedback, query=OwnerQuery, response=RATED)
async def submit_feedback(http_context: RequestContext) -> Json:
    """Rate an answer. A negative rating deletes it from the cache, with the facts extracted from it."""
    body, memory = await http_context.parse_body(Feedback), http_context.services.memory
    caller = _resolve_caller(http_context, http_context.parse_query(OwnerQuery))
    for request_id in (body.request_id, _DIALECT_PREFIX.sub("", body.request_id)):
        provenance = await memory.provenance.get(caller.owner, request_id)
        if provenance and caller.end_user in (None, provenance.user):
            break
    else:
        raise MoebusError("not_found", "No recent request of yours that used the cache or the graph has this id.")
    if is_negative := body.rating in ("bad", 1, 2):
        event = Ingest.from_caller(caller, id=request_id, user=provenance.user, at=time.time(), bad_feedback=provenance)
        await _publish_event(http_context, event)
        with suppress(MemoryUnavailableError):  # the ingest stage finishes it when the store is back
            await memory.reject_answer(caller.owner, request_id, provenance, event.at)
    return {"request_id": request_id, "rejected": is_negative}
