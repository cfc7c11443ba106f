"""Pipeline settings: web search, MCP servers and template defaults."""

from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import Field, model_validator

from moebus.config.loader import ConfigModel
from moebus.config.tuning import TuningSettings
from moebus.config.validators import EnvVarName, HttpUrl, build_pattern_validator
from moebus.core.hosts import is_loopback

ServerName = Annotated[
    str,
    build_pattern_validator(
        r"[A-Za-z][A-Za-z0-9_-]{0,23}", "use a letter, then up to 23 letters, digits, dashes and underscores"
    ),
]


class SearchSettings(ConfigModel):
    """A SearXNG instance with the JSON format enabled."""

    url: HttpUrl
    results: int = Field(5, gt=0, le=20)  # for each query
    timeout_s: float = Field(6, gt=0)


class McpServer(ConfigModel):
    command: str | None = Field(None, min_length=1)
    args: list[str] = []
    env: dict[str, str] = {}
    pass_env: list[str] = []  # variables that the program gets from moebus's own environment
    url: HttpUrl | None = None
    api_key_env: EnvVarName | None = None  # sent as a bearer token
    timeout_s: float = Field(30, gt=0)  # for one tool call

    @model_validator(mode="after")
    def _validate_transport(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("give either `command` (stdio) or `url` (HTTP)")
        return self

    @property
    def is_remote(self) -> bool:
        return self.url is not None and not is_loopback(urlsplit(self.url).hostname or "")


class PipelineSettings(TuningSettings):
    search: SearchSettings | None = None
    mcp_servers: dict[ServerName, McpServer] = {}
    history_max_turns: int = Field(0, ge=0)  # 0: as many as fit the model's context window

    def get_destinations(self) -> dict[str, str]:
        """Return the URLs that these settings send data to, by name."""
        servers = {f"MCP server {name}": server.url for name, server in self.mcp_servers.items() if server.url}
        return ({"web search": self.search.url} if self.search else {}) | servers
