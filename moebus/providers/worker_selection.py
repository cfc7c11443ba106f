"""Select the models for a call to the gateway API, from its `provider` and `model` fields."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from moebus.core.caller import Caller
from moebus.core.errors import MoebusError
from moebus.providers.gateway import ModelGateway
from moebus.providers.registry import ModelRegistry
from moebus.providers.targets import Provider, Route, Target, filter_allowed


def get_provider(registry: ModelRegistry, name: str, owner: str) -> Provider:
    if provider := registry.find_provider(name):
        return provider
    choices = ", ".join(key for key, provider in registry.providers.items() if provider.serves_owner(owner)) or "none"
    raise MoebusError("invalid_request", f"Unknown provider '{name}'. Use one of: {choices}.")


@dataclass(frozen=True, slots=True)
class WorkerSelector:
    registry: ModelRegistry
    owner: str
    allows: Callable[[str], bool]  # whether the key may use a name
    list_allowed_names: Callable[[], Collection[str]]
    list_all_names: Callable[[], Collection[str]]  # including templates and profiles

    def select_route(self, provider_name: str | None, model: str | None) -> Route:
        """With neither argument, the route has the first permitted model of each endpoint."""
        if provider_name:
            provider = get_provider(self.registry, provider_name, self.owner)
            default = self.registry.get_default_target(provider)
            if not (model := model or (default.model if default else None)):
                raise MoebusError("invalid_request", f"The provider '{provider.name}' lists no model. Name a `model`.")
            name = f"{model.removesuffix(f'@{provider.name}')}@{provider.name}"
            return replace(self._check_route(self.registry.resolve_route(name)), override=provider_name)
        if model:
            return self._select_model_route(model)
        first_targets: dict[str, Target] = {}
        for target in self.filter_route(Route("workers", tuple(self.registry.listed.values()))).targets:
            first_targets.setdefault(target.endpoint_name, target)
        return Route("workers", tuple(first_targets.values()))

    def filter_route(self, route: Route) -> Route:
        """Where moebus picks the model, it picks among those that the key may use."""
        targets = tuple(target for target in route.targets if self.allows(target.name))
        if route.targets and not targets:
            raise self._build_forbidden_error(f"any model of '{route.name}'")
        return replace(route, targets=targets)

    def _select_model_route(self, name: str) -> Route:
        """A name that the registry does not know is tried on each worker's endpoint."""
        try:
            route = self.registry.resolve_route(name)
        except MoebusError:
            if name in self.list_all_names():
                message = f"'{name}' is a template or a profile. Ask for it on /v1/chat/completions."
                raise MoebusError("invalid_request", message) from None
            if name.startswith("role:"):
                raise
            endpoints = dict.fromkeys(target.endpoint_name for target in self.registry.listed.values())
            routes = [self.registry.resolve_route(f"{name}@{endpoint}") for endpoint in endpoints]
            return self.filter_route(Route(name, tuple(target for route in routes for target in route.targets)))
        return self._check_route(route)

    def _check_route(self, route: Route) -> Route:
        if not self.allows(route.name):
            raise self._build_forbidden_error(f"'{route.name}'")
        return route

    def _build_forbidden_error(self, subject: str) -> MoebusError:
        choices = ", ".join(self.list_allowed_names()) or "none"
        return MoebusError("forbidden", f"This key may not use {subject}. It may use: {choices}.")


async def prefer_reasoning_models(gateway: ModelGateway, route: Route, caller: Caller) -> Route:
    """Move the models that are known not to reason to the end of `route`."""
    demoted = {
        t.name for t in filter_allowed(route.targets, caller) if (await gateway.get_capabilities(t)).reasoning is False
    }
    return replace(route, targets=tuple(sorted(route.targets, key=lambda target: target.name in demoted)))
