"""Run a Kanban task in two phases, for agents whose model does not reliably follow the board's protocol.

moebus first calls `kanban_show`. One expert then executes the task, and moebus calls `kanban_complete`.
"""

import re
from dataclasses import replace

import orjson

from bus.events.requests import Event
from moebus.agents.malformed_calls import get_properties
from moebus.core.chat import ChatRequest, Message, Tool, ToolCall
from moebus.core.response import Reply
from stages.direct.tool_call_repair import build_call_id
from stages.runtime.context import StageContext
from stages.runtime.profiles import allows_tool_call, build_expert_route, select_tool_route
from stages.runtime.reasoning_effort import select_effort

SHOW, COMPLETE = "kanban_show", "kanban_complete"
TASK_COMMAND = re.compile(r"\s*work kanban task ([\w.:-]{0,99}\w)\.?\s*", re.IGNORECASE)
INSTRUCTIONS = "Carry out the task that follows. Reply with the finished result alone."
_FAILED = re.compile(r'\s*(error\b|\{\s*"error"\s*:\s*"|\{\s*"(ok|success)"\s*:\s*false)', re.IGNORECASE)


async def run_kanban_task(event: Event, context: StageContext) -> Reply | None:
    """Return None if the conversation does not follow the Kanban protocol. The tool model then handles it."""
    request, chat = event.request, event.request.chat
    tools = {tool.name: tool for tool in chat.tools if tool.name in (SHOW, COMPLETE)}
    if len(tools) < 2 or request.template is None or (request.profile and request.profile.moe_mode == "native"):
        return None
    commands = [TASK_COMMAND.fullmatch(message.text) for message in chat.messages if message.role == "user"]
    if (
        len(commands) != 1
        or not commands[0]
        or not allows_tool_call(chat)
        or (chat.tool_choice and chat.tool_choice.name)
    ):
        return None
    task_id = commands[0][1]
    called = [call.name for message in chat.messages for call in message.tool_calls]
    results = [message.text for message in chat.messages if message.role == "tool"]
    if len(called) != len(results) or any(_FAILED.match(result) for result in results):
        return None
    if not called:
        return _build_tool_reply(event, SHOW, {_get_argument_name(tools[SHOW], "id", "task_id"): task_id})
    if called == [SHOW]:
        reply = await _execute_task(event, context, results[0])
        if reply.finish != "stop" or not reply.text.strip():
            return None
        arguments = {_get_argument_name(tools[COMPLETE], "result", "summary"): reply.text.strip()}
        required = tools[COMPLETE].parameters.get("required")
        arguments |= {name: task_id for name in ("id", "task_id") if isinstance(required, list) and name in required}
        return replace(
            _build_tool_reply(event, COMPLETE, arguments), usage=reply.usage, model=reply.model, cost=reply.cost
        )
    return Reply(f"Task {task_id} is complete.") if called == [SHOW, COMPLETE] else None


async def _execute_task(event: Event, context: StageContext, task: str) -> Reply:
    registry, category = context.services.registry, event.template.general_category
    expert = event.template.experts[category]
    route = (
        build_expert_route(category, expert, registry) if expert.models else select_tool_route(event.request, registry)
    )
    system = "\n\n".join(filter(None, [expert.system_prompt, INSTRUCTIONS]))
    chat = ChatRequest([Message.from_text("system", system), Message.from_text("user", task)])
    chat.effort = select_effort(event.template, category, None)
    return await context.recorder.chat("kanban", route, chat)


def _get_argument_name(tool: Tool, default_name: str, alternative: str) -> str:
    """Argument names differ between Kanban implementations."""
    properties = get_properties(tool)
    return alternative if alternative in properties and default_name not in properties else default_name


def _build_tool_reply(event: Event, name: str, arguments: dict[str, str]) -> Reply:
    call = ToolCall(build_call_id(event, 0), name, orjson.dumps(arguments).decode())
    return Reply(tool_calls=[call], finish="tool_calls", cost=0.0)
