"""Account for model calls: in the key's usage, the metrics and the usage log."""

from collections.abc import Callable
from dataclasses import replace

from moebus.auth.api_keys import ApiKeyStore
from moebus.auth.budgets import Amount, BudgetTracker
from moebus.core.caller import Caller
from moebus.core.calls import Call, Spend
from moebus.core.chat import ChatRequest
from moebus.core.errors import MoebusError
from moebus.core.response import Usage
from moebus.core.tokens import estimate_request_tokens
from moebus.providers.gateway import ModelGateway
from moebus.providers.targets import Route
from moebus.store.protocols import StoreUnavailableError
from moebus.telemetry.metrics import count_model_call

# A reservation must be an upper bound. The input count is an estimate, and the chat template adds tokens.
INPUT_MARGIN = 2
TEMPLATE_TOKENS = 1024
MAX_OUTPUT_TOKENS = 32_768


class UsageMeter:
    def __init__(
        self, keys: ApiKeyStore, budgets: BudgetTracker, gateway: ModelGateway, log_call: Callable[[Call], None] | None
    ) -> None:
        self._log_call = log_call
        self._keys = keys
        self._budgets = budgets
        self._gateway = gateway

    async def reserve_budget(self, caller: Caller, route: Route, request: ChatRequest) -> tuple[Route, Amount | None]:
        """Return the route of models that the key can pay for, and the amount reserved for the call."""
        if caller.key_id is None:
            return route, None
        try:
            key = await self._keys.get(caller.key_id)
            if key is None:
                raise MoebusError("unauthorized", "The key of this request has been revoked.")
            if not key.has_budget:
                return route, None
            input_tokens = estimate_request_tokens(request) * INPUT_MARGIN + TEMPLATE_TOKENS
            max_usage = Usage(input_tokens, request.max_tokens or MAX_OUTPUT_TOKENS)
            costs = [self._gateway.compute_cost(target, max_usage) for target in route.targets]
            if key.has_cost_budget and None in costs:
                route = _filter_priced(route, costs)
            reservation = Amount(max_usage.total_tokens, max(filter(None, costs), default=0.0))
            await self._budgets.reserve_usage(key, reservation)
        except StoreUnavailableError:
            raise MoebusError("unavailable", "This key's budget cannot be checked while Redis is down.") from None
        return route, reservation

    def settle_call(self, caller: Caller, call: Call, reservation: Amount | None) -> None:
        if caller.key_id:
            spend = Spend.from_calls([call])
            self._budgets.settle_usage(caller.key_id, Amount(spend.tokens, spend.known_cost), reservation)

    def report_call(self, call: Call, model: str) -> None:
        """Call this once per execution, when `call` has ended. `model` labels its duration."""
        count_model_call(call, model)
        if call.charges and self._log_call:
            self._log_call(call)


def _filter_priced(route: Route, costs: list[float | None]) -> Route:
    """Remove the models with unknown prices, whose cost no budget could count."""
    targets = tuple(target for target, cost in zip(route.targets, costs, strict=True) if cost is not None)
    if not targets:
        message = f"This key has a cost budget, and the price of {route.targets[0].name} is unknown. Give it a `price`."
        raise MoebusError("forbidden", message)
    return replace(route, targets=targets)
