"""Nearest-neighbour search on embedded Chroma or a Chroma server. Only ids and vectors are stored, never text."""

import asyncio
import base64
import os
import ssl
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import getproxies

from filelock import FileLock, Timeout

from moebus.core.tasks import cancel_tasks
from moebus.memory.errors import MemoryUnavailableError
from moebus.memory.hnsw_files import zero_unused_slots
from moebus.providers.local_embedder import DIMENSIONS, MODEL

if TYPE_CHECKING:
    from moebus.providers.local_embedder import Vectors

# Collection names include the format version and the model, so vectors of different models are never compared.
PREFIX = f"moebus1-{MODEL.rpartition('/')[2]}-"
INDEX_METADATA = {"hnsw:space": "cosine"}
TIMEOUT_S = 30.0
PAGE_SIZE = 100


def pack_vector(vector: Vectors) -> str:
    """Quantise to one byte per dimension, as base64, for storage outside Chroma."""
    return base64.b64encode((vector * (127 / abs(vector).max())).round().astype("int8").tobytes()).decode()


def unpack_vectors(packed: Sequence[str | bytes]) -> Vectors:
    """One normalised row per item of `packed`. An empty item gives zeros."""
    import numpy

    data = b"".join(base64.b64decode(encoded) or bytes(DIMENSIONS) for encoded in packed)
    rows = numpy.frombuffer(data, numpy.int8).reshape(-1, DIMENSIONS).astype(numpy.float32)
    rows /= numpy.linalg.norm(rows, axis=1, keepdims=True).clip(min=1)
    return rows


class VectorStore(ABC):
    """Connects on first use. Raises MemoryUnavailableError during an outage. A missing collection reads as empty."""

    def __init__(self, description: str) -> None:
        self._description = description
        self._client: Any = None
        self._connecting: asyncio.Task[None] | None = None
        self._collections: dict[str, Any] = {}

    async def put(self, collection: str, ids: Sequence[str], vectors: list[Vectors], expires: Sequence[float]) -> None:
        metadatas = [{"expires": at} for at in expires]
        await self._call_collection(collection, "upsert", ids=list(ids), embeddings=vectors, metadatas=metadatas)

    async def find_nearest(self, collection: str, vector: Vectors, limit: int) -> dict[str, float]:
        """Ids and their cosine distances, nearest first."""
        result = await self._call_collection(
            collection, "query", query_embeddings=[vector], n_results=limit, include=["distances"]
        )
        return dict(zip(result["ids"][0], result["distances"][0], strict=True)) if result else {}

    async def delete(self, collection: str, ids: Sequence[str]) -> None:
        await self._call_collection(collection, "delete", ids=list(ids))

    async def delete_expired(self, now: float) -> None:
        for name in await self.list_collections():
            await self._call_collection(name, "delete", where={"expires": {"$lte": now}})

    async def list_collections(self) -> list[str]:
        names: list[str] = []
        with self._convert_errors():
            if client := await self._get_client(create=False):
                while page := await self._execute(client, "list_collections", limit=PAGE_SIZE, offset=len(names)):
                    names += [collection.name for collection in page]
        return [name.removeprefix(PREFIX) for name in names if name.startswith(PREFIX)]

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def _connect(self) -> None:
        """Set `_client`."""

    @abstractmethod
    async def _execute(self, target: Any, method: str, **arguments: Any) -> Any:
        """Call a method of the client or of a collection."""

    async def _get_client(self, *, create: bool) -> Any:
        if not self._client:
            if not self._connecting or self._connecting.done():
                self._connecting = asyncio.create_task(self._connect())
                self._connecting.add_done_callback(lambda task: task.cancelled() or task.exception())
            await asyncio.shield(self._connecting)  # importing chromadb takes longer than a lookup's timeout
        return self._client

    async def _call_collection(self, name: str, method: str, **arguments: Any) -> Any:
        """Only `upsert` creates a missing collection. Other methods then return None."""
        create = method == "upsert"
        with self._convert_errors():
            if not (client := await self._get_client(create=create)):
                return None
            from chromadb.errors import NotFoundError

            try:
                if name not in self._collections:
                    getter, options = ("get_or_create", {"metadata": INDEX_METADATA}) if create else ("get", {})
                    self._collections[name] = await self._execute(
                        client, f"{getter}_collection", name=PREFIX + name, embedding_function=None, **options
                    )
                return await self._execute(self._collections[name], method, **arguments)
            except NotFoundError:
                self._collections.pop(name, None)
                if create:
                    raise
                return None

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except MemoryUnavailableError:
            raise
        except Exception as error:  # Chroma's errors share no base class
            raise MemoryUnavailableError(f"{self._description}: {str(error)[:200] or 'no reply'}") from error


class EmbeddedChroma(VectorStore):
    """Runs on its own threads. Only one process may have `directory` open."""

    def __init__(self, directory: Path) -> None:
        super().__init__(f"Chroma in {directory}")
        self._directory = directory
        self._lock = FileLock(directory.with_suffix(".lock"), thread_local=False)
        self._reader, self._writer = ThreadPoolExecutor(2, "chroma-read"), ThreadPoolExecutor(1, "chroma-write")
        self._loaded_ids: set[object] = set()

    async def close(self) -> None:
        if self._lock.is_locked:
            await asyncio.to_thread(self._reader.shutdown, cancel_futures=True)
            await asyncio.wrap_future(self._writer.submit(lambda: self._client and self._client.close()))
            self._lock.release()
        self._reader.shutdown(wait=False)
        self._writer.shutdown(wait=False)

    async def _get_client(self, *, create: bool) -> Any:
        return await super()._get_client(create=create) if create or self._client or self._directory.exists() else None

    async def _connect(self) -> None:
        def open_client() -> None:
            import chromadb

            zero_unused_slots(self._directory)
            settings = chromadb.config.Settings(anonymized_telemetry=False)
            self._client = chromadb.PersistentClient(self._directory, settings)

        try:
            if not self._lock.is_locked:
                self._lock.acquire(timeout=0)
        except Timeout:
            raise MemoryUnavailableError(f"Another process is using {self._directory}.") from None
        await asyncio.wrap_future(self._writer.submit(open_client))

    async def _execute(self, target: Any, method: str, **arguments: Any) -> Any:
        executor = self._reader if method in ("query", "get_collection") else self._writer
        call = partial(getattr(target, method), **arguments)
        if target is self._client or target.id in self._loaded_ids:
            return await asyncio.wrap_future(executor.submit(call))
        return await asyncio.wrap_future(self._writer.submit(self._load_collection, target.id, call))

    def _load_collection(self, collection_id: object, call: Callable[[], Any]) -> Any:
        """A collection's first call in a process may create its index files, even if it only reads."""
        try:
            result = call()
        finally:
            zero_unused_slots(self._directory)
        self._loaded_ids.add(collection_id)
        return result


class ChromaServer(VectorStore):
    def __init__(self, url: str, ca_file: Path | None, environment: Mapping[str, str]) -> None:
        parts = urlsplit(url.rstrip("/"))
        address = parts.netloc.rpartition("@")[2]
        super().__init__(f"Chroma at {address}")
        self._url = f"{parts.scheme}://{address}{parts.path}"  # httpx logs URLs, so a password goes in a header
        self._ca_file = ca_file
        self._headers = {}
        if token := environment.get("CHROMA_TOKEN"):
            self._headers = {"x-chroma-token": token, "authorization": f"Bearer {token}"}
        if parts.username:
            credentials = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
            self._headers["authorization"] = f"Basic {base64.b64encode(credentials).decode()}"
        self._exit_stack = AsyncExitStack()
        # The client has no option to ignore the environment's proxies, which must not get the token or the vectors.
        if (proxies := getproxies()) and proxies.get("no") != "*":
            os.environ["no_proxy"] = f"{proxies.get('no', '')},{parts.scheme}://{address}".lstrip(",")

    async def close(self) -> None:
        await cancel_tasks([self._connecting])
        await self._exit_stack.aclose()

    async def _connect(self) -> None:
        chromadb = await asyncio.to_thread(import_module, "chromadb")
        api = await asyncio.to_thread(import_module, "chromadb.api.async_fastapi")
        settings = chromadb.config.Settings(
            anonymized_telemetry=False, chroma_server_host=self._url, chroma_server_http_port=8000
        )
        # By default the client verifies no certificate. It passes this value to httpx.
        settings.chroma_server_ssl_verify = await asyncio.to_thread(ssl.create_default_context, cafile=self._ca_file)
        # The client has no `close`. All instances of this class share its connections, and close them on exit.
        self._exit_stack = AsyncExitStack()
        self._exit_stack.push_async_exit(api.AsyncFastAPI(chromadb.config.System(settings)))
        async with asyncio.timeout(TIMEOUT_S):
            self._client = await chromadb.AsyncHttpClient(self._url, headers=self._headers, settings=settings)

    async def _execute(self, target: Any, method: str, **arguments: Any) -> Any:
        async with asyncio.timeout(TIMEOUT_S):  # the client has none
            return await getattr(target, method)(**arguments)
