"""Embedding with failover. Different models' vectors are not comparable, so by default a call uses one model."""

import asyncio
import math
from dataclasses import replace
from itertools import batched

from moebus.config.providers import Embedder, Endpoint
from moebus.core.errors import MoebusError, SetupError, build_field_error
from moebus.core.response import Reply, Usage
from moebus.core.tasks import gather_or_cancel
from moebus.core.tokens import estimate_tokens
from moebus.dialects.embeddings import to_chat_request
from moebus.dialects.protocols import UpstreamError, convert_parse_errors
from moebus.providers import local_embedder
from moebus.providers.adapters import gemini
from moebus.providers.adapters.base import Adapter, EmbeddingRequest, Vectors, add_default_tag
from moebus.providers.failover.executor import FailoverCall, Permit
from moebus.providers.failure import AttemptError
from moebus.providers.gateway import ModelGateway
from moebus.providers.local_embedder import LocalEmbedder
from moebus.providers.presets import Preset
from moebus.providers.recorder import CallRecorder
from moebus.providers.registry import ModelRegistry
from moebus.providers.targets import Provider, Route, Target, make_embedder, make_target

MAX_INPUT_CHARS = gemini.MAX_INPUT_CHARS  # the limit of /v1/embed, which may fail over to Gemini
BATCH_SIZE = 100  # Gemini's maximum, and small enough that parsing a response does not delay other requests
BUILT_IN = "builtin"
_IN_PROCESS = Provider(BUILT_IN, BUILT_IN, Endpoint(kind=BUILT_IN), Preset(self_hosted=True), "", True, None, None, ())
BUILT_IN_TARGET = make_target(local_embedder.MODEL, _IN_PROCESS)


class EmbeddingService:
    def __init__(self, registry: ModelRegistry, gateway: ModelGateway, built_in: LocalEmbedder) -> None:
        self._registry = registry
        self.client = gateway.client
        self.built_in = built_in
        self.sizes = {BUILT_IN_TARGET.name: local_embedder.DIMENSIONS}  # as configured, else as first seen
        self.needs_dimensions: set[str] = set()  # targets whose requests must include `dimensions`
        servers = [p for p in registry.providers.values() if p.preset.self_hosted and p.preset.embedder]
        listed = registry.settings.embedders or [Embedder(model=f"{p.preset.embedder}@{p.name}") for p in servers]
        try:
            self.failover_order = tuple(
                self._register_embedder(spec, f"embedders[{index}].model") for index, spec in enumerate(listed)
            )
        except MoebusError as error:
            raise SetupError(str(error)) from None

    def get_size(self, target: Target) -> int | None:
        return self.sizes.get(target.name) or target.family.dimensions

    def find_compatible(self, first: Target) -> tuple[Target, ...]:
        """Return the configured embedders whose vectors are comparable with those of `first`."""
        same_model = (
            target for target in self.failover_order if add_default_tag(target.model) == add_default_tag(first.model)
        )
        return tuple(t for t in same_model if len({self.get_size(t), self.get_size(first)} - {None}) < 2)

    def resolve_name(self, name: str) -> tuple[Target, ...]:
        """Resolve a configured model's name, a `model@endpoint`, or the built-in embedder's name."""
        if name in (BUILT_IN, BUILT_IN_TARGET.model, BUILT_IN_TARGET.name):
            return (BUILT_IN_TARGET,)
        for target in self.failover_order:
            if name == target.name:
                return (target,)
            if add_default_tag(name) == add_default_tag(target.model):
                return self.find_compatible(target)
        try:
            return (self._build_target(Embedder.model_construct(model=name)),)
        except MoebusError:
            choices = ", ".join(dict.fromkeys([*(target.model for target in self.failover_order), BUILT_IN]))
            message = f"Unknown embedding model '{name}'. Use one of {choices}, or model@endpoint."
            raise MoebusError("model_not_found", message, param="model") from None

    async def embed(self, recorder: CallRecorder, route: Route, request: EmbeddingRequest) -> tuple[Reply, Vectors]:
        """The reply has the usage of all batches."""
        batches = batched(request.inputs, BATCH_SIZE, strict=False)
        operations = [EmbeddingOperation(self, replace(request, inputs=list(inputs))) for inputs in batches]
        calls = [FailoverCall(route, recorder.caller, op, prompt_tokens=op.token_estimate) for op in operations]
        replies = await gather_or_cancel(
            *(recorder.run_metered("embed", call.operation.request, call) for call in calls)
        )
        reply = replace(replies[-1], usage=sum((reply.usage for reply in replies), Usage()))
        return reply, [vector for operation in operations for vector in operation.vectors]

    def _register_embedder(self, spec: Embedder, field_path: str) -> Target:
        target = self._build_target(spec, field_path)
        if spec.dimensions:
            self.sizes[target.name] = spec.dimensions
            if target.family.requires_dimensions or target.family.dimensions not in (None, spec.dimensions):
                self.needs_dimensions.add(target.name)
        return target

    def _build_target(self, spec: Embedder, field_path: str | None = None) -> Target:
        model, provider = self._registry.split_name(spec.model, field_path)
        if not self._registry.adapters[provider.name].supports_embeddings:
            raise build_field_error(field_path or "model", f"the endpoint '{provider.name}' has no embeddings")
        return make_embedder(spec, model, provider)


class EmbeddingOperation:
    """One batch. The vectors are stored here, because a `Reply` is recorded and vectors must not be."""

    def __init__(self, embedders: EmbeddingService, batch: EmbeddingRequest) -> None:
        self.request = to_chat_request(batch.inputs)
        self.token_estimate = sum(estimate_tokens(i) if isinstance(i, str) else len(i) for i in batch.inputs)
        self.vectors: Vectors = []
        self._embedders = embedders
        self._batch = batch

    async def attempt(self, permit: Permit) -> Reply:
        target = permit.target
        adapter = None if target is BUILT_IN_TARGET else self._embedders.client.adapters[target.endpoint_name]
        permit.entry.prompt_chars = sum(map(len, self._batch.inputs))
        if not (isinstance(self._batch.inputs[0], str) or (adapter and adapter.embeds_tokens)):
            raise AttemptError("unable", "it takes text, not tokens")
        async with asyncio.timeout(permit.timeout_s):
            vectors, token_count = await (self._fetch(adapter, target) if adapter else self._compute_in_process())
        usage = Usage(token_count or self.token_estimate)
        permit.record_usage(usage)
        permit.entry.embed_dim = self._check_vectors(target, vectors)
        self.vectors = list(map(_normalize_vector, vectors)) if adapter and not adapter.normalizes_vectors else vectors
        return Reply(usage=usage)

    async def _fetch(self, adapter: Adapter, target: Target) -> tuple[Vectors, int]:
        request, size = self._batch, self._embedders.get_size(target)
        if (max_chars := adapter.max_embedding_chars) and max(map(len, request.inputs)) > max_chars:
            raise AttemptError("overflow", f"it reads {max_chars} characters of an input at most")
        if request.task and (prefix := target.family.prefixes[request.task == "retrieval_document"]):
            inputs = [prefix + item if isinstance(item, str) else item for item in request.inputs]
            request = replace(request, inputs=inputs, task=None)
        if not request.dimensions and target.name in self._embedders.needs_dimensions:
            request = replace(request, dimensions=size)
        outgoing = adapter.authorize(adapter.build_embedding_request(request, target, size))
        body = await self._embedders.client.transport.post(target.provider, outgoing)
        if not isinstance(body, dict) or body.get("error"):
            raise UpstreamError(body)
        with convert_parse_errors():
            vectors, token_count = adapter.parse_embeddings(body)
            if not isinstance(vectors, list) or not all(isinstance(vector, list) for vector in vectors):
                raise TypeError("an embedding is not a list")
            for vector in vectors:
                sum(vector)  # raises TypeError for an element that is not a number
        return vectors, token_count

    async def _compute_in_process(self) -> tuple[Vectors, int]:
        texts = [item for item in self._batch.inputs if isinstance(item, str)]
        counts = await self._embedders.built_in.count_tokens(texts)
        if None in counts:
            raise AttemptError("overflow", "it would read only the start of an input this long")
        return (await self._embedders.built_in.embed(texts)).tolist(), sum(filter(None, counts))

    def _check_vectors(self, target: Target, vectors: Vectors) -> int:
        """Return the vector size. An invalid vector would silently corrupt the caller's index."""
        batch, embedders = self._batch, self._embedders
        if len(vectors) != len(batch.inputs):
            raise AttemptError("unfit", f"it gave {len(vectors)} vectors for {len(batch.inputs)} inputs")
        size = batch.dimensions or embedders.get_size(target) or len(vectors[0])
        for vector in vectors:
            if len(vector) != size:
                reason = f"it gave a vector of {len(vector)} numbers, not {size}"
                raise AttemptError("unable" if batch.dimensions else "unfit", reason)
            if not math.hypot(*vector):
                raise AttemptError("unfit", "it gave a vector of zeros")
        if not batch.dimensions and target in embedders.failover_order:
            embedders.sizes[target.name] = size
        return size


def build_embed_route(
    name: str, targets: tuple[Target, ...], waits: bool = False, override: str | None = None
) -> Route:
    return Route(name, targets, role="embed", waits=waits, override=override)


def _normalize_vector(vector: list[float]) -> list[float]:
    length = math.hypot(*vector)
    return [component / length for component in vector]
