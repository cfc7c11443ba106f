"""Select the models for a call that a template causes but names no model for.

Such a call goes to a model that the operator chose for its purpose, or else to one that the template names.
"""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

from moebus.config.template_models import TemplateModels
from moebus.core.caller import Caller
from moebus.core.errors import MoebusError
from moebus.core.response import Usage
from moebus.providers import prices
from moebus.providers.registry import TIER_ORDER, ModelRegistry, make_route
from moebus.providers.targets import Route, Target, filter_allowed

# "judge" scores an answer and "generator" writes one. "verifier" is any short yes/no check of the cache or the graph.
Purpose = Literal["planner", "generator", "title", "learner", "judge", "verifier"]

PURPOSE_TAGS: dict[Purpose, str] = {"planner": "plan", "generator": "synthesis", "learner": "extraction"}
# These can wait or be skipped, so an outage or a rate limit never moves them to a more expensive model.
BACKGROUND_PURPOSES = frozenset({"learner", "judge", "verifier"})
REFERENCE_USAGE = Usage(1000, 250)  # for comparing prices


def select_route(registry: ModelRegistry, purpose: Purpose, models: TemplateModels, caller: Caller) -> Route:
    """The route has no targets when there is no candidate, and only forbidden ones when `caller` may use none."""
    name = f"role:{purpose}"
    if models.uses_roles and purpose in ("planner", "generator"):
        if (route := registry.resolve_role(purpose, models.roles)).targets:
            return route
    elif not models.names and purpose == "judge":
        return registry.resolve_role(purpose, models.roles)
    chosen = filter_allowed(_find_operator_choice(registry, purpose, models), caller)
    named = resolve_names(registry, models.names)
    if not models.names or (purpose == "title" and models.uses_roles):
        named = [*named, *registry.listed.values()]
    candidates = filter_allowed(named, caller) or ([] if chosen else named)
    cost_ranks = _rank_by_cost(candidates)
    if purpose in BACKGROUND_PURPOSES:
        lowest = min(cost_ranks.values(), default=None)
        return make_route(name, chosen or [target for target in candidates if cost_ranks[target.name] == lowest])
    ordered = sorted(candidates, key=lambda target: cost_ranks[target.name])
    if purpose == "generator":  # the heaviest tier first; of equals, the most expensive, then a fallback
        ordered.reverse()
        ordered.sort(key=lambda target: TIER_ORDER["heavy"].index(target.spec.tier))
    return make_route(name, [*chosen, *ordered])


def resolve_names(registry: ModelRegistry, names: Iterable[str]) -> list[Target]:
    """A name is skipped if the configuration has lost it since the event that carries it was written."""
    targets: list[Target] = []
    for name in names:
        with suppress(MoebusError):
            targets += registry.resolve_route(name).targets
    return targets


def _find_operator_choice(registry: ModelRegistry, purpose: Purpose, models: TemplateModels) -> list[Target]:
    """The best matches of a configured role, else the listed models that have the purpose's tag."""
    spec = models.roles.get(purpose)
    if spec is None and registry.get_role_source(purpose) != "built-in":
        spec = registry.get_roles()[purpose]
    if spec is None:
        return [
            target for target in registry.resolve_role(purpose).targets if PURPOSE_TAGS.get(purpose) in target.spec.tags
        ]
    ranked = registry.rank_models(spec, "role").targets
    tagged = [target for target in ranked if spec.tags and set(spec.tags) <= set(target.spec.tags)]
    return tagged or [target for target in ranked if target.spec.tier == ranked[0].spec.tier]


def _rank_by_cost(targets: list[Target]) -> dict[str, tuple[float, ...]]:
    """Sort keys by target name. When a price is unknown, the tier and the locality estimate the order."""
    costs = {target.name: prices.compute_cost(target, REFERENCE_USAGE) for target in targets}
    all_priced = None not in costs.values()
    ranks: dict[str, tuple[float, ...]] = {}
    for target in targets:
        cost, tier = costs[target.name], TIER_ORDER["light"].index(target.spec.tier)
        price = math.inf if cost is None else cost
        ranks[target.name] = (price, tier) if all_priced else (price > 0, tier, not target.local, price)
    return ranks
