"""Routing by size tier, on /v1/chat and in the pipeline."""

import base64
import json
import random
import threading

import pytest

from moebus.providers.size_router import parse_tier
from tests.edge.gateway.support import (
    ADD_TOOL,
    CITY_SCHEMA,
    ROUTERS,
    SERVER_ERROR,
    WORKERS,
    generate_words,
    get_json,
    parse_events,
    post_chat,
)
from tests.support import pipeline_config
from tests.support.running import wait_until
from tests.support.scripted import MockResponse

TINY_ORDER = ["github", "openrouter", "groq", "nvidia", "cerebras", "gemini", "ollama"]
LARGE_ORDER = ["gemini", "groq", "nvidia", "cerebras", "github", "openrouter", "ollama"]


@pytest.fixture
async def gateway(start_vendor_pool, upstream):
    upstream.script = pipeline_config.build_script(first="TINY", second="LARGE")
    return await start_vendor_pool(routers=ROUTERS)


async def get_router_decision(gateway, prompt="Hello", **fields):
    response = await post_chat(gateway, prompt, auto_route="perception", **fields)
    assert response.status_code == 200, response.text
    return response.json()["router_decision"]


def parse_router_input(request):
    return json.loads(request.body["messages"][1]["content"])


async def list_logged_calls(gateway):
    return [
        (row["model"], row["call_role"], row["router_decision"]) for row in (await get_json(gateway, "/v1/calls"))[::-1]
    ]


@pytest.mark.parametrize("role", ["perception", "memory", "decision"])
async def test_routed_call_returns_decision_and_logs_both_calls(gateway, role):
    decision = (await post_chat(gateway, "What is the capital of France?", auto_route=role)).json()["router_decision"]
    assert isinstance(decision.pop("router_latency_ms"), int) and 5 < decision.pop("estimated_tokens") < 20
    assert decision == {
        "role": role,
        "tier": "TINY",
        "router_provider": "cerebras",
        "router_model": "first",
        "chosen_worker_provider": "github",
        "chosen_worker_model": "github",
        "fallback_used": False,
    }
    assert await list_logged_calls(gateway) == [("first", f"router_{role}", "TINY"), ("github", "worker", "TINY")]


async def test_router_receives_only_token_count_and_last_message_sample(gateway, upstream):
    question = "a" * 400 + " HIDDEN " * 50 + "z" * 400
    earlier = [{"role": "user", "content": "HIDDEN"}, {"role": "assistant", "content": "HIDDEN"}]
    upstream.script = pipeline_config.build_script(first="TINY", github='{"city": "Oslo"}')
    decision = await get_router_decision(
        gateway,
        messages=[*earlier, {"role": "user", "content": question}],
        system="HIDDEN " * 2000,
        tools=[ADD_TOOL | {"description": "HIDDEN"}],
        response_format={"schema": CITY_SCHEMA | {"title": "HIDDEN"}},
    )
    router_request = upstream.requests[0]
    assert parse_router_input(router_request) == {
        "token_count": decision["estimated_tokens"],
        "sample": f"{'a' * 400}\n...\n{'z' * 400}",
    }
    assert decision["estimated_tokens"] < 1000
    assert "HIDDEN" not in json.dumps(router_request.body) and "perception" not in json.dumps(router_request.body)
    assert (router_request.body["max_completion_tokens"], router_request.body["temperature"]) == (8, 0)
    await get_router_decision(gateway, "x" * 800)
    assert parse_router_input(upstream.requests[-2])["sample"] == "x" * 800


@pytest.mark.parametrize(
    ("reply", "tier"),
    [
        ("TINY", "TINY"),
        (" **large**.", "LARGE"),
        ("Tiny, not LARGE", "TINY"),
        ("HUGE", "LARGE"),
        ("I cannot enlarge on that.", None),
        ("", None),
    ],
)
def test_first_tier_word_is_used_and_huge_is_capped_to_large(reply, tier):
    assert parse_tier(reply) == tier


@pytest.mark.parametrize(("tier", "order"), [("TINY", TINY_ORDER), ("LARGE", LARGE_ORDER)])
async def test_each_tier_uses_its_worker_order(gateway, upstream, tier, order):
    upstream.script = pipeline_config.build_script(first=tier, **dict.fromkeys(WORKERS[1:], SERVER_ERROR))
    assert (await get_router_decision(gateway))["chosen_worker_provider"] == "ollama"
    assert upstream.models_called == ["first", *order]
    assert (await get_json(gateway, "/v1/routers"))["tier_to_order"] == {"TINY": TINY_ORDER, "LARGE": LARGE_ORDER}


async def test_model_tier_overrides_vendor_order(start_vendor_pool):
    models = [{"model": "small@ollama", "tier": "light"}, {"model": "big@github", "tier": "heavy"}]
    gateway = await start_vendor_pool(["ollama", "github"], models=models)
    chosen = [
        (await get_router_decision(gateway, generate_words(tokens)))["chosen_worker_model"] for tokens in (10, 2000)
    ]
    assert chosen == ["small", "big"]


@pytest.mark.parametrize(
    ("mock_response", "label"),
    [
        (SERVER_ERROR, "error"),
        *((MockResponse("no", status=status), "error") for status in (400, 404, 429)),
        ("I cannot say.", "unparseable"),
    ],
)
async def test_failed_router_fails_over_to_next_router(gateway, upstream, mock_response, label):
    upstream.script = pipeline_config.build_script(first=mock_response, second="LARGE")
    decision = await get_router_decision(gateway)
    assert (decision["tier"], decision["router_model"], decision["fallback_used"]) == ("LARGE", "second", False)
    assert (await list_logged_calls(gateway))[:2] == [
        ("first", "router_perception", label),
        ("second", "router_perception", "LARGE"),
    ]
    assert (await post_chat(gateway, provider="c")).status_code == 200  # that endpoint's worker is not in backoff


async def test_tier_falls_back_to_token_count_when_all_routers_fail(gateway, upstream):
    upstream.script = pipeline_config.build_script(first=SERVER_ERROR, second=MockResponse("no", status=400))
    decisions = [await get_router_decision(gateway, generate_words(tokens)) for tokens in (800, 1300, 7000)]
    assert [decision["tier"] for decision in decisions] == ["TINY", "LARGE", "LARGE"]
    actual = [decisions[0][name] for name in ("router_provider", "router_model", "fallback_used")]
    assert actual == ["(unavailable)", "(unavailable)", True]
    assert (await list_logged_calls(gateway))[2] == ("(unavailable)", "router_perception", "fallback")


async def test_unresponsive_routers_do_not_block_request(start_vendor_pool, upstream):
    upstream.script = lambda request: (
        MockResponse("LARGE", release_event=threading.Event()) if request.model.startswith("r") else "Hi."
    )
    gateway = await start_vendor_pool(["groq"], routers=[f"r{n}@groq" for n in range(9)], router_timeout_s=0.2)
    decision = await get_router_decision(gateway)
    assert (decision["tier"], decision["fallback_used"]) == ("TINY", True) and len(upstream.requests) <= 4


async def test_router_has_separate_rate_limit_and_is_skipped_when_limited(start_vendor_pool, upstream):
    upstream.script = pipeline_config.build_script(first="TINY", second="TINY")
    gateway = await start_vendor_pool(["cerebras", "groq"], {"cerebras": {"model_limits": {"rpm": 1}}}, routers=ROUTERS)
    assert [(await get_router_decision(gateway))["router_model"] for _ in range(2)] == ["first", "second"]
    routers, workers = await get_json(gateway, "/v1/routers"), await get_json(gateway, "/v1/status")
    assert (routers["live"]["cerebras"]["rpm_used"], workers["live"]["cerebras"]["rpm_used"]) == (1, 0)
    assert (await post_chat(gateway, provider="c")).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
async def test_huge_tier_returns_503_without_upstream_call(gateway, upstream, stream):
    response = await post_chat(gateway, generate_words(10_000), auto_route="memory", stream=stream)
    detail = response.json()["detail"]
    assert (response.status_code, detail["error"], upstream.requests) == (503, "input exceeds 8000 tokens", [])
    actual = [detail["router_decision"][name] for name in ("tier", "router_provider", "fallback_used")]
    assert actual == ["HUGE", "(skipped)", True] and "provider" in detail["hint"]


async def test_huge_tier_is_served_when_configured(start_vendor_pool):
    gateway = await start_vendor_pool(["groq", "gemini"], tiers={"HUGE": ["long@gemini"], "TINY": ["gemini"]})
    assert (await get_router_decision(gateway, generate_words(10_000)))["chosen_worker_model"] == "long"
    assert (await get_router_decision(gateway))["chosen_worker_model"] == "gemini"
    assert (await get_json(gateway, "/v1/routers"))["tier_to_order"]["HUGE"] == ["gemini"]


@pytest.mark.parametrize(
    "text",
    [
        "机器学习是人工智能的一个分支。" * 1000,
        base64.b64encode(random.Random(1).randbytes(15_000)).decode(),
        "f(x[i]);" * 3000,
    ],
    ids=["chinese", "base64", "code"],
)
async def test_token_estimate_handles_text_without_spaces(gateway, text):
    assert (await post_chat(gateway, text, auto_route="memory")).json()["detail"]["router_decision"]["tier"] == "HUGE"


async def test_router_is_skipped_with_pinned_provider_or_without_auto_route(gateway, upstream):
    assert await get_router_decision(gateway, generate_words(10_000), provider="g") is None
    assert (await post_chat(gateway)).json()["router_decision"] is None
    assert upstream.models_called == ["gemini", "ollama"]


async def test_routed_call_streams(gateway):
    first, *_, last = parse_events(await post_chat(gateway, auto_route="decision", stream=True))
    assert first["provider"] == "github" and first["delta"].startswith("Hello")
    assert last["router_decision"]["chosen_worker_provider"] == "github"


@pytest.mark.parametrize(
    ("routers", "mock_response", "tier"),
    [([], "", "TINY"), (["first@lab"], "LARGE", "LARGE"), (["first@lab"], SERVER_ERROR, "TINY")],
)
async def test_pipeline_uses_router_and_tolerates_its_failure(start_gateway, upstream, routers, mock_response, tier):
    upstream.script = pipeline_config.build_script(first=mock_response)
    gateway = await start_gateway(routers=routers, router_timeout_s=60)
    response = await gateway.http.post(
        "/v1/chat/completions", json=pipeline_config.build_chat_body("Capital of France?", "solo")
    )
    assert (response.status_code, upstream.models_called) == (200, ["first"] * len(routers) + ["general"])
    (final_event,) = await wait_until(lambda: gateway.read_events("judge.done"))
    assert final_event["trace"][0]["decision"]["tier"] == tier
