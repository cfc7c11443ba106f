"""Request builders, and a client that fails on an incomplete response."""

import asyncio
import random
import time
from contextlib import asynccontextmanager

import aiohttp
import orjson

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
TERMS = """
acid algae alloy antibody argon asteroid aurora bacteria basalt battery bone calcium capillary carbon catalyst cellulose
chlorine comet copper coral crystal diamond dust electron enzyme erosion evaporation fossil friction fungus galaxy
geyser glacier glucose granite gravity haemoglobin helium hormone humidity hydrogen ice inertia insulin iron isotope
laser lava lens lichen lightning magnet mercury methane microwave mitochondria muscle nebula neuron neutron nitrogen
orbit osmosis oxygen ozone pendulum photon plankton plasma pollen polymer prism protein pulsar quartz radium rainbow
resonance ribosome rust salt sediment silicon sodium starch steam sulphur sunlight tide tornado uranium vacuum virus
viscosity volcano voltage wax yeast zinc
"""
_random = random.Random(1)


def generate_question():
    """The question has no number, so the cache must embed it. Few are similar enough to need verification."""
    return "Why does {} {} change {} {}?".format(*_random.sample(TERMS.split(), 4))


def generate_text(size):
    lines = (f"def step_{n}(value): return value * {_random.random():.6f}  # “{n}”\n" for n in range(size // 50 + 1))
    return "".join(lines)[:size]


def build_chat(model, text=None, history=(), **fields):
    return CHAT, {
        "model": model,
        "messages": [*history, {"role": "user", "content": text or generate_question()}],
        **fields,
    }


def build_agent_turn(path, model):
    """About 100 KB: a system prompt, 20 tools, and 20 calls with their results."""
    schema = {"type": "object", "properties": {"path": {"type": "string", "description": generate_text(200)}}}
    system, tools = generate_text(20_000), [{"name": f"tool_{n}", "description": generate_text(800)} for n in range(20)]
    turns = [{"role": "user", "content": "Fix the failing test."}]
    for call_id in (f"call_{n}" for n in range(20)):
        if path == MESSAGES:
            use = {"type": "tool_use", "id": call_id, "name": "tool_1", "input": {"path": "a.py"}}
            result = {"type": "tool_result", "tool_use_id": call_id, "content": generate_text(2700)}
            turns += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
        else:
            turns.append({"type": "function_call", "call_id": call_id, "name": "tool_1", "arguments": '{"path":"a"}'})
            turns.append({"type": "function_call_output", "call_id": call_id, "output": generate_text(2700)})
    body = {"model": model, "stream": True}
    if path == MESSAGES:
        tools = [tool | {"input_schema": schema} for tool in tools]
        return path, body | {"system": system, "tools": tools, "messages": turns, "max_tokens": 1000}
    tools = [tool | {"type": "function", "parameters": schema} for tool in tools]
    return path, body | {"instructions": system, "tools": tools, "input": turns, "store": False}


class LoadClient:
    def __init__(self, session):
        self._session = session

    async def send(self, path, body):
        """Return the time to first token, in seconds."""
        started, first, chunks = time.perf_counter(), None, []
        async with self._session.post(path, data=orjson.dumps(body)) as reply:
            async for chunk in reply.content.iter_any():
                chunks.append(chunk)
                if first is None and b'"word0' in chunk:
                    first = time.perf_counter() - started
        text = b"".join(chunks)
        assert reply.status == 200 and (b"word99" in text or b"Hello there." in text), (reply.status, text[-500:])
        assert reply.headers.get("x-moebus-cache") != "hit"
        return first

    async def ingest_texts(self, texts):
        for index, text in enumerate(texts):
            body = orjson.dumps({"source": f"note {index}", "text": text, "extract": False})
            async with self._session.post("/v1/memory", data=body, raise_for_status=True):
                pass

    async def time_health_check(self):
        await asyncio.sleep(0.002)
        started = time.perf_counter()
        async with self._session.get("/health", raise_for_status=True) as reply:
            await reply.read()
        return time.perf_counter() - started

    async def send_concurrently(self, build_request, count, concurrency):
        remaining = iter(range(count))

        async def run_worker():
            for _ in remaining:
                await self.send(*build_request())

        await asyncio.gather(*(run_worker() for _ in range(concurrency)))

    async def send_at_rate(self, build_request, count, per_second):
        async def send_later(index):
            await asyncio.sleep(index / per_second)
            await self.send(*build_request())

        await asyncio.gather(*map(send_later, range(count)))


@asynccontextmanager
async def open_client(subject):
    headers = {"authorization": f"Bearer {subject.key}", "content-type": "application/json"}
    async with aiohttp.ClientSession(subject.url, headers=headers, connector=aiohttp.TCPConnector(limit=0)) as session:
        yield LoadClient(session)
