"""Select the models for a task, and compute their input capacity."""

import sys
from dataclasses import dataclass, replace

from bus.events.decisions import Classification
from bus.events.requests import Event
from moebus.config.providers import SizeTier
from moebus.config.template import LONG_CONTEXT, VISION, Template
from moebus.config.template_models import TemplateModels
from moebus.core.chat import ChatRequest
from moebus.core.errors import MoebusError
from moebus.providers.purposes import Purpose, resolve_names, select_route
from moebus.providers.registry import ModelRegistry, make_route
from moebus.providers.targets import Route, Target
from stages.runtime.context import StageContext

DEFAULT_OUTPUT_TOKENS = 4096
USABLE_WINDOW_FRACTION = 0.85  # of the context window, since token counts are estimates
UNLIMITED = sys.maxsize


@dataclass(slots=True, frozen=True)
class ModelGroup:
    """Interchangeable models in order of preference, with each context window if known."""

    route: Route
    context_windows: tuple[int | None, ...]
    supports_vision: bool = False  # true of every model
    supports_tools: bool = True  # of the first model; True when unknown

    def list_capacities(self, settings: ChatRequest) -> list[int]:
        """Return each model's input capacity in tokens, after reserving output tokens."""
        return [
            _compute_capacity(window, settings.max_tokens) if window else UNLIMITED for window in self.context_windows
        ]

    def get_capacity(self, settings: ChatRequest) -> int:
        return max(self.list_capacities(settings), default=UNLIMITED)

    def select_by_capacity(self, tokens: int, settings: ChatRequest) -> Route:
        """Return the models whose capacity is at least `tokens`, or else those with the largest capacity."""
        tokens = min(tokens, self.get_capacity(settings))
        targets = tuple(
            target
            for target, capacity in zip(self.route.targets, self.list_capacities(settings), strict=True)
            if capacity >= tokens
        )
        return replace(self.route, targets=targets)

    def limit_window(self, window: int) -> ModelGroup:
        return replace(self, context_windows=tuple(min(current or window, window) for current in self.context_windows))


@dataclass(slots=True, frozen=True)
class ExpertModels:
    primary: ModelGroup
    peer: ModelGroup | None = None  # also answers, for the agreement check
    fallback: ModelGroup | None = None
    long_context: ModelGroup | None = None  # for input that exceeds the other groups' capacity


def _compute_capacity(window: int, max_tokens: int | None) -> int:
    output_tokens = min(max_tokens, window // 2) if max_tokens else min(DEFAULT_OUTPUT_TOKENS, window // 4)
    return int((window - output_tokens) * USABLE_WINDOW_FRACTION)


async def build_group(context: StageContext, route: Route) -> ModelGroup:
    """Group the models that the caller may use. With none, group all of them, so that the call reports the reason."""
    return await _filter_usable(context, route) or ModelGroup(route, (None,) * len(route.targets))


async def select_group(
    context: StageContext, template: Template, purpose: Purpose, model_name: str | None
) -> ModelGroup:
    """`model_name` is the template's own setting for `purpose`, if it has one."""
    registry, caller = context.services.registry, context.recorder.caller
    models = TemplateModels.from_template(template)
    route = registry.resolve_route(model_name) if model_name else select_route(registry, purpose, models, caller)
    return await build_group(context, route)


async def select_expert_models(event: Event, context: StageContext, category: str) -> ExpertModels:
    template, registry = event.template, context.services.registry
    classification = event.get_decisions(Classification)[-1]
    if classification.chore:
        return ExpertModels(await select_group(context, template, "title", template.planner_model))
    expert, vision = template.get_expert(category), category == VISION
    primaries, fallbacks = expert.split_models_by_role()
    if not primaries and category not in (VISION, LONG_CONTEXT) and classification.tier not in registry.settings.tiers:
        primaries, fallbacks = template.get_expert(template.general_category).split_models_by_role()

    async def get_group(names: list[str]) -> ModelGroup | None:
        return (
            await _filter_usable(context, _build_route(registry, names), expert.context_window, vision)
            if names
            else None
        )

    long_context = None
    if category != LONG_CONTEXT and (long_expert := template.experts.get(LONG_CONTEXT)):
        names = [name for rank in long_expert.split_models_by_role() for name in rank]
        long_route = _resolve_route(registry, template, names, "HUGE", vision)
        long_context = await _filter_usable(context, long_route, long_expert.context_window, vision)
    fallback = await get_group(fallbacks)
    by_agreement = (expert.escalate_on or template.escalate_on) == "agreement"
    if (
        fallback
        and by_agreement
        and (first := await get_group(primaries[:1]))
        and (peer := await get_group(primaries[1:]))
    ):
        return ExpertModels(first, peer, fallback, long_context)
    route = _resolve_route(registry, template, primaries, classification.tier, vision)
    if primary := await _filter_usable(context, route, expert.context_window, vision):
        models = ExpertModels(primary, None, fallback, long_context)
    else:
        models = ExpertModels(fallback or await build_group(context, route), long_context=long_context)
    if vision and not (models.primary.supports_vision or (VISION in template.experts and (primary or fallback))):
        return ExpertModels(await _select_vision_group(context, template, primary or fallback, route))
    return models


def _resolve_route(
    registry: ModelRegistry, template: Template, names: list[str], size: SizeTier, vision: bool
) -> Route:
    """With no `names`, the default for `size`. Only a template that uses the roles may reach every listed model."""
    if names:
        return _build_route(registry, names)
    models = TemplateModels.from_template(template)
    if models.uses_roles or size in registry.settings.tiers:
        return registry.resolve_size(size)
    tagged = [target for target in registry.listed.values() if vision and VISION in target.spec.tags]
    return make_route(f"tier:{size}", [*resolve_names(registry, models.names), *tagged], ranked=True)


async def _select_vision_group(
    context: StageContext, template: Template, unverified: ModelGroup | None, route: Route
) -> ModelGroup:
    """Prefer any template model with confirmed vision support to `unverified`, whose support is unknown."""
    for _, name in template.list_model_references():
        if (
            group := await _filter_usable(context, context.services.registry.resolve_route(name), vision=True)
        ) and group.supports_vision:
            return group
    if unverified or all(target.get_denial(context.recorder.caller) for target in route.targets):
        return unverified or await build_group(context, route)
    message = "The request has an image, and none of the template's models can see. Add a `vision` expert that can."
    raise MoebusError("invalid_request", message, param="messages")


async def _filter_usable(
    context: StageContext, route: Route, limit: int | None = None, vision: bool = False
) -> ModelGroup | None:
    route = await context.services.pool.filter_route(route, context.recorder.caller, vision=vision)
    if not (capabilities := [await context.services.pool.get_capabilities(target) for target in route.targets]):
        return None
    group = ModelGroup(
        route,
        tuple(model.context_window for model in capabilities),
        all(model.vision for model in capabilities),
        capabilities[0].tools is not False,
    )
    return group.limit_window(limit) if limit else group


def _build_route(registry: ModelRegistry, names: list[str]) -> Route:
    if len(names) == 1:
        return registry.resolve_route(names[0])
    targets: dict[str, Target] = {
        target.name: target for name in names for target in registry.resolve_route(name).targets
    }
    one_model = len({target.model for target in targets.values()}) == 1
    return Route(", ".join(names), tuple(targets.values()), balanced=one_model)
