"""The experts' tools: built-in tools, MCP servers and web search."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

import aiohttp

from moebus.config.pipeline import PipelineSettings
from moebus.tools.builtin.process_pool import ToolProcessPool
from moebus.tools.mcp_client import McpConnection
from moebus.tools.web_search import SearchHit, search_searxng


class ToolRegistry:
    """Subprocesses and connections are opened on first use."""

    def __init__(self, settings: PipelineSettings, environment: Mapping[str, str]) -> None:
        self.built_in = ToolProcessPool()
        self.servers = {
            name: McpConnection(name, server, environment, settings.tuning)
            for name, server in settings.mcp_servers.items()
        }
        self._search = settings.search
        self._session: aiohttp.ClientSession | None = None

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            await asyncio.gather(self.built_in.close(), *(server.close() for server in self.servers.values()))
            if self._session:
                await self._session.close()

    async def search_web(self, query: str) -> list[SearchHit]:
        assert self._search is not None
        self._session = self._session or aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar())
        return await search_searxng(self._session, self._search, query)
