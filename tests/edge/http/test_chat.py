import asyncio
import threading

import openai
import pytest
from prometheus_client import REGISTRY

from tests.support import pipeline_config
from tests.support.pipeline_config import REPLIES, TWO_PART_QUESTION, build_chat_body
from tests.support.running import create_openai_client, wait_until
from tests.support.scripted import MockResponse


async def read_content(stream):
    return [
        chunk.choices[0].delta.content async for chunk in stream if chunk.choices and chunk.choices[0].delta.content
    ]


@pytest.mark.parametrize("kind", ["openai", "ollama"])
async def test_pipeline_answers_and_sums_usage(start_gateway, upstream, kind):
    gateway = await start_gateway(kind=kind)
    reply = await create_openai_client(gateway.url).chat.completions.create(**build_chat_body(TWO_PART_QUESTION))
    assert reply.choices[0].message.content == REPLIES["judge"]
    assert sorted(upstream.models_called) == ["creative_writing", "judge", "planner", "science"]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (40, 20)
    assert REPLIES["science"] in upstream.requests[-1].text
    assert REPLIES["creative_writing"] in upstream.requests[-1].text


@pytest.mark.parametrize("kind", ["openai", "ollama"])
@pytest.mark.parametrize(("model", "final_model"), [("team", "judge"), ("solo", "general"), ("general@lab", "general")])
async def test_first_token_arrives_before_upstream_finishes(start_gateway, upstream, kind, model, final_model):
    release = threading.Event()
    upstream.script = pipeline_config.build_script(
        **{final_model: MockResponse("One two three.", release_event=release)}
    )
    gateway = await start_gateway(kind=kind)
    stream = await create_openai_client(gateway.url).chat.completions.create(
        **build_chat_body(TWO_PART_QUESTION, model, stream=True)
    )
    async for chunk in stream:
        if first := chunk.choices[0].delta.content:
            break
    assert (first, upstream.requests[-1].finished) == ("One", False)
    release.set()
    assert "".join(await read_content(stream)) == " two three."


async def test_experts_run_concurrently(gateway, upstream):
    release = threading.Event()
    upstream.script = pipeline_config.build_script(
        science=MockResponse("a", release_event=release), creative_writing=MockResponse("b", release_event=release)
    )
    pending = asyncio.create_task(gateway.http.post("/v1/chat/completions", json=build_chat_body(TWO_PART_QUESTION)))
    await wait_until(lambda: {"science", "creative_writing"} <= set(upstream.models_called))
    release.set()
    assert (await pending).status_code == 200


@pytest.mark.parametrize(
    "plan", ["I think the sky is blue.", '{"tasks": []}', '{"tasks": [7]}', MockResponse("down", status=500)]
)
async def test_invalid_plan_falls_back_to_one_general_task(gateway, upstream, plan):
    upstream.script = pipeline_config.build_script(planner=plan)
    reply = await create_openai_client(gateway.url).chat.completions.create(**build_chat_body(TWO_PART_QUESTION))
    assert reply.choices[0].message.content == REPLIES["general"]
    assert "judge" not in upstream.models_called


async def test_repeated_question_hits_cache(gateway, upstream):
    question = build_chat_body("What is the capital of France?", "solo")

    async def fetch_cache_hit():
        response = await gateway.http.post("/v1/chat/completions", json=question)
        return response if response.headers.get("x-moebus-cache") == "hit" else None

    assert (await wait_until(fetch_cache_hit)).json()["choices"][0]["message"]["content"] == REPLIES["general"]
    call_count = len(upstream.requests)
    streamed = await create_openai_client(gateway.url).chat.completions.create(**question, stream=True)
    assert streamed.response.headers["x-moebus-cache"] == "hit"
    assert "".join(await read_content(streamed)) == REPLIES["general"]
    assert len(upstream.requests) == call_count


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("model", "topic"), [("solo", "judge.done"), ("general@lab", "direct.done")])
async def test_client_disconnect_cancels_model_call(gateway, upstream, model, topic, stream):
    upstream.script = pipeline_config.build_script(
        general=MockResponse("One two three.", release_event=threading.Event())
    )
    pending = asyncio.create_task(
        gateway.http.post("/v1/chat/completions", json=build_chat_body("Hi", model, stream=stream))
    )
    await wait_until(lambda: upstream.requests)
    pending.cancel()
    await wait_until(lambda: upstream.requests[0].disconnected)
    (event,) = await wait_until(lambda: gateway.read_events(topic))
    assert (event["status"], event["error"]["code"]) == ("error", "cancelled")


@pytest.mark.parametrize("model", ["solo", "general@lab"])
async def test_interrupted_stream_ends_with_error(gateway, upstream, model):
    upstream.script = pipeline_config.build_script(general=MockResponse("One two three four.", disconnect_after=2))
    stream = await create_openai_client(gateway.url).chat.completions.create(
        **build_chat_body("Hi", model, stream=True)
    )
    with pytest.raises(openai.APIError) as raised:
        await read_content(stream)
    assert raised.value.code == "interrupted"
    assert len(upstream.requests) == 1


@pytest.mark.parametrize("model", ["solo", "general@lab"])
async def test_request_timeout_returns_504(start_gateway, upstream, model):
    upstream.script = pipeline_config.build_script(general=MockResponse("late", release_event=threading.Event()))
    gateway = await start_gateway(request_timeout_s=0.5)
    response = await gateway.http.post("/v1/chat/completions", json=build_chat_body("Hi", model))
    assert (response.status_code, response.json()["error"]["code"]) == (504, "deadline_exceeded")
    await wait_until(lambda: all(request.disconnected for request in upstream.requests))


async def test_no_available_model_returns_503_with_attempts(gateway, upstream):
    upstream.script = lambda request: MockResponse("out of memory", status=500)
    response = await gateway.http.post("/v1/chat/completions", json=build_chat_body("Hi", "solo"))
    assert response.status_code == 503
    assert "general@lab" in response.json()["error"]["message"]
    assert "out of memory" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"messages": []}, "messages"),
        ({"messages": "Hi"}, "messages"),
        ({"messages": [{"role": "robot", "content": "Hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": 7}]}, "messages[0].content"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0].text"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": "hot"}, "temperature"),
        ({"tool_choice": "sometimes"}, "tool_choice"),
        ({"n": 2}, "n"),
    ],
)
async def test_invalid_input_error_names_field(gateway, change, field):
    response = await gateway.http.post("/v1/chat/completions", json=build_chat_body("Hi") | change)
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)
    assert response.headers["x-request-id"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b'{"messages": [{"role": "user", "content": "\\ud800"}]}'])
async def test_non_object_body_returns_400(gateway, body):
    response = await gateway.http.post("/v1/chat/completions", content=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "body")


async def test_unknown_model_returns_404_with_model_list(gateway):
    response = await gateway.http.post("/v1/chat/completions", json=build_chat_body("Hi", "nobody"))
    listed = [model.id async for model in create_openai_client(gateway.url).models.list()]
    assert response.status_code == 404
    assert {"auto", "team", "solo", "general@lab"} <= set(listed)
    assert all(name in response.json()["error"]["message"] for name in listed)


@pytest.mark.parametrize(("model", "mebibytes", "status"), [("solo", 9, 413), ("x@lab", 9, 200), ("x@lab", 33, 413)])
async def test_body_limit_is_8_mib_for_pipeline_and_32_for_direct(gateway, model, mebibytes, status):
    response = await gateway.http.post("/v1/chat/completions", json=build_chat_body("a" * mebibytes * 2**20, model))
    assert response.status_code == status


async def test_direct_path_logs_bodies_only_with_log_bodies(start_gateway, tmp_path):
    for log_bodies in (False, True):
        gateway = await start_gateway(tmp_path / str(log_bodies), log_bodies=log_bodies)
        await gateway.http.post("/v1/chat/completions", json=build_chat_body("my secret", "general@lab"))
        (event,) = await wait_until(lambda gateway=gateway: gateway.read_events("direct.done"))
        assert event["usage"]["output_tokens"] == 5
        assert ("my secret" in str(event), "Paris" in str(event)) == (log_bodies, log_bodies)


async def test_error_quoting_request_is_returned_but_not_logged(gateway, upstream):
    upstream.script = lambda request: MockResponse(status=422, raw={"error": {"message": f"Bad input: {request.text}"}})
    response = await gateway.http.post("/v1/chat/completions", json=build_chat_body("my secret", "general@lab"))
    logs = [await wait_until(lambda: gateway.read_events("direct.done")), (await gateway.http.get("/v1/calls")).json()]
    assert "my secret" in response.text
    assert [("HTTP 422" in str(log), "my secret" in str(log)) for log in logs] == [(True, False)] * 2


@pytest.mark.parametrize(
    ("method", "path", "status", "hint"),
    [
        ("POST", "/chat/completions", 404, "ends in /v1"),
        ("POST", "/v1/chat/completions/", 404, "no route"),
        ("GET", "/v1/chat/completions", 405, "Use POST"),
    ],
)
async def test_wrong_path_or_method_returns_hint(gateway, method, path, status, hint):
    response = await gateway.http.request(method, path)
    assert (response.status_code, hint in response.text, "x-request-id" in response.headers) == (status, True, True)


async def test_interrupted_stream_is_counted_as_failure(gateway, upstream):
    def count_failures():
        labels = {"route": "/v1/chat/completions", "status": "502"}
        return REGISTRY.get_sample_value("moebus_request_seconds_count", labels) or 0

    before, upstream.script = count_failures(), lambda request: MockResponse("One two three four", disconnect_after=3)
    response = await gateway.http.post(
        "/v1/chat/completions", json=build_chat_body("Count", "general@lab", stream=True)
    )
    assert (response.status_code, count_failures() - before) == (200, 1)


@pytest.mark.parametrize("kind", ["compaction", "local_shell_call_output", "mcp_approval_response"])
async def test_unsupported_input_item_is_rejected(gateway, upstream, kind):
    items = [{"role": "user", "content": "Hi"}, {"type": kind, "output": "done"}]
    response = await gateway.http.post("/v1/responses", json={"model": "general@lab", "input": items})
    assert (response.status_code, kind in response.text, upstream.requests) == (400, True, [])
