"""Settings for coding agents."""

from pydantic import Field

from moebus.config.loader import ConfigModel


class AgentSettings(ConfigModel):
    default_profile: str | None = None  # serves Claude's model names, for a key that has no profile
    endings_retention_days: float = Field(7, ge=0)  # of the review queue; 0 keeps nothing
