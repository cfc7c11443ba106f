"""The models that a template may call, in a form that can be serialised into an event."""

from dataclasses import dataclass, field
from typing import Self

from moebus.config.providers import RoleSpec
from moebus.config.template import Template


@dataclass(slots=True, frozen=True)
class TemplateModels:
    """The default value is for work that has no template, such as ingesting a document."""

    names: list[str] = field(default_factory=list)  # models or aliases: primaries, fallbacks, planner, judge
    roles: dict[str, RoleSpec] = field(default_factory=dict)  # the template's role overrides
    experts_use_registry: bool = False  # the general expert names no model

    @classmethod
    def from_template(cls, template: Template | None) -> Self:
        if template is None:
            return cls()
        model_groups = [expert.split_models_by_role() for expert in template.experts.values()]
        names = [name for primaries, _ in model_groups for name in primaries]
        names += [name for _, fallbacks in model_groups for name in fallbacks]
        names += filter(None, (template.planner_model, template.judge_model))
        return cls(
            list(dict.fromkeys(names)), template.roles, not template.get_expert(template.general_category).models
        )

    @property
    def uses_roles(self) -> bool:
        """Whether the template leaves the choice of models to the registry's roles."""
        return self.experts_use_registry or not self.names
