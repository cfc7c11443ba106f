"""Errors as the vendors write them."""

import random
from email.utils import formatdate

import orjson
import pytest

from moebus.config.providers import Endpoint
from moebus.dialects.protocols import UpstreamError
from moebus.providers.failover.errors import classify_error, parse_delay
from moebus.providers.targets import make_provider, make_target

NOW = 1_800_000_000


@pytest.fixture(autouse=True)
def fixed_clock(time_machine):
    time_machine.move_to(NOW, tick=False)


def classify_response(status, body, headers=None, kind="openai", model="m"):
    provider = make_provider("lab", Endpoint(kind=kind, url="http://lab"), {})
    text = body if isinstance(body, str) else orjson.dumps(body).decode()
    return classify_error(UpstreamError(text, status, headers or {}), make_target(model, provider))


def build_error(message, **fields):
    return {"error": {"message": message, **fields}}


def build_gemini_429(quota):
    details = [{"violations": [{"quotaId": quota}]}, {"retryDelay": "38s"}]
    return [
        build_error("You exceeded your current quota, check your billing", status="RESOURCE_EXHAUSTED", details=details)
    ]


@pytest.mark.parametrize(
    ("headers", "delay_s"),
    [
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": "1.5"}, 1.5),
        ({"Retry-After": "0"}, 0),
        ({"Retry-After": formatdate(NOW + 120, usegmt=True)}, 120),
        ({"Retry-After": formatdate(NOW - 120, usegmt=True)}, 0),
        ({"Retry-After": "999999"}, 3600),
        *(({"Retry-After": invalid}, 29) for invalid in ("soon", "-5", "nan", "inf", "")),
        ({}, 29),
        ({"retry-after-ms": "250", "retry-after": "1"}, 0.25),
        ({"x-ratelimit-remaining-requests": "0", "x-ratelimit-reset-requests": "6m0s"}, 360),
        (
            {"x-ratelimit-remaining-requests": "900", "x-ratelimit-reset-requests": "50m"}
            | {"x-ratelimit-remaining-tokens": "0", "x-ratelimit-reset-tokens": "1.57s"},
            1.57,
        ),
        ({"x-ratelimit-remaining-tokens-minute": "0", "x-ratelimit-reset-tokens-minute": "11.38"}, 11.38),
        ({"anthropic-ratelimit-tokens-remaining": "0", "anthropic-ratelimit-tokens-reset": "2027-01-15T08:00:45Z"}, 45),
    ],
)
def test_retry_delay_is_parsed_from_headers(headers, delay_s):
    failure = classify_response(429, build_error("slow down"), headers)
    assert (failure.kind, failure.delay_s) == ("limited", pytest.approx(delay_s))


@pytest.mark.parametrize(
    ("status", "body", "delay_s"),
    [
        (429, build_gemini_429("GenerateRequestsPerMinutePerProjectPerModel-FreeTier"), 38),
        (429, build_gemini_429("GenerateRequestsPerDayPerProjectPerModel-FreeTier"), 3600),
        (429, build_error("Rate limit reached. Please try again in 2m3.5s.", code="rate_limit_exceeded"), 123.5),
        (429, build_error("Try again in 5s."), 5),
        (429, build_error("Please retry after 45 seconds."), 45),
        (429, build_error("Please try again in 2 minutes."), 120),
        (429, build_error("Please try again in 1 month."), 29),
        (429, {"message": "High traffic right now", "type": "too_many_requests_error", "code": "queue_exceeded"}, 15),
        (
            None,
            build_error(
                "free-models-per-min", code=429, metadata={"headers": {"X-RateLimit-Reset": NOW * 1000 + 9000}}
            ),
            9,
        ),
        (429, build_error("Rate limit exceeded: free-models-per-day"), 3600),
        (429, {"error": "Too Many Requests"}, 29),
    ],
)
def test_retry_delay_is_parsed_from_body(status, body, delay_s):
    failure = classify_response(status, body)
    assert (failure.kind, failure.delay_s) == ("limited", pytest.approx(delay_s))


@pytest.mark.parametrize(
    ("status", "body", "kind", "delay_s"),
    [
        (429, build_error("You exceeded your current quota", code="insufficient_quota"), "failing", 600),
        (
            400,
            [build_error("API key not valid. Please pass a valid API key.", status="INVALID_ARGUMENT")],
            "failing",
            600,
        ),
        (400, build_error("Your credit balance is too low", type="invalid_request_error"), "failing", 600),
        (None, {"type": "error", **build_error("Overloaded", type="overloaded_error")}, "failing", 20),
        (None, {"error": "the model runner has stopped"}, "failing", 20),
        (429, build_error("Request too large for gpt-4.1 on tokens per min (TPM): Limit 30000"), "unfit", 0),
        (500, build_error("jinja2.exceptions.TemplateError: Unexpected reasoning effort high"), "unfit", 0),
        (400, [build_error('Unknown name "store": Cannot find field.')], "invalid", 0),
        (400, build_error("The model `m` has been decommissioned", code="model_decommissioned"), "failing", 600),
        (400, build_error("The requested model 'm' does not exist.", code="model_not_found"), "failing", 20),
        (400, build_error("vendor/m is not a valid model ID", code=400), "failing", 20),
        (400, [build_error("User location is not supported", code=400, status="FAILED_PRECONDITION")], "failing", 20),
        (400, build_error("You have reached your specified workspace API usage limits."), "failing", 600),
        (400, build_error("You have reached your specified API usage limits."), "failing", 600),
        (
            400,
            build_error("Failed to call a function", code="tool_use_failed", failed_generation="too long"),
            "unfit",
            0,
        ),
        (400, build_error("1 validation error, input: 'insufficient_quota: API key not valid'"), "invalid", 0),
        (404, build_error("The model `insufficient_quota` does not exist."), "failing", 20),
    ],
)
def test_failure_is_classified_by_body_and_status(status, body, kind, delay_s):
    failure = classify_response(status, body)
    assert (failure.kind, failure.delay_s) == (kind, delay_s)


LLAMA_CPP = build_error("the request exceeds the available context size", type="exceed_context_size_error")
LLAMA_CPP["error"] |= {"n_prompt_tokens": 5000, "n_ctx": 4096}


@pytest.mark.parametrize(
    ("status", "body"),
    [
        *((status, LLAMA_CPP) for status in (400, 500, None)),
        (400, build_error("prompt is too long: 5000 tokens > 4096 maximum")),
        (
            400,
            build_error(
                "This model's maximum context length is 4096 tokens. However, your messages resulted in 5000 tokens"
            ),
        ),
        (400, build_error("The input token count (5000) exceeds the maximum number of tokens allowed (4096).")),
        (400, {"message": "Please reduce the length of the messages. Current length is 5000 while limit is 4096"}),
    ],
)
def test_context_overflow_includes_token_counts(status, body):
    failure = classify_response(status, body)
    assert (failure.kind, failure.details) == ("overflow", {"tokens": 5000, "limit": 4096})


def test_retired_provider_or_model_is_reported():
    assert "GitHub Models has been retired" in classify_response(410, "Gone", kind="github").reason
    assert (
        "GROQ_MODEL"
        in classify_response(404, build_error("No such model"), kind="groq", model="openai/gpt-oss-120b").reason
    )


def test_random_error_body_and_retry_delay_are_parsed():
    rng = random.Random(4)
    words = f"429|1e9|{'9' * 30}|.|ms|s|retry in |{{|[|context length exceeded| > |2027-|٣".split("|")

    def generate_text():
        return "".join(rng.choices(words, k=rng.randrange(5)))

    def generate_value(depth):
        keys = rng.sample(["error", "message", "code", "status", "type", "metadata", "headers", "detail"], 3)
        nested = [{key: generate_value(depth - 1) for key in keys}, [generate_value(depth - 1)]] if depth else []
        return rng.choice([generate_text(), None, 429, True, [], *nested, *nested])

    for _ in range(500):
        failure = classify_response(
            rng.choice([None, 400, 429, 500]), generate_value(2), {"retry-after": generate_text()}
        )
        assert failure.reason and 0 <= failure.delay_s <= 3600
        assert 0 <= (parse_delay(generate_text()) or 0) <= 3600
