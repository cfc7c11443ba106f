"""The built-in embedding model, which runs in this process."""

import asyncio
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import structlog
from cachetools import FIFOCache

from moebus.core.errors import MoebusError
from moebus.local_stack.downloads import download_model_files, fetch_once

if TYPE_CHECKING:
    from numpy import float32
    from numpy.typing import NDArray

    Vectors = NDArray[float32]

log = structlog.get_logger()

MODEL = "Xenova/all-MiniLM-L6-v2"
WEIGHTS = "onnx/model_quantized.onnx"  # twice as fast as the full ones, with nearly the same vectors
DIMENSIONS = 384
MAX_TOKENS = 512  # `model_max_length` in its tokenizer_config.json
MAX_CHARS = 2000  # the model truncates at MAX_TOKENS, so longer text would only add tokenization time
RETRY_LOAD_AFTER_S = 300.0
QUERY_CACHE_SIZE = 1024
MAX_WAITING_QUERIES = 16  # beyond this, queueing would cost a request more time than its vector saves

# Separate executors, so that a query never waits behind a document. Each starts its thread on first use.
_QUERY_EXECUTOR = ThreadPoolExecutor(1, "embed-query")
_DOCUMENT_EXECUTOR = ThreadPoolExecutor(1, "embed-document")


class LocalEmbedder:
    """Vectors have length 1. The model is fetched and loaded on first use, off the event loop."""

    def __init__(self) -> None:
        self._loading: Future[Any] | None = None
        self._loading_since = 0.0
        self._cache: FIFOCache[str, Future[Vectors]] = FIFOCache(QUERY_CACHE_SIZE)
        self._waiting: set[Future[Vectors]] = set()

    def warm_up(self) -> bool:
        """Start loading, and return whether the model is ready, so that optional lookups need not wait for it."""
        loading = self._start_loading()
        return loading.done() and not loading.exception()

    async def embed(self, texts: Sequence[str]) -> Vectors:
        """Return one row per text. Raises MoebusError if the model cannot be loaded."""
        model = await self._wait_for_model()
        import numpy

        rows = [await asyncio.wrap_future(_DOCUMENT_EXECUTOR.submit(_embed_text, model, text)) for text in texts]
        return numpy.array(rows, numpy.float32).reshape(-1, DIMENSIONS)

    async def count_tokens(self, texts: Sequence[str]) -> list[int | None]:
        """The count is None for a text that the model would truncate."""
        model = await self._wait_for_model()
        return await asyncio.wrap_future(
            _DOCUMENT_EXECUTOR.submit(lambda: [_count_tokens(model, text) for text in texts])
        )

    async def embed_query(self, text: str) -> Vectors:
        """The semantic cache, the router and the graph all embed the same query, so recent vectors are cached."""
        model, text = await self._wait_for_model(), text[:MAX_CHARS]
        if (future := self._cache.get(text)) is None:
            future = self._cache[text] = _QUERY_EXECUTOR.submit(_embed_text, model, text)
            self._waiting.add(future)
            future.add_done_callback(self._waiting.discard)
        return future.result() if future.done() else await asyncio.shield(asyncio.wrap_future(future))

    def is_cached(self, text: str) -> bool:
        return text[:MAX_CHARS] in self._cache

    def has_capacity(self, text: str) -> bool:
        return len(self._waiting) < MAX_WAITING_QUERIES or self.is_cached(text)

    def is_ready_for(self, text: str) -> bool:
        """False while the model is loading, unavailable or overloaded."""
        return self.warm_up() and self.has_capacity(text)

    async def embed_if_ready(self, text: str) -> Vectors | None:
        return await self.embed_query(text) if self.is_ready_for(text) else None

    async def embed_in_background(self, text: str) -> Vectors:
        """Embed an earlier request's text without delaying queries."""
        return await self.embed_query(text) if self.is_cached(text) else (await self.embed([text]))[0]

    def _start_loading(self) -> Future[Any]:
        loading = self._loading
        retry_is_due = time.monotonic() - self._loading_since > RETRY_LOAD_AFTER_S
        if loading is None or (retry_is_due and loading.done() and loading.exception()):
            loading = self._loading = Future()
            self._loading_since = time.monotonic()
            # A daemon, so that a slow download never holds up the process's exit.
            threading.Thread(target=_fetch_and_load, args=[loading], name="embed-fetch", daemon=True).start()
        return loading

    async def _wait_for_model(self) -> Any:
        loading = self._start_loading()
        try:
            return loading.result() if loading.done() else await asyncio.shield(asyncio.wrap_future(loading))
        except Exception as error:  # the hub's client and the runtime share no base class
            raise MoebusError("unavailable", f"The embedding model {MODEL} could not be loaded.") from error


def _fetch_and_load(loading: Future[Any]) -> None:
    try:
        loading.set_result(_QUERY_EXECUTOR.submit(_load_model, fetch_once("embedder-int8", _download_model)).result())
    except Exception as error:  # noqa: BLE001 - download and ONNX errors share no base class
        if threading.main_thread().is_alive():
            log.warning("the embedding model could not be loaded", model=MODEL, error=repr(error))
        loading.set_exception(error)


def _download_model(directory: Path) -> None:
    names = ("config", "tokenizer", "tokenizer_config", "special_tokens_map")
    download_model_files(MODEL, [*(f"{name}.json" for name in names), WEIGHTS], directory)


@cache
def _load_model(directory: Path) -> Any:
    import onnxruntime
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    onnxruntime.disable_telemetry_events()
    if all(supported["model"] != MODEL for supported in TextEmbedding.list_supported_models()):
        TextEmbedding.add_custom_model(MODEL, PoolingType.MEAN, True, ModelSource(hf=MODEL), DIMENSIONS, WEIGHTS)
    return TextEmbedding(MODEL, specific_model_path=str(directory), cache_dir=str(directory), threads=1)


def _count_tokens(model: Any, text: str) -> int | None:
    tokens: int = model.token_count(text[:MAX_CHARS])
    return None if len(text) > MAX_CHARS or tokens >= MAX_TOKENS else tokens


def _embed_text(model: Any, text: str) -> Vectors:
    (vector,) = model.embed([text[:MAX_CHARS]])
    return vector.astype("float32")  # type: ignore[no-any-return]
