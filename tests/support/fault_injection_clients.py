"""A mock model server whose answers are unique, and clients that verify its streams under fault injection."""

import asyncio
import math
import random
import re
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

import aiohttp
import orjson

from tests.support import pipeline_config
from tests.support.scripted import MockModelServer, MockResponse

NAME_PATTERN = re.compile(r"(?:job|stream)-\d+")


def build_question(name):
    return f"For {name}: explain why the sky is blue, and then write a short poem about it."


@dataclass
class RecordedCall:
    model: str
    name: str  # of the job or stream
    started_at: float
    ended_at: float = math.inf


class RecordingServer(MockModelServer):
    def __init__(self, seed):
        super().__init__(self._build_response, record_requests=False)
        self.calls = []
        self.answers = set()
        self._random = random.Random(seed)

    def group_calls(self):
        groups = defaultdict(list)
        for call in self.calls:
            groups[call.model, call.name].append(call)
        return groups

    def _build_response(self, request):
        delay = self._random.uniform(0.05, 0.4)
        if request.model == "planner":
            name = NAME_PATTERN.search(request.text)[0]
            tasks = [task | {"task": f"{task['task']}, for {name}"} for task in pipeline_config.TWO_TASKS["tasks"]]
            return MockResponse(orjson.dumps({"tasks": tasks}).decode(), delay=delay)
        self.answers.add(answer := " ".join(f"{request.id}.{number}" for number in range(8)))
        return MockResponse(
            answer, delay=delay, chunk_delay=0.15 if "stream-" in request.text and request.model == "judge" else 0
        )

    async def _send_response(self, http_request, request, mock_response, dialect):
        self.calls.append(
            call := RecordedCall(request.model, NAME_PATTERN.search(request.text)[0], request.received_at)
        )
        try:
            return await super()._send_response(http_request, request, mock_response, dialect)
        finally:
            call.ended_at = time.time()

    def classify_stream(self, text, finish_reason):
        """Classify a stream by its `text` and its `finish_reason`: `stop`, an error code or None."""
        if len({word.partition(".")[0] for word in text.split()}) > 1:
            return "spliced"
        if finish_reason == "stop":
            return "whole" if text in self.answers else "cut off"
        return f"error: {finish_reason}" if finish_reason else "cut off"


async def read_server_events(response):
    event = {}
    async for line in response.content:
        name, _, value = line.decode().rstrip("\n").partition(": ")
        if name:
            event[name] = value
        elif event and not value:
            yield event
            event = {}


async def read_stream(http, url, name, models):
    text, finish_reason = "", None
    async with http.post(
        f"{url}/v1/chat/completions", json=pipeline_config.build_chat_body(build_question(name), stream=True)
    ) as response:
        if not response.ok:
            return models.classify_stream("", (await response.json())["error"]["code"])
        async for event in read_server_events(response):
            chunk = {} if event["data"] == "[DONE]" else orjson.loads(event["data"])
            finish_reason = chunk["error"]["code"] if "error" in chunk else finish_reason
            for choice in chunk.get("choices", ()):
                text += choice["delta"].get("content") or ""
                finish_reason = finish_reason or choice["finish_reason"]
    return models.classify_stream(text, finish_reason)


async def follow_job(http, choose_edge_url, name, models):
    """Read the job's events, reconnecting to any edge with `last-event-id` after a disconnect."""
    text, last_event_id = "", "0"
    while True:
        with suppress(aiohttp.ClientError):
            url = f"{await choose_edge_url()}/v1/jobs/{name}/events"
            async with http.get(url, headers={"last-event-id": last_event_id}) as response:
                assert response.status in (200, 503), await response.text()
                async for event in read_server_events(response):
                    last_event_id, data = event.get("id", last_event_id), orjson.loads(event["data"])
                    if event["event"] in ("delta", "reset"):
                        text = text + data["text"] if data else ""
                    elif event["event"] == "result":
                        finish_reason = data["error"]["code"] if data["error"] else "stop"
                        return (
                            models.classify_stream(text, finish_reason) if text == (data["answer"] or "") else "spliced"
                        )
        await asyncio.sleep(0.3)
