"""Add, update and delete the knowledge graph's passages."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from moebus.config.memory import GraphSettings
from moebus.core.errors import MoebusError
from moebus.memory.errors import MemoryUnavailableError
from moebus.memory.graph.passage import Fact, Namespace, Passage
from moebus.memory.graph.protocols import GraphStore, PassageRow
from moebus.memory.terms import extract_names, extract_terms, normalize_entity
from moebus.memory.tombstones import Tombstones
from moebus.memory.vector_store import VectorStore, pack_vector, unpack_vectors
from moebus.providers.local_embedder import LocalEmbedder

BATCH_SIZE = 64
MAX_FEEDBACK_IDS = 20


def get_collection_name(namespace: Namespace) -> str:
    """One collection per namespace, since a filtered query is several times slower than an unfiltered one."""
    return f"passages-{namespace.id}"


def get_subject(passage: Passage) -> str:
    """The entity in a document passage's title: "mercury" for "Mercury (planet)"."""
    return normalize_entity(passage.title.partition(" (")[0]) if passage.kind == "document" else ""


@dataclass
class KnowledgeGraph:
    """Writes are idempotent, and never restore data that has a tombstone."""

    _store: GraphStore
    _vectors: VectorStore | None
    _embedder: LocalEmbedder
    _tombstones: Tombstones
    _settings: GraphSettings
    _write_lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # held across a passage's read, change and write

    async def add(self, passages: Sequence[Passage]) -> list[Passage]:
        """Return the passages that were stored. A replaced passage keeps its facts and negative feedback."""
        newest = list({passage.id: passage for passage in sorted(passages, key=lambda passage: passage.at)}.values())
        stored = []
        for start in range(0, len(newest), BATCH_SIZE):
            batch = await self._filter_valid(newest[start : start + BATCH_SIZE])
            ids = [passage.id for passage in batch]
            embedded = {passage.id for passage in await self.get(ids) if passage.vector}
            await self._embed_passages([passage for passage in batch if passage.id not in embedded])
            async with self._write_lock:
                existing = {passage.id: passage for passage in await self.get(ids)}
                batch = await self._write_passages(
                    [_merge_passages(passage, existing.get(passage.id)) for passage in batch]
                )
            await self._index_vectors(batch)
            stored += batch
        return stored

    async def get(self, ids: Sequence[str]) -> list[Passage]:
        return await self._store.get(ids) if ids else []

    async def attach_facts(self, passage_id: str, facts: list[Fact], model: str) -> None:
        async with self._write_lock:
            for passage in await self.get([passage_id]):
                if passage.facts != facts:
                    await self._write_passages([replace(passage, facts=facts, model=model)])

    async def record_negative_feedback(self, namespace: Namespace, ids: Sequence[str], request_id: str) -> None:
        """Only passages of the rater's owner and end user change, so no rating lowers trust for other tenants."""
        async with self._write_lock:
            own = [p for p in await self.get(ids) if (p.owner, p.user) == (namespace.owner, namespace.user)]
            passages = [passage for passage in own if request_id not in passage.doubts]
            await self._write_passages(
                [replace(p, doubts=[*p.doubts, request_id][-MAX_FEEDBACK_IDS:]) for p in passages]
            )

    async def purge_origin(self, origin: str, before: float) -> int:
        return await self._delete_all(lambda: self._store.find_stale(origin, before, BATCH_SIZE))

    async def delete_expired(self, now: float) -> int:
        return await self._delete_all(lambda: self._store.find_expired(now, BATCH_SIZE))

    async def list_passages(
        self, namespace: Namespace, source: str | None = None, all_users: bool = False
    ) -> AsyncGenerator[Passage]:
        origin = (
            namespace.origins[0]
            if all_users
            else namespace.get_source_origin(source)
            if source
            else namespace.origins[1]
        )
        async for passage in self.scan_passages(source, origin):
            # An origin also covers derived passages, which may belong to another owner or end user.
            own = passage.owner == namespace.owner and (all_users or passage.user == namespace.user)
            if own and passage.local <= namespace.local:
                yield passage

    async def scan_passages(self, source: str | None = None, origin: str | None = None) -> AsyncGenerator[Passage]:
        """Without `origin`, the passages of every owner and end user."""
        after = ""
        while page := await self._store.get_page(origin, after, 4 * BATCH_SIZE):
            for passage in page:
                if source in (None, passage.source):
                    yield passage
            after = page[-1].id

    async def _embed_passages(self, passages: Sequence[Passage]) -> None:
        if not passages:
            return
        with suppress(MoebusError):  # without an embedder, lexical and entity search still find them
            vectors = await self._embedder.embed([f"{passage.title}\n{passage.text}" for passage in passages])
            for passage, vector in zip(passages, vectors, strict=True):
                passage.vector = pack_vector(vector)

    async def _write_passages(self, passages: Sequence[Passage]) -> list[Passage]:
        if not passages:
            return []
        await self._store.put(
            [PassageRow(_add_index_fields(passage), passage.get_expiry(self._settings)) for passage in passages]
        )
        await self._record_change(passages)
        # A tombstone may have been written between the check and the write.
        valid = await self._filter_valid(passages)
        ids = {passage.id for passage in valid}
        await self._delete_passages([passage for passage in passages if passage.id not in ids])
        return valid

    async def _index_vectors(self, passages: Sequence[Passage]) -> None:
        for namespace in {passage.namespace for passage in passages}:
            if self._vectors and (own := [p for p in passages if p.vector and p.namespace == namespace]):
                expiries = [passage.get_expiry(self._settings) for passage in own]
                vectors = unpack_vectors([passage.vector for passage in own])
                await self._vectors.put(
                    get_collection_name(namespace), [passage.id for passage in own], [*vectors], expiries
                )

    async def _record_change(self, passages: Sequence[Passage]) -> None:
        for namespace in {passage.namespace for passage in passages if passage.kind == "document"}:
            await self._tombstones.record_change(namespace)

    async def _filter_valid(self, passages: Sequence[Passage]) -> list[Passage]:
        deleted_at = {
            origins: await self._tombstones.get_latest_time(origins) for origins in {tuple(p.origins) for p in passages}
        }
        now = time.time()
        return [p for p in passages if p.at >= deleted_at[tuple(p.origins)] and p.get_expiry(self._settings) > now]

    async def _delete_all(self, find: Callable[[], Awaitable[list[Passage]]]) -> int:
        count = 0
        while True:
            async with self._write_lock:
                if not (passages := await find()):
                    return count
                await self._delete_passages(passages)
            count += len(passages)

    async def _delete_passages(self, passages: Sequence[Passage]) -> None:
        for namespace in {passage.namespace for passage in passages}:
            ids = [passage.id for passage in passages if passage.namespace == namespace]
            await self._store.delete(ids)
            if self._vectors:
                with suppress(MemoryUnavailableError):  # an orphaned vector matches no passage, and expires
                    await self._vectors.delete(get_collection_name(namespace), ids)
        await self._record_change(passages)


def _merge_passages(new: Passage, old: Passage | None) -> Passage:
    if old is None:
        return new
    extracted = old if new.facts is None else new
    return replace(
        new if new.at >= old.at else old,
        learned_at=max(new.learned_at, old.learned_at),
        facts=extracted.facts,
        model=extracted.model,
        doubts=list(dict.fromkeys([*old.doubts, *new.doubts]))[-MAX_FEEDBACK_IDS:],
        vector=old.vector or new.vector,
    )


def _add_index_fields(passage: Passage) -> Passage:
    fact_entities = [normalize_entity(name) for fact in passage.facts or () for name in (fact.subject, fact.object)]
    passage.entities = list(
        filter(None, dict.fromkeys([get_subject(passage), *fact_entities, *extract_names(passage.text)]))
    )
    passage.terms = " ".join(extract_terms(f"{passage.title} {passage.text}"))
    return passage
