"""Batching of upstream stream reads."""

import asyncio
from unittest import mock

import aiohttp
import pytest

from moebus.core.chat import ChatRequest
from moebus.dialects.ollama import OllamaReader
from moebus.dialects.openai_chat.render_request import ChatUpstream
from moebus.dialects.protocols import UnreadableReplyError
from moebus.providers import stream_batching
from tests.dialects.clients import build_chunk
from tests.support.pipeline_config import build_chat_body
from tests.support.running import create_openai_client
from tests.support.scripted import MockResponse


async def test_first_content_and_end_of_stream_are_not_batched():
    content, received = aiohttp.StreamReader(mock.Mock(), 2**16, loop=asyncio.get_running_loop()), asyncio.Queue()

    async def handle_chunk(data):
        received.put_nowait(data)
        return data == b"opening"

    read_task = asyncio.create_task(
        stream_batching.StreamBatcher(interval_s=1e9).read(content, None, b"opening", handle_chunk)
    )
    for data in [*[b"opening"] * 20, b"word"]:
        assert await received.get() == b"opening"
        content.feed_data(data)
    assert await received.get() == b"word"
    for _ in range(3):
        await asyncio.sleep(0)
        content.feed_data(b"b")
    assert received.empty()
    content.feed_eof()
    await read_task
    assert [received.get_nowait() for _ in range(received.qsize())] == [b"bbb", b""]


async def test_concurrent_streams_are_complete_and_connections_are_reusable(gateway, upstream):
    text = " ".join(map(str, range(60)))
    upstream.script = lambda request: MockResponse(text, chunk_delay=0.003)

    async def read_stream():
        stream = await create_openai_client(gateway.url).chat.completions.create(
            **build_chat_body("Count", "general@lab", stream=True)
        )
        return "".join([stream_chunk.choices[0].delta.content or "" async for stream_chunk in stream])

    for _ in range(2):
        assert set(await asyncio.gather(*(read_stream() for _ in range(2 * stream_batching.MAX_UNPAUSED_STREAMS)))) == {
            text
        }


def test_adjacent_deltas_are_merged_in_order():
    def build_call_delta(index, arguments, **function_fields):
        return {"tool_calls": [{"index": index, "function": {"arguments": arguments, **function_fields}}]}

    text_deltas = {"content": "a"}, {"content": "b"}, {"reasoning": "c"}, {"reasoning": "d"}, {"content": "e"}
    calls = (
        build_call_delta(0, "{", name="f"),
        build_call_delta(0, "}"),
        build_call_delta(1, "{", name="g"),
        build_call_delta(1, "}"),
    )
    deltas = stream_batching.merge_deltas(
        ChatUpstream().create_reader(ChatRequest([])).feed(b"".join(map(build_chunk, (*text_deltas, *calls))))
    )
    actual = [
        (delta.call.name, delta.call.arguments) if delta.call else (delta.text, delta.reasoning) for delta in deltas
    ]
    assert actual == [("ab", ""), ("", "cd"), ("e", ""), ("f", "{}"), ("g", "{}")]


async def test_first_token_after_confidence_line_is_not_batched(start_gateway, upstream, tuning):
    tuning["stream_batch_interval_s"] = 1e9
    upstream.script = lambda request: MockResponse(
        "CONFIDENCE: high\nParis" + " is it" * 10_000, split=list, chunk_delay=0.005
    )
    models = [{"model": "weak@lab"}, {"model": "strong@lab"}]
    gateway = await start_gateway(templates={"team": {"experts": {"general": {"models": models}}}})
    async with await create_openai_client(gateway.url).chat.completions.create(
        **build_chat_body("Capital?", "team", stream=True)
    ) as stream:
        assert (
            await anext(text async for stream_chunk in stream if (text := stream_chunk.choices[0].delta.content)) == "P"
        )


def test_text_before_malformed_line_in_same_chunk_is_emitted():
    deltas = stream_batching.merge_deltas(OllamaReader().feed(b'{"message": {"content": "Paris"}}\n{"mess\n'))
    assert next(deltas).text == "Paris"
    with pytest.raises(UnreadableReplyError):
        next(deltas)
