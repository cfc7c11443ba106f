"""Execute a replay's live calls within a cost limit, and save them so that a resumed run repeats none."""

import asyncio
import sqlite3
from collections.abc import Awaitable, Callable

from pydantic import TypeAdapter

from moebus.core.calls import Call
from moebus.core.response import Usage
from moebus.core.tokens import estimate_request_tokens
from moebus.providers.gateway import ModelGateway
from moebus.providers.recorder import CallRequest
from moebus.providers.usage_meter import INPUT_MARGIN, TEMPLATE_TOKENS

# Reserved for a call that sets no `max_tokens`, until a longer reply has been observed.
ASSUMED_OUTPUT_TOKENS = 4096

_CALL_ADAPTER = TypeAdapter(Call)


class CostLimiter:
    def __init__(self, database: sqlite3.Connection, gateway: ModelGateway, max_cost: float | None) -> None:
        self._database = database
        self._gateway = gateway
        self._max_cost = max_cost
        self._reservations: list[float] = []
        self._max_output_tokens = ASSUMED_OUTPUT_TOKENS
        self._released = asyncio.Event()
        self.resumed_count: int
        self.spent_usd: float
        self.resumed_count, self.spent_usd = database.execute("SELECT count(*), total(cost) FROM calls").fetchone()
        self.stop_reason: str | None = None

    def get_saved_call(self, key: str) -> Call | None:
        row = self.resumed_count and self._database.execute("SELECT call FROM calls WHERE key = ?", (key,)).fetchone()
        return _CALL_ADAPTER.validate_json(row[0]) if row else None

    async def execute_call(
        self, key: str, call_request: CallRequest, execute: Callable[[], Awaitable[Call]]
    ) -> Call | None:
        """Return None if the cost limit or a provider's rate limit prevents the call."""
        reservation = await self._wait_for_budget(call_request)
        if reservation is None:
            return None
        self._reservations.append(reservation)
        try:
            call = await execute()
        except asyncio.CancelledError:
            self.spent_usd += reservation  # the cost of a cancelled call is unknown
            raise
        finally:
            self._reservations.remove(reservation)
            self._released.set()
        self.spent_usd += call.cost or 0.0
        self._max_output_tokens = max(self._max_output_tokens, call.usage.output_tokens)
        if call.error and call.error.code == "rate_limited" and call_request.route and call_request.route.waits:
            # The gateway's maximum wait has expired. The candidate did not cause this, so it is not a result.
            self.stop_reason = f"A provider's rate limit is exhausted. {call.error.message}."
            return None
        if call.error is None or call_request.kind == "mcp":  # a failed tool call may still have had side effects
            row = (key, call.cost, _CALL_ADAPTER.dump_json(call))
            self._database.execute("INSERT OR REPLACE INTO calls VALUES (?, ?, ?)", row)
        return call

    async def _wait_for_budget(self, call_request: CallRequest) -> float | None:
        """Wait until the call's maximum cost fits in the limit with the calls in flight. Return it, or None."""
        if self._max_cost is None or call_request.route is None or call_request.request is None:
            return None if self.stop_reason else 0.0
        input_tokens = estimate_request_tokens(call_request.request) * INPUT_MARGIN + TEMPLATE_TOKENS
        max_usage = Usage(input_tokens, call_request.request.max_tokens or self._max_output_tokens)
        costs = {target.name: self._gateway.compute_cost(target, max_usage) for target in call_request.route.targets}
        if unpriced := [name for name, cost in costs.items() if cost is None]:
            self.stop_reason = (
                f"The price of {unpriced[0]} is unknown, so --max-cost is unenforceable. Set its `price`."
            )
        reservation = max(filter(None, costs.values()), default=0.0)
        while not self.stop_reason and self.spent_usd + sum(self._reservations) + reservation > self._max_cost:
            if not self._reservations:
                self.stop_reason = (
                    f"The next call could cost ${reservation:.4f}, which would exceed --max-cost. Raise the limit."
                )
                break
            self._released.clear()
            await self._released.wait()
        return None if self.stop_reason else reservation
