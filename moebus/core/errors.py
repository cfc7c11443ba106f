"""Error codes and exceptions. Each dialect renders them in its own format."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import ValidationError

ErrorCode = Literal[
    "invalid_request",
    "context_overflow",
    "unauthorized",
    "forbidden",
    "not_found",
    "model_not_found",
    "method_not_allowed",
    "conflict",
    "too_large",
    "rate_limited",
    "budget_exceeded",
    "cancelled",
    "internal",
    "upstream_failed",
    "interrupted",
    "unavailable",
    "overloaded",
    "deadline_exceeded",
]

HTTP_STATUS_BY_CODE: dict[ErrorCode, int] = {
    "invalid_request": 400,
    "context_overflow": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "model_not_found": 404,
    "method_not_allowed": 405,
    "conflict": 409,
    "too_large": 413,
    "rate_limited": 429,
    "budget_exceeded": 429,
    "cancelled": 499,
    "internal": 500,
    "upstream_failed": 502,
    "interrupted": 502,
    "unavailable": 503,
    "overloaded": 503,
    "deadline_exceeded": 504,
}


@dataclass(slots=True, frozen=True)
class ErrorInfo:
    """A serialisable error. For context_overflow, `details` has `tokens` and `limit` when they are known."""

    code: ErrorCode
    message: str
    param: str | None = None
    retry_after_s: float | None = None
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def status(self) -> int:
        return HTTP_STATUS_BY_CODE[self.code]

    def to_exception(self) -> MoebusError:
        return MoebusError(self.code, self.message, param=self.param, retry_after_s=self.retry_after_s, **self.details)


class MoebusError(Exception):
    """A request cannot be served. The message is safe to show to the client."""

    def __init__(
        self,
        code: ErrorCode,
        message: str,
        *,
        param: str | None = None,
        retry_after_s: float | None = None,
        **details: Any,
    ) -> None:
        super().__init__(message)
        self.info = ErrorInfo(code, message, param, retry_after_s, details)


class SetupError(Exception):
    """A configuration or environment error. The message tells the operator how to fix it."""


def format_field_path(location: Sequence[str | int]) -> str:
    """Format `location` as in API errors: `messages[0].content`."""
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in location).removeprefix(".")


def build_field_error(param: str, reason: str) -> MoebusError:
    return MoebusError("invalid_request", f"{param}: {reason}", param=param)


def build_body_error(error: ValidationError) -> MoebusError:
    first = error.errors(include_url=False, include_input=False)[0]
    reason = "Input should be an object" if first["type"] == "model_type" else first["msg"]
    return build_field_error(format_field_path(first["loc"]) or "body", reason.removeprefix("Value error, "))
