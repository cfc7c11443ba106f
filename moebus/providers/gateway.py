"""The entry point for model calls: filters a route by capability, then runs failover over it."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from moebus.core.caller import Caller
from moebus.core.chat import ChatRequest
from moebus.core.response import DeltaSink, Reply, Usage
from moebus.core.tokens import estimate_request_tokens
from moebus.providers import prices
from moebus.providers.adapters.base import ModelCapabilities
from moebus.providers.failover.circuit_breaker import CircuitState
from moebus.providers.failover.executor import FailoverCall, FailoverExecutor
from moebus.providers.failover.load_balancer import hash_conversation
from moebus.providers.failure import AttemptError
from moebus.providers.limits.counters import UsageCounter
from moebus.providers.registry import ModelRegistry
from moebus.providers.targets import Route, Target, compute_capacity, filter_allowed
from moebus.providers.upstream.call import ChatOperation
from moebus.providers.upstream.client import UpstreamClient
from moebus.providers.upstream.json_schema import get_validator
from moebus.store.protocols import KeyValueStore

ESTIMATE_MARGIN = 1.25  # token counts are estimates, so up to this multiple of the context window the server decides


@dataclass(slots=True, frozen=True)
class TargetStatus:
    running: int
    waiting: int
    usage: dict[str, tuple[int, int]]  # by unit, such as "rpm": the limit with the least remaining, and its use
    cooldown_s: float
    cooldown_remaining_s: float
    circuit_state: CircuitState | None


class ModelGateway:
    def __init__(self, registry: ModelRegistry, store: KeyValueStore) -> None:
        self._providers = registry.providers
        self._capacities = [
            compute_capacity(provider, registry.listed.values()) for provider in self._providers.values()
        ]
        self.client = UpstreamClient(registry.adapters, store, registry.settings.tuning.stream_batch_interval_s)
        self.failover = FailoverExecutor(registry.providers, store, registry.settings.tuning)
        self._capabilities = self.client.capabilities

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        if any(provider.preset.prices for provider in self._providers.values()):
            await asyncio.to_thread(prices.load_price_list)
        async with self.client.transport.lifespan(), self.failover.lifespan():
            try:
                yield
            finally:
                self._capabilities.close()

    def compute_cost(self, target: Target, usage: Usage) -> float | None:
        """In USD, or None when the price is unknown."""
        return prices.compute_cost(target, usage)

    def get_concurrency(self) -> int | None:
        """Return the total calls that the endpoints accept concurrently or per minute. None if one is unlimited."""
        return None if None in self._capacities else sum(filter(None, self._capacities)) or None

    def is_idle(self) -> bool:
        """Whether all processes have made only background calls for `learner_idle_s`."""
        return self.failover.is_idle()

    async def get_status(self, target: Target, route: Route) -> TargetStatus:
        """The load, limits and health of one model, over all processes."""
        state = await self.failover.limiters[target.endpoint_name].read_state()
        usage: dict[str, tuple[int, int]] = {}
        cooldown_s = cooldown_remaining_s = 0.0
        for name, limits in target.counters:
            counter = state.tallies.get(name, UsageCounter())
            requests, tokens = counter.sum_last_minute()
            for unit, used in {"rpm": requests, "rpd": counter.requests, "tpm": tokens, "tpd": counter.tokens}.items():
                limit = getattr(limits, unit)
                if limit and (unit not in usage or limit - used < usage[unit][0] - usage[unit][1]):
                    usage[unit] = limit, used
            cooldown_s = max(cooldown_s, limits.cooldown_s)
            cooldown_remaining_s = max(cooldown_remaining_s, counter.last_call + limits.cooldown_s - time.time())
        running = self.failover.balancer.load[target.endpoint_name]  # only a limited endpoint has a shared count
        if processes := state.processes.values():
            running = sum(sum(process.running.values()) for process in processes)
        waiting = sum(count for process in processes for *_, count in process.waiting)
        circuit_state = self.failover.breaker.get_state(target, route)
        return TargetStatus(running, waiting, usage, cooldown_s, cooldown_remaining_s, circuit_state)

    async def get_capabilities(self, target: Target) -> ModelCapabilities:
        return await self._capabilities.get(target)

    async def filter_route(self, route: Route, caller: Caller, *, vision: bool = False) -> Route:
        """Keep the models that `caller` may use; with `vision`, only those that may support images."""
        candidates = await self._capabilities.get_many(filter_allowed(route.targets, caller))
        return replace(route, targets=tuple(target for target, _ in _filter_capable(candidates, route, {}, vision)))

    async def chat(self, route: Route, request: ChatRequest, caller: Caller, sink: DeltaSink | None = None) -> Reply:
        """An unrecorded call, outside any budget."""
        return await self.send(FailoverCall(route, caller, ChatOperation(self.client, request), sink))

    async def send(self, call: FailoverCall) -> Reply:
        """Run an operation on the models that can take its request."""
        route, request, balancer = call.route, call.operation.request, self.failover.balancer
        if route.role == "embed":  # embedders have no capabilities to check, and a fixed order
            return await self.failover.run(call, self.failover.filter_targets(call))
        if request.response_format and request.response_format.schema:
            await get_validator(request.response_format.schema)  # reject an invalid schema before a call is billed
        candidates = await self._capabilities.get_many(self.failover.filter_targets(call))
        call.output_tokens = request.max_tokens or 0
        call.unloaded = [target.name for target, _ in candidates if not self._capabilities.is_loaded(target)]
        if any(caps.context_window or target.counters for target, caps in candidates):
            call.prompt_tokens = estimate_request_tokens(request)
        capable = _filter_capable(candidates, route, call.failures, request.has_images, call.prompt_tokens)
        if request.tools:  # models that would need prompted tools go last
            capable.sort(key=lambda pair: (pair[1].tools is False, route.ranked and pair[1].tools is None))
        targets = [target for target, _ in capable]
        if not route.balanced:
            return await self.failover.run(call, targets)
        conversation = hash_conversation(request, call.caller)
        reply = await self.failover.run(call, balancer.order_targets(targets, conversation))
        balancer.record_affinity(conversation, next(target for target in targets if target.name == reply.model))
        return reply


def _filter_capable(
    candidates: list[tuple[Target, ModelCapabilities]],
    route: Route,
    skipped: dict[str, AttemptError],
    vision: bool,
    tokens: int = 0,
) -> list[tuple[Target, ModelCapabilities]]:
    """Record in `skipped` why each omitted model cannot serve the request."""
    any_has_vision = vision and route.ranked and any(caps.vision for _, caps in candidates)
    capable = []
    for target, caps in candidates:
        # No margin for a configured window, which is a hard limit, or for Ollama, whose old versions truncate.
        margin = 1.0 if target.spec.context_window or caps.num_ctx else ESTIMATE_MARGIN
        if vision and (caps.vision is False or (any_has_vision and not caps.vision)):
            skipped[target.name] = AttemptError("unable", "skipped:no_vision")
        elif caps.context_window and tokens >= caps.context_window * margin:
            details = {"tokens": tokens, "limit": caps.context_window}
            skipped[target.name] = AttemptError(
                "overflow", f"prompt {tokens} > max_ctx {caps.context_window}", details=details
            )
        else:
            capable.append((target, caps))
    return capable
