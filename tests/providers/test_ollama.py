import asyncio
import json
import threading

import pytest

from moebus.core.chat import ResponseFormat
from moebus.providers.adapters.ollama import OllamaAdapter
from tests.providers.support import RecordingSink, build_request, configure_one_model
from tests.support import pipeline_config
from tests.support.running import create_http_client, create_openai_client, run_command, wait_until
from tests.support.scripted import MockResponse

QUESTION = "What is the capital of France?"
NUM_CTX = 1024


def mock_model_info(upstream, max_context, loaded):
    info = {"general.architecture": "llama", "llama.context_length": max_context}
    upstream.pages["/api/show"] = {"capabilities": ["completion"], "model_info": info}
    upstream.pages["/api/ps"] = {"models": [{"name": name, "context_length": size} for name, size in loaded.items()]}


@pytest.mark.parametrize(
    ("max_context", "loaded", "num_ctx"),
    [(10**6, {}, 32768), (8192, {}, 8192), (10**6, {"m:latest": 65536}, 65536), (10**6, {"m:latest": 4096}, 32768)],
)
async def test_num_ctx_is_stable_capped_and_at_least_loaded_size(start_harness, upstream, max_context, loaded, num_ctx):
    mock_model_info(upstream, max_context, loaded)
    harness = await start_harness(configure_one_model(upstream, "ollama"))
    await harness.chat(), await harness.chat(request=build_request("word " * 5000))
    sent = [
        (request.path, request.body["options"]["num_ctx"], request.body["truncate"]) for request in upstream.requests
    ]
    assert sent == [("/api/chat", num_ctx, False)] * 2


async def test_num_ctx_follows_larger_loaded_size(start_harness, upstream, monkeypatch):
    monkeypatch.setattr(OllamaAdapter, "capabilities_ttl_s", 0)
    harness = await start_harness(configure_one_model(upstream, "ollama"))
    for loaded in ({}, {"m:latest": 65536}):
        mock_model_info(upstream, 10**6, loaded)
        await harness.chat()
    assert [request.body["options"]["num_ctx"] for request in upstream.requests] == [32768, 65536]


async def test_truncated_prompt_is_context_overflow(start_harness, upstream):
    upstream.script = lambda request: MockResponse("An answer to half of it.", usage=(514, 5))
    harness = await start_harness(configure_one_model(upstream, "ollama", num_ctx=1024))
    assert (await harness.expect_error(request=build_request("word " * 950))).code == "context_overflow"
    assert (await harness.chat(request=build_request("word " * 500))).finish == "stop"


async def test_calls_are_grouped_by_model_with_concurrency_four(start_harness, upstream):
    mock_model_info(upstream, 8192, {"a:latest": 8192})
    release = threading.Event()
    upstream.script = lambda request: MockResponse("Done.", release_event=release)
    harness = await start_harness(configure_one_model(upstream, "ollama"))
    for name in ("a@lab", "b@lab"):
        await harness.model_gateway.get_capabilities(harness.registry.resolve_route(name).targets[0])
    calls = asyncio.gather(*(harness.chat(f"{model}@lab") for model in "ab" * 6))
    await wait_until(lambda: len(upstream.requests) == 4 and harness.count_waiting("lab") == 8)
    release.set()
    await calls
    assert "".join(upstream.models_called) == "aaaaaabbbbbb"


@pytest.fixture
def real_settings(real_model):
    url, model = real_model
    endpoints = {"lab": {"kind": "ollama", "url": url, "num_ctx": NUM_CTX}}
    return {"endpoints": endpoints, "models": [{"model": f"{model}@lab"}], "aliases": {"all": [f"{model}@lab"]}}


async def test_real_ollama_serves_and_streams_to_openai_sdk(start_gateway, real_settings):
    gateway = await start_gateway(**real_settings, templates={})
    async with create_openai_client(gateway.url) as client:
        body = pipeline_config.build_chat_body(QUESTION, "all", temperature=0, max_tokens=12)
        completion = await client.chat.completions.create(**body)
        chunks = [chunk.choices[0] async for chunk in await client.chat.completions.create(**body, stream=True)]
    assert "Paris" in completion.choices[0].message.content and completion.usage.prompt_tokens > 7
    fragments = [chunk.delta.content for chunk in chunks if chunk.delta.content]
    assert len(fragments) > 2 and "Paris" in "".join(fragments) and chunks[-1].finish_reason


async def test_real_ollama_follows_schema(start_harness, real_settings):
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
    request = build_request(
        QUESTION, response_format=ResponseFormat(schema), temperature=0, max_tokens=40, effort="none"
    )
    harness, sink = await start_harness(real_settings), RecordingSink()
    await harness.chat(request=request, sink=sink)
    assert json.loads(sink.text)["city"] in ("Paris", "Rome")


@pytest.mark.parametrize("filler", ["word " * 2000, "q z " * 700], ids=["as estimated", "only as Ollama counts"])
@pytest.mark.parametrize("streamed", [False, True])
async def test_real_ollama_rejects_oversized_prompt(start_harness, real_settings, filler, streamed):
    request = build_request(f"The password is plum. {filler} What is the password?", max_tokens=5)
    error = await (await start_harness(real_settings)).expect_error(
        request=request, sink=RecordingSink() if streamed else None
    )
    assert (error.code, error.details["limit"]) == ("context_overflow", NUM_CTX)
    assert error.details["tokens"] > NUM_CTX


async def test_real_ollama_is_discovered_without_config(tmp_path, real_model):
    url, model = real_model
    result = run_command(tmp_path, "check", MOEBUS_DISCOVER=url)
    assert result.returncode == 0, result.stdout + result.stderr
    async with create_http_client(url) as http:
        name = (await http.get("/api/tags")).json()["models"][0]["name"]
    assert name.startswith(model) and f"{name}@ollama: local, window 8,192" in result.stdout
