"""Decide whether an API key may use a model."""

from collections.abc import Iterator
from dataclasses import dataclass

from moebus.auth.api_keys import ApiKey
from moebus.config.profile import Profile
from moebus.config.template import Template
from moebus.core.errors import MoebusError
from moebus.providers.embedding import BUILT_IN, BUILT_IN_TARGET
from moebus.providers.targets import Route, Target
from moebus.store.catalog import PUBLIC_OWNER
from stages.runtime.model_resolution import Model, expand_auto, find_model, find_route, list_model_names
from stages.runtime.services import Services


@dataclass(slots=True)
class ModelAccessPolicy:
    """Without a key, or with one that has no `models` list, everything is allowed."""

    services: Services
    owner: str
    key: ApiKey | None

    def allows_model(self, name: str) -> bool:
        """True if `name` is listed, or resolves only to listed models. The owner's entries are checked by content."""
        if self.key is None or self.key.models is None:
            return True
        model = find_model(self.services, name, self.owner)
        if model is None or isinstance(model, Route):
            return self._allows_route(name, model)
        if model is not find_model(self.services, name, PUBLIC_OWNER):
            return self._find_violation(model) is None
        return self._is_listed(name, expand_auto(self.services, name))

    def allows_embedder(self, target: Target) -> bool:
        """Embedders are in no template, alias or role, so the key must list the model itself."""
        return self._is_listed(target.name, BUILT_IN if target is BUILT_IN_TARGET else target.model)

    def list_names(self) -> list[str]:
        """The names that `/v1/models` lists."""
        return list(filter(self.allows_model, list_model_names(self.services, self.owner)))

    def require_model(self, name: str, model: Model | None) -> Model:
        """Return `model`, which was found for `name`, if it exists and is allowed."""
        if model is not None and self.allows_model(name):
            return model
        name, choices = expand_auto(self.services, name)[:200], ", ".join(self.list_names()) or "none"
        if model is None:
            message = f"Unknown model '{name}'. Use one of {choices}, or model@endpoint."
            raise MoebusError("model_not_found", message, param="model")
        raise MoebusError("forbidden", f"This key may not use '{name}'. It may use: {choices}.", param="model")

    def check_document(self, document: Template | Profile) -> None:
        """Reject a template or profile that would reach a model that the key may not use."""
        if violation := self._find_violation(document):
            field_path, name = violation
            raise MoebusError("forbidden", f"{field_path}: this key may not use '{name[:200]}'.", param=field_path)

    def _is_listed(self, *names: str) -> bool:
        return self.key is None or self.key.models is None or any(name in self.key.models for name in names)

    def _allows_route(self, name: str, route: Route | None) -> bool:
        """A role or an alias can fail over to any of its models, so all of them must be listed."""
        targets = route.targets if route else ()
        return self._is_listed(name) or bool(targets and all(self._is_listed(target.name) for target in targets))

    def _find_violation(self, document: Template | Profile) -> tuple[str, str] | None:
        """The field path and value of the first model that is not allowed."""
        for field_path, name in self._iterate_reachable_models(document):
            if not self._allows_route(name, find_route(self.services, name)):
                return field_path, name
        if isinstance(document, Template) or document.uses_no_template:
            return None
        template_id, templates = document.expert_template_id or "auto", self.services.templates
        name = expand_auto(self.services, template_id)
        owned = None if templates.get(name) else templates.get(name, self.owner)
        is_allowed = self._find_violation(owned) is None if owned else self._is_listed(template_id, name)
        return None if is_allowed else ("expert_template_id", name)

    def _iterate_reachable_models(self, document: Template | Profile) -> Iterator[tuple[str, str]]:
        """Where a template names no model, or defines a role, a call can go to any listed model that fits the role."""
        yield from document.list_model_references()
        if isinstance(document, Template):
            if not document.planner_model:
                yield "planner_model", "role:planner"
            if not document.judge_model:
                yield "judge_model", "role:generator"
            for category, expert in document.experts.items():
                if not expert.models:
                    yield f"experts.{category}.models", "role:generator"
            if document.roles:
                yield from (("roles", name) for name in self.services.registry.listed)
