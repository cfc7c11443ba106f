"""The CPU time that `moebus serve` spends on a request to each route of the gateway API.

Run: python -m benchmarks.gateway_api
"""

import asyncio
import random
import tempfile
import time
from pathlib import Path

import aiohttp
import orjson
import psutil

from tests.edge.gateway.support import build_completion_response
from tests.support.pipeline_config import build_chat_body
from tests.support.running import MoebusProcess, write_config
from tests.support.scripted import MockModelServer, MockResponse

CONNECTION_COUNT = 16
VECTOR = orjson.Fragment(orjson.dumps([round(random.Random(n).uniform(-0.1, 0.1), 9) for n in range(768)]))
HELLO, LONG = "Say hello", "A line of a long document. " * 40_000
CHUNKS = {"model": "e", "input": ["A paragraph to index. " * 40] * 2048}
# Name, path, body and request count.
CASES = [
    (
        "chat completions",
        "/v1/chat/completions",
        build_chat_body(HELLO, "m"),
        2000,
    ),
    ("chat", "/v1/chat", {"prompt": HELLO}, 2000),
    ("chat, routed", "/v1/chat", {"prompt": HELLO, "auto_route": "memory"}, 1000),
    ("chat, 1,000 tokens streamed", "/v1/chat", {"prompt": HELLO, "model": "long@lab", "stream": True}, 48),
    ("chat, 1 MB", "/v1/chat", {"prompt": LONG}, 48),
    ("completions", "/v1/completions", {"model": "m", "prompt": HELLO}, 2000),
    ("embed", "/v1/embed", {"text": HELLO}, 2000),
    ("embeddings, 2,048 as floats", "/v1/embeddings", CHUNKS, 2),
    ("embeddings, 2,048 as base64", "/v1/embeddings", CHUNKS | {"encoding_format": "base64"}, 2),
    ("status", "/v1/status", None, 400),
    ("calls", "/v1/calls", None, 48),
]


def build_embeddings(request):
    return {"data": [{"index": index, "embedding": VECTOR} for index in range(len(request.body["input"]))]}


async def send_requests(session, url, body, count, connections):
    async def run_connection():
        for _ in range(count // connections):
            async with session.request("POST" if body else "GET", url, data=body) as response:
                assert response.status == 200, await response.text()
                await response.read()

    await asyncio.gather(*(run_connection() for _ in range(connections)))


async def measure_routes(server):
    process = psutil.Process(server.process.pid).children()[0]  # the supervisor's child
    async with aiohttp.ClientSession() as session:
        for name, path, fields, count in CASES:
            url, body = server.url + path, fields and orjson.dumps(fields)
            await send_requests(session, url, body, 1, 1)
            before, started = sum(process.cpu_times()[:2]), time.perf_counter()
            await send_requests(session, url, body, count, CONNECTION_COUNT if count > CONNECTION_COUNT else 1)
            cpu_ms, seconds = (sum(process.cpu_times()[:2]) - before) * 1000 / count, time.perf_counter() - started
            print(f"{name:30} {cpu_ms:8.2f} ms of CPU {count / seconds:8.0f} a second")


def main():
    replies = {"router": "TINY", "long": MockResponse("word " * 1000)}
    with MockModelServer(lambda request: replies.get(request.model, "Hello there."), record_requests=False) as upstream:
        upstream.pages |= {"/v1/embeddings": build_embeddings, "/v1/completions": build_completion_response}
        config = {"endpoints": {"lab": upstream.endpoint()}, "models": [{"model": "m@lab"}]}
        config |= {"routers": ["router@lab"], "embedders": [{"model": "e@lab"}], "cache": {"semantic": False}}
        with tempfile.TemporaryDirectory() as directory:
            write_config(Path(directory), config)
            server = MoebusProcess(Path(directory), "serve", "--port", "0").wait_until_ready()
            try:
                asyncio.run(measure_routes(server))
            finally:
                server.stop()


if __name__ == "__main__":
    main()
