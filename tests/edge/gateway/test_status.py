"""The routes that describe the pools, and the call log."""

import asyncio
import threading

from tests.edge.gateway.support import ADD_TOOL, ROUTERS, SERVER_ERROR, WORKERS, get_json, post_chat, post_json
from tests.support import pipeline_config, running
from tests.support.running import wait_until
from tests.support.scripted import MockResponse

LIVE_FIELDS = {
    "rpm_used",
    "rpm_limit",
    "rpd_used",
    "rpd_limit",
    "tpm_used",
    "tpm_limit",
    "tokens_today",
    "tokens_per_day",
}
LIVE_FIELDS |= {"cooldown_remaining", "last_call", "backoff_remaining", "backoff_reason", "model"}
FREE_PLANS = {name: {"limits": None} for name in WORKERS}


def select_fields(fields, *names):
    return [fields[name] for name in names]


async def test_providers_and_capabilities_describe_the_pool(start_vendor_pool):
    gateway = await start_vendor_pool(WORKERS, FREE_PLANS)
    body = await get_json(gateway, "/v1/providers")
    assert body["order"] == body["providers"] == list(body["models"].values()) == WORKERS
    assert select_fields(body["shortcuts"], "o", "gem", "nv", "gr", "c", "or", "gh") == WORKERS
    cerebras = {"rpm": 5, "rpd": 0, "tpm": 30_000, "tokens_per_day": 1_000_000, "cooldown": 2, "max_ctx": 0}
    assert body["limits"]["cerebras"] == cerebras
    capabilities = await get_json(gateway, "/v1/capabilities")
    assert select_fields(capabilities["gemini"], "tools", "caching", "structured", "parallel_tools") == [True] * 4
    assert select_fields(capabilities["github"], "model", "reasoning", "max_ctx", "rpm", "rpd") == [
        "github",
        None,
        8000,
        10,
        50,
    ]


async def test_status_reports_usage_health_and_totals(start_vendor_pool, upstream):
    limits = {"limits": {"tpd": 90_000, "rpm": 50}, "model_limits": {"rpm": 9, "cooldown_s": 600}}
    gateway = await start_vendor_pool(["groq", "cerebras", "vllm"], {"cerebras": limits})
    upstream.script = pipeline_config.build_script(groq=SERVER_ERROR)
    for provider in (None, "vllm", "vllm"):
        await post_chat(gateway, provider=provider)

    async def get_settled_status():
        body = await get_json(gateway, "/v1/status")
        return body["live"]["cerebras"]["tokens_today"] == 15 and body

    body = await wait_until(get_settled_status)
    groq, cerebras, vllm = body["live"].values()
    assert body["order"] == list(body["limits"]) and set(groq) > LIVE_FIELDS and groq["capabilities"]["tools"]
    assert groq["backoff_remaining"] > 0 and select_fields(groq, "healthy", "backoff_reason") == [
        False,
        "HTTP 500: down",
    ]
    assert select_fields(cerebras, "rpm_used", "rpm_limit", "tokens_per_day", "tpm_used", "rpd_used") == [
        1,
        9,
        90_000,
        15,
        1,
    ]
    assert 0 < cerebras["cooldown_remaining"] <= 600 and cerebras["last_call"] > 0
    assert select_fields(vllm, "rpm_used", "rpm_limit", "tokens_today", "local", "healthy") == [2, 0, 30, True, True]
    total_fields = (
        "provider",
        "calls",
        "ok_calls",
        "errors",
        "in_tok",
        "out_tok",
        "cache_reads",
        "cache_creates",
        "tool_calls",
    )
    assert select_fields(body["today"]["vllm"], *total_fields) == ["vllm", 2, 2, 0, 20, 10, 0, 0, 0]
    assert body["today"]["groq"]["errors"] == 1 and {"avg_latency", "last_ts"} < set(body["today"]["groq"])


async def test_status_counts_running_and_waiting_calls(start_vendor_pool, upstream):
    gateway, release_event = await start_vendor_pool(["vllm"], {"vllm": {"max_concurrency": 1}}), threading.Event()
    upstream.script = lambda request: MockResponse("Hi.", release_event=release_event)
    pending = asyncio.gather(*(post_chat(gateway) for _ in range(3)))

    async def has_queued_calls():
        live_status = (await get_json(gateway, "/v1/status"))["live"]["vllm"]
        return select_fields(live_status, "running", "waiting", "max_concurrency") == [1, 2, 1]

    await wait_until(has_queued_calls)
    release_event.set()
    await pending


async def test_second_model_of_endpoint_is_listed_by_qualified_name(start_vendor_pool):
    gateway = await start_vendor_pool(["groq"], models=[{"model": "a@groq"}, {"model": "b@groq"}])
    assert (await get_json(gateway, "/v1/providers"))["models"] == {"groq": "a", "b@groq": "b"}


async def test_routers_and_embedders_have_separate_totals(start_vendor_pool, upstream, embedding_server):
    gateway = await start_vendor_pool(routers=ROUTERS)
    upstream.script = pipeline_config.build_script(first="TINY")
    await post_chat(gateway, auto_route="memory")
    await post_json(gateway, "/v1/embed", text="hello")
    routers, embedders, workers = [
        await get_json(gateway, f"/v1/{name}") for name in ("routers", "embedders", "status")
    ]
    assert [list(body["today"]) for body in (routers, embedders, workers)] == [["cerebras"], ["ollama"], ["github"]]
    assert routers["order"] == routers["providers"] == list(routers["limits"]) == ["cerebras", "groq"]
    assert routers["models"] == {"cerebras": "first", "groq": "second"} and set(routers["live"]["groq"]) > LIVE_FIELDS
    assert select_fields(embedders, "order", "models") == [["ollama"], {"ollama": "nomic-embed-text"}]
    assert select_fields(embedders, "fixed_dim", "max_input_chars", "backoff_steps_s") == [768, 8000, [5, 10, 15]]
    live_fields = "rpm_used", "rpm_limit", "cooldown_s", "cooldown_remaining", "backoff_remaining", "backoff_step"
    assert select_fields(embedders["live"]["ollama"], *live_fields, "backoff_reason") == [1, 0, 0, 0, 0, 0, ""]


async def test_calls_are_listed_newest_first_and_can_be_filtered(gateway, upstream, embedding_server):
    upstream.script = pipeline_config.build_script(ollama=SERVER_ERROR, groq=MockResponse("Sure.", calls=[("add", {})]))
    await post_chat(gateway)
    await post_chat(gateway, provider="gr", tools=[ADD_TOOL], reasoning="low")
    await post_json(gateway, "/v1/embed", text="hello")
    embedded, pinned, served, failed = await get_json(gateway, "/v1/calls", limit=100, provider="", status="")
    assert pinned.pop("id") > served["id"] and pinned.pop("ts") > served["ts"] and pinned.pop("latency_ms") >= 0
    assert pinned == {
        "provider": "groq",
        "model": "groq",
        "input_tokens": 10,
        "output_tokens": 5,
        "cache_create_tokens": 0,
        "cache_read_tokens": 0,
        "status": "ok",
        "error": None,
        "prompt_chars": 5,
        "response_chars": 5,
        "override": "gr",
        "attempted": "",
        "tool_calls": 1,
        "reasoning_applied": 1,
        "tool_dialect": "native",
        "call_role": "worker",
        "router_decision": None,
        "embed_dim": None,
        "cost": None,
    }
    assert select_fields(embedded, "call_role", "embed_dim", "input_tokens") == ["embed", 768, 7]
    assert "ollama: failed" in served["attempted"] and select_fields(failed, "status", "error") == [
        "error",
        "HTTP 500: down",
    ]
    for query, rows in [
        ({"limit": 1}, [embedded]),
        ({"provider": "gemini"}, [served]),
        ({"status": "error"}, [failed]),
    ]:
        assert await get_json(gateway, "/v1/calls", **query) == rows
    assert (await gateway.http.get("/v1/calls?limit=many")).status_code == 422


async def test_dashboard_and_help_are_served(gateway):
    for path in ("/", "/help"):
        assert (await gateway.http.get(path)).headers["content-type"].startswith("text/html")


async def test_environment_variables_configure_all_three_pools(tmp_path, upstream, embedding_server, monkeypatch):
    """Only Ollama is called, and its URL points to the mock server."""
    variables = {"OLLAMA_URL": upstream.url, "OLLAMA_MODEL": "gemma", "EMBED_OLLAMA_MODEL": "own"}
    variables |= {"GROQ_API_KEY": "none", "GROQ_MODEL": "big", "ROUTER_GROQ_MODEL": "small", "GEMINI_API_KEY": "none"}
    variables |= {"LLM_ORDER": "ollama,groq,nvidia", "ROUTER_ORDER": "cerebras,groq", "EMBED_ORDER": "ollama,gemini"}
    for name, value in (variables | {"EMBED_FALLBACK_PROVIDER": "gemini", "EMBED_FALLBACK_MODEL": "other"}).items():
        monkeypatch.setenv(name, value)
    async with running.run_gateway(tmp_path, {}) as gateway:
        body = [(await get_json(gateway, f"/v1/{name}"))["models"] for name in ("providers", "routers", "embedders")]
        assert body == [{"ollama": "gemma", "groq": "big"}, {"groq": "small"}, {"ollama": "own", "gemini": "other"}]
        assert (await post_chat(gateway, provider="o")).json()["model"] == "gemma"
        assert (await post_json(gateway, "/v1/embed", text="hello", provider="o")).json()["model"] == "own"
