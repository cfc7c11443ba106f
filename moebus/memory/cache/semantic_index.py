"""Find the nearest neighbours of a question among the cached questions.

Only questions of one *group* (same scope and same numbers) can share an answer, so a group's first question needs no
vector yet. A group's newest vectors are buffered in the key-value store, where a lookup scans them, and are flushed
to Chroma in a batch, since one insert takes as long as a dozen.
"""

from collections.abc import Awaitable, Sequence
from contextlib import suppress
from hashlib import shake_128
from typing import TYPE_CHECKING, Any

from moebus.config.settings import Config
from moebus.core.digest import digest
from moebus.core.errors import MoebusError
from moebus.core.tasks import gather_or_cancel
from moebus.memory.cache.entry import CacheQuery, read_entries
from moebus.memory.errors import MemoryUnavailableError
from moebus.memory.question_heuristics import extract_numbers
from moebus.memory.vector_store import VectorStore, pack_vector, unpack_vectors
from moebus.providers.local_embedder import DIMENSIONS, LocalEmbedder
from moebus.store.protocols import KeyValueStore

if TYPE_CHECKING:
    from moebus.providers.local_embedder import Vectors

MAX_NEIGHBOURS = 8
SHARED_VECTOR_TTL_S = 300
# A group is a hash from entry keys to buffered vectors. It also has this field once any vectors are in Chroma.
FLUSHED_FIELD = "moved"


class QuestionIndex:
    def __init__(self, store: KeyValueStore, vectors: VectorStore, embedder: LocalEmbedder, config: Config) -> None:
        # On Kafka, a lookup stores its vector for the other process that will store the answer.
        self._shares_vectors = bool(config.kafka)
        self._store = store
        self._vectors = vectors
        self._embedder = embedder
        self._settings, self._tuning = config.cache, config.tuning
        self._ttl = config.cache.ttl_hours * 3600
        self._pending_deletes: dict[str, str] = {}  # keys whose vectors Chroma has yet to delete, and their owners

    async def find_neighbours(self, query: CacheQuery) -> list[str]:
        """The keys of entries within `max_distance`, nearest first. There are none while the embedder is not ready."""
        if not self._embedder.is_ready_for(query.question):
            return []
        group = build_group_key(query)
        reads: list[Awaitable[Any]] = [self._embed_query(query), self._read_group(group)]
        vector, (keys, rows, flushed) = await gather_or_cancel(*reads)
        distances = dict(zip(keys, (1 - rows @ vector).tolist(), strict=True))
        if flushed:
            distances |= await self._vectors.find_nearest(
                _get_collection_name(query.owner), _flip_signs(vector, group), MAX_NEIGHBOURS
            )
        neighbours = [key for key, distance in distances.items() if distance <= self._settings.max_distance]
        return sorted(neighbours, key=distances.__getitem__)[:MAX_NEIGHBOURS]

    async def add(self, queries: Sequence[CacheQuery]) -> None:
        """The entries of `queries` must already be stored."""
        self._embedder.warm_up()  # a lookup does not wait for the model to load
        groups: dict[str, list[CacheQuery]] = {}
        for query in queries:
            self._pending_deletes.pop(query.key, None)
            groups.setdefault(build_group_key(query), []).append(query)
        for group, members in groups.items():
            with suppress(MoebusError):  # exact matches work without an embedder
                await self._add_to_group(group, members)

    async def remove(self, query: CacheQuery) -> None:
        """Chroma's deletes are slow and a full cache evicts on every write, so they are batched."""
        await self._store.delete_field(build_group_key(query), query.key)
        if self._shares_vectors:
            await self._store.delete(_build_vector_key(query.key))
        self._pending_deletes[query.key] = query.owner
        if len(self._pending_deletes) >= self._tuning.vector_delete_batch_size:
            await self.flush_deletes()

    async def flush_deletes(self) -> None:
        removed, self._pending_deletes = self._pending_deletes, {}
        for owner in set(removed.values()):
            with suppress(MemoryUnavailableError):  # an orphaned vector matches no entry, and expires
                await self._vectors.delete(
                    _get_collection_name(owner), [key for key in removed if removed[key] == owner]
                )

    async def _add_to_group(self, group: str, queries: Sequence[CacheQuery]) -> None:
        """Each write renews the group's TTL, so it also deletes the vectors of expired entries."""
        stored, added = await self._store.get_fields(group), {query.key for query in queries}
        entries = await read_entries(self._store, list(added | stored.keys() - {FLUSHED_FIELD}))
        buffered = {entry.query.key: stored.get(entry.query.key, b"") for entry in entries}
        # A group's only question gets a vector only if the embedder has it cached from the graph or classifier.
        if len(buffered) > 1 or FLUSHED_FIELD in stored or self._embedder.is_cached(queries[0].question):
            await self._embed_missing(buffered)
        if len(buffered) >= self._tuning.vector_insert_batch_size:
            await self._flush_group(group, buffered)
            buffered = {}
        for key in stored.keys() - buffered.keys() - {FLUSHED_FIELD}:
            await self._store.delete_field(group, key)
        for key, vector in buffered.items():
            if key in added or vector != stored[key]:
                await self._store.set_field(group, key, vector, self._ttl)

    async def _embed_query(self, query: CacheQuery) -> Vectors:
        vector = await self._embedder.embed_query(query.question)
        if self._shares_vectors:
            await self._store.set(_build_vector_key(query.key), pack_vector(vector).encode(), SHARED_VECTOR_TTL_S)
        return vector

    async def _read_group(self, group: str) -> tuple[list[str], Vectors, bool]:
        """The buffered keys and vectors, and whether Chroma has more."""
        buffered = await self._store.get_fields(group)
        flushed = buffered.pop(FLUSHED_FIELD, None)
        await self._embed_missing(buffered)
        return list(buffered), unpack_vectors([*buffered.values()]), bool(flushed)

    async def _embed_missing(self, buffered: dict[str, bytes]) -> None:
        """Embed the keys in `buffered` that have no vector. Remove those whose entry no longer exists."""
        if missing_keys := [key for key, vector in buffered.items() if not vector]:
            for key in missing_keys:
                del buffered[key]
            queries = [entry.query for entry in await read_entries(self._store, missing_keys)]
            shared_vectors = await self._store.get_many([_build_vector_key(query.key) for query in queries])
            for query, vector in zip(queries, shared_vectors, strict=True):
                buffered[query.key] = (
                    vector or pack_vector(await self._embedder.embed_in_background(query.question)).encode()
                )

    async def _flush_group(self, group: str, buffered: dict[str, bytes]) -> None:
        if entries := await read_entries(self._store, list(buffered)):
            keys = [entry.query.key for entry in entries]
            vectors = _flip_signs(unpack_vectors([buffered[key] for key in keys]), group)
            expiries = [entry.get_expiry(self._settings) for entry in entries]
            await self._vectors.put(_get_collection_name(entries[0].query.owner), keys, [*vectors], expiries)
            await self._store.set_field(group, FLUSHED_FIELD, b"1", self._ttl)


def _flip_signs(vectors: Vectors, group: str) -> Vectors:
    """Flip the signs of dimensions derived from `group`. This preserves distances within it and separates groups.

    An unfiltered query then finds a group's neighbours. A filtered query is several times slower.
    """
    import numpy

    flips = numpy.frombuffer(shake_128(group.encode()).digest(DIMENSIONS), numpy.int8) < 0
    return numpy.where(flips, -vectors, vectors)


def build_group_key(query: CacheQuery) -> str:
    return f"answers:group:{digest(query.scope, extract_numbers(query.question))}"


def _build_vector_key(key: str) -> str:
    return f"answers:vector:{key}"


def _get_collection_name(owner: str) -> str:
    return f"answers-{digest(owner)}"
