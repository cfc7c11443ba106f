"""Select the model that serves an agent, and apply its profile to a request.

Added text is identical on every turn and comes first, so that the upstream's prefix cache stays valid.
"""

from dataclasses import replace

from bus.events.requests import Request
from moebus.config.profile import Profile
from moebus.config.template import TOOL_AGENT, Expert
from moebus.config.template_models import TemplateModels
from moebus.core.chat import ChatRequest, Message, ToolChoice
from moebus.providers.purposes import select_route
from moebus.providers.registry import ModelRegistry
from moebus.providers.targets import Route
from stages.runtime.reasoning_effort import select_effort

NO_PROFILE = Profile()
# Claude Code offers its tools even when it asks for a summary of the conversation, and forbids them in these words.
_TEXT_ONLY = "Do NOT call any tools"


def select_tool_route(request: Request, registry: ModelRegistry) -> Route:
    """The profile's tool model, else the template's `tool_agent`, else its `judge_model`, else its general expert."""
    if request.profile and request.profile.tool_model_name:
        return registry.resolve_route(request.profile.tool_model_name)
    if (template := request.template) is None:
        return registry.resolve_route(request.chat.model)
    if (agents := build_tool_agent_route(request, registry)).targets:
        return agents
    if template.judge_model:
        return registry.resolve_route(template.judge_model)
    models = TemplateModels.from_template(template)
    if models.uses_roles or "generator" in template.roles:
        return select_route(registry, "generator", models, request.caller)
    return build_expert_route(template.general_category, template.get_expert(template.general_category), registry)


def build_tool_agent_route(request: Request, registry: ModelRegistry) -> Route:
    template = None if request.profile and request.profile.uses_no_template else request.template
    return build_expert_route(TOOL_AGENT, template.experts.get(TOOL_AGENT) if template else None, registry)


def build_expert_route(name: str, expert: Expert | None, registry: ModelRegistry) -> Route:
    models = [model for rank in expert.split_models_by_role() for model in rank] if expert else []
    return Route(name, tuple(target for model in models for target in registry.resolve_route(model).targets))


def build_tool_chat(request: Request) -> ChatRequest:
    chat, template, profile = request.chat, request.template, request.profile or NO_PROFILE
    if template and TOOL_AGENT in template.experts and not profile.tool_model:
        chat = _add_prefix(chat, template.experts[TOOL_AGENT].system_prompt)
        chat = replace(chat, effort=select_effort(template, TOOL_AGENT, chat.effort))
    if profile.tool_choice == "required" and _can_force_tool_call(chat):
        chat = replace(chat, tool_choice=ToolChoice("required"))
    limit = profile.tool_max_tokens if chat.uses_tools else profile.reasoning_max_tokens
    return _cap_max_tokens(_add_prefix(chat, profile.system_prompt_prefix), limit)


def apply_profile(chat: ChatRequest, profile: Profile) -> ChatRequest:
    return _cap_max_tokens(_add_prefix(chat, profile.system_prompt_prefix), profile.reasoning_max_tokens)


def remove_profile(request: Request) -> ChatRequest:
    """The inverse of `apply_profile`."""
    chat, profile = request.chat, request.profile
    if profile and chat.messages[:1] == [Message.from_text("system", profile.system_prompt_prefix)]:
        chat = replace(chat, messages=chat.messages[1:])
    if profile and not request.direct and chat.max_tokens == profile.reasoning_max_tokens:
        chat = replace(chat, max_tokens=None)
    return chat


def allows_tool_call(chat: ChatRequest) -> bool:
    """Whether a tool call is a reply that the client can use."""
    if not chat.tools or (chat.tool_choice and chat.tool_choice.mode == "none"):
        return False
    return not any(message.role == "user" and _TEXT_ONLY in message.text for message in _get_new_messages(chat))


def _can_force_tool_call(chat: ChatRequest) -> bool:
    """Only until the turn has a tool result, or the agent could never finish. The client's `tool_choice` wins."""
    is_auto = chat.tool_choice is None or chat.tool_choice.mode == "auto"
    return is_auto and allows_tool_call(chat) and not any(message.role == "tool" for message in _get_new_messages(chat))


def _get_new_messages(chat: ChatRequest) -> list[Message]:
    """The messages after the last assistant message."""
    messages = chat.messages
    start = next((n + 1 for n in reversed(range(len(messages))) if messages[n].role == "assistant"), 0)
    return messages[start:]


def _add_prefix(chat: ChatRequest, prefix: str) -> ChatRequest:
    if not prefix:
        return chat
    first = Message.from_text("system", prefix)
    return chat if chat.messages[:1] == [first] else replace(chat, messages=[first, *chat.messages])


def _cap_max_tokens(chat: ChatRequest, limit: int | None) -> ChatRequest:
    return replace(chat, max_tokens=min(limit, chat.max_tokens or limit)) if limit else chat
