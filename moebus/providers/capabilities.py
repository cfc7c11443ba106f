"""Resolve a model's capabilities: from the configuration, else the server's report, else the presets."""

import asyncio
import time
from contextlib import suppress

import orjson
from cachetools import FIFOCache

from moebus.config.providers import Capabilities
from moebus.dialects.protocols import PARSE_ERRORS, Json
from moebus.providers.adapters.base import Adapter, ModelCapabilities, add_default_tag
from moebus.providers.prices import get_listing
from moebus.providers.targets import Target
from moebus.providers.transport import Transport
from moebus.store.protocols import KeyValueStore, StoreUnavailableError

REPORT_TTL_S = 60.0
STORE_TIMEOUT_S = 1.0
STORED_REPORT_TTL_S = 30 * 86_400
MAX_MODELS = 1024  # bounded, since clients can request arbitrary model names


class CapabilityCache:
    """Server reports are also persisted, so that prompts stay identical while a server is unreachable."""

    def __init__(self, adapters: dict[str, Adapter], transport: Transport, store: KeyValueStore) -> None:
        self._adapters = adapters
        self._store = store
        self._transport = transport
        self._cache = FIFOCache[str, ModelCapabilities](MAX_MODELS)
        self._refresh_tasks: dict[str, asyncio.Task[ModelCapabilities]] = {}
        self._reports = FIFOCache[str, tuple[float, Json]](MAX_MODELS)
        self._loaded: dict[str, dict[str, int] | None] = {}  # by endpoint; None if it does not report its models

    def is_loaded(self, target: Target) -> bool:
        loaded = self._loaded.get(target.endpoint_name)
        return loaded is None or add_default_tag(target.model) in loaded

    async def get(self, target: Target) -> ModelCapabilities:
        cached = self._cache.get(target.name)
        if cached and cached.expires_at > time.monotonic():
            return cached
        refresh_task = self._start_refresh(target)
        if cached and not (cached.num_ctx and self._loaded.get(target.endpoint_name) is not None):
            return cached  # stale while revalidating; only a reachable Ollama's `num_ctx` justifies waiting
        return await asyncio.shield(refresh_task)

    async def get_many(self, targets: list[Target]) -> list[tuple[Target, ModelCapabilities]]:
        for target in targets[1:]:
            if target.name not in self._cache:
                self._start_refresh(target)  # concurrently, since each unresponsive server takes seconds to time out
        return [(target, await self.get(target)) for target in targets]

    def close(self) -> None:
        for task in self._refresh_tasks.values():
            task.cancel()

    def _start_refresh(self, target: Target) -> asyncio.Task[ModelCapabilities]:
        if target.name not in self._refresh_tasks:
            self._refresh_tasks[target.name] = asyncio.create_task(
                self._resolve_capabilities(target, self._cache.get(target.name))
            )
            self._refresh_tasks[target.name].add_done_callback(lambda _: self._refresh_tasks.pop(target.name))
        return self._refresh_tasks[target.name]

    async def _resolve_capabilities(self, target: Target, previous: ModelCapabilities | None) -> ModelCapabilities:
        preset, spec, adapter = target.provider.preset, target.spec, self._adapters[target.endpoint_name]
        window = preset.context_window or get_listing(target).window
        caps = ModelCapabilities(preset, window, spec.max_output_tokens or preset.max_output)
        if previous:
            caps.num_ctx, caps.rejected = previous.num_ctx, previous.rejected
        caps.update(preset.capabilities)
        caps.update(target.family.capabilities)
        if adapter.reports_capabilities or preset.reports_capabilities:
            report: Json = {}
            loaded = None
            # A server whose metadata has an unknown format may still serve completions.
            with suppress(*PARSE_ERRORS):
                report, loaded = await asyncio.gather(
                    self._get_report(adapter, target), adapter.fetch_loaded_models(self._transport)
                )
                self._loaded[target.endpoint_name] = loaded
            with suppress(*PARSE_ERRORS):
                adapter.apply_capabilities(report, target, caps, loaded)
        if spec.context_window:
            caps.context_window = min(spec.context_window, caps.num_ctx or spec.context_window)
        caps.update(Capabilities(**{tag: True for tag in spec.tags if tag in ("tools", "vision")}))
        caps.update(spec.capabilities)
        caps.expires_at = time.monotonic() + adapter.capabilities_ttl_s
        self._cache[target.name] = caps
        return caps

    async def _get_report(self, adapter: Adapter, target: Target) -> Json:
        expires_at, report = self._reports.get(target.name, (0.0, {}))
        if expires_at > time.monotonic():
            return report
        key, fresh = f"providers:facts:{target.name}", await adapter.fetch_capabilities(self._transport, target)
        if fresh:
            self._reports[target.name] = time.monotonic() + REPORT_TTL_S, fresh
        with suppress(StoreUnavailableError, TimeoutError):
            async with asyncio.timeout(STORE_TIMEOUT_S):
                if not fresh:
                    return report or orjson.loads(await self._store.get(key) or b"{}")
                await self._store.set(key, orjson.dumps(fresh), STORED_REPORT_TTL_S)
        return fresh or report
