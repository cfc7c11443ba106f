"""The assembled message is independent of the upstream's chunk boundaries and delta grouping."""

import json
import random
from itertools import pairwise

import pytest
from anthropic.lib.streaming._messages import accumulate_event
from openai import omit
from openai._models import construct_type
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent

from moebus.core.chat import ChatRequest, Message
from moebus.core.response import CallDelta, Delta, ReplyAssembler
from moebus.dialects.anthropic_messages.render_request import MessagesUpstream
from moebus.dialects.common.sse import LineDecoder, SseDecoder
from moebus.dialects.common.stop_sequences import StopSequenceFilter
from moebus.dialects.ollama import OllamaUpstream
from moebus.dialects.openai_chat.render_request import ChatUpstream
from moebus.dialects.openai_responses.render_request import ResponsesUpstream
from moebus.dialects.registry import CLIENT_DIALECTS
from tests.dialects.clients import parse_sse_events
from tests.support.scripted import MockResponse, RecordedRequest
from tests.support.scripted_dialects import DIALECTS

UPSTREAMS = {
    "/chat/completions": ChatUpstream(),
    "/messages": MessagesUpstream(),
    "/responses": ResponsesUpstream(),
    "/api/chat": OllamaUpstream(),
}
ALPHABET = ["a", "b", " ", "\n", "\r\n", "\u2028", "\x85", "\x0c", "🙂", "é", '"', "\\", "}", "data: ", ":", "%b"]


def generate_text(rng, max_length=20):
    return "".join(rng.choices(ALPHABET, k=rng.randrange(max_length)))


def split_randomly(rng, data):
    """Split `data` at 0, 2, 20 or all offsets, chosen at random."""
    split_count = min(rng.choice([0, 2, 20, len(data)]), len(data))
    offsets = sorted({0, len(data), *rng.sample(range(len(data)), split_count)})
    return [data[start:end] for start, end in pairwise(offsets)]


def assemble_chat(events):
    state = ChatCompletionStreamState()
    for event in events:
        state.handle_chunk(ChatCompletionChunk.model_validate(event))
    message = state.current_completion_snapshot.choices[0].message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
    return message.content, getattr(message, "reasoning_content", ""), calls


def assemble_messages(events):
    message, buffers, open_block = None, {}, None
    for event in events:
        # Claude Code resends the turn when a block is used before its start or after its stop.
        if event["type"] == "content_block_start":
            assert (open_block, event["index"]) == (None, len(message.content))
            open_block = event["index"]
        assert event.get("index") == open_block
        if event["type"] == "content_block_stop":
            open_block = None
        message = accumulate_event(event=event, current_snapshot=message, json_bufs=buffers)
    return (
        "".join(block.text for block in message.content if block.type == "text"),
        "".join(block.thinking for block in message.content if block.type == "thinking"),
        [(block.name, block.input) for block in message.content if block.type == "tool_use"],
    )


def assemble_responses(events):
    state = ResponseStreamState(input_tools=omit, text_format=omit)
    for event in events:
        state.handle_event(construct_type(type_=ResponseStreamEvent, value=event))
    items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert items == events[-1]["response"]["output"]
    return (
        "".join(event["delta"] for event in events if event["type"] == "response.output_text.delta"),
        "".join(part["text"] for item in items for part in item.get("summary", ())),
        [(item["name"], json.loads(item["arguments"])) for item in items if item["type"] == "function_call"],
    )


ASSEMBLERS = {"chat": assemble_chat, "messages": assemble_messages, "responses": assemble_responses}


def round_trip_deltas(client, request, deltas):
    writer, assembler = CLIENT_DIALECTS[client].create_stream_writer(request, "1", {}), ReplyAssembler()
    data = writer.write_start()
    for delta in deltas:
        assembler.add(delta)
        data += writer.write_delta(delta) if delta.has_content else b""
    return ASSEMBLERS[client](parse_sse_events(data + writer.write_end(assembler.build_reply())))


@pytest.mark.parametrize("client", CLIENT_DIALECTS)
@pytest.mark.parametrize("path", UPSTREAMS)
def test_sdk_assembles_same_message_for_any_chunking(path, client):
    rng = random.Random(f"{path}{client}")
    request = ChatRequest([Message.from_text("user", "Hi")], "m", stream=True, dialect=client)
    recorded = RecordedRequest("POST", path, {}, {"model": "m", "stream_options": {"include_usage": True}})
    for _ in range(25):
        calls = [(f"tool{n}", {"path": generate_text(rng, 6)}) for n in range(rng.randrange(4))]
        mock_response = MockResponse(
            generate_text(rng), generate_text(rng), calls, split=lambda text: split_randomly(rng, text)
        )
        data = b"".join(DIALECTS[path].build_chunks(mock_response, recorded)).replace(
            b"\n", rng.choice([b"\n", b"\r\n", b"\r"])
        )
        reader = UPSTREAMS[path].create_reader(request)
        deltas = [delta for fragment in [*split_randomly(rng, data), b""] for delta in reader.feed(fragment)]
        assert round_trip_deltas(client, request, deltas) == (mock_response.text, mock_response.reasoning, calls)
        assert [delta.usage.total_tokens for delta in deltas if delta.usage] == [15]


@pytest.mark.parametrize("client", CLIENT_DIALECTS)
def test_interleaved_calls_text_and_reasoning_are_assembled(client):
    rng = random.Random(client)
    request = ChatRequest([Message.from_text("user", "Hi")], "m", stream=True)
    for _ in range(60):
        text, reasoning = generate_text(rng, 5), generate_text(rng, 5)
        calls = [(f"tool{n}", {"a": {"b": generate_text(rng, 3)}}) for n in range(rng.randrange(4))]
        delta_queues = [
            [Delta(fragment) for fragment in split_randomly(rng, text)],
            [Delta(reasoning=part) for part in split_randomly(rng, reasoning)],
        ]
        pending_calls = [
            [Delta(call=CallDelta(n, "", f"id{n}", name))]
            + [Delta(call=CallDelta(n, part)) for part in split_randomly(rng, json.dumps(arguments))]
            for n, (name, arguments) in enumerate(calls)
        ]
        deltas = []
        while active_queues := [delta_queue for delta_queue in [*delta_queues, *pending_calls[:1]] if delta_queue]:
            delta_queue = rng.choice(active_queues)
            if pending_calls and delta_queue is pending_calls[0]:
                delta_queues.append(pending_calls.pop(0))
            deltas.append(delta_queue.pop(0))
        assert round_trip_deltas(client, request, deltas) == (text, reasoning, calls)


def test_lines_end_only_at_cr_and_lf_for_any_chunking():
    rng = random.Random(1)
    for _ in range(1000):
        data = "".join(
            rng.choices(["a", "\r", "\n", "\r\n", "\u2028", "\x85", "\x0b", "🙂"], k=rng.randrange(12))
        ).encode()
        lines = LineDecoder()
        expected = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n").split(b"\n")
        actual = [line for fragment in [*split_randomly(rng, data), b""] for line in lines.feed(fragment)]
        assert actual == (expected if expected[-1] else expected[:-1])


def test_sse_parser_handles_comments_line_endings_and_missing_terminator():
    rng = random.Random(2)
    ignored_frames = [
        b"",
        b": PROCESSING\n\n",
        b":\n",
        b"data: : keepalive\n\n",
        b"event: x\nid: 1\nretry: 5\n",
        b"\n",
        b"data:\n\n",
    ]
    for _ in range(500):
        payloads = [
            json.dumps([generate_text(rng)], ensure_ascii=False, indent=rng.choice([None, 0])) for _ in range(3)
        ]
        prefix = rng.choice([b"data: ", b"data:"])
        frames = [
            rng.choice(ignored_frames) + b"".join(prefix + line + b"\n" for line in frame_payload.encode().split(b"\n"))
            for frame_payload in payloads
        ]
        data = rng.choice([b"", b"\xef\xbb\xbf"]) + b"\n".join(frames)[:-1] + rng.choice([b"", b"\n", b"\n\n"])
        events, data = SseDecoder(), data.replace(b"\n", rng.choice([b"\n", b"\r\n", b"\r"]))
        actual = [
            json.loads(event) for fragment in [*split_randomly(rng, data), b""] for event in events.feed(fragment)
        ]
        assert actual == [json.loads(payload) for payload in payloads]


def test_stop_sequence_truncates_at_same_offset_for_any_chunking():
    rng = random.Random(3)
    for _ in range(1000):
        text, sequences = "".join(rng.choices("abc", k=12)), ["".join(rng.choices("abc", k=k)) for k in (4, 2)]
        truncated_texts = (
            text[:end].removesuffix(sequence)
            for end in range(13)
            for sequence in sequences
            if text[:end].endswith(sequence)
        )
        stop_filter = StopSequenceFilter(sequences)
        assert "".join(map(stop_filter.feed, split_randomly(rng, text))) + stop_filter.flush() == next(
            truncated_texts, text
        )
