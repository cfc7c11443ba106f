"""Default settings when no endpoint is configured: local servers, and the hosted providers that the user has named.

A key that is only in the shell environment may belong to another program, so it does not enable a hosted provider.
"""

from collections.abc import Iterator, Mapping
from itertools import count

from moebus.config.providers import Embedder, Endpoint, Model, ProviderSettings
from moebus.config.settings import Environment
from moebus.core.errors import SetupError
from moebus.providers.discovery.local_servers import (
    DiscoveredServer,
    find_servers,
    get_probe_urls,
    normalize_url,
    parse_base_url,
)
from moebus.providers.presets import COMPATIBLE, get_presets

LOCAL = "local"  # in an order variable, stands for any discovered local server
ORDER_VARIABLES = "LLM_ORDER", "ROUTER_ORDER", "EMBED_ORDER"
ROUTER_ORDER = "cerebras", "groq", "nvidia", "github"


async def discover_providers(environment: Environment, probe: bool = True) -> ProviderSettings:
    """One local model serves every role, so that a GPU does not swap models. Others can be requested by name."""
    discovery = _Discovery(environment, await find_servers(get_probe_urls(environment)) if probe else [])
    embedders = discovery.select_embedders()  # first, as it may add an endpoint
    workers = discovery.select_workers()
    return ProviderSettings(
        endpoints=discovery.build_endpoints(),
        models=[Model(model=f"{model}@{name}") for name, model in workers.items()],
        aliases=discovery.build_aliases(workers),
        routers=discovery.select_routers(workers),
        embedders=[Embedder(model=name) for name in embedders],
    )


def find_unused_keys(environment: Environment, settings: ProviderSettings) -> dict[str, str]:
    """Return the name of each unused API key variable, by provider."""
    return {
        kind: key
        for kind in _list_vendors()
        if kind not in settings.endpoints and (key := _find_key_variable(environment, kind))
    }


def describe_unused_providers(environment: Environment, settings: ProviderSettings) -> Iterator[str]:
    """Yield a message for each omitted provider, with the setting that would enable it."""
    for kind, key in find_unused_keys(environment, settings).items():
        order = ",".join(
            [*(_parse_order("LLM_ORDER", environment) or [LOCAL, *_list_dotenv_vendors(environment)]), kind]
        )
        yield f"{key} is set, but moebus sends nothing to {kind}. To use it, set LLM_ORDER={order}"
    for kind in _list_vendors():
        if _is_ordered(kind, environment) and not _find_key_variable(environment, kind):
            yield f"{kind} is left out, because {get_presets()[kind].keys[0]} is not set."
    if environment.get("OLLAMA_URL") and "ollama" not in settings.endpoints:
        yield "ollama is left out, because no Ollama answered at OLLAMA_URL. Set OLLAMA_MODEL to use it once it does."


class _Discovery:
    """The discovered servers and the enabled hosted providers, by endpoint name."""

    def __init__(self, environment: Environment, servers: list[DiscoveredServer]) -> None:
        self._environment = environment
        self._servers: dict[str, DiscoveredServer] = {}
        named = {
            *_list_dotenv_vendors(environment),
            *(kind for kind in _list_vendors() if _is_ordered(kind, environment)),
        }
        self._hosted = [kind for kind in _list_vendors() if kind in named and _find_key_variable(environment, kind)]
        self._absent_ollama = _find_absent_ollama(environment, servers)
        if self._absent_ollama and environment.get("OLLAMA_MODEL"):
            servers = [self._absent_ollama, *servers]  # it may start later
        for server in servers:
            stem = LOCAL if server.kind == "openai" else server.kind
            names = (f"{stem}{number}" if number > 1 else stem for number in count(1))
            self._servers[next(name for name in names if name not in self._servers)] = server

    def build_endpoints(self) -> dict[str, Endpoint]:
        local = {name: Endpoint(kind=server.kind, url=server.url) for name, server in self._servers.items()}
        return local | {kind: Endpoint(kind=kind) for kind in self._hosted}

    def select_workers(self) -> dict[str, str]:
        """Each endpoint's model, in the order of failover."""
        names = self._order_endpoints("LLM_ORDER", [LOCAL, *_list_dotenv_vendors(self._environment)])
        return {name: model for name in names if (model := self._get_worker(name))}

    def build_aliases(self, workers: dict[str, str]) -> dict[str, list[str]]:
        names_by_model: dict[str, list[str]] = {}
        for name, server in self._servers.items():
            for model in server.models:
                names_by_model.setdefault(model, []).append(f"{model}@{name}")
        return {model: names for model, names in names_by_model.items() if model not in workers.values()}

    def select_routers(self, workers: dict[str, str]) -> list[str]:
        names = self._order_endpoints("ROUTER_ORDER", [name for name in ROUTER_ORDER if name in workers])
        models = [
            self._get_env_model(f"ROUTER_{name}") or self._get_preset_model(name, "router") or self._get_worker(name)
            for name in names
        ]
        return [f"{model}@{name}" for name, model in zip(names, models, strict=True) if model]

    def select_embedders(self) -> list[str]:
        """The first embedder determines the vector space, so Ollama stays in the order even while it is down."""
        fallback = next(iter(_parse_order("EMBED_FALLBACK_PROVIDER", self._environment)), "gemini")
        default = (
            ["ollama", fallback]
            if fallback in (*self.select_workers(), *_list_dotenv_vendors(self._environment))
            else ["ollama"]
        )
        requested = _parse_order("EMBED_ORDER", self._environment) or default
        if self._absent_ollama and "ollama" in requested and set(requested) & set(self.build_endpoints()):
            self._servers.setdefault("ollama", self._absent_ollama)
        names = self._order_endpoints("EMBED_ORDER", default)
        named = {fallback: self._get_env_model("EMBED_FALLBACK")}
        models = [
            self._get_env_model(f"EMBED_{name}") or named.get(name) or self._get_preset_model(name, "embedder")
            for name in names
        ]
        return [f"{model}@{name}" for name, model in zip(names, models, strict=True) if model]

    def _order_endpoints(self, variable: str, default: list[str]) -> list[str]:
        local = sorted(filter(self._get_worker, self._servers), key=lambda name: not self._get_env_model(name))
        names = [
            local[0] if token == LOCAL and local else token
            for token in _parse_order(variable, self._environment) or default
        ]
        return [name for name in dict.fromkeys(names) if name in self._servers or name in self._hosted]

    def _get_worker(self, name: str) -> str | None:
        default = next(iter(self._servers[name].models), None) if name in self._servers else get_presets()[name].model
        return self._get_env_model(name) or default

    def _get_env_model(self, prefix: str) -> str | None:
        return self._environment.get(f"{prefix.upper()}_MODEL", "").strip() or None

    def _get_preset_model(self, name: str, field: str) -> str | None:
        model: str | None = getattr(get_presets().get(name, get_presets()[COMPATIBLE]), field)
        return model


def _find_absent_ollama(environment: Environment, servers: list[DiscoveredServer]) -> DiscoveredServer | None:
    """Return the expected Ollama server if it did not respond to the probe."""
    default = "" if "MOEBUS_DISCOVER" in environment else get_presets()["ollama"].url
    if not (raw_url := environment.get("OLLAMA_URL", "").strip() or default):
        return None
    url = parse_base_url(raw_url)
    responded = any(normalize_url(server.url) == normalize_url(url) for server in servers)
    return None if responded else DiscoveredServer("ollama", url, [])


def _list_vendors() -> list[str]:
    return [kind for kind, preset in get_presets().items() if preset.keys]


def _find_key_variable(variables: Mapping[str, str], kind: str) -> str | None:
    return next((name for name in get_presets()[kind].keys if variables.get(name, "").strip()), None)


def _list_dotenv_vendors(environment: Environment) -> list[str]:
    return [kind for kind in _list_vendors() if _find_key_variable(environment.dotenv, kind)]


def _is_ordered(kind: str, environment: Environment) -> bool:
    return any(kind in _parse_order(variable, environment) for variable in ORDER_VARIABLES)


def _parse_order(variable: str, environment: Environment) -> list[str]:
    kinds = {kind: preset for kind, preset in get_presets().items() if preset.url}
    kind_by_alias = {token: kind for kind, preset in kinds.items() for token in (kind, *preset.shortcuts)}
    tokens = environment.get(variable, "").lower().replace(",", " ").split()
    if unknown := [token for token in tokens if token.rstrip("0123456789") not in (*kind_by_alias, LOCAL, "none")]:
        raise SetupError(f"{variable}: there is no provider '{unknown[0][:20]}'. Use {LOCAL}, {', '.join(kinds)}.")
    return [kind_by_alias.get(token, token) for token in tokens]
