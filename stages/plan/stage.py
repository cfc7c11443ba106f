"""The plan stage: divide a request into one to four tasks, and retrieve the context for the experts."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from bus.events.decisions import Classification, Plan, PlanSource, ReplanRequest, Task
from bus.events.requests import Event, TierClassified
from moebus.classification.heuristics import has_multiple_parts
from moebus.config.template import CATEGORIES, LONG_CONTEXT, VISION, Template
from moebus.core.chat import ChatRequest, Image, OpaquePart
from moebus.core.errors import MoebusError
from moebus.core.text import truncate_middle
from moebus.tools.builtin import definitions
from stages.common import prompts
from stages.common.conversation import list_results
from stages.common.graph_lookup import get_graph_context
from stages.common.model_selection import select_group
from stages.common.prompt_builder import TRUNCATED_CHARS, PromptBuilder
from stages.common.stream_filter import StreamFilter
from stages.common.tool_loop import ToolLoop
from stages.common.web_search import build_search_query, can_search, search_web
from stages.plan.plan_parser import ParsedPlan, list_categories, parse_plan
from stages.runtime.context import StageContext
from stages.runtime.definition import Forward, StageDefinition, StageResult
from stages.runtime.services import Services

MAX_PLAN_TOKENS = 1000
RECENT_TURNS = 2  # enough to resolve a follow-up's references
RESULT_CHARS = 400
LONG_TOKENS = 32_000
PLANNER_TIME_FRACTION = 0.3  # of the remaining time, so that a hung planner leaves time for the answer
TRIVIAL_QUESTION_BYTES = 20  # in bytes, since 20 Chinese characters are a full request
# These categories process user-supplied input, so a long request does not trigger a search.
SELF_CONTAINED = frozenset({VISION, LONG_CONTEXT, "translation", "creative_writing"})


async def plan_request(event: Event, context: StageContext) -> StageResult:
    if event.get_decisions(Classification)[-1].chore:
        return Forward(_build_single_task_plan(event.template.general_category, "chore"))
    config = context.services.config
    prompt = PromptBuilder.from_event(event, config.history_max_turns)
    if event.get_decisions(ReplanRequest):
        plan = await _replan_request(event, context, prompt)
    else:
        graph_lookup = asyncio.ensure_future(get_graph_context(event, context))
        try:
            plan = await _choose_plan(event, context, prompt)
            plan.knowledge = (await graph_lookup).text
        finally:
            graph_lookup.cancel()
    queries = _select_queries(event, plan) if can_search(event, config.search) else []
    plan.searches, plan.sources = await search_web(event, context, queries)
    return Forward(plan)


async def _choose_plan(event: Event, context: StageContext, prompt: PromptBuilder) -> Plan:
    template, question = event.template, event.request.chat.question
    classification = event.get_decisions(Classification)[-1]
    if prompt.has_images:
        if not (template.planner_prompt or has_multiple_parts(question)):
            return _build_single_task_plan(VISION, "image")
        return _ensure_vision_task(await _plan_with_model(event, context, prompt))
    if LONG_CONTEXT in template.experts and classification.tokens > LONG_TOKENS and prompt.tokens > LONG_TOKENS:
        return _build_single_task_plan(LONG_CONTEXT, "length")
    if template.planner_prompt:
        return await _plan_with_model(event, context, prompt)
    if len(set(list_categories(template, False)) - {LONG_CONTEXT}) <= 1:
        return _build_single_task_plan(template.general_category, "rule")
    earlier_calls = event.trace[-1].calls
    choice = await context.services.classifier.predict_topic(context.recorder, template, question, earlier_calls)
    if choice.category:
        plan = _build_single_task_plan(choice.category, "classifier")
    elif _can_skip_planner(template, classification, question, prompt):
        plan = _build_single_task_plan(template.general_category, "rule")
    else:
        plan = await _plan_with_model(event, context, prompt)
    return replace(plan, probability=choice.probability)


def _can_skip_planner(template: Template, classification: Classification, question: str, prompt: PromptBuilder) -> bool:
    """Whether a request with no category from the classifier still needs no planner call."""
    if classification.complexity == "complex" or has_multiple_parts(question):
        return False
    if not any(expert.models or expert.system_prompt for expert in template.experts.values()):
        return True  # every category resolves to the same models
    return not prompt.history and len(question.encode(errors="replace")) <= TRIVIAL_QUESTION_BYTES


async def _replan_request(event: Event, context: StageContext, prompt: PromptBuilder) -> Plan:
    """Task ids are prefixed with the round number, so that they are unique across rounds."""
    replans = event.get_decisions(ReplanRequest)
    plan, prefix = await _plan_with_model(event, context, prompt, replans[-1].missing), f"{len(replans) + 1}."
    for task in plan.tasks:
        task.id, task.depends_on = prefix + task.id, [prefix + task_id for task_id in task.depends_on]
    return plan


async def _plan_with_model(event: Event, context: StageContext, prompt: PromptBuilder, fallback_task: str = "") -> Plan:
    """If the planner fails, the general expert gets `fallback_task`."""
    context.send_progress("Planning")
    searches: list[str] = []
    with suppress(MoebusError, TimeoutError):
        async with context.recorder.timeout(margin_s=context.recorder.remaining_s * (1 - PLANNER_TIME_FRACTION)):
            parsed = await _call_planner(event, context, prompt)
        if parsed.tasks:
            return Plan(parsed.tasks, "planner", searches=parsed.searches)
        searches = parsed.searches
    return Plan([Task("a", event.template.general_category, fallback_task)], "fallback", searches=searches)


async def _call_planner(event: Event, context: StageContext, prompt: PromptBuilder) -> ParsedPlan:
    """The planner gets the available experts and a truncated request."""
    template = event.template
    group = await select_group(context, template, "planner", template.planner_model)
    dropped_count = sum(map(len, prompt.history[:-RECENT_TURNS]))
    user_messages = [message for message in prompt.turn if message.role == "user"]  # drops an assistant prefill
    truncated = PromptBuilder("", prompt.history[-RECENT_TURNS:], user_messages, prompt.dropped_count + dropped_count)
    truncated = replace(truncated.remove_attachments(Image, OpaquePart).truncate_parts(), notes=_format_progress(event))
    allows_search = can_search(event, context.services.config.search)
    truncated = truncated.with_instructions(
        prompts.format_date(event.request.received_at), _build_instructions(event, prompt.has_images, allows_search)
    )
    settings = ChatRequest([], max_tokens=MAX_PLAN_TOKENS, temperature=0, effort="none")
    answer = await ToolLoop(
        context, "planner", [group], truncated, settings, StreamFilter(), allows_chunking=False
    ).generate_answer()
    # A truncated plan may omit a part of the request.
    return await parse_plan(answer.text, template, prompt.has_images) if answer.finish == "stop" else ParsedPlan()


def _build_instructions(event: Event, has_images: bool, allows_search: bool) -> str:
    template = event.template
    categories = "\n".join(
        f"- {name}: {template.get_expert(name).description or CATEGORIES.get(name) or _describe_expert(template, name)}"
        for name in list_categories(template, has_images)
        if name != LONG_CONTEXT or name == template.general_category
    )
    options = [prompts.PLANNER_SEARCH] if allows_search else []
    question = event.request.chat.question
    # With a truncated question, the planner would build a tool's arguments from incomplete values.
    if len(question) <= TRUNCATED_CHARS and (names := definitions.suggest_tools(question)):
        tools = (f"{name}({', '.join(definitions.build_tool(name).parameters['required'])})" for name in names)
        options.append(prompts.PLANNER_TOOLS.format(tools=", ".join(tools)))
    rules = template.planner_prompt or prompts.PLANNER_RULES
    return prompts.PLANNER.format(
        categories=categories, rules=rules, offers="".join(f"\n{option}" for option in options)
    )


def _describe_expert(template: Template, category: str) -> str:
    return " ".join(template.get_expert(category).system_prompt[:150].split()) or category


def _format_progress(event: Event) -> list[str]:
    if not (replans := event.get_decisions(ReplanRequest)):
        return []
    lines = []
    for result in list_results(event):
        summary = "(failed)" if result.error else truncate_middle(result.text, RESULT_CHARS)
        lines.append(f"- {result.task.task or 'The request'}: {summary}")
    return [prompts.REPLAN.format(done="\n".join(lines), missing=replans[-1].missing)]


def _build_single_task_plan(category: str, chosen_by: PlanSource) -> Plan:
    return Plan([Task("a", category, "")], chosen_by)


def _ensure_vision_task(plan: Plan) -> Plan:
    """One task must process the images, and the other tasks may need its result."""
    first, *rest = plan.tasks
    if not any(task.category == VISION for task in plan.tasks):
        first.category, first.tool = VISION, None
        for task in rest:
            task.depends_on = list(dict.fromkeys([first.id, *task.depends_on]))
    return plan


def _select_queries(event: Event, plan: Plan) -> list[str]:
    if plan.searches:
        return plan.searches
    if replans := event.get_decisions(ReplanRequest):
        return [replans[-1].missing] if plan.chosen_by == "fallback" else []
    classification = event.get_decisions(Classification)[-1]
    if all(task.category in SELF_CONTAINED for task in plan.tasks):
        return []
    return (
        [build_search_query(event.request.chat.question)]
        if classification.timely or classification.complexity == "complex"
        else []
    )


def _warm_classifier(services: Services) -> None:
    for entry in services.templates.list_entries(None):
        services.classifier.warm_up(entry.document)


PLAN = StageDefinition(
    name="plan", event_type=TierClassified, handler=plan_request, starts_round=True, on_start=_warm_classifier
)
