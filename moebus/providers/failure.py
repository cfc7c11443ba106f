"""The reason why one model did not serve a call."""

from dataclasses import dataclass, field
from typing import Any, Literal

FailureKind = Literal[
    # Upstream failures:
    "invalid",  # the request is invalid, so no other model is attempted
    "overflow",
    "unfit",  # the model is healthy, but rejected this request
    "malformed",  # the reply violates `response_format`
    "limited",  # upstream rate limit
    "failing",
    # Reasons for skipping a model:
    "barred",  # forbidden for the caller
    "unable",  # the request uses an unsupported feature
    "gated",  # local rate limit
    "busy",  # queue timeout
    "paused",  # backoff after "limited"
    "ailing",  # circuit open after "failing"
]


@dataclass(eq=False)
class AttemptError(Exception):
    kind: FailureKind
    reason: str  # free of secrets
    delay_s: float = 0.0
    whole_endpoint: bool = False
    status: int | None = None
    details: dict[str, Any] = field(default_factory=dict)  # for the client's error
    retry_after_s: float | None = None  # the delay that the upstream specified

    def clear_traceback(self) -> AttemptError:
        """The traceback forms a reference cycle, which would keep the prompt in memory until the next GC run."""
        self.__traceback__ = self.__context__ = None
        return self
