"""/v1/embed with embedder failover, and /v1/embeddings."""

import math
import time

import openai
import pytest

from moebus.core.errors import SetupError
from tests.edge.gateway.support import SERVER_ERROR, build_pool_config, get_attempt_reasons, get_json, post_json
from tests.support.real_servers import skip_unavailable
from tests.support.running import create_openai_client
from tests.support.scripted import MockResponse

NOMIC, GEMINI = {"model": "nomic-embed-text@ollama"}, {"model": "gemini-embedding-001@gemini"}


@pytest.fixture
async def gateway(start_vendor_pool, embedding_server, monkeypatch):
    monkeypatch.setenv("KEY", "the-vendors-secret")
    settings = {"gemini": {"api_key_env": "KEY"}}
    return await start_vendor_pool(
        ["ollama", "gemini", "vllm", "nvidia", "anthropic"], settings, embedders=[NOMIC, GEMINI]
    )


async def post_embed(gateway, text="hello", **fields):
    return await post_json(gateway, "/v1/embed", text=text, **fields)


async def test_text_is_embedded_with_task_prefix(gateway, embedding_server):
    reply = (await post_embed(gateway)).json()
    assert isinstance(reply.pop("latency_ms"), int)
    assert reply.pop("embedding") == [len("search_document: hello")] + [0] * 767
    assert reply == {"provider": "ollama", "model": "nomic-embed-text", "dim": 768, "attempted": []}
    await post_embed(gateway, task_type="retrieval_query", provider=None)
    assert embedding_server.requests[-1].body == {
        "model": "nomic-embed-text",
        "input": ["search_query: hello"],
        "truncate": False,
    }


async def test_gemini_receives_native_task_and_dimensions_and_vector_is_normalized(gateway, embedding_server):
    reply = (await post_embed(gateway, provider="g", task_type="retrieval_query")).json()
    assert (reply["provider"], reply["dim"], reply["embedding"][0]) == ("gemini", 768, 1)
    (request,) = embedding_server.requests
    assert request.headers["x-goog-api-key"] == "the-vendors-secret"
    assert request.body["requests"] == [
        {
            "model": "models/gemini-embedding-001",
            "taskType": "RETRIEVAL_QUERY",
            "outputDimensionality": 768,
            "content": {"parts": [{"text": "hello"}]},
        }
    ]


async def test_invalid_input_is_rejected_before_upstream_call(gateway, embedding_server):
    for fields, status in [
        ({"text": "x" * 8001}, 413),
        ({"text": ""}, 422),
        ({"text": None}, 422),
        ({"task_type": "clustering"}, 422),
        ({"provider": "nobody"}, 400),
        ({"provider": "vllm"}, 400),
        ({"model": "nothing"}, 404),
    ]:
        response = await post_embed(gateway, **fields)
        assert (response.status_code, list(response.json())) == (status, ["detail"])
    assert embedding_server.requests == []
    assert (await post_embed(gateway, "語" * 8000)).status_code == 200


async def test_failover_to_other_model_requires_allow_other_model(gateway, embedding_server):
    embedding_server.response_overrides["ollama"] = SERVER_ERROR
    rejected = await post_embed(gateway)
    assert rejected.status_code == 503 and "allow_other_model" in rejected.json()["detail"]
    assert (await post_embed(gateway, provider="ollama", allow_other_model=True)).status_code == 502
    assert {request.path for request in embedding_server.requests} == {"/api/embed"}
    reply = (await post_embed(gateway, allow_other_model=True)).json()
    assert (reply["model"], list(get_attempt_reasons(reply))) == ("gemini-embedding-001", ["ollama"])
    embedding_server.response_overrides["gemini"] = SERVER_ERROR
    assert (await post_embed(gateway, allow_other_model=True)).status_code == 503
    embedding_server.response_overrides.clear()
    assert (await post_embed(gateway)).json()["provider"] == "ollama"


async def test_failover_requires_same_model_and_dimensions(start_vendor_pool, embedding_server):
    smaller_embedder, equivalent_embedder = (
        {"model": "nomic-embed-text@llamacpp", "dimensions": 256},
        {"model": "nomic-embed-text:latest@vllm"},
    )
    gateway = await start_vendor_pool(
        ["ollama", "gemini", "llamacpp", "vllm"], embedders=[NOMIC, GEMINI, smaller_embedder, equivalent_embedder]
    )
    embedding_server.response_overrides["ollama"] = SERVER_ERROR
    reply = (await post_embed(gateway)).json()
    assert (reply["provider"], list(get_attempt_reasons(reply))) == ("vllm", ["ollama"])
    assert (await post_embed(gateway, provider="llamacpp")).json()["dim"] == 256


async def test_invalid_upstream_embedding_is_rejected(gateway, embedding_server):
    valid_vector = [0.5] * 768
    for invalid_embeddings in (
        [valid_vector[1:]],
        [[0] * 768],
        [[None, *valid_vector[1:]]],
        [valid_vector, valid_vector],
        [],
        None,
        ["x" * 768],
    ):
        embedding_server.response_overrides["ollama"] = {"embeddings": invalid_embeddings}
        assert (await post_embed(gateway, provider="o")).status_code == 502
    embedding_server.response_overrides["ollama"] = MockResponse(
        status=400, raw={"error": "the input length exceeds the context length"}
    )
    assert (await post_embed(gateway)).status_code == 413


async def test_unknown_model_dimensions_are_fixed_by_first_response(start_vendor_pool, embedding_server):
    gateway = await start_vendor_pool(["vllm"], embedders=[{"model": "own@vllm"}])
    assert (await post_embed(gateway)).json()["dim"] == (await get_json(gateway, "/v1/embedders"))["fixed_dim"] == 768
    embedding_server.size = 1024
    assert "1024 numbers, not 768" in (await post_embed(gateway)).json()["detail"]


async def test_gemini_has_free_tier_limits_and_ollama_has_none(start_vendor_pool, embedding_server):
    gateway = await start_vendor_pool(["ollama", "gemini"], {"gemini": {"limits": None}}, embedders=[GEMINI, NOMIC])
    live_status = (await get_json(gateway, "/v1/embedders"))["live"]
    assert [(live_status[name]["rpm_limit"], live_status[name]["cooldown_s"]) for name in live_status] == [
        (5, 5),
        (0, 0),
    ]


@pytest.mark.parametrize(("limits", "reason"), [({"rpm": 1}, "RPM limit"), ({"cooldown_s": 20}, "cooldown")])
async def test_rate_limited_embedder_is_skipped_without_waiting(start_vendor_pool, embedding_server, limits, reason):
    gateway = await start_vendor_pool(["ollama", "gemini"], embedders=[GEMINI | {"limits": limits}, NOMIC])
    assert (await post_embed(gateway)).json()["provider"] == "gemini"
    pinned, unpinned = await post_embed(gateway, provider="gemini"), await post_embed(gateway)
    assert (pinned.status_code, unpinned.status_code) == (429, 503) and int(pinned.headers["retry-after"]) > 1
    assert get_attempt_reasons((await post_embed(gateway, allow_other_model=True)).json())["gemini"].startswith(reason)
    live_status = (await get_json(gateway, "/v1/embedders"))["live"]["gemini"]
    assert (live_status["rpm_used"], live_status["cooldown_remaining"] > 0) == (1, reason == "cooldown")


async def test_hosted_embedder_backs_off_5_10_15_15_seconds_until_success(gateway, embedding_server, time_machine):
    time_machine.move_to(time.time(), tick=False)
    for step, (upstream_status, status, backoff_s) in enumerate(
        [(500, 502, 5), (429, 429, 10), (503, 502, 15), (429, 429, 15)], 1
    ):
        embedding_server.response_overrides["gemini"] = MockResponse(status=upstream_status, raw={"error": "busy"})
        assert [(await post_embed(gateway, provider="g")).status_code for _ in range(2)] == [status, 429]
        live_status = (await get_json(gateway, "/v1/embedders"))["live"]["gemini"]
        assert (
            len(embedding_server.requests),
            live_status["backoff_step"],
            round(live_status["backoff_remaining"]),
        ) == (step, step, backoff_s)
        assert "busy" in live_status["backoff_reason"]
        time_machine.shift(backoff_s + 0.1)
    embedding_server.response_overrides.clear()
    assert (await post_embed(gateway, provider="g")).status_code == 200
    assert (await get_json(gateway, "/v1/embedders"))["live"]["gemini"]["backoff_step"] == 0


async def test_only_ollama_is_a_default_embedder(
    start_vendor_pool, embedding_server, start_gateway, upstream, tmp_path
):
    assert (await post_embed(await start_vendor_pool(["gemini", "ollama"]))).json()["model"] == "nomic-embed-text"
    rejected = await post_embed(await start_gateway(tmp_path / "other", **build_pool_config(upstream, ["gemini"])))
    assert rejected.status_code == 503 and "`embedders`" in rejected.json()["detail"]


@pytest.mark.parametrize("model", ["e@nowhere", "e@anthropic"])
async def test_invalid_embedder_fails_startup(start_vendor_pool, model):
    with pytest.raises(SetupError, match=r"moebus.yaml: embedders\[0\].model"):
        await start_vendor_pool(["anthropic"], embedders=[{"model": model}])


@pytest.mark.servers
async def test_builtin_embedder_serves_when_named_and_rejects_oversized_input(gateway, embedding_server):
    first = await post_embed(gateway, "A dog barks.", provider="builtin")
    if "could not be loaded" in first.text:
        skip_unavailable(first.text)
    reference_vector = first.json()["embedding"]
    reply = await create_openai_client(gateway.url).embeddings.create(
        model="builtin", input=["The puppy yelps.", "Tax is due."]
    )
    similar_distance, unrelated_distance = (math.dist(reference_vector, item.embedding) for item in reply.data)
    assert (first.json()["dim"], embedding_server.requests) == (384, []) and similar_distance < unrelated_distance - 0.2
    for text in ("word " * 500, "7 ! " * 400):
        assert (await post_embed(gateway, text, provider="builtin")).status_code == 413


@pytest.mark.parametrize("encoding", [openai.omit, "float"])
async def test_openai_client_receives_vectors_in_order_across_batches(gateway, embedding_server, encoding):
    texts = ["x" * length for length in range(1, 251)]
    reply = await create_openai_client(gateway.url).embeddings.create(
        model="e@vllm", input=texts, dimensions=4, encoding_format=encoding
    )
    assert [(item.index, item.embedding) for item in reply.data] == [(n, [n + 1, 0, 0, 0]) for n in range(250)]
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == ("e@vllm", 750, 750)
    assert sorted(len(request.body["input"]) for request in embedding_server.requests) == [50, 100, 100]


async def test_openai_route_forwards_input_unchanged_without_task_type(gateway, embedding_server):
    for body, expected_fields in [
        ({"model": "nomic-embed-text", "input": "x" * 9000}, {"input": ["x" * 9000]}),
        ({"model": "nomic-embed-text", "input": "a", "task_type": "retrieval_query"}, {"input": ["search_query: a"]}),
        ({"model": "e@vllm", "input": [5, 6]}, {"input": [[5, 6]]}),
        ({"model": "e@nvidia", "input": "a"}, {"input_type": "passage"}),
        ({"model": "e@nvidia", "input": "a", "task_type": "retrieval_query"}, {"input_type": "query"}),
    ]:
        assert (await post_json(gateway, "/v1/embeddings", **body)).status_code == 200
        assert expected_fields.items() <= embedding_server.requests[-1].body.items()


async def test_openai_route_returns_errors_in_openai_format(gateway, embedding_server):
    for body, status, expected_message in [
        ({"model": "text-embedding-3-small"}, 404, "nomic-embed-text, gemini-embedding-001, builtin"),
        ({"input": []}, 400, "input"),
        ({"input": ["a", ""]}, 400, "input[1]"),
        ({"input": ["a", [1]]}, 400, "input"),
        ({"input": ["a"] * 2049}, 400, "2048"),
        ({"input": [1, 2]}, 400, "not tokens"),
        ({"model": "gemini-embedding-001", "input": "x" * 8001}, 400, "8000 characters"),
    ]:
        response = await post_json(gateway, "/v1/embeddings", **{"model": "nomic-embed-text", "input": "a"} | body)
        assert response.status_code == status and expected_message in response.json()["error"]["message"]
    assert embedding_server.requests == []
    embedding_server.response_overrides["openai"] = {"data": [{"embedding": [1, 2, 3]}]}
    assert (await post_json(gateway, "/v1/embeddings", model="e@vllm", input="a", dimensions=2)).status_code == 400
