"""Resolve a request's `model` to a profile, a template or a route."""

import re
from dataclasses import dataclass

from moebus.config.profile import Profile
from moebus.config.template import Template
from moebus.core.chat import ChatRequest
from moebus.core.errors import MoebusError
from moebus.providers.targets import Route
from moebus.store.catalog import PUBLIC_OWNER
from stages.runtime.profiles import apply_profile
from stages.runtime.services import Services

BUILT_IN_TEMPLATE = "default"
CLAUDE_NAME = re.compile(r"(anthropic[./])?claude[^@]*")

type Model = Profile | Template | Route


@dataclass
class Resolution:
    """The fields of `Request` that its `model` determines."""

    chat: ChatRequest
    direct: bool = True
    template_name: str | None = None
    template: Template | None = None
    profile_name: str | None = None
    profile: Profile | None = None


def list_model_names(services: Services, owner: str) -> list[str]:
    named = [entry.name for catalog in (services.templates, services.profiles) for entry in catalog.list_entries(owner)]
    return list(dict.fromkeys(["auto", *named, *services.registry.list_names(owner)]))


def expand_auto(services: Services, name: str) -> str:
    if name != "auto":
        return name
    return services.config.default_template or next(iter(services.config.templates), BUILT_IN_TEMPLATE)


def find_route(services: Services, name: str) -> Route | None:
    try:
        return services.registry.resolve_route(name)
    except MoebusError:
        return None


def find_model(services: Services, name: str, owner: str) -> Model | None:
    """An owner's own entries come last, so that they cannot shadow a name that the operator has defined."""
    name, profiles, templates = expand_auto(services, name), services.profiles, services.templates
    shared = profiles.get(name) or templates.get(name) or find_route(services, name)
    return shared or profiles.get(name, owner) or templates.get(name, owner)


def find_requested_model(
    services: Services, chat: ChatRequest, owner: str, default_profile: str | None
) -> tuple[str, Model | None]:
    """Returns the name too, because the default profile replaces an unknown Claude model name."""
    name = chat.model
    model = find_model(services, name, owner)
    if model is None and chat.dialect == "messages" and CLAUDE_NAME.fullmatch(name):
        name = default_profile or services.config.default_profile or "auto"
        model = find_model(services, name, owner)
    return name, model


def build_resolution(services: Services, chat: ChatRequest, owner: str, name: str, model: Model) -> Resolution:
    name = expand_auto(services, name)
    if isinstance(model, Route):
        return Resolution(chat)
    if isinstance(model, Template):
        return Resolution(chat, chat.uses_tools, name, model)
    template_name = expand_auto(services, model.expert_template_id or "auto")
    # A shared profile is allowed by its name alone, so no user's template may replace its own.
    template = services.templates.get(template_name, PUBLIC_OWNER if model is services.profiles.get(name) else owner)
    if template is None:
        message = f"The profile '{name}' needs the template '{template_name}', which does not exist."
        raise MoebusError("model_not_found", message, param="model")
    direct = chat.uses_tools or model.moe_mode == "native"
    return Resolution(chat if direct else apply_profile(chat, model), direct, template_name, template, name, model)
