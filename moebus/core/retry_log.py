"""Rate-limited warnings for operations that are being retried."""

import math
import time

import structlog

log = structlog.get_logger()

LOG_INTERVAL_S = 30.0


class RetryLog:
    """Logs `event` at most once per LOG_INTERVAL_S, however many tasks are retrying at the same time."""

    def __init__(self, event: str) -> None:
        self._event = event
        self._logged_at = -math.inf

    def log_failure(self, error: Exception, **fields: object) -> None:
        if (now := time.monotonic()) >= self._logged_at + LOG_INTERVAL_S:
            self._logged_at = now
            log.warning(self._event, error=repr(error), **fields)

    def reset(self) -> None:
        """Call when a retried operation ends, so that the next outage is logged at once."""
        self._logged_at = -math.inf
