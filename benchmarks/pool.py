"""Measure the overhead of `ModelGateway` per model call: `python -m benchmarks.pool`.

The transport is a stub that returns prepared bytes immediately, so there is no socket I/O. The baseline is the cost
of serialising the request and parsing the response, which every client has.
"""

import asyncio
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import orjson
import uvloop

from moebus.config.providers import ProviderSettings
from moebus.core.caller import Caller
from moebus.core.chat import ChatRequest, Message
from moebus.core.response import Delta, ReplyAssembler
from moebus.dialects.openai_chat.render_request import ChatUpstream
from moebus.providers.gateway import ModelGateway
from moebus.providers.registry import ModelRegistry
from moebus.store.sqlite import SqliteStore

TOKEN_COUNT = 1000
USAGE = {"prompt_tokens": 10, "completion_tokens": 5}
RESPONSE_BODY = {"choices": [{"message": {"content": "Hello there."}, "finish_reason": "stop"}], "usage": USAGE}
LAST_CHUNK = {"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": USAGE}
EVENTS = [
    b"data: %b\n\n" % orjson.dumps(e)
    for e in [{"choices": [{"delta": {"content": " word"}}]}] * TOKEN_COUNT + [LAST_CHUNK]
]
SHORT_MESSAGES = [Message.from_text("user", "What is the capital of France?")]
LONG_MESSAGES = [Message.from_text("user", "A line of a long conversation. " * 40) for _ in range(100)]
CASES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "no limits": ({}, {}),
    "a known window": ({}, {"context_window": 1_000_000}),
    "slots and a rate": ({"max_concurrency": 4, "limits": {"rpm": 10**9}}, {}),
}


class StubTransport:
    async def post(self, *_: Any) -> Any:
        return RESPONSE_BODY

    async def stream(self, _: Any, __: Any, on_chunk: Callable[[bytes], Awaitable[None]]) -> None:
        for data in EVENTS:
            await on_chunk(data)

    async def send(self, delta: Delta) -> None:
        pass

    def restart(self) -> bool:
        return True


async def call_without_gateway(request: ChatRequest, sink: StubTransport | None) -> None:
    dialect, assembler = ChatUpstream(), ReplyAssembler()
    dialect.write_request(request)
    reader = dialect.create_reader(request)
    for deltas in map(reader.feed, EVENTS) if sink else [reader.parse_body(RESPONSE_BODY)]:
        for delta in deltas:
            assembler.add(delta)
            if sink:
                await sink.send(delta)
    assembler.build_reply()


async def measure_cpu_us(call: Callable[[], Awaitable[Any]], iterations: int) -> float:
    """Return the CPU time per call, in the fastest of five rounds."""
    rounds = []
    for _ in range(5):
        started = time.process_time()
        for _ in range(iterations):
            await call()
        rounds.append((time.process_time() - started) / iterations * 1e6)
        await asyncio.sleep(0)
    return min(rounds)


async def measure_overhead(store: SqliteStore, endpoint: dict[str, Any], model: dict[str, Any]) -> str:
    endpoints = {"lab": {"kind": "openrouter", "url": "http://127.0.0.1/v1", **endpoint}}
    models = [{"model": "m@lab", "price": {"input": 1, "output": 1}, **model}]
    registry = ModelRegistry(ProviderSettings.model_validate({"endpoints": endpoints, "models": models}), {}, store)
    pool, route, caller, stub = (
        ModelGateway(registry, store),
        registry.resolve_route("m@lab"),
        Caller("ann"),
        StubTransport(),
    )
    async with pool.lifespan():
        pool.client.transport = stub  # type: ignore[assignment]
        overhead_us = []
        for messages, sink, iterations in (
            (SHORT_MESSAGES, None, 1000),
            (LONG_MESSAGES, None, 200),
            (SHORT_MESSAGES, stub, 10),
        ):
            request = ChatRequest(messages)
            pooled = await measure_cpu_us(partial(pool.chat, route, request, caller, sink), iterations)
            overhead_us.append(pooled - await measure_cpu_us(partial(call_without_gateway, request, sink), iterations))
        burst = await measure_cpu_us(
            lambda: asyncio.gather(*(pool.chat(route, ChatRequest(SHORT_MESSAGES), caller) for _ in range(2000))), 1
        )
    return f"{overhead_us[0]:12.1f}{overhead_us[1]:12.1f}{overhead_us[2] / TOKEN_COUNT:12.2f}{burst / 2000:16.1f}"


async def main() -> None:
    print(f"{'added CPU, us':20}{'short call':>12}{'120 KB call':>12}{'token':>12}{'call of 2,000':>16}")
    with tempfile.TemporaryDirectory() as directory:
        async with SqliteStore(Path(directory) / "state.db").lifespan() as store:
            for name, (endpoint, model) in CASES.items():
                print(f"{name:20}{await measure_overhead(store, endpoint, model)}", flush=True)


if __name__ == "__main__":
    uvloop.run(main())
