"""The top-level configuration, and its sources: the file, the environment and `.env`."""

import os
from collections.abc import Mapping
from io import StringIO
from pathlib import Path
from typing import Annotated, Any

from dotenv import dotenv_values
from pydantic import Discriminator, Field, Tag

from moebus.config.agents import AgentSettings
from moebus.config.cluster import ClusterSettings
from moebus.config.loader import FilePath, read_document, read_text, validate_document
from moebus.config.memory import MemorySettings
from moebus.config.pipeline import PipelineSettings
from moebus.config.profile import Profile
from moebus.config.providers import ProviderSettings
from moebus.config.template import Template
from moebus.core.errors import SetupError

DEFAULT_CONFIG_FILE = Path("moebus.yaml")
DOTENV_FILE = Path(".env")
SERVER_SETTINGS = ("kafka", "redis", "chroma", "neo4j")

# The tags are in angle brackets so that error messages can leave them out of a location.
_file_or_inline = Discriminator(lambda value: "<file>" if isinstance(value, str | Path) else "<inline>")
_File = Annotated[FilePath, Tag("<file>")]


class Config(ProviderSettings, PipelineSettings, AgentSettings, ClusterSettings, MemorySettings):
    templates: dict[str, Annotated[_File | Annotated[Template, Tag("<inline>")], _file_or_inline]] = {}
    profiles: dict[str, Annotated[_File | Annotated[Profile, Tag("<inline>")], _file_or_inline]] = {}
    default_template: str | None = None
    max_open_requests: int = Field(4096, gt=0)  # per edge; more get a 429
    log_bodies: bool = False  # keep the direct path's prompts and answers in the log


class Environment(dict[str, str]):
    """The process's variables, overriding those of `.env`. A variable in `.env` counts as the user's opt-in."""

    def __init__(self, process: Mapping[str, str], dotenv: Mapping[str, str] | None = None) -> None:
        self.dotenv = dict(dotenv or {})
        super().__init__({**self.dotenv, **process})

    @classmethod
    def read(cls) -> Environment:
        values = (
            dotenv_values(stream=StringIO(read_text(DOTENV_FILE)))
            if DOTENV_FILE.exists() and not DOTENV_FILE.is_dir()
            else {}
        )
        return cls(os.environ, {name: value for name, value in values.items() if value})


def find_config(explicit_path: Path | None) -> Path | None:
    return explicit_path or next(
        filter(Path.exists, (DEFAULT_CONFIG_FILE, DEFAULT_CONFIG_FILE.with_suffix(".yml"))), None
    )


def load_config(path: Path | None, environment: Mapping[str, str]) -> Config:
    document: Any = (read_document(path) if path else None) or {}
    if isinstance(document, dict):
        document.update(
            {name: value for name in SERVER_SETTINGS if (value := environment.get(f"MOEBUS_{name.upper()}"))}
        )
    config = validate_document(Config, document, path or Path("environment"))
    if config.kafka and not config.redis:
        raise SetupError("Processes on Kafka share their state through Redis or Valkey. Set `redis` or MOEBUS_REDIS.")
    return config
