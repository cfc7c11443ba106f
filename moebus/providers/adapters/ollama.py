"""Ollama's native API."""

import secrets
import time
from collections.abc import Iterator

from moebus.core.chat import ChatRequest
from moebus.core.errors import build_field_error
from moebus.core.response import Delta
from moebus.dialects.common.event_reader import get_count
from moebus.dialects.ollama import JsonLinesReader, OllamaUpstream, read_finish
from moebus.dialects.protocols import Json, UpstreamRequest, drop_nulls
from moebus.dialects.text_completions import CompletionReader
from moebus.providers.adapters.base import (
    Adapter,
    EmbeddingRequest,
    ModelCapabilities,
    Prepared,
    Vectors,
    add_default_tag,
)
from moebus.providers.failure import AttemptError
from moebus.providers.targets import Target
from moebus.providers.transport import Transport

UNSUPPORTED_DEFAULTS = {"echo": None, "logprobs": None, "logit_bias": None, "n": 1, "best_of": 1}


class OllamaAdapter(Adapter):
    dialects = ("ollama",)
    listing_path = "/api/tags"
    capabilities_ttl_s = 5.0  # another program may load the model with a larger context window at any time
    supports_embeddings = reports_capabilities = True

    def build_chat_request(
        self, request: ChatRequest, dialect: str, target: Target, caps: ModelCapabilities, rejected: frozenset[str]
    ) -> Prepared:
        efforts = target.family.efforts
        upstream = OllamaUpstream(caps.num_ctx, has_effort_levels=bool(efforts) and "none" not in efforts)
        return upstream.write_request(request), upstream.create_reader(request)

    def build_completion_request(
        self, body: Json, request: ChatRequest, target: Target, caps: ModelCapabilities
    ) -> Prepared:
        """Ollama's own /v1/completions would reload the model with its default window, and truncate a long prompt."""
        prompt, stop = body["prompt"], body.get("stop")
        prompt = prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt
        if not isinstance(prompt, str) or not prompt:
            raise AttemptError(
                "unable", str(build_field_error("prompt", "Ollama takes one prompt, as text that is not empty"))
            )
        for name, default in UNSUPPORTED_DEFAULTS.items():
            if (body.get(name) or default) != default:
                raise AttemptError("unable", str(build_field_error(name, "Ollama does not have this")))
        settings: Json = {name: body.get(name) for name in ("max_tokens", "temperature", "top_p", "seed")}
        stops = [stop] if isinstance(stop, str) else stop or []
        options = ChatRequest([], target.model, bool(body.get("stream")), stop=stops, extra=body, **settings)
        fields = OllamaUpstream(caps.num_ctx).write_common_fields(options) | {"prompt": prompt}
        fields |= {"suffix": body["suffix"]} if body.get("suffix") else {"raw": True}  # a suffix needs the template
        return UpstreamRequest("/api/generate", fields, is_json_lines=True), OllamaCompletionReader(request)

    def build_embedding_request(self, request: EmbeddingRequest, target: Target, size: int | None) -> UpstreamRequest:
        body = drop_nulls({"model": target.model, "input": request.inputs, "dimensions": request.dimensions})
        return UpstreamRequest(
            "/api/embed", body | {"truncate": False}
        )  # by default it silently truncates a long input

    def parse_embeddings(self, body: Json) -> tuple[Vectors, int]:
        return body["embeddings"], get_count(body, "prompt_eval_count")

    def is_listed(self, model: str, names: list[str]) -> bool:
        return add_default_tag(model).lower() in [name.lower() for name in names]

    async def fetch_capabilities(self, transport: Transport, target: Target) -> Json | None:
        if (description := await self.try_fetch_metadata(transport, "/api/show", {"model": target.model})) is None:
            return None
        info = description.get("model_info") or {}
        window = info.get(f"{info.get('general.architecture')}.context_length")
        return {"capabilities": description.get("capabilities"), "window": window}

    async def fetch_loaded_models(self, transport: Transport) -> dict[str, int] | None:
        if (listing := await self.try_fetch_metadata(transport, "/api/ps")) is None:
            return None
        return {model["name"]: int(model.get("context_length") or 0) for model in listing["models"] or ()}

    def apply_capabilities(
        self, report: Json, target: Target, caps: ModelCapabilities, loaded: dict[str, int] | None
    ) -> None:
        """A changed `num_ctx` reloads the model, so it never shrinks while the model is loaded."""
        requested = target.spec.context_window or self.provider.settings.num_ctx
        caps.num_ctx = caps.context_window = caps.num_ctx or requested
        caps.structured = True
        if features := report.get("capabilities"):
            caps.tools, caps.vision, caps.reasoning = (name in features for name in ("tools", "vision", "thinking"))
        trained_window = int(report.get("window") or 0)
        if not target.local and trained_window:
            requested = trained_window  # a cloud model uses no local memory
        if loaded is not None:
            caps.num_ctx = max(requested, loaded.get(add_default_tag(target.model), 0))
        caps.num_ctx = caps.context_window = min(caps.num_ctx, trained_window or caps.num_ctx)


class OllamaCompletionReader(JsonLinesReader):
    def __init__(self, request: ChatRequest) -> None:
        super().__init__()
        self._reader = CompletionReader(request)
        self._common_fields = {
            "id": f"cmpl-{secrets.token_hex(12)}",
            "object": "text_completion",
            "created": int(time.time()),
        }

    def read_object(self, body: Json) -> Iterator[Delta]:
        choice = {"index": 0, "text": body.get("response", ""), "logprobs": None, "finish_reason": None}
        event: Json = self._common_fields | {"choices": [choice]}
        if body.get("done"):
            choice["finish_reason"], usage = read_finish(body)
            event["usage"] = {
                "prompt_tokens": usage.input_tokens,
                "completion_tokens": usage.output_tokens,
                "total_tokens": usage.total_tokens,
            }
        return self._reader.parse_body(event)


ADAPTER = OllamaAdapter
