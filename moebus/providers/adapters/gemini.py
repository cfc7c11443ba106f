"""Gemini: its OpenAI-compatible API for chat, and its native API for embeddings, which alone takes a task type."""

from urllib.parse import quote

from moebus.dialects.common.event_reader import get_count
from moebus.dialects.protocols import Json, UpstreamRequest, drop_nulls
from moebus.providers.adapters.base import EmbeddingRequest, Vectors
from moebus.providers.adapters.openai import OpenAIAdapter
from moebus.providers.targets import Target

MAX_INPUT_CHARS = 8000  # Gemini silently truncates a longer input


class GeminiAdapter(OpenAIAdapter):
    embeds_tokens = False
    max_embedding_chars = MAX_INPUT_CHARS
    normalizes_vectors = False  # vectors with reduced `dimensions` are not normalised

    def authorize(self, outgoing: UpstreamRequest) -> UpstreamRequest:
        if not outgoing.path.endswith(":batchEmbedContents"):
            return super().authorize(outgoing)
        outgoing.headers |= drop_nulls({"x-goog-api-key": self.provider.key})
        return outgoing

    def build_embedding_request(self, request: EmbeddingRequest, target: Target, size: int | None) -> UpstreamRequest:
        model, task = target.model.removeprefix("models/"), request.task and request.task.upper()
        common_fields = {
            "model": f"models/{model}",
            "taskType": task,
            "outputDimensionality": request.dimensions or size,
        }
        entries = [drop_nulls(common_fields) | {"content": {"parts": [{"text": text}]}} for text in request.inputs]
        root = "/.." if self.provider.url.endswith("/openai") else ""
        return UpstreamRequest(f"{root}/models/{quote(model, safe='')}:batchEmbedContents", {"requests": entries})

    def parse_embeddings(self, body: Json) -> tuple[Vectors, int]:
        return [entry["values"] for entry in body["embeddings"]], get_count(
            body.get("usageMetadata"), "promptTokenCount"
        )


ADAPTER = GeminiAdapter
