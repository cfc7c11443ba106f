"""The gateway API on a real Ollama."""

import pytest

from tests.edge.gateway.support import CITY_SCHEMA, parse_events, post_chat, post_json
from tests.support.running import create_openai_client


@pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's SDK marks /v1/completions as deprecated
async def test_real_model_serves_chat_streaming_and_completions(start_gateway, real_model):
    url, model = real_model
    endpoints = {"ollama": {"kind": "ollama", "url": url, "num_ctx": 2048}}
    gateway = await start_gateway(endpoints=endpoints, models=[{"model": f"{model}@ollama"}], templates={})
    chat_fields = {"prompt": "What is the capital of France?", "temperature": 0, "max_tokens": 16, "provider": "o"}
    *deltas, last = parse_events(await post_chat(gateway, stream=True, **chat_fields))
    assert "Paris" in "".join(event["delta"] for event in deltas) and last["input_tokens"] > 5
    reply = (await post_chat(gateway, response_format={"schema": CITY_SCHEMA}, **chat_fields)).json()
    assert isinstance(reply["parsed"]["city"], str)

    completion_fields = {"model": model, "prompt": "1, 2, 3, 4, 5,", "temperature": 0, "max_tokens": 6}
    unstreamed = await create_openai_client(gateway.url).completions.create(**completion_fields)
    stream = await create_openai_client(gateway.url).completions.create(stream=True, **completion_fields)
    assert unstreamed.choices[0].text.startswith(" 6") and unstreamed.choices[0].finish_reason == "length"
    assert "".join([chunk.choices[0].text async for chunk in stream]).startswith(" 6")
    # This model uses one token per digit, so the estimate passes and only Ollama detects the overflow.
    rejected = await post_json(gateway, "/v1/completions", **completion_fields | {"prompt": "1234567890" * 250})
    assert rejected.json()["error"]["code"] == "context_length_exceeded"
