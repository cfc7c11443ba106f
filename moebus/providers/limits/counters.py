"""Count requests and tokens, and compute when the next call fits the rate limits."""

import math
from dataclasses import dataclass, field

from moebus.config.providers import Limits

DAY_S = 86_400
# Calls are counted by whole seconds, and reach the upstream a little after they are counted.
MINUTE_S = 62
SECOND, REQUESTS, TOKENS = range(3)  # the columns of `UsageCounter.seconds`


@dataclass(slots=True)
class UsageCounter:
    seconds: list[list[int]] = field(default_factory=list)  # oldest first
    day: int = 0
    requests: int = 0  # `requests` and `tokens` are totals for `day`
    tokens: int = 0
    last_call: float = 0.0

    def expire(self, now: float) -> None:
        while self.seconds and self.seconds[0][SECOND] + MINUTE_S <= now:
            del self.seconds[0]
        if now // DAY_S > self.day:
            self.day, self.requests, self.tokens = int(now // DAY_S), 0, 0

    def add(self, now: float, tokens: int) -> None:
        if not self.seconds or self.seconds[-1][SECOND] < int(now):
            self.expire(now)
            self.seconds.append([int(now), 0, 0])
        self.seconds[-1][REQUESTS] += 1
        self.seconds[-1][TOKENS] += tokens
        self.requests += 1
        self.tokens += tokens
        self.last_call = now

    def adjust_tokens(self, at: float, tokens: int) -> None:
        """Adjust the estimate of the call counted at `at` by `tokens`, which may be negative."""
        if entry := next((entry for entry in self.seconds if entry[SECOND] >= int(at)), None):
            entry[TOKENS] = max(0, entry[TOKENS] + tokens)
        if at // DAY_S == self.day:
            self.tokens = max(0, self.tokens + tokens)

    def sum_last_minute(self) -> tuple[int, int]:
        return sum(entry[REQUESTS] for entry in self.seconds), sum(entry[TOKENS] for entry in self.seconds)

    def get_ready_time(
        self, limits: Limits, prompt_tokens: int, tokens: int, shares: tuple[float, float]
    ) -> tuple[float, str]:
        """Return when a call fits `shares` of the minute and day limits, and the limit that delays it."""
        minute_share, day_share = shares
        if prompt_tokens > min(limits.tpm or math.inf, limits.tpd or math.inf):
            return math.inf, "TPM limit" if prompt_tokens > (limits.tpm or math.inf) else "daily token cap"
        midnight = (self.day + 1.0) * DAY_S
        waits = [(self.last_call + limits.cooldown_s if limits.cooldown_s else 0.0, "cooldown")]
        if limits.rpm:
            waits.append((self._find_free_time(REQUESTS, 1, limits.rpm * minute_share), "RPM limit"))
        if limits.tpm:
            waits.append((self._find_free_time(TOKENS, tokens, limits.tpm * minute_share), "TPM limit"))
        if limits.rpd and self.requests >= limits.rpd * day_share:
            waits.append((midnight, "RPD limit"))
        if limits.tpd and self.tokens and self.tokens + tokens > limits.tpd * day_share:
            waits.append((midnight, "daily token cap"))
        return max(waits)

    def _find_free_time(self, column: int, requested: int, limit: float) -> float:
        """An empty window admits any single call, so that a large `max_tokens` is not rejected forever."""
        used = requested
        for entry in reversed(self.seconds):
            used += entry[column]
            if used > limit and entry[column]:
                return entry[SECOND] + MINUTE_S
        return 0.0
