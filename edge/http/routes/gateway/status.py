"""The state of the worker pool, the router pool and the embedders, and the log of their calls."""

import time
from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel, Field

from edge.http.inference import get_access_policy
from edge.http.request import RequestContext
from edge.http.routes.gateway.common import map_validation_errors
from edge.http.routing import Routes, define_list, define_object
from moebus.config.providers import SizeTier
from moebus.core.tasks import gather_or_cancel
from moebus.dialects.gateway import write_error
from moebus.dialects.protocols import Json
from moebus.providers.call_log import MAX_ENTRIES
from moebus.providers.embedding import MAX_INPUT_CHARS, build_embed_route
from moebus.providers.failover.circuit_breaker import EMBED_BACKOFF_S, CircuitState
from moebus.providers.size_router import build_router_route, select_workers
from moebus.providers.targets import Route, Target

routes = Routes()

SIZE_TIERS: tuple[SizeTier, ...] = ("TINY", "LARGE", "HUGE")
CAPABILITIES = ("tools", "caching", "reasoning", "structured", "parallel_tools", "vision")
# Limit name: (response field of the limit, response field of its usage).
LIMIT_FIELDS = {
    "rpm": ("rpm_limit", "rpm_used"),
    "rpd": ("rpd_limit", "rpd_used"),
    "tpm": ("tpm_limit", "tpm_used"),
    "tpd": ("tokens_per_day", "tokens_today"),
}
Limits = dict[str, dict[str, float]]
POOL = define_object("Pool", order=list[str], providers=list[str], models=dict[str, str])
PROVIDERS = define_object("Providers", POOL, limits=Limits, shortcuts=dict[str, str])
LIVE_POOL = define_object("LivePool", POOL, live=dict[str, Json], today=dict[str, Json])
STATUS = define_object("Status", LIVE_POOL, limits=Limits)
ROUTERS = define_object("Routers", STATUS, tier_to_order=dict[str, list[str]])
EMBEDDERS = define_object(
    "Embedders", LIVE_POOL, fixed_dim=int | None, max_input_chars=int, backoff_steps_s=list[float]
)
CALL_USAGE = define_object("CallUsage", latency_ms=float, input_tokens=int, output_tokens=int, cost=float | None)
CALL = define_object(
    "LoggedCall", CALL_USAGE, id=int, ts=float, provider=str, model=str, call_role=str, status=str, error=str | None
)


class CallFilter(BaseModel):
    limit: int = Field(100, ge=0)
    provider: str = ""
    status: Literal["ok", "error", ""] = ""


@routes("GET", "/v1/providers", errors=write_error, response=PROVIDERS)
async def list_providers(http_context: RequestContext) -> Json:
    """List the worker pool: its order, models, shortcuts and limits."""
    workers, find_provider = _get_workers(http_context), http_context.services.registry.find_provider
    aliases = (
        alias for target in workers.values() for alias in (*target.provider.preset.shortcuts, target.provider.kind)
    )
    shortcuts = {
        alias: provider.name for alias in aliases if (provider := find_provider(alias)) and provider.name in workers
    }
    return _describe_pool(workers) | {"shortcuts": shortcuts, "limits": await _get_limits(http_context, workers)}


@routes("GET", "/v1/capabilities", errors=write_error, response=dict[str, Json])
async def get_capabilities(http_context: RequestContext) -> Json:
    """Get the capabilities of each worker's model. Null means unknown."""
    workers = _get_workers(http_context)
    limits, capabilities = await _get_limits(http_context, workers), await _get_capabilities(http_context, workers)
    return {
        name: capabilities[name]
        | {"model": target.model}
        | {key: limits[name][key] for key in ("max_ctx", "rpm", "rpd")}
        for name, target in workers.items()
    }


@routes("GET", "/v1/status", errors=write_error, response=STATUS)
async def get_status(http_context: RequestContext) -> Json:
    """Get the worker pool's rate limit usage, health and totals for today."""
    workers = _get_workers(http_context)
    pool_status = await _get_pool_status(http_context, workers, Route("workers", ()))
    for name, capabilities in (await _get_capabilities(http_context, workers)).items():
        pool_status["live"][name]["capabilities"] = capabilities
    return pool_status | {"limits": await _get_limits(http_context, workers)}


@routes("GET", "/v1/routers", errors=write_error, response=ROUTERS)
async def list_routers(http_context: RequestContext) -> Json:
    """Show the router pool, and the order of the workers for each tier."""
    registry = http_context.services.registry
    targets = _index_by_name(http_context, registry.routers)
    routes_by_tier = {size: route for size in SIZE_TIERS if (route := select_workers(registry, size))}
    tier_to_order = {size: list(_get_workers(http_context, route)) for size, route in routes_by_tier.items()}
    pool_status = await _get_pool_status(http_context, targets, build_router_route(registry))
    return pool_status | {"limits": await _get_limits(http_context, targets), "tier_to_order": tier_to_order}


@routes("GET", "/v1/embedders", errors=write_error, response=EMBEDDERS)
async def list_embedders(http_context: RequestContext) -> Json:
    """List the embedders in failover order, and the default vector dimension of `/v1/embed`."""
    embedders = http_context.services.embedders
    targets = _index_by_name(
        http_context, filter(get_access_policy(http_context).allows_embedder, embedders.failover_order)
    )
    return await _get_pool_status(http_context, targets, build_embed_route("embedders", ())) | {
        "fixed_dim": embedders.get_size(embedders.failover_order[0]) if embedders.failover_order else None,
        "max_input_chars": MAX_INPUT_CHARS,
        "backoff_steps_s": EMBED_BACKOFF_S,
    }


@routes("GET", "/v1/calls", query=CallFilter, errors=write_error, response=define_list(CALL))
@map_validation_errors
async def list_calls(http_context: RequestContext) -> list[Json]:
    """List the latest calls to models, newest first. A user's key sees its own owner's."""
    query, owner, log = (
        http_context.parse_query(CallFilter),
        http_context.principal.owner_filter,
        http_context.services.pool.failover.log,
    )
    return await log.list_entries(owner, min(query.limit, MAX_ENTRIES), query.provider or None, query.status or None)


def _index_by_name(http_context: RequestContext, targets: Iterable[Target]) -> dict[str, Target]:
    """An endpoint's first model is keyed by the endpoint's name, and any other by model@endpoint."""
    targets_by_name: dict[str, Target] = {}
    for target in targets:
        if http_context.principal.admin or not target.get_denial(http_context.get_caller()):
            targets_by_name[target.name if target.endpoint_name in targets_by_name else target.endpoint_name] = target
    return targets_by_name


def _get_workers(http_context: RequestContext, route: Route | None = None) -> dict[str, Target]:
    """The targets of `route`, or of the whole worker pool, that the key may use."""
    targets = route.targets if route else http_context.services.registry.listed.values()
    return _index_by_name(
        http_context, (target for target in targets if get_access_policy(http_context).allows_model(target.name))
    )


def _describe_pool(pool: dict[str, Target]) -> Json:
    return {
        "order": list(pool),
        "providers": list(pool),
        "models": {name: target.model for name, target in pool.items()},
    }


async def _get_capabilities(http_context: RequestContext, pool: dict[str, Target]) -> dict[str, Json]:
    capabilities = await gather_or_cancel(*map(http_context.services.pool.get_capabilities, pool.values()))
    return {
        name: {key: getattr(model_info, key) for key in CAPABILITIES}
        for name, model_info in zip(pool, capabilities, strict=True)
    }


async def _get_limits(http_context: RequestContext, pool: dict[str, Target]) -> dict[str, Json]:
    """Return the lower of each model limit and account limit. 0 means unlimited."""
    capabilities = await gather_or_cancel(*map(http_context.services.pool.get_capabilities, pool.values()))
    limits_by_name: dict[str, Json] = {}
    for (name, target), model_info in zip(pool.items(), capabilities, strict=True):
        limits = [limit for _, limit in target.counters]
        limits_by_name[name] = {
            key: min(filter(None, (getattr(limit, key) for limit in limits)), default=0) for key in LIMIT_FIELDS
        }
        limits_by_name[name]["tokens_per_day"] = limits_by_name[name].pop("tpd")
        limits_by_name[name] |= {
            "cooldown": max((limit.cooldown_s for limit in limits), default=0),
            "max_ctx": model_info.context_window or 0,
        }
    return limits_by_name


async def _get_pool_status(http_context: RequestContext, pool: dict[str, Target], route: Route) -> Json:
    today = await http_context.services.pool.failover.log.get_daily_totals(
        http_context.principal.owner_filter, route.pool
    )
    live_status = {
        name: await _get_target_status(http_context, target, route, today.get(target.endpoint_name, {}))
        for name, target in pool.items()
    }
    return _describe_pool(pool) | {"live": live_status, "today": today}


async def _get_target_status(http_context: RequestContext, target: Target, route: Route, today: Json) -> Json:
    status = await http_context.services.pool.get_status(target, route)
    # For a unit with no limit, the endpoint's totals are reported as its usage.
    totals = {
        "rpm": today.get("last_minute_calls", 0),
        "rpd": today.get("calls", 0),
        "tpm": today.get("last_minute_tokens", 0),
        "tpd": today.get("in_tok", 0) + today.get("out_tok", 0),
    }
    live_status: Json = {"model": target.model, "local": target.local, "last_call": today.get("last_ts", 0)}
    for unit, (limit_field, used_field) in LIMIT_FIELDS.items():
        live_status[limit_field], live_status[used_field] = status.usage.get(unit, (0, totals[unit]))
    return live_status | {
        "cooldown_s": status.cooldown_s,
        "cooldown_remaining": status.cooldown_remaining_s,
        "running": status.running,
        "waiting": status.waiting,
        "max_concurrency": target.provider.max_concurrency or 0,
        **_describe_health(http_context, status.circuit_state),
    }


def _describe_health(http_context: RequestContext, circuit_state: CircuitState | None) -> Json:
    if not circuit_state:
        return {"healthy": True, "backoff_remaining": 0, "backoff_reason": "", "backoff_step": 0}
    reason = circuit_state.reason if http_context.principal.admin else circuit_state.cause
    remaining_s = max(0, circuit_state.until - time.time())
    backoff = {
        "backoff_remaining": remaining_s,
        "backoff_reason": reason if remaining_s else "",
        "backoff_step": circuit_state.step,
    }
    return {"healthy": not circuit_state.failing, **backoff}
