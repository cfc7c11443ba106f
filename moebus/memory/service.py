"""The answer cache and the knowledge graph, with their stores and background tasks."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import orjson

from moebus.config.settings import Config
from moebus.core.digest import digest
from moebus.core.errors import SetupError
from moebus.core.tasks import cancel_tasks, run_periodically
from moebus.memory.cache.answer_cache import AnswerCache
from moebus.memory.cache.entry import CacheEntry
from moebus.memory.cache.semantic_index import QuestionIndex
from moebus.memory.cache.verifier import VerifierRegistry
from moebus.memory.errors import MemoryUnavailableError
from moebus.memory.graph.passage import Namespace, Passage
from moebus.memory.graph.protocols import GraphStore
from moebus.memory.graph.retrieval import Retriever
from moebus.memory.graph.sqlite import SqliteGraphStore
from moebus.memory.graph.writer import KnowledgeGraph
from moebus.memory.provenance import Provenance, ProvenanceStore
from moebus.memory.tombstones import Tombstones
from moebus.memory.vector_store import ChromaServer, EmbeddedChroma, VectorStore
from moebus.providers.local_embedder import LocalEmbedder
from moebus.store.protocols import KeyValueStore, StoreUnavailableError

SWEEP_INTERVAL_S = 3600.0
CHECK_TIMEOUT_S = 3.0
EXTRACTION_ERROR_TTL_S = 3600
LAST_REQUEST_TTL_S = 24 * 3600
FIRST_SWEEP_DELAY_S = 60.0


@dataclass(slots=True)
class DeletionCounts:
    passages: int
    answers: int


class WriteBatcher[T]:
    """Combines small writes, since a store takes nearly as long for one item as for fifty.

    A single write starts at once. Those that arrive during it, or within `interval_s`, form the next batch.
    """

    def __init__(self, write: Callable[[Sequence[T]], Awaitable[object]], interval_s: float) -> None:
        self._interval_s = interval_s
        self._write = write
        self._pending: list[T] = []
        self._next_flush: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._lock = asyncio.Lock()
        self._next_write_at = 0.0

    async def add(self, items: Sequence[T]) -> None:
        """Returns once they are written, and raises what their batch raised."""
        self._pending += items
        if self._next_flush is None:
            self._next_flush = asyncio.create_task(self._flush())
            self._tasks.add(self._next_flush)
            self._next_flush.add_done_callback(self._tasks.discard)
        await asyncio.shield(self._next_flush)

    async def close(self) -> None:
        await cancel_tasks(self._tasks)

    async def _flush(self) -> None:
        async with self._lock:
            await asyncio.sleep(max(0, self._next_write_at - time.monotonic()))
            batch, self._pending, self._next_flush = self._pending, [], None
            self._next_write_at = time.monotonic() + self._interval_s
            await self._write(batch)


class MemoryService:
    """Stores and models are opened on first use."""

    def __init__(
        self,
        config: Config,
        store: KeyValueStore,
        data_dir: Path,
        embedder: LocalEmbedder,
        environment: Mapping[str, str],
        *,
        read_only: bool = False,
    ) -> None:
        self._store = store
        self._learner_starts_at = time.monotonic() + config.tuning.learner_start_delay_s
        self._sweeper: asyncio.Task[None] | None = None
        for name in ("chroma_ca_file", "neo4j_ca_file"):
            if (path := getattr(config, name)) and not path.is_file():
                raise SetupError(f"{name}: there is no file {path}. Check the path.")
        self._graph_store = _open_graph(config, data_dir, environment)
        self._vectors: VectorStore | None = None
        if config.chroma:
            self._vectors = ChromaServer(config.chroma, config.chroma_ca_file, environment)
        elif not (config.kafka or read_only):  # embedded Chroma serves one process: a reader would lock the server out
            self._vectors = EmbeddedChroma(data_dir / "chroma")
        self.tombstones = Tombstones(store)
        self.provenance = ProvenanceStore(store, config.cache.ttl_hours * 3600)
        self.verifiers = VerifierRegistry(store, config.cache.verifier)
        self.graph = KnowledgeGraph(self._graph_store, self._vectors, embedder, self.tombstones, config.graph)
        self.retriever = Retriever(self._graph_store, self._vectors, embedder, self.tombstones, config.graph)
        question_index = None
        if self._vectors and config.cache.semantic:
            question_index = QuestionIndex(store, self._vectors, embedder, config)
        self.cache = AnswerCache(store, question_index, self.tombstones, self.retriever, config.cache)
        self.learner_semaphore = asyncio.Semaphore(config.graph.learner_concurrency)
        self._index_batcher = WriteBatcher(self.cache.index_queries, config.tuning.memory_write_interval_s)
        self._passage_batcher = WriteBatcher(self.graph.add, config.tuning.memory_write_interval_s)

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            await cancel_tasks([self._sweeper])
            for component in (self._index_batcher, self._passage_batcher, self.verifiers, self._graph_store):
                await component.close()
            if self._vectors:
                await self._vectors.close()

    def start_sweeper(self) -> None:
        """Only a process that writes calls this. A read-only one, such as a replay, must not delete expired data."""
        self._sweeper = self._sweeper or asyncio.create_task(self._run_sweeper())

    async def _run_sweeper(self) -> None:
        await asyncio.sleep(FIRST_SWEEP_DELAY_S)  # a process may exit before SWEEP_INTERVAL_S has passed
        with suppress(StoreUnavailableError):
            await self.delete_expired()
        await run_periodically(SWEEP_INTERVAL_S, self.delete_expired)

    def is_learner_ready(self) -> bool:
        """False during `learner_start_delay_s`: a process that `moebus ask` started is about to get a request."""
        return time.monotonic() > self._learner_starts_at

    async def store_answer(self, entry: CacheEntry) -> None:
        await self.cache.put(entry)
        if self.cache.is_searchable(entry.query):
            await self._index_batcher.add([entry.query])

    async def store_passages(self, passages: Sequence[Passage]) -> None:
        await self._passage_batcher.add(passages)

    async def delete_expired(self) -> None:
        await self.graph.delete_expired(time.time())
        if self._vectors:
            await self._vectors.delete_expired(time.time())

    async def delete_origin(self, owner: str, origin: str, before: float) -> DeletionCounts:
        """Delete all data derived from `origin` earlier than `before`. A tombstone blocks late writes."""
        await self.tombstones.write_tombstone(origin, before)
        answers = await self.cache.purge_origin(owner, origin, before)
        return DeletionCounts(await self.graph.purge_origin(origin, before), answers)

    async def reject_answer(self, owner: str, request_id: str, provenance: Provenance, at: float) -> None:
        """Apply negative feedback: delete the answer and its facts, and lower the trust of its prompt's passages."""
        namespace = Namespace(owner, provenance.user)
        origin = provenance.get_origin(owner, request_id)
        await self.tombstones.write_tombstone(origin, at)
        if provenance.key:
            await self.cache.remove(provenance.key, origin)
        await self.graph.purge_origin(origin, at)
        await self.graph.record_negative_feedback(namespace, provenance.told, request_id)

    async def record_request(self, namespace: Namespace, request_id: str, fingerprint: object) -> bool:
        """Return whether it repeats the end user's last request. A redelivery has the same id, and is no repeat."""
        key, current = f"memory:last:{namespace.id}", digest(fingerprint)
        previous, _, first_id = (await self._store.get(key) or b"").decode().partition(" ")
        if previous != current:
            await self._store.set(key, f"{current} {request_id}".encode(), LAST_REQUEST_TTL_S)
        return previous == current and first_id != request_id

    async def record_extraction_error(self, origin: str, message: str) -> None:
        await self._store.set(f"memory:trouble:{origin}", orjson.dumps([time.time(), message]), EXTRACTION_ERROR_TTL_S)

    async def get_extraction_error(self, origin: str, since: float) -> str | None:
        """The learner's last error for the document `origin`, unless it is older than `since`."""
        at, message = orjson.loads(await self._store.get(f"memory:trouble:{origin}") or b"[0, null]")
        return message if at >= since else None

    async def check_readiness(self) -> list[str]:
        """An error message for each unavailable server."""
        checks = (
            {"Neo4j": self._graph_store.find_nonempty_origins([""])}
            if not isinstance(self._graph_store, SqliteGraphStore)
            else {}
        )
        if isinstance(self._vectors, ChromaServer):
            checks["Chroma"] = self._vectors.list_collections()
        errors = []
        for name, check in checks.items():
            try:
                await asyncio.wait_for(check, CHECK_TIMEOUT_S)
            except (MemoryUnavailableError, TimeoutError) as error:
                errors.append(str(error) or f"{name} does not reply.")
        return errors


def _open_graph(config: Config, data_dir: Path, environment: Mapping[str, str]) -> GraphStore:
    if not config.neo4j:
        return SqliteGraphStore(data_dir / "graph.db")
    from moebus.memory.graph.neo4j import Neo4jGraphStore

    return Neo4jGraphStore(config.neo4j, config.neo4j_ca_file, environment)
