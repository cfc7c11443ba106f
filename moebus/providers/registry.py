"""Resolve model names, aliases, roles and tiers to routes."""

from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from functools import lru_cache

from moebus.config.providers import ProviderSettings, RoleSpec, SizeTier, Tier
from moebus.core.errors import MoebusError, SetupError, build_field_error
from moebus.providers.adapters import create_adapter
from moebus.providers.targets import Provider, Route, Target, make_provider, make_target
from moebus.store.cached_table import CachedTable, check_name
from moebus.store.protocols import KeyValueStore

TIER_ORDER: dict[Tier, tuple[Tier, ...]] = {
    "light": ("light", "medium", "heavy", "reasoning"),
    "medium": ("medium", "heavy", "light", "reasoning"),
    "heavy": ("heavy", "reasoning", "medium", "light"),
    "reasoning": ("reasoning", "heavy", "medium", "light"),
}
ROLES = {
    "planner": RoleSpec(tier="light", tags=["plan", "json"]),
    "generator": RoleSpec(tier="heavy", tags=["synthesis"]),
    "learner": RoleSpec(tier="heavy", tags=["extraction"]),
    "judge": RoleSpec(tier="reasoning"),
    "rlm-executor": RoleSpec(tier="light", tags=["code"]),
    "rlm-sublm": RoleSpec(tier="light"),
    "rlm-proposer": RoleSpec(tier="reasoning", tags=["synthesis"]),
}
SIZE_TO_TIER: dict[SizeTier, Tier] = {"TINY": "light", "LARGE": "heavy", "HUGE": "heavy"}
MAX_NAME_CHARS = 300
ROUTE_CACHE_SIZE = 1024


class ModelRegistry:
    def __init__(self, settings: ProviderSettings, environment: Mapping[str, str], store: KeyValueStore) -> None:
        self.settings = settings
        self.environment = environment
        self.providers = {name: make_provider(name, e, environment) for name, e in settings.endpoints.items()}
        self.adapters = {name: create_adapter(provider) for name, provider in self.providers.items()}
        self.live_roles = CachedTable(store, "role", RoleSpec)
        self.listed: dict[str, Target] = {}
        self._resolve_cached = lru_cache(ROUTE_CACHE_SIZE)(self._resolve_name)
        self._rank_cached = lru_cache(ROUTE_CACHE_SIZE)(self._rank_targets)
        try:
            for index, spec in enumerate(settings.models):
                if spec.model in self.listed:
                    raise build_field_error(f"models[{index}].model", f"'{spec.model}' is listed twice. Remove one.")
                self.listed[spec.model] = make_target(*self.split_name(spec.model, f"models[{index}].model"), spec)
            if "models" not in settings.model_fields_set:
                self.listed = {t.name: t for t in map(self.get_default_target, self.providers.values()) if t}
            self._aliases = {
                name: self._resolve_all(f"aliases.{name}", names) for name, names in settings.aliases.items()
            }
            self._tiers = {size: self._resolve_all(f"tiers.{size}", names) for size, names in settings.tiers.items()}
            self.routers = self._resolve_all("routers", settings.routers)
        except MoebusError as error:
            raise SetupError(str(error)) from None

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[ModelRegistry]:
        async with self.live_roles.lifespan():
            yield self

    def list_names(self, owner: str | None = None) -> list[str]:
        """Return the names that are valid on the direct path; with `owner`, only those that serve that owner."""
        named = self._aliases | {name: (target,) for name, target in self.listed.items()}
        return [name for name, ts in named.items() if owner is None or any(t.provider.serves_owner(owner) for t in ts)]

    def resolve_route(self, name: str) -> Route:
        """Resolve an alias, `role:NAME[:TIER[+TAG...]]`, `model@endpoint`, or the name of a listed model."""
        if name.startswith("role:") and name not in self._aliases:
            role, _, override = name[5:].partition(":")
            if role not in (roles := self.get_roles()):
                message = f"Unknown role '{role[:MAX_NAME_CHARS]}'. Use one of {', '.join(roles)}."
                raise MoebusError("model_not_found", message, param="model")
            return self.resolve_role(role, {role: _parse_role_spec(override)} if override else None)
        return self._resolve_cached(name)

    def get_roles(self) -> dict[str, RoleSpec]:
        return ROLES | self.settings.roles | self.live_roles.rows

    def resolve_role(self, name: str, overrides: Mapping[str, RoleSpec] | None = None) -> Route:
        """Precedence: `overrides` from a call or template, then live roles, configured roles and built-in roles."""
        return self.rank_models((overrides or {}).get(name) or self.get_roles().get(name) or RoleSpec(), f"role:{name}")

    def get_role_source(self, role: str) -> str:
        return "live" if role in self.live_roles.rows else "config" if role in self.settings.roles else "built-in"

    async def set_role(self, name: str, spec: RoleSpec) -> None:
        check_name(name)
        await self.live_roles.put(name, spec)

    def resolve_size(self, size: SizeTier) -> Route:
        if size in self._tiers:
            return make_route(f"tier:{size}", self._tiers[size])
        return self._rank_cached(SIZE_TO_TIER[size], frozenset(), f"tier:{size}")

    def rank_models(self, spec: RoleSpec, name: str) -> Route:
        """Order all listed models: those with all of `spec.tags` first, then by distance from `spec.tier`."""
        return self._rank_cached(spec.tier, frozenset(spec.tags), name)

    def check_names(self, names: Iterable[tuple[str, str]]) -> None:
        """Raise for the first (field path, name) pair whose name is unknown."""
        for field_path, name in names:
            try:
                self.resolve_route(name)
            except MoebusError as error:
                raise build_field_error(field_path, str(error)) from None

    def find_provider(self, name: str) -> Provider | None:
        """By name, kind or shortcut, in any case."""
        name, providers = name.strip().lower(), self.providers.values()
        named = (p for p in providers if p.name.lower() == name)
        return next(named, None) or next((p for p in providers if name in (p.kind, *p.preset.shortcuts)), None)

    def get_default_target(self, provider: Provider) -> Target | None:
        """An endpoint's first listed model, else its preset's."""
        listed = next((target for target in self.listed.values() if target.provider is provider), None)
        model = self.environment.get(f"{provider.kind.upper()}_MODEL") or provider.preset.model
        return listed or (make_target(model, provider) if model else None)

    def split_name(self, name: str, field_path: str | None = None) -> tuple[str, Provider]:
        model, _, endpoint = name.rpartition("@")
        if model and endpoint in self.providers and len(name) <= MAX_NAME_CHARS:
            return model, self.providers[endpoint]
        message = f"Unknown model '{name[:MAX_NAME_CHARS]}'. Write model@endpoint, with one of these endpoints: "
        message += ", ".join(self.providers) or "none defined"
        raise (
            build_field_error(field_path, message)
            if field_path
            else MoebusError("model_not_found", message, param="model")
        )

    def _resolve_name(self, name: str) -> Route:
        return make_route(name, self._aliases.get(name) or self._find_targets(name))

    def _rank_targets(self, tier: Tier, tags: frozenset[str], name: str) -> Route:
        def get_rank(target: Target) -> tuple[bool, int]:
            return not tags <= set(target.spec.tags), TIER_ORDER[tier].index(target.spec.tier)

        return make_route(name, tuple(sorted(self.listed.values(), key=get_rank)), ranked=True)

    def _find_targets(self, name: str, field_path: str | None = None) -> tuple[Target, ...]:
        matches = tuple(target for target in self.listed.values() if name in (target.name, target.model))
        return matches or (make_target(*self.split_name(name, field_path)),)

    def _resolve_all(self, field_path: str, names: list[str]) -> tuple[Target, ...]:
        return tuple(
            {target.name: target for name in names for target in self._find_targets(name, field_path)}.values()
        )


def _parse_role_spec(text: str) -> RoleSpec:
    tier, *tags = text[:MAX_NAME_CHARS].split("+")
    if tier not in TIER_ORDER or len(text) > MAX_NAME_CHARS:
        message = f"Write role:NAME:TIER or role:NAME:TIER+TAG+TAG, with one of these tiers: {', '.join(TIER_ORDER)}."
        raise MoebusError("model_not_found", message, param="model")
    return RoleSpec.model_construct(tier=tier, tags=tags)


def make_route(name: str, targets: Iterable[Target], ranked: bool = False) -> Route:
    unique = tuple({target.name: target for target in targets}.values())
    return Route(name, unique, ranked, balanced=len({target.model for target in unique}) < len(unique))
