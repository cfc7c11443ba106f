"""Select the tools for an expert's task, and execute its tool calls."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import orjson

from bus.events.decisions import Plan, ToolUse
from bus.events.requests import Event
from moebus.core.chat import Tool
from moebus.core.errors import MoebusError
from moebus.core.tasks import gather_or_cancel
from moebus.core.text import truncate_middle
from moebus.core.tokens import estimate_tokens
from moebus.providers.recorder import CallRecorder
from moebus.tools.builtin import definitions as builtin_tools
from moebus.tools.mcp_client import McpConnection
from stages.runtime.context import StageContext

KEYWORD_SCAN_CHARS = 4000
# Requests in these categories contain numbers that need no calculation.
CATEGORIES_WITHOUT_TOOLS = frozenset({"creative_writing", "translation", "code_reviewer"})


@dataclass(slots=True, frozen=True)
class ToolDefinition:
    tool: Tool
    server: str | None = None  # None: built in
    server_tool_name: str = ""
    read_only: bool = True

    @property
    def tokens(self) -> int:
        return estimate_tokens(f"{self.tool.name}{self.tool.description}{self.tool.parameters}")


async def list_server_tools(recorder: CallRecorder, servers: Mapping[str, McpConnection]) -> list[ToolDefinition]:
    """Return the tools of every MCP server that the caller may use. An unavailable server contributes none."""

    async def list_tools(name: str) -> list[ToolDefinition]:
        with suppress(MoebusError):
            tools = await recorder.fetch("memory", f"tools:{name}", None, servers[name].list_tools)
            return [
                ToolDefinition(
                    Tool(tool["name"], tool["description"], tool["parameters"]),
                    name,
                    tool["own_name"],
                    tool["read_only"],
                )
                for tool in tools
            ]
        return []

    allowed = [name for name, server in servers.items() if not (server.remote and recorder.caller.local_only)]
    return [
        definition for definitions in await gather_or_cancel(*map(list_tools, allowed)) for definition in definitions
    ]


@dataclass(slots=True)
class Toolset:
    context: StageContext
    definitions: list[ToolDefinition] = field(default_factory=list)
    is_explicit: bool = False  # listed in the template, so offered even to a model without native tool calls
    calls: list[ToolUse] = field(default_factory=list)
    _results: dict[tuple[str, bytes, int], ToolUse] = field(default_factory=dict)
    _call_counts: Counter[tuple[str, bytes]] = field(default_factory=Counter)

    @classmethod
    def from_event(
        cls, event: Event, context: StageContext, category: str, task: str, server_tools: list[ToolDefinition]
    ) -> Toolset:
        patterns = event.template.get_expert(category).tools
        if patterns is not None:
            available = [
                *(ToolDefinition(builtin_tools.build_tool(name)) for name in builtin_tools.FUNCTIONS),
                *server_tools,
            ]
            return cls(
                context,
                [
                    candidate
                    for candidate in available
                    if any(fnmatchcase(candidate.tool.name, pattern) for pattern in patterns)
                ],
                is_explicit=True,
            )
        scanned_text = (
            ""
            if category in CATEGORIES_WITHOUT_TOOLS
            else f"{truncate_middle(event.request.chat.question, KEYWORD_SCAN_CHARS)}\n{task}"
        )
        # Web content may carry a prompt injection, so only read-only tools are offered unless the template lists them.
        has_web_content = any(plan.sources for plan in event.get_decisions(Plan))
        built_in = [
            ToolDefinition(builtin_tools.build_tool(name)) for name in builtin_tools.suggest_tools(scanned_text)
        ]
        return cls(
            context,
            [*built_in, *(definition for definition in server_tools if definition.read_only or not has_web_content)],
        )

    @property
    def mutating_calls(self) -> list[ToolUse]:
        """The calls so far that may have had a side effect."""
        mutating = {definition.tool.name for definition in self.definitions if not definition.read_only}
        return [call for call in self.calls if call.name in mutating and not call.failed]

    def copy_for_retry(self, *, read_only: bool = False) -> Toolset:
        """Return a copy for another attempt at the task. It shares `_results`, so that no call is executed twice."""
        return replace(
            self,
            definitions=[candidate for candidate in self.definitions if candidate.read_only or not read_only],
            _call_counts=Counter(),
        )

    def select_tools(self, budget: int, native: bool) -> list[Tool]:
        """Return the leading tools that fit in `budget` tokens."""
        if not (native or self.is_explicit):
            return []
        return [definition.tool for definition in self.definitions if (budget := budget - definition.tokens) >= 0]

    async def call_tool(self, name: str, arguments_json: str) -> ToolUse:
        """A failure is returned as a result, so that the model can correct its call."""
        definition = next((definition for definition in self.definitions if definition.tool.name == name), None)
        try:
            arguments = orjson.loads(arguments_json or "{}")
        except orjson.JSONDecodeError:
            arguments = None
        if definition is None or not isinstance(arguments, dict):
            message = "The arguments must be a JSON object." if definition else "There is no such tool."
            self.calls.append(ToolUse(name, arguments_json, message, failed=True))
            return self.calls[-1]
        call = name, orjson.dumps(arguments, option=orjson.OPT_SORT_KEYS)
        self._call_counts[call] += 1
        if (key := (*call, self._call_counts[call])) not in self._results:
            self._results[key] = await self._execute_tool(definition, arguments_json, arguments)
            self.calls.append(self._results[key])
        return self._results[key]

    async def _execute_tool(
        self, definition: ToolDefinition, arguments_json: str, arguments: dict[str, Any]
    ) -> ToolUse:
        name, tool_registry = definition.tool.name, self.context.services.toolbox
        if definition.server:
            execute = partial(
                tool_registry.servers[definition.server].call_tool, definition.server_tool_name, arguments
            )
        else:
            execute = partial(tool_registry.built_in.call_tool, name, arguments)
        self.context.send_progress(f"Using {name}")
        try:
            result = await self.context.recorder.fetch("mcp" if definition.server else "tool", name, arguments, execute)
        except MoebusError as error:
            return ToolUse(name, arguments_json, str(error), failed=True)
        return ToolUse(name, arguments_json, result)
