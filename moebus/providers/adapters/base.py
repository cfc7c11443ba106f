"""The interface of a provider protocol. Its defaults are those of an OpenAI-compatible server."""

import asyncio
import re
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar
from urllib.parse import urlsplit

import aiohttp
from cachetools import LRUCache

from moebus.config.providers import Capabilities
from moebus.core.chat import ChatRequest
from moebus.core.errors import SetupError
from moebus.dialects.embeddings import EmbeddingInput, EmbeddingTask
from moebus.dialects.protocols import Json, ReplyReader, UnreadableReplyError, UpstreamError, UpstreamRequest
from moebus.providers.failure import AttemptError
from moebus.providers.presets import Preset, get_presets
from moebus.providers.targets import Provider, Target
from moebus.providers.transport import Transport

MAX_REQUEST_SHAPES = 256
METADATA_TIMEOUT_S = 3.0
SERVER_KINDS = ("vllm", "llamacpp")  # these servers report their name in a listed model's `owned_by`

type Vectors = list[list[float]]
type Prepared = tuple[UpstreamRequest, ReplyReader]


@dataclass(slots=True)
class ModelCapabilities:
    """None means unknown."""

    preset: Preset  # of the detected server, which may differ from the configured kind
    context_window: int | None = None
    max_output: int | None = None
    num_ctx: int | None = None
    tools: bool | None = None
    parallel_tools: bool | None = None
    structured: bool | None = None
    reasoning: bool | None = None
    vision: bool | None = None
    caching: bool | None = None
    # By request shape hash: the parameters that the server rejected, and without which a retry succeeded.
    rejected: LRUCache[int, frozenset[str]] = field(default_factory=lambda: LRUCache(MAX_REQUEST_SHAPES))
    expires_at: float = 0.0

    def update(self, capabilities: Capabilities) -> None:
        for name, value in capabilities:
            if value is not None:
                setattr(self, name, value)


@dataclass(slots=True, frozen=True)
class EmbeddingRequest:
    inputs: list[EmbeddingInput]
    task: EmbeddingTask | None = None
    dimensions: int | None = None  # None: the embedder's default


class Adapter(ABC):
    """One instance serves one endpoint. Callers pass each built request through `authorize`."""

    dialects: ClassVar[tuple[str, ...]]  # the first is the default
    listing_path = "/models"
    capabilities_ttl_s = 60.0
    reports_capabilities = False  # True overrides the preset's setting
    supports_embeddings = False
    embeds_tokens = False
    max_embedding_chars: int | None = None
    normalizes_vectors = True
    limits_parallel_calls = False  # enforces `parallel_tool_calls` through a differently named field
    forwards_error_message = False  # clients of its dialect parse the upstream's own error message
    cache_control: Json | None = None  # the marker that prompt caching requires

    def __init__(self, provider: Provider) -> None:
        self.provider = provider
        if "Authorization" in self.build_auth_headers() and urlsplit(provider.url).username is not None:
            message = "the login in `url` and the key need the same header. Remove one."
            raise SetupError(f"endpoints.{provider.name}: {message}")

    def build_auth_headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.provider.key}"} if self.provider.key else {}

    def authorize(self, outgoing: UpstreamRequest) -> UpstreamRequest:
        """Add credentials to a finished request. A protocol that signs requests overrides this."""
        outgoing.headers = self.build_auth_headers() | outgoing.headers
        return outgoing

    def select_dialect(self, request: ChatRequest, target: Target) -> str:
        return self.provider.settings.dialect or self.dialects[0]

    @abstractmethod
    def build_chat_request(
        self, request: ChatRequest, dialect: str, target: Target, caps: ModelCapabilities, rejected: frozenset[str]
    ) -> Prepared:
        """`rejected` names the parameters that the server has rejected before."""

    def build_completion_request(
        self, body: Json, request: ChatRequest, target: Target, caps: ModelCapabilities
    ) -> Prepared:
        raise AttemptError("unable", "it has no text completions")

    def build_embedding_request(self, request: EmbeddingRequest, target: Target, size: int | None) -> UpstreamRequest:
        """Required with `supports_embeddings`. `size` is the embedder's configured or known vector size."""
        raise NotImplementedError

    def parse_embeddings(self, body: Json) -> tuple[Vectors, int]:
        """The vectors in the order of the inputs, and the input token count, or 0."""
        raise NotImplementedError

    async def list_models(self, transport: Transport) -> list[str] | None:
        """None if the listing has an unknown format. Raises the errors of `Transport`."""
        listing = await self._fetch_metadata(transport, self.listing_path)
        with suppress(AttributeError, KeyError, TypeError):
            entries = listing["data"] if "data" in listing else listing["models"]
            return [str(entry.get("id") or entry["name"]) for entry in entries or ()]
        return None

    def is_listed(self, model: str, names: list[str]) -> bool:
        # Gemini lists a model with a prefix, Anthropic with its date, Ollama's OpenAI API with its tag,
        # and OpenRouter without a variant such as `:nitro`.
        base_name = model if model.endswith(":free") else model.partition(":")[0]
        pattern = re.compile(rf"(models/)?{re.escape(base_name)}(-20\d\d[\d-]+)?")
        return any(name in (model, add_default_tag(model)) or pattern.fullmatch(name) for name in names)

    async def fetch_capabilities(self, transport: Transport, target: Target) -> Json | None:
        """Return the server's report on the model, which is cached and stored, or None if the request fails."""
        if (listing := await self.try_fetch_metadata(transport, "/models")) is None:
            return None
        entry: Json = next((entry for entry in listing["data"] if entry["id"] == target.model), {})
        server = (entry or next(iter(listing["data"]), {})).get("owned_by")
        windows = [entry.get(name) for name in ("max_model_len", "context_length", "context_window")]
        report = {"kind": server if server in SERVER_KINDS else None}
        if server == "llamacpp" and (props := await self.try_fetch_metadata(transport, "/../props")):
            windows.insert(0, props["default_generation_settings"]["n_ctx"])
            report["vision"] = props.get("modalities", {}).get("vision")
        return report | {"window": next((window for window in windows if isinstance(window, int) and window > 0), None)}

    def apply_capabilities(
        self, report: Json, target: Target, caps: ModelCapabilities, loaded: dict[str, int] | None
    ) -> None:
        """Update `caps` from `report`, which is empty if the server has never responded."""
        caps.preset = get_presets()[report.get("kind") or self.provider.kind]
        caps.update(caps.preset.capabilities)
        caps.update(Capabilities(vision=report.get("vision")))
        caps.context_window = report.get("window")

    async def fetch_loaded_models(self, transport: Transport) -> dict[str, int] | None:
        """The context window of each model in memory, by tagged name. None if the server does not report them."""
        return None

    async def try_fetch_metadata(self, transport: Transport, path: str, body: Json | None = None) -> Any:
        with suppress(UpstreamError, UnreadableReplyError, aiohttp.ClientError, TimeoutError, ValueError):
            return await self._fetch_metadata(transport, path, body)
        return None

    async def _fetch_metadata(self, transport: Transport, path: str, body: Json | None = None) -> Any:
        async with asyncio.timeout(METADATA_TIMEOUT_S):
            return await transport.post(self.provider, self.authorize(UpstreamRequest(path, body or {})))


def add_default_tag(model: str) -> str:
    """Append the default tag `:latest`, as Ollama's listing does."""
    return model if ":" in model else f"{model}:latest"
