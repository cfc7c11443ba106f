"""Select the reasoning effort of an expert."""

from moebus.config.template import NON_THINKING_CATEGORIES, Template
from moebus.core.chat import Effort


def select_effort(template: Template, category: str, requested_effort: Effort | None) -> Effort | None:
    """Precedence: `template`, then the client's `requested_effort`, then the default of `category`."""
    thinking_mode = template.force_think or template.get_expert(category).thinking_mode
    if thinking_mode:
        return "medium" if requested_effort in (None, "none") else requested_effort
    if thinking_mode is False:
        return "none"
    return requested_effort or ("none" if category in NON_THINKING_CATEGORIES else None)
