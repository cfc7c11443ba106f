"""Compute a call's cost from the configured price, else from the offline list of the genai-prices package."""

import time
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from moebus.config.providers import Price
from moebus.core.chat import ChatRequest
from moebus.core.response import Usage
from moebus.core.tokens import estimate_request_tokens
from moebus.providers.targets import Target

CHARS_PER_TOKEN = 4
ESTIMATED_TOKENS_PER_S = 50  # a conservative output rate for a hosted model


@dataclass(slots=True, frozen=True)
class _Listing:
    window: int | None = None
    # (threshold, price), highest first. Some vendors charge more for the whole call above an input token threshold.
    prices: tuple[tuple[int, Price], ...] = ()

    def find_price(self, input_tokens: int) -> Price | None:
        return next((price for threshold, price in self.prices if input_tokens > threshold), None)


def compute_cost(target: Target, usage: Usage) -> float | None:
    """In USD, or None when the price is unknown."""
    if not target.spec.price and _is_free(target):
        return 0.0
    if not (price := target.spec.price or get_listing(target).find_price(usage.input_tokens)):
        return None
    uncached = max(0, usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens)
    total = uncached * price.input + usage.output_tokens * price.output
    total += usage.cache_read_tokens * (price.input if price.cache_read is None else price.cache_read)
    total += usage.cache_write_tokens * (price.input if price.cache_write is None else price.cache_write)
    return total / 1e6


def estimate_partial_usage(request: ChatRequest, output_chars: int, seconds: float) -> Usage:
    """Estimate the usage of an interrupted call. With no output received, estimate it from `seconds`."""
    output = output_chars // CHARS_PER_TOKEN if output_chars else int(seconds * ESTIMATED_TOKENS_PER_S)
    return Usage(estimate_request_tokens(request), min(output, request.max_tokens or output))


def get_listing(target: Target) -> _Listing:
    return _lookup_listing(target.provider.preset.prices, target.model, int(time.time() // 3600))


def load_price_list() -> None:
    """Call at start-up: loading takes about 0.3 s, which no request should wait for."""
    _lookup_listing("openai", "gpt-4.1", 0)


def _is_free(target: Target) -> bool:
    """An unidentified local server may be a proxy to a paid one, so its price stays unknown."""
    provider = target.provider
    if suffix := provider.preset.limited_suffix:
        return target.model.endswith(suffix)
    return target.local and (provider.preset.self_hosted or provider.settings.local is True)


@lru_cache(1024)
def _lookup_listing(vendor: str | None, model: str, hour: int) -> _Listing:
    """Some prices change with the date or the time of day, so an entry is kept for one hour."""
    if not vendor:
        return _Listing()
    import genai_prices

    try:
        calculation = genai_prices.calc_price(genai_prices.Usage(input_tokens=1), model, provider_id=vendor)
    except LookupError:
        return _Listing()
    listed = {name: getattr(calculation.model_price, f"{name}_mtok", None) for name in Price.model_fields}
    rates = {name: rate for name, rate in listed.items() if rate is not None}
    thresholds = {-1, *(tier.start for rate in rates.values() for tier in getattr(rate, "tiers", ()))}
    prices = tuple(
        (threshold, _build_price(rates, threshold))
        for threshold in sorted(thresholds, reverse=True)
        if "input" in rates
    )
    return _Listing(calculation.model.context_window, prices)


def _build_price(rates: dict[str, Any], threshold: int) -> Price:
    flat_rates = {"output": 0.0}  # an embedding model has no output price
    for name, rate in rates.items():
        if hasattr(rate, "tiers"):
            rate = next((tier.price for tier in reversed(rate.tiers) if tier.start <= threshold), rate.base)
        flat_rates[name] = float(rate)
    return Price(**flat_rates)
