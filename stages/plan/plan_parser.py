"""Parse the planner's output leniently into an executable plan."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import orjson

from bus.events.decisions import Task
from moebus.config.template import TOOL_AGENT, VISION, Template
from moebus.dialects.common.lenient_json import parse_lenient_json, to_list
from stages.common.web_search import MAX_QUERIES

MAX_TASKS = 4
MAX_PLAN_CHARS = 10_000
_RESULT_OF = re.compile(r"\{result_of:\s*([^{}]{1,64}?)\s*\}")


@dataclass(slots=True)
class ParsedPlan:
    tasks: list[Task] = field(default_factory=list)  # in topological order
    searches: list[str] = field(default_factory=list)


def list_categories(template: Template, has_images: bool) -> list[str]:
    """Return the categories that can be assigned a task."""
    names = [name for name in template.experts if name not in (TOOL_AGENT, VISION)]
    names = names or [template.general_category]
    return [VISION, *names] if has_images else names


async def parse_plan(text: str, template: Template, has_images: bool = False) -> ParsedPlan:
    document = await parse_lenient_json(text[:MAX_PLAN_CHARS])
    if isinstance(document, list):  # of tasks, or of the JSON values found in a prose reply
        document = next(
            (candidate for candidate in reversed(document) if isinstance(candidate, dict) and "tasks" in candidate),
            {"tasks": document},
        )
    if not isinstance(document, dict):
        return ParsedPlan()
    items = [item for item in to_list(document.get("tasks", document)) if isinstance(item, dict)]
    objects = (document, *items)
    queries = [query for source in objects for key in ("search", "search_query") for query in to_list(source.get(key))]
    searches = list(dict.fromkeys(query for query in queries if isinstance(query, str) and _has_words(query)))
    categories = {_normalize_category(name): name for name in list_categories(template, has_images)}
    categories.setdefault("precision_tools", categories.get("math", template.general_category))
    tasks: dict[str, Task] = {}
    duplicate_ids: dict[str, str] = {}  # maps a duplicate task's id to the original's
    for task in filter(
        None,
        (_parse_task(item, str(number), categories, template.general_category) for number, item in enumerate(items, 1)),
    ):
        task.depends_on = [other if other in tasks else duplicate_ids.get(other, other) for other in task.depends_on]
        if duplicates := [other.id for other in tasks.values() if replace(task, id=other.id) == other]:
            duplicate_ids[task.id] = duplicates[0]
            continue
        while task.id in tasks:
            task.id += "+"
        tasks[task.id] = task
    return ParsedPlan(_limit_tasks(_sort_topologically(tasks)), searches[:MAX_QUERIES])


def _parse_task(item: dict[str, Any], default_id: str, categories: dict[str, str], general: str) -> Task | None:
    def get_field(kind: type, *names: str) -> Any:
        return next((item[name] for name in names if isinstance(item.get(name), kind) and item[name]), kind())

    text, tool = get_field(str, "task", "description", "instruction"), get_field(str, "tool", "mcp_tool")
    if not _has_words(text + tool):
        return None
    dependencies = [str(other) for other in to_list(item.get("depends_on"))] + _RESULT_OF.findall(text)
    text = _RESULT_OF.sub("(see the result above)", text).strip()
    category = categories.get(_normalize_category(get_field(str, "category", "type", "expert")), general)
    task_id = str(item["id"])[:64] if isinstance(item.get("id"), str | int) else default_id
    arguments = get_field(dict, "arguments", "mcp_args")
    # If the tool call fails, the expert receives only the text.
    return Task(
        task_id, category, text or f"{tool}({orjson.dumps(arguments).decode()})", dependencies, tool or None, arguments
    )


def _sort_topologically(pending: dict[str, Task]) -> list[Task]:
    """Unknown and cyclic dependencies are dropped."""
    ordered: dict[str, Task] = {}
    while pending:
        ready = (task for task in pending.values() if not any(other in pending for other in task.depends_on))
        task = pending.pop(next(ready, next(iter(pending.values()))).id)
        task.depends_on = [other for other in dict.fromkeys(task.depends_on) if other in ordered]
        ordered[task.id] = task
    return list(ordered.values())


def _limit_tasks(tasks: list[Task]) -> list[Task]:
    """Tasks beyond MAX_TASKS are merged into the last one, so that no part of the request is lost."""
    head, tail = tasks[: MAX_TASKS - 1], tasks[MAX_TASKS - 1 :]
    if len(tail) <= 1:
        return tasks
    dependencies = [task.id for task in head if any(task.id in later.depends_on for later in tail)]
    return [*head, Task(tail[0].id, tail[0].category, "\n".join(task.task for task in tail), dependencies)]


def _has_words(text: str) -> bool:
    return any(map(str.isalnum, text))


def _normalize_category(category: str) -> str:
    return re.sub(r"[\s-]+", "_", category.strip().lower())
