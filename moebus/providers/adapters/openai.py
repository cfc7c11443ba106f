"""OpenAI and the servers that are compatible with it."""

from moebus.core.chat import ChatRequest
from moebus.dialects.common.event_reader import get_count
from moebus.dialects.openai_chat.render_request import ChatUpstream
from moebus.dialects.openai_responses.render_request import ResponsesUpstream
from moebus.dialects.protocols import Json, UpstreamRequest, drop_nulls
from moebus.dialects.text_completions import CompletionReader
from moebus.providers.adapters.base import Adapter, EmbeddingRequest, ModelCapabilities, Prepared, Vectors
from moebus.providers.targets import Target


class OpenAIAdapter(Adapter):
    dialects = ("chat", "responses")
    supports_embeddings = embeds_tokens = True

    def select_dialect(self, request: ChatRequest, target: Target) -> str:
        needs_responses = request.tools and request.effort != "none" and target.family.tools_need_responses
        default = "responses" if needs_responses and self.provider.preset.responses_api else "chat"
        return self.provider.settings.dialect or default

    def build_chat_request(
        self, request: ChatRequest, dialect: str, target: Target, caps: ModelCapabilities, rejected: frozenset[str]
    ) -> Prepared:
        if dialect == "responses":
            return ResponsesUpstream().write_request(request), ResponsesUpstream().create_reader(request)
        preset, strict = caps.preset, bool(caps.preset.unsupported_fields)
        upstream = ChatUpstream(preset.history_reasoning, preset.signs_tool_calls, strict=strict)
        outgoing = upstream.write_request(request)
        _set_thinking_parameter(outgoing.body, target, caps)
        if "max_tokens" in outgoing.body:
            field = "max_completion_tokens" if "max_tokens" in rejected else preset.output_field
            outgoing.body[field] = outgoing.body.pop("max_tokens")
        return outgoing, upstream.create_reader(request)

    def build_completion_request(
        self, body: Json, request: ChatRequest, target: Target, caps: ModelCapabilities
    ) -> Prepared:
        options = {"stream_options": {"include_usage": True}} if body.get("stream") else {}
        return UpstreamRequest("/completions", body | {"model": target.model} | options), CompletionReader(request)

    def build_embedding_request(self, request: EmbeddingRequest, target: Target, size: int | None) -> UpstreamRequest:
        body = drop_nulls({"model": target.model, "input": request.inputs, "dimensions": request.dimensions})
        if self.provider.preset.embed_input_type:
            body["input_type"] = "query" if request.task == "retrieval_query" else "passage"
        return UpstreamRequest("/embeddings", body)

    def parse_embeddings(self, body: Json) -> tuple[Vectors, int]:
        entries = sorted(body["data"], key=lambda entry: entry.get("index") or 0)
        return [entry["embedding"] for entry in entries], get_count(body.get("usage"), "prompt_tokens")


def _set_thinking_parameter(body: Json, target: Target, caps: ModelCapabilities) -> None:
    """Translate the dialect's `reasoning_effort` into the server's own thinking parameter."""
    if not (effort := body.get("reasoning_effort")):
        return
    preset, family, enabled = caps.preset, target.family, effort != "none"
    if preset.thinking == "object":
        del body["reasoning_effort"]
        body.setdefault("reasoning", {"effort": effort} if enabled else {"enabled": False})
    elif preset.thinking == "template":
        client_kwargs = body.get("chat_template_kwargs")
        body["chat_template_kwargs"] = {family.template_switch: enabled} | (
            client_kwargs if isinstance(client_kwargs, dict) else {}
        )
    for substring, (off_value, on_value) in preset.efforts.items():
        if substring in target.model.lower():
            body["reasoning_effort"] = on_value if enabled else off_value


ADAPTER = OpenAIAdapter
