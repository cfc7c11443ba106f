"""The schema of presets.toml, which holds the settings of each vendor and each model family."""

import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Literal

from moebus.config.loader import ConfigModel
from moebus.config.providers import Capabilities, Limits
from moebus.core.chat import Effort

COMPATIBLE = "compatible"  # any other OpenAI-compatible server


class Preset(ConfigModel):
    url: str = ""
    adapter: str = "openai"  # a module in moebus.providers.adapters
    openai_compatible: bool = True  # `kind: openai` with its URL selects this preset
    strip_path: str = ""  # a suffix that is removed from a configured URL
    keys: list[str] = []  # the environment variables that may hold the API key
    shortcuts: list[str] = []
    hosted: bool = False  # never local, whatever its address
    self_hosted: bool = False  # costs nothing when it is local
    reports_capabilities: bool = False  # its model listing reports context windows
    swaps_models: bool = False  # calling another model can unload the current one
    cloud_suffixes: tuple[str, ...] = ()  # it forwards models with these name suffixes to a hosted service
    responses_api: bool = False  # it serves the Responses API beside Chat Completions
    embed_input_type: bool = False  # an embedding request requires `input_type`
    accepts_any_model: bool = False  # it serves its one model under any name
    model: str | None = None  # the default worker model
    router: str | None = None
    embedder: str | None = None
    prices: str | None = None  # the provider id in genai-prices
    limits: Limits | None = None
    model_limits: Limits | None = None
    embed_limits: Limits | None = None
    limited_suffix: str = ""  # the limits hold only for models whose names end so
    max_concurrency: int | None = None
    context_window: int | None = None
    max_output: int | None = None
    capabilities: Capabilities = Capabilities()
    headers: dict[str, str] = {}
    # Thinking is switched by `reasoning_effort`, by chat template arguments, by a `reasoning` object,
    # by Ollama's `think`, or by the dialect itself.
    thinking: Literal["effort", "template", "object", "think", "dialect"] = "effort"
    efforts: dict[str, tuple[str, str]] = {}  # (off, on) effort values, by model name substring
    history_reasoning: str | None = None  # the field that carries the reasoning of earlier turns
    output_field: str = "max_tokens"
    unsupported_fields: list[str] = []  # optional fields that the server rejects; they are removed
    signs_tool_calls: bool = False
    core_schema_only: bool = False  # supports only the core JSON Schema keywords
    format_with_tools: bool = True
    retirement_message: str = ""  # explains an HTTP 410


class ModelFamily(ConfigModel):
    match: str = ""
    capabilities: Capabilities = Capabilities()
    efforts: list[Effort] = []  # the supported levels, lowest first; empty: any
    template_switch: str = "enable_thinking"
    disable_thinking_token: str | None = None  # disables thinking when it is in the prompt
    prefills_think_tag: bool = False  # the chat template writes the opening tag, so output has only the closing one
    writes_think_tags: bool = True  # False keeps its text unchanged, as its reasoning signatures require
    thinking_budgets: bool = False
    min_temperature: float = 0.0
    fixed_sampling: bool = False  # rejects temperature and top_p
    tools_need_responses: bool = False  # OpenAI's Chat API rejects tools combined with reasoning
    dimensions: int | None = None
    requires_dimensions: bool = False  # configured `dimensions` must always be sent
    prefixes: tuple[str, str] = ("", "")


class _PresetFile(ConfigModel):
    providers: dict[str, Preset]
    families: list[ModelFamily]


@cache
def _load_file() -> _PresetFile:
    return _PresetFile.model_validate(tomllib.loads(Path(__file__).with_suffix(".toml").read_text()))


def get_presets() -> dict[str, Preset]:
    return _load_file().providers


def get_family(model: str) -> ModelFamily:
    return (
        next((family for family in _load_file().families if re.search(family.match, model.lower())), None)
        or ModelFamily()
    )
