"""A client for one MCP server, using the official SDK. It connects on first use, and reconnects after a failure."""

import asyncio
import importlib
import json
import math
import re
import time
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any, TypedDict

import anyio
import structlog

from moebus.config.pipeline import McpServer
from moebus.config.tuning import Tuning
from moebus.core.digest import digest
from moebus.core.errors import MoebusError, SetupError
from moebus.core.redaction import redact_secrets

if TYPE_CHECKING:
    from mcp import Client

log = structlog.get_logger()

LIST_INTERVAL_S = 30.0
CHECK_TIMEOUT_S = 5.0
MAX_PAGES = 20
MAX_RESULT_CHARS = 100_000  # a result is included in the request's events
MAX_NAME_CHARS = 64  # OpenAI's limit


class McpToolInfo(TypedDict):
    name: str  # the name that models receive
    own_name: str
    description: str
    parameters: dict[str, Any]
    read_only: bool


class McpConnection:
    """The SDK's client must be opened and closed by the same task, so a dedicated task owns it.

    That task is cancelled only through anyio's scopes: asyncio's cancellation would interrupt the SDK while it
    terminates the server's subprocess, and leave that running.
    """

    def __init__(self, name: str, settings: McpServer, environment: Mapping[str, str], tuning: Tuning) -> None:
        for variable in filter(None, [settings.api_key_env, *settings.pass_env]):
            if variable not in environment:
                raise SetupError(f"mcp_servers.{name}: {variable} is not set. Export it or add it to .env.")
        self.name = name
        self.remote = settings.is_remote
        self._settings = settings
        self._environment = environment
        self._tuning = tuning
        self._client: Client | None = None
        self._tools: list[McpToolInfo] = []
        self._session_task: asyncio.Task[None] | None = None
        self._scope: anyio.CancelScope | None = None
        self._status_suffix = ""  # the SDK's errors omit the HTTP status
        self._check_finished = asyncio.Event()  # set when a connection attempt or health check ends
        self._check_requested = asyncio.Event()
        self._wait_deadline = self._retry_at = 0.0

    async def list_tools(self) -> list[McpToolInfo]:
        await self._get_client()
        return self._tools

    async def call_tool(self, server_tool_name: str, arguments: dict[str, Any]) -> str:
        client = await self._get_client()
        try:
            async with asyncio.timeout(self._settings.timeout_s):
                result = await client.call_tool(server_tool_name, arguments)
        except TimeoutError:
            self._check_requested.set()
            raise MoebusError("unavailable", f"The tool gave no result in {self._settings.timeout_s:g} s.") from None
        except Exception as error:  # noqa: BLE001 - the SDK propagates any error of its transports
            await self._check_health(client)
            raise MoebusError(
                "upstream_failed", f"The MCP server {self.name} failed: {self._format_error(error)}"
            ) from None
        text = "\n".join(_format_block(block) for block in result.content)
        if result.is_error:
            raise MoebusError("upstream_failed", text[:1000] or "The tool failed.")
        text = text or json.dumps(result.structured_content or "done", ensure_ascii=False)
        excess_chars = len(text) - MAX_RESULT_CHARS
        return (
            f"{text[:MAX_RESULT_CHARS]}\n[{excess_chars} more characters were left out]" if excess_chars > 0 else text
        )

    async def close(self) -> None:
        if self._session_task and self._scope:
            self._scope.cancel()
            await asyncio.wait([self._session_task])

    async def _check_health(self, client: Client) -> None:
        """Wait for a health check, so that the model's next call is not sent to a dead server."""
        if client is self._client:
            self._check_finished.clear()
            self._check_requested.set()
            await _wait_for_event(self._check_finished, CHECK_TIMEOUT_S)

    async def _get_client(self) -> Client:
        now = time.monotonic()
        if self._session_task is None or (self._session_task.done() and now >= self._retry_at):
            # After a failed attempt, reconnect in the background so that no request waits.
            self._wait_deadline = 0.0 if self._retry_at else now + self._tuning.mcp_startup_wait_s
            self._check_finished.clear()
            self._scope = anyio.CancelScope()
            self._session_task = asyncio.create_task(self._run_session(self._scope))
        if self._client is None and now < self._wait_deadline:
            await _wait_for_event(self._check_finished, self._wait_deadline - now)
        if self._client is None:
            raise MoebusError("unavailable", f"The MCP server {self.name} is not available. The log says why.")
        return self._client

    async def _run_session(self, scope: anyio.CancelScope) -> None:
        try:
            with scope, anyio.fail_after(self._tuning.mcp_connect_timeout_s) as connect_scope:
                async with AsyncExitStack() as stack:
                    client = await self._open_client(stack)
                    self._tools = await self._fetch_tools(client)
                    connect_scope.deadline = math.inf
                    self._client, self._retry_at = client, 0.0
                    while True:  # listing discovers new tools, and serves as the health check
                        self._check_finished.set()
                        await _wait_for_event(self._check_requested, LIST_INTERVAL_S)
                        self._check_requested.clear()
                        with anyio.fail_after(self._settings.timeout_s + CHECK_TIMEOUT_S):
                            self._tools = await self._fetch_tools(client)
        except Exception as error:  # noqa: BLE001 - the SDK propagates any error of its transports
            log.warning("MCP server failed", server=self.name, error=self._format_error(error))
            if self._client is None:
                self._retry_at = time.monotonic() + self._tuning.mcp_retry_interval_s
        finally:
            self._client = None
            self._check_finished.set()

    async def _open_client(self, stack: AsyncExitStack) -> Client:
        await asyncio.to_thread(importlib.import_module, "mcp.client.streamable_http")
        import httpx2
        from mcp import Client, StdioServerParameters
        from mcp.client.streamable_http import streamable_http_client

        settings, self._status_suffix = self._settings, ""
        if settings.command:
            env = settings.env | {name: self._environment[name] for name in settings.pass_env}
            program = StdioServerParameters(command=settings.command, args=settings.args, env=env)
            return await stack.enter_async_context(Client(program))
        key = self._environment[settings.api_key_env] if settings.api_key_env else None
        headers = {"authorization": f"Bearer {key}"} if key else {}
        hooks = {"response": [self._record_status]}
        http = httpx2.AsyncClient(headers=headers, timeout=None, trust_env=self.remote, event_hooks=hooks)
        await stack.enter_async_context(http)
        return await stack.enter_async_context(Client(streamable_http_client(settings.url or "", http_client=http)))

    async def _record_status(self, response: Any) -> None:
        if response.request.method == "POST":
            self._status_suffix = f" (HTTP {response.status_code})" if response.is_error else ""

    async def _fetch_tools(self, client: Client) -> list[McpToolInfo]:
        tools: list[McpToolInfo] = []
        cursor = None
        for _ in range(MAX_PAGES):
            page = await client.list_tools(cursor=cursor, cache_mode="refresh")
            tools += [
                McpToolInfo(
                    name=_sanitize_name(f"{self.name}_{tool.name}"),
                    own_name=tool.name,
                    description=tool.description or "",
                    parameters=tool.input_schema,
                    read_only=bool(tool.annotations and tool.annotations.read_only_hint),
                )
                for tool in page.tools
            ]
            if not (cursor := page.next_cursor):
                break
        return sorted(tools, key=lambda tool: tool["name"])

    def _format_error(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        reason = str(error) or type(error).__name__
        secrets = [self._environment[name] for name in (self._settings.api_key_env, *self._settings.pass_env) if name]
        return redact_secrets(reason, [*secrets, self._settings.url])[:500] + self._status_suffix


def _sanitize_name(name: str) -> str:
    """MCP allows dots and 128 characters; model APIs do not."""
    safe = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    return name if safe == name and len(name) <= MAX_NAME_CHARS else f"{safe[: MAX_NAME_CHARS - 7]}_{digest(name)[:6]}"


def _format_block(block: Any) -> str:
    text: str | None = getattr(getattr(block, "resource", block), "text", None)
    return text if text is not None else f"[{block.type}: {getattr(block, 'uri', 'not shown')}]"


async def _wait_for_event(event: asyncio.Event, timeout_s: float) -> None:
    with anyio.move_on_after(timeout_s):
        await event.wait()
