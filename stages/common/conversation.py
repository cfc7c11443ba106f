"""Values derived from a request and its trace: namespace, turns, system prompts, models, calls and results."""

from dataclasses import replace

from bus.events.decisions import ExpertResults, TaskResult
from bus.events.requests import Event, Request
from moebus.config.template_models import TemplateModels
from moebus.core.calls import Call
from moebus.core.chat import ChatRequest, Message
from moebus.core.digest import digest
from moebus.memory.graph.passage import AnswerScope, Namespace
from moebus.memory.turns import TurnIds
from moebus.providers.purposes import resolve_names
from moebus.providers.registry import SIZE_TO_TIER, ModelRegistry

_WRAPPERS = ("system-reminder", "environment_context", "environment_details", "user_instructions")


def get_namespace(request: Request) -> Namespace:
    caller = request.caller
    return Namespace.from_owner(caller.owner, caller.end_user, caller.local_only)


def list_calls(event: Event, kind: str) -> list[Call]:
    return [call for step in event.trace for call in step.calls if call.kind == kind]


def list_results(event: Event) -> list[TaskResult]:
    return [result for results in event.get_decisions(ExpertResults) for result in results.results]


def strip_agent_notes(message: Message) -> str:
    """The text of `message` without the notes that a coding agent wraps around the user's words."""
    text = message.text
    for tag in _WRAPPERS:
        prefix, *wrapped = text.split(f"<{tag}>")
        text = prefix + "".join(piece.partition(f"</{tag}>")[2] for piece in wrapped)
    return text.strip()


def list_exchanges(request: Request) -> list[tuple[str, str]]:
    """Return each turn's question and answer; never empty. Consecutive user messages form one question."""
    exchanges: list[tuple[list[str], list[str]]] = []
    for message in request.chat.messages:
        if message.role == "user":
            text = strip_agent_notes(message) if request.direct else message.text
            if text or message.attachments:
                if not exchanges or exchanges[-1][1]:
                    exchanges.append(([], []))
                exchanges[-1][0].append(text)
        elif message.role == "assistant" and exchanges and message.text:
            exchanges[-1][1].append(message.text)
    return [("\n".join(questions), "\n".join(answers)) for questions, answers in exchanges] or [("", "")]


def list_turns(request: Request) -> TurnIds:
    return TurnIds.from_questions(get_namespace(request), [question for question, _ in list_exchanges(request)])


def list_system_prompts(request: Request) -> list[str]:
    """Return the client, profile and template prompts, and any assistant message before the first question."""
    prompts = []
    has_question = False
    for message in request.chat.messages:
        has_question = has_question or message.role == "user"
        if message.role == "system" or not has_question:
            prompts.append(message.text)
    if request.profile:
        prompts.append(request.profile.system_prompt_prefix)
    if template := request.template:
        prompts += [template.judge_prompt or "", *(expert.system_prompt for expert in template.experts.values())]
    return list(dict.fromkeys(filter(None, prompts)))


def is_sampled(chat: ChatRequest) -> bool:
    """Whether the client asks for an independent sample. Servers read a negative `seed` as a random one."""
    return (chat.temperature or 0) > 0 and (chat.seed is None or chat.seed < 0)


def get_answer_scope(request: Request) -> AnswerScope:
    owner_wide = bool(request.template and request.template.learn_from_answers)
    return AnswerScope(digest(sorted(list_system_prompts(request))), owner_wide)


def get_models(request: Request) -> TemplateModels:
    profile = request.profile
    models = TemplateModels.from_template(None if profile and profile.uses_no_template else request.template)
    if profile and profile.tool_model_name:
        return replace(models, names=[*models.names, profile.tool_model_name])
    return models


def resolve_models(request: Request, registry: ModelRegistry) -> list[list[str]]:
    """The models that can write the answer, after aliases, roles and tiers are resolved. Part of the cache's scope."""
    groups = [resolve_names(registry, [name]) for name in get_models(request).names]
    if template := request.template:
        roles = {"planner": template.planner_model, "generator": template.judge_model}
        groups += [[*registry.resolve_role(role, template.roles).targets] for role, model in roles.items() if not model]
        if not all(expert.models for expert in template.experts.values()):
            groups += [[*registry.resolve_size(size).targets] for size in SIZE_TO_TIER]
    return [[target.name for target in group] for group in groups]
