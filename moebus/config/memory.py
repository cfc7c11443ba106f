"""Settings for the cache and the knowledge graph."""

from typing import Annotated

from pydantic import Field

from moebus.config.loader import ConfigModel, FilePath
from moebus.config.validators import HttpUrl, build_url_validator


class CacheSettings(ConfigModel):
    ttl_hours: float = Field(24, gt=0)
    short_ttl_hours: float = Field(1, gt=0)  # for answers based on a web search or on an agent's files
    max_entries: int = Field(100_000, gt=0)  # per owner; the oldest are evicted first
    semantic: bool = True
    max_distance: float = Field(0.25, gt=0, le=0.5)  # of a candidate for the verifier, as 1 - cosine
    verifier: str | None = None  # a model or alias; by default the lightest in the registry
    verifier_timeout_s: float = Field(3, gt=0)


class GraphSettings(ConfigModel):
    max_chars: int = Field(6000, gt=0)  # for a template with no graphrag_max_chars
    min_trust: float = Field(0.3, ge=0, le=1)
    half_life_days: float = Field(180, gt=0)
    answer_retention_days: float = Field(180, gt=0)
    document_retention_days: float = Field(3650, gt=0)
    timeout_s: float = Field(2, gt=0)
    learner_concurrency: int = Field(2, gt=0)  # concurrent model calls per process


class MemorySettings(ConfigModel):
    chroma: HttpUrl | None = None
    chroma_ca_file: FilePath | None = None
    neo4j: Annotated[str, build_url_validator("bolt", "bolt+s", "bolt+ssc", "neo4j", "neo4j+s", "neo4j+ssc")] | None = (
        None
    )
    neo4j_ca_file: FilePath | None = None
    cache: CacheSettings = CacheSettings()
    graph: GraphSettings = GraphSettings()
