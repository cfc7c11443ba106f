"""The /v1/completions pass-through."""

import json
import threading

import openai
import pytest

from tests.edge.gateway.support import (
    SERVER_ERROR,
    build_completion_response,
    build_completion_stream,
    generate_words,
    parse_events,
    post_json,
)
from tests.support.running import create_openai_client, wait_until
from tests.support.scripted import MockResponse

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's SDK marks this route as deprecated


@pytest.fixture
async def gateway(start_vendor_pool):
    aliases = {"coder": ["claude@anthropic", "a@vllm", "b@llamacpp"]}
    return await start_vendor_pool(["anthropic", "vllm", "llamacpp", "ollama"], aliases=aliases)


@pytest.fixture
def recorded_requests(upstream):
    """The completion requests that the mock server received. `upstream.script` provides the responses."""
    requests = []
    upstream.script = build_completion_response
    for path in ("/v1/completions", "/api/generate"):
        upstream.pages[path] = lambda request: requests.append(request) or upstream.script(request)
    return requests


async def test_request_body_and_reply_pass_through(gateway, recorded_requests):
    fields = {"prompt": ["def f(", "class "], "suffix": "):", "logprobs": 1, "max_tokens": 5, "stop": "\n"}
    reply = await create_openai_client(gateway.url).completions.create(model="coder", extra_body={"top_k": 3}, **fields)
    assert recorded_requests[0].body == {"model": "a", "top_k": 3, **fields}
    assert (reply.model, reply.choices[0].text, reply.usage.total_tokens) == ("coder", "One two", 6)
    assert (reply.choices[0].logprobs.tokens, reply.moebus["model"]) == (["One"], "a@vllm")


@pytest.mark.parametrize("include_usage", [False, True])
async def test_stream_includes_usage_only_if_requested(gateway, recorded_requests, include_usage):
    options = {"stream": True, "stream_options": {"include_usage": include_usage}}
    chunks = [
        chunk
        async for chunk in await create_openai_client(gateway.url).completions.create(
            model="coder", prompt="x", **options
        )
    ]
    assert [chunk.choices[0].text for chunk in chunks if chunk.choices] == ["One", " two", ""]
    assert [chunk.usage.total_tokens for chunk in chunks if not chunk.choices] == [6] * include_usage


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "error_response", [SERVER_ERROR, MockResponse(raw={"error": {"code": 429}}), MockResponse(raw={"choices": 7})]
)
async def test_failure_before_first_token_triggers_failover(
    gateway, upstream, recorded_requests, stream, error_response
):
    upstream.script = lambda request: error_response if request.model == "a" else build_completion_response(request)
    response = await post_json(gateway, "/v1/completions", model="coder", prompt="x", stream=stream)
    assert (response.status_code, [request.model for request in recorded_requests]) == (
        200,
        ["a", "b"],
    ) and "One" in response.text


async def test_truncated_stream_raises_error(gateway, upstream, recorded_requests):
    upstream.script = lambda request: MockResponse(raw=build_completion_stream()[:2])
    with pytest.raises(openai.APIError, match="was interrupted"):
        [
            chunk
            async for chunk in await create_openai_client(gateway.url).completions.create(
                model="coder", prompt="x", stream=True
            )
        ]
    assert len(recorded_requests) == 1


async def test_two_choices_may_end_in_one_event(gateway, upstream, recorded_requests):
    choices = [{"index": index, "text": "One", "finish_reason": "stop"} for index in range(2)]
    upstream.script = lambda request: MockResponse(raw=[b"data: %b\n\n" % json.dumps({"choices": choices}).encode()])
    response = await post_json(gateway, "/v1/completions", model="coder", prompt="x", n=2, stream=True)
    assert response.text.endswith("data: [DONE]\n\n")


async def test_client_disconnect_cancels_upstream_stream(gateway, upstream, recorded_requests):
    upstream.script = lambda request: MockResponse(raw=build_completion_stream(), release_event=threading.Event())
    async with await create_openai_client(gateway.url).completions.create(
        model="coder", prompt="x", stream=True
    ) as stream:
        await anext(stream)
    await wait_until(lambda: recorded_requests[0].disconnected)


async def test_ollama_uses_native_api_with_fixed_context_window(gateway, upstream, recorded_requests):
    last = {"response": "", "done": True, "done_reason": "length", "prompt_eval_count": 4, "eval_count": 2}
    lines = [json.dumps(line).encode() + b"\n" for line in ({"response": "One"}, last)]
    upstream.script = lambda request: MockResponse(raw=lines)
    body = {"model": "m@ollama", "prompt": "x", "max_tokens": 2, "stop": "\n", "stream": True}
    choices = [event["choices"][0] for event in parse_events(await post_json(gateway, "/v1/completions", **body))]
    assert [(choice["text"], choice["finish_reason"]) for choice in choices] == [("One", None), ("", "length")]
    assert recorded_requests[0].body["options"] == {"num_ctx": 32768, "num_predict": 2, "stop": ["\n"]}
    assert (recorded_requests[0].body["raw"], recorded_requests[0].body["truncate"]) == (True, False)


async def test_unsupported_request_is_rejected_with_reason(gateway, recorded_requests):
    for body, status, expected_message in [
        ({"model": "auto"}, 400, "chats only"),
        ({"model": "nothing"}, 404, "Unknown model"),
        ({"model": "claude@anthropic"}, 400, "no text completions"),
        ({"prompt": None}, 400, "prompt"),
        ({"model": "m@ollama", "prompt": ["a", "b"]}, 400, "one prompt"),
        ({"model": "m@ollama", "n": 2}, 400, "n: Ollama does not have this"),
        ({"model": "m@ollama", "prompt": generate_words(40_000)}, 400, "maximum context length is 32768"),
    ]:
        response = await post_json(gateway, "/v1/completions", **{"model": "coder", "prompt": "x"} | body)
        assert response.status_code == status and expected_message in response.json()["error"]["message"]
    assert recorded_requests == []
