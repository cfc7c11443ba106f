"""The answer cache. Answers are in the key-value store; vector search only selects candidates for the verifier."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import orjson

from moebus.config.memory import CacheSettings
from moebus.core.digest import digest
from moebus.memory.cache.entry import MIN_CONFIDENCE, UNJUDGED, CacheEntry, CacheQuery, build_entry_key, read_entries
from moebus.memory.cache.semantic_index import QuestionIndex, build_group_key
from moebus.memory.graph.retrieval import Retriever
from moebus.memory.question_heuristics import may_be_paraphrase
from moebus.memory.tombstones import Tombstones
from moebus.store.protocols import KeyValueStore

MAX_ANSWER_CHARS = 200_000
MAX_CLOCK_SKEW_S = 2.0  # between processes
BATCH_SIZE = 500


@dataclass
class AnswerCache:
    """Each owner has a ring buffer of `max_entries` slots, which bounds its entries and lets them be listed."""

    _store: KeyValueStore
    _index: QuestionIndex | None  # None leaves only exact matches
    _tombstones: Tombstones
    _retriever: Retriever
    _settings: CacheSettings

    def is_searchable(self, query: CacheQuery) -> bool:
        return query.semantic and self._index is not None

    async def get(self, query: CacheQuery) -> CacheEntry | None:
        """The servable entry whose normalised question equals that of `query`."""
        entry = await self._read_entry(query.key)
        return entry if entry and await self._is_servable(entry) else None

    async def may_have_similar(self, query: CacheQuery) -> bool:
        """A precheck for `find_similar` that computes no embedding."""
        return self.is_searchable(query) and await self._store.exists(build_group_key(query))

    async def find_similar(self, query: CacheQuery, limit: int) -> list[CacheEntry]:
        """Entries with similar questions. The caller must verify an entry before serving it."""
        keys = await self._index.find_neighbours(query) if self._index else []
        entries = [
            entry
            for entry in await read_entries(self._store, [key for key in keys if key != query.key])
            if entry.query.scope == query.scope and may_be_paraphrase(entry.query.question, query.question)
        ]
        return [entry for entry in entries[:limit] if await self._is_servable(entry)]

    async def put(self, entry: CacheEntry) -> None:
        """Idempotent. An older answer never replaces a newer one."""
        ttl_s = entry.get_expiry(self._settings) - time.time()
        if ttl_s <= 0 or len(entry.answer) > MAX_ANSWER_CHARS:
            return
        old = await self._read_entry(entry.query.key)
        is_newly_judged = old and old.at == entry.at and old.confidence == UNJUDGED != entry.confidence
        if (old and old.at >= entry.at and not is_newly_judged) or await self._tombstones.is_invalidated(
            entry.origins, entry.at
        ):
            return
        if old and old.query.semantic:  # the old vector remains, and must be deleted with this entry
            entry = replace(entry, query=replace(entry.query, semantic=True))
        slot = old.slot if old else await self._allocate_slot(entry.query)
        await self._store.set(build_entry_key(entry.query.key), orjson.dumps(replace(entry, slot=slot)), ttl_s)

    async def index_queries(self, queries: Sequence[CacheQuery]) -> None:
        """Add stored entries to the semantic index."""
        if self._index:
            entries = await read_entries(self._store, [query.key for query in queries if query.semantic])
            await self._index.add([entry.query for entry in entries])

    async def remove(self, key: str, origin: str) -> None:
        """Delete the entry `key` and its vector, if it is derived from `origin`."""
        if (entry := await self._read_entry(key)) and origin in entry.origins:
            await self._delete_entries([entry])

    async def purge_origin(self, owner: str, origin: str, before: float) -> int:
        ring = await self._store.get_fields(_build_ring_key(owner))
        groups = dict(slot_value.decode().split() for slot, slot_value in ring.items() if slot.isdigit())
        keys, count = list(groups), 0
        for start in range(0, len(keys), BATCH_SIZE):
            entries = await read_entries(self._store, batch := keys[start : start + BATCH_SIZE])
            for key in set(batch) - {entry.query.key for entry in entries}:
                await self._drop_expired(key, groups[key])
            count += await self._delete_entries(
                [entry for entry in entries if origin in entry.origins and entry.at < before]
            )
            await asyncio.sleep(0)
        return count

    async def _is_servable(self, entry: CacheEntry) -> bool:
        if entry.confidence < MIN_CONFIDENCE or any(await self._tombstones.find_withheld([(entry.origins, entry.at)])):
            return False
        namespace = entry.query.namespace
        changed_at = 0 if entry.documents is None else await self._tombstones.get_last_change(namespace)
        if not changed_at or changed_at + MAX_CLOCK_SKEW_S < entry.checked_at:
            return True
        # Documents changed after `checked_at`. The entry is valid if retrieval still returns the same passages.
        now, result = time.time(), await self._retriever.search(namespace, entry.query.question)
        if not result.complete:
            return False
        if set(result.documents) != set(entry.documents or ()):
            await self._delete_entries([entry])
            return False
        checked = orjson.dumps(replace(entry, checked_at=now))
        ttl_s = max(entry.get_expiry(self._settings) - time.time(), 0.001)
        await self._store.compare_and_swap(build_entry_key(entry.query.key), orjson.dumps(entry), checked, ttl_s)
        return True

    async def _allocate_slot(self, query: CacheQuery) -> int:
        ring, ttl = _build_ring_key(query.owner), self._settings.ttl_hours * 3600
        slot = await self._store.increment_field(ring, "taken", 1, ttl) % self._settings.max_entries
        if slot_value := await self._store.get_field(ring, str(slot)):
            key, group = slot_value.decode().split()
            if not (entry := await self._read_entry(key)):
                await self._drop_expired(key, group)
            elif entry.slot == slot:
                await self._evict_entry(entry.query)
        await self._store.set_field(ring, str(slot), f"{query.key} {build_group_key(query)}".encode(), ttl)
        return slot

    async def _drop_expired(self, key: str, group: str) -> None:
        """Vectors that are already in Chroma are left to its expiry sweep."""
        if self._index:
            await self._store.delete_field(group, key)

    async def _read_entry(self, key: str) -> CacheEntry | None:
        return next(iter(await read_entries(self._store, [key])), None)

    async def _evict_entry(self, query: CacheQuery) -> None:
        await self._store.delete(build_entry_key(query.key))
        if self._index and query.semantic:
            await self._index.remove(query)

    async def _delete_entries(self, entries: Sequence[CacheEntry]) -> int:
        for entry in entries:
            await self._evict_entry(entry.query)
        if self._index and entries:
            await self._index.flush_deletes()
        return len(entries)


def _build_ring_key(owner: str) -> str:
    return f"answers:ring:{digest(owner)}"
