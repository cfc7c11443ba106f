"""Prometheus metrics. No label contains client input, so cardinality stays low."""

from functools import cache

from prometheus_client import Counter, Histogram, disable_created_metrics

from moebus.core.calls import Call

disable_created_metrics()  # type: ignore[no-untyped-call]

LATENCY_BUCKETS_S = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)

REQUEST_DURATION = Histogram(
    "moebus_request_seconds", "HTTP request duration", ["route", "status"], buckets=LATENCY_BUCKETS_S
)
FIRST_TOKEN_LATENCY = Histogram(
    "moebus_first_token_seconds", "Time to first token", ["route"], buckets=LATENCY_BUCKETS_S
)
MODEL_CALL_DURATION = Histogram(
    "moebus_model_call_seconds", "Model calls", ["endpoint", "purpose", "outcome"], buckets=LATENCY_BUCKETS_S
)
FAILOVER_COUNTER = Counter("moebus_failovers", "Attempts that failed or were skipped", ["endpoint"])
TOKEN_COUNTER = Counter("moebus_tokens", "Tokens of model calls", ["endpoint", "direction"])
COST_COUNTER = Counter("moebus_cost_usd", "Cost of the model calls whose price is known", ["endpoint"])
CACHE_LOOKUP_COUNTER = Counter("moebus_cache_lookups", "Answer cache lookups", ["result"])


def count_model_call(call: Call, model: str) -> None:
    """`model` is model@endpoint, and labels the duration. Tokens and cost go to each endpoint that billed them."""
    outcome = call.error.code if call.error else "ok"
    _get_duration_series(_get_endpoint(model), call.purpose.partition(":")[0], outcome).observe(call.duration_ms / 1000)
    for charge in call.charges:
        endpoint = _get_endpoint(charge.model)
        input_tokens, output_tokens = _get_token_series(endpoint)
        input_tokens.inc(charge.usage.input_tokens)
        output_tokens.inc(charge.usage.output_tokens)
        if charge.cost:
            COST_COUNTER.labels(endpoint).inc(charge.cost)
    for attempt in call.reply.attempts if call.reply else ():
        FAILOVER_COUNTER.labels(_get_endpoint(attempt.model)).inc()


def _get_endpoint(model: str) -> str:
    return model.rpartition("@")[2]


@cache
def _get_duration_series(endpoint: str, purpose: str, outcome: str) -> Histogram:
    return MODEL_CALL_DURATION.labels(endpoint, purpose, outcome)


@cache
def _get_token_series(endpoint: str) -> tuple[Counter, Counter]:
    return TOKEN_COUNTER.labels(endpoint, "input"), TOKEN_COUNTER.labels(endpoint, "output")
