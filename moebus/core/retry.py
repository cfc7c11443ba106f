"""Exponential backoff with jitter, and the retryable error codes."""

import asyncio
import random
from dataclasses import dataclass

from moebus.core.errors import ErrorCode

RETRYABLE_ERROR_CODES = frozenset[ErrorCode](
    {"unavailable", "overloaded", "rate_limited", "upstream_failed", "interrupted"}
)
JITTER = 0.2  # fraction of the delay; desynchronises callers that failed in the same outage


@dataclass(frozen=True, slots=True)
class RetryPolicy:
    initial_delay_s: float = 0.1
    max_delay_s: float = 5.0
    multiplier: float = 2.0

    def get_delay(self, attempt: int, retry_after_s: float | None = None) -> float:
        """The delay after the failure of `attempt`, which counts from 1. It is at least `retry_after_s`."""
        delay_s = min(self.initial_delay_s * self.multiplier ** min(attempt - 1, 64), self.max_delay_s)
        return max(delay_s * random.uniform(1 - JITTER, 1 + JITTER), retry_after_s or 0.0)

    async def back_off(self, attempt: int, retry_after_s: float | None = None) -> None:
        await asyncio.sleep(self.get_delay(attempt, retry_after_s))
