"""Profiles: how a coding agent's requests are served."""

from collections.abc import Iterator
from typing import Literal, Self

from pydantic import Field, model_validator

from moebus.config.loader import ConfigModel


class Profile(ConfigModel):
    tool_model: str | None = None
    tool_endpoint: str | None = None
    moe_mode: Literal["moe_orchestrated", "native"] = "moe_orchestrated"
    expert_template_id: str | None = None
    tool_max_tokens: int | None = Field(None, gt=0)
    reasoning_max_tokens: int | None = Field(None, gt=0)
    tool_choice: Literal["auto", "required"] = "auto"
    stream_think: bool = True
    system_prompt_prefix: str = ""
    agent_cache: bool = False
    agent_graphrag: bool = False
    agent_ingest: bool = False

    @model_validator(mode="after")
    def _validate_tool_endpoint(self) -> Self:
        if self.tool_endpoint and not self.tool_model:
            raise ValueError("tool_endpoint needs a tool_model")
        return self

    @property
    def tool_model_name(self) -> str | None:
        return f"{self.tool_model}@{self.tool_endpoint}" if self.tool_model and self.tool_endpoint else self.tool_model

    @property
    def uses_no_template(self) -> bool:
        return self.moe_mode == "native" and bool(self.tool_model)

    def list_model_references(self) -> Iterator[tuple[str, str]]:
        """Yield (field path, model name) for every model that the profile references."""
        if self.tool_model_name:
            yield "tool_model", self.tool_model_name
