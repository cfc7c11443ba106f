"""Endpoints, models, aliases and roles."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from moebus.config.loader import ConfigModel
from moebus.config.tuning import TuningSettings
from moebus.config.validators import EnvVarName, HttpUrl, build_pattern_validator
from moebus.core.chat import Effort

Tier = Literal["light", "medium", "heavy", "reasoning"]
SizeTier = Literal["TINY", "LARGE", "HUGE"]
Dialect = Literal["chat", "responses", "messages", "ollama"]
NameList = Annotated[list[str], Field(min_length=1)]
ModelName = Annotated[str, build_pattern_validator(r".+@.+", "write model@endpoint")]
_MODEL_NAME_SHORTHAND = BeforeValidator(lambda value: {"model": value} if isinstance(value, str) else value)


class Limits(ConfigModel):
    """Requests and tokens, per minute and per UTC day."""

    rpm: int | None = Field(None, gt=0)
    rpd: int | None = Field(None, gt=0)
    tpm: int | None = Field(None, gt=0)
    tpd: int | None = Field(None, gt=0)
    cooldown_s: float = Field(0, ge=0)  # between the starts of two calls


class Endpoint(ConfigModel):
    kind: str
    url: HttpUrl | None = None  # None: the preset's
    api_key_env: EnvVarName | None = None
    dialect: Dialect | None = None
    max_concurrency: int | None = Field(None, gt=0)
    limits: Limits | None = None  # account-wide. Setting this or model_limits drops the preset's free-plan limits.
    model_limits: Limits | None = None  # per model
    max_wait_s: float | None = Field(None, ge=0)
    timeout_s: float | None = Field(None, gt=0)  # idle timeout
    num_ctx: int = Field(32_768, gt=0)  # Ollama's context window, for a model that sets none
    local: bool | None = None  # None: inferred from kind and url
    owners: list[str] = []  # empty: available to all owners


class Price(ConfigModel):
    """USD per million tokens."""

    input: float = Field(ge=0)
    output: float = Field(ge=0)
    cache_read: float | None = Field(None, ge=0)
    cache_write: float | None = Field(None, ge=0)


class Capabilities(ConfigModel):
    """None means unknown."""

    tools: bool | None = None
    parallel_tools: bool | None = None
    structured: bool | None = None
    reasoning: bool | None = None
    vision: bool | None = None
    caching: bool | None = None


class Model(ConfigModel):
    model: ModelName
    tier: Tier = "medium"
    tags: list[str] = []
    context_window: int | None = Field(None, gt=0)
    max_output_tokens: int | None = Field(None, gt=0)
    price: Price | None = None
    limits: Limits | None = None
    capabilities: Capabilities = Capabilities()
    reasoning_effort: Effort | Literal["inherit"] = "inherit"  # any other value overrides the caller's


class Embedder(ConfigModel):
    model: ModelName
    dimensions: int | None = Field(None, gt=0)
    price: Price | None = None
    limits: Limits | None = None


class RoleSpec(ConfigModel):
    tier: Tier = "medium"
    tags: list[Annotated[str, Field(max_length=100)]] = Field([], max_length=32)


class ProviderSettings(TuningSettings):
    endpoints: dict[str, Endpoint] = {}
    models: list[Annotated[Model, _MODEL_NAME_SHORTHAND]] = []
    aliases: dict[str, NameList] = {}
    roles: dict[str, RoleSpec] = {}
    routers: list[str] = []  # the models that classify a request's size tier, in order
    router_timeout_s: float = Field(3.0, gt=0)  # per router
    tiers: dict[SizeTier, NameList] = {}  # the models for each size tier, in order
    embedders: list[Annotated[Embedder, _MODEL_NAME_SHORTHAND]] = []
