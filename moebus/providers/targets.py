"""Resolved endpoints, the models on them, and the routes of calls."""

import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from urllib.parse import unquote, urlsplit

from moebus.config.providers import Embedder, Endpoint, Limits, Model
from moebus.core.caller import Caller
from moebus.core.errors import SetupError
from moebus.core.hosts import is_private
from moebus.providers.presets import COMPATIBLE, ModelFamily, Preset, get_family, get_presets

ACCOUNT_COUNTER = "*"  # the name of the counter that all of an endpoint's models share
UNBOUNDED_RPM = 300  # from this rate on, a rate limit does not bound an endpoint's concurrency
TYPICAL_CALL_TOKENS = 4000


@dataclass(slots=True, frozen=True)
class Provider:
    """An endpoint, filled in from its preset."""

    name: str
    kind: str
    settings: Endpoint
    preset: Preset
    url: str
    local: bool
    max_concurrency: int | None
    key: str | None = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)

    def serves_owner(self, owner: str) -> bool:
        return not self.settings.owners or owner in self.settings.owners


@dataclass(frozen=True)
class Target:
    """One model on one endpoint."""

    name: str  # model@endpoint
    model: str
    endpoint_name: str
    provider: Provider
    spec: Model
    family: ModelFamily
    local: bool
    account_limits: Limits | None
    limits: Limits | None

    @cached_property
    def counters(self) -> list[tuple[str, Limits]]:
        """The limits that a call counts against, each with the name of its counter in the LimiterState."""
        pairs = (f"model:{self.model}", self.limits), (ACCOUNT_COUNTER, self.account_limits)
        return [(name, limits) for name, limits in pairs if limits]

    def get_denial(self, caller: Caller) -> str | None:
        """Return why `caller` may not use this model, or None."""
        if caller.local_only and not self.local:
            return "it is not local, and the key is local-only"
        return None if self.provider.serves_owner(caller.owner) else "its endpoint is kept for other owners"


@dataclass(slots=True, frozen=True)
class Route:
    """The models that may serve a call, best first."""

    name: str
    targets: tuple[Target, ...]
    ranked: bool = False  # the order is the registry's choice, so a request's needs may change it
    balanced: bool = False  # one model is served by several endpoints
    role: str = "worker"  # for the call log, as are the next two
    tier: str | None = None
    override: str | None = None
    waits: bool = True  # False: fail at once on a rate limit
    timeout_s: float | None = None  # for each model
    parse_decision: Callable[[str], str | None] | None = None  # None from it fails over to the next model

    @property
    def pool(self) -> str:
        """`worker`, `router` or `embed`. Each has its own health and totals."""
        return self.role.partition("_")[0]


def filter_allowed(targets: Iterable[Target], caller: Caller) -> list[Target]:
    return [target for target in targets if not target.get_denial(caller)]


def make_provider(name: str, endpoint: Endpoint, environment: Mapping[str, str]) -> Provider:
    preset_by_kind = get_presets()
    if endpoint.kind not in (kinds := [kind for kind in preset_by_kind if kind != COMPATIBLE]):
        raise SetupError(f"endpoints.{name}.kind: use one of {', '.join(kinds)}, not '{endpoint.kind}'.")
    if "@" in name:
        raise SetupError(f"endpoints.{name}: an endpoint's name cannot contain '@'. Rename it.")
    kind, url = endpoint.kind, (endpoint.url or preset_by_kind[endpoint.kind].url).rstrip("/")
    address = urlsplit(url)
    if address.query or address.fragment:
        raise SetupError(f"endpoints.{name}.url: write http(s)://HOST[:PORT][/PATH]. A key goes in `api_key_env`.")
    if kind == "openai":
        vendors = (k for k, preset in preset_by_kind.items() if preset.keys and preset.openai_compatible)
        kind = next((k for k in vendors if urlsplit(preset_by_kind[k].url).netloc == address.netloc), COMPATIBLE)
    preset = preset_by_kind[kind]
    if preset.strip_path:
        url = url.removesuffix(preset.strip_path)
    elif not address.path:
        url += urlsplit(preset.url).path
    # A vendor's default key is sent only to the vendor's own URL.
    default_keys = preset.keys if url == preset.url else []
    key = _read_api_key(name, [endpoint.api_key_env] if endpoint.api_key_env else default_keys, environment)
    secrets = tuple(filter(None, (key, address.password, unquote(address.password or ""))))
    local = not preset.hosted and is_private(address.hostname or "") if endpoint.local is None else endpoint.local
    concurrency = endpoint.max_concurrency or preset.max_concurrency
    return Provider(name, kind, endpoint, preset, url, local, concurrency, key, secrets)


def make_target(model: str, provider: Provider, spec: Model | None = None) -> Target:
    name, settings, preset = f"{model}@{provider.name}", provider.settings, provider.preset
    spec = spec or Model.model_construct(model=name)
    own_limits = settings.limits or settings.model_limits or not model.endswith(preset.limited_suffix)
    source = settings if own_limits else preset
    local = provider.local and not model.lower().endswith(preset.cloud_suffixes)
    limits = _drop_if_empty(source.limits), _drop_if_empty(spec.limits or source.model_limits)
    return Target(name, model, provider.name, provider, spec, get_family(model), local, *limits)


def make_embedder(spec: Embedder, model: str, provider: Provider) -> Target:
    """Embeddings have a separate quota, so they do not count against the account limits."""
    settings = provider.settings
    default_limits = settings.model_limits if settings.limits or settings.model_limits else provider.preset.embed_limits
    target = make_target(model, provider, Model.model_construct(model=spec.model, price=spec.price))
    return replace(target, account_limits=None, limits=_drop_if_empty(spec.limits or default_limits))


def compute_capacity(provider: Provider, listed: Collection[Target]) -> int | None:
    """Return how many concurrent calls an endpoint takes before its concurrency or per-minute limits queue them."""
    rpm, tpm = (get_minute_limit(provider, listed, unit) or sys.maxsize for unit in ("rpm", "tpm"))
    calls = min(rpm, max(1, tpm // TYPICAL_CALL_TOKENS))
    return provider.max_concurrency if calls >= UNBOUNDED_RPM else min(calls, provider.max_concurrency or calls)


def get_minute_limit(provider: Provider, listed: Collection[Target], unit: str) -> int | None:
    """The `rpm` or `tpm` of the endpoint's least limited model. None when one has no such limit."""
    targets = [target for target in listed if target.provider is provider] or [make_target("", provider)]
    per_target = [[limit for _, limits in target.counters if (limit := getattr(limits, unit))] for target in targets]
    return max(map(min, per_target)) if all(per_target) else None


def _drop_if_empty(limits: Limits | None) -> Limits | None:
    return limits if limits and any(value for _, value in limits) else None


def _read_api_key(name: str, variables: list[str], environment: Mapping[str, str]) -> str | None:
    key = next((value for variable in variables if (value := environment.get(variable, "").strip())), None)
    if variables and not key:
        raise SetupError(f"endpoints.{name}.api_key_env: {variables[0]} is not set. Export it or add it to .env.")
    if key and not (key.isascii() and key.isprintable()):
        raise SetupError(f"endpoints.{name}.api_key_env: {variables[0]} has non-printable or non-ASCII characters.")
    return key
