"""Count the model calls per answer, and check that a fact in a very long input reaches the final call.

Run: python -m benchmarks.experts DATA_DIRECTORY
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from moebus.core.tokens import estimate_tokens
from moebus.telemetry.logging import configure_logs
from tests.support import pipeline_config
from tests.support.running import run_gateway
from tests.support.scripted import MockModelServer, MockResponse

FIRST_TOKEN_DELAY_S = 0.3
GENERATION_S = 0.2
RUN_COUNT = 7
SIMPLE_QUESTION = "What is the capital of France?"
FACT = "The code of the harbour vault is 7291."
CONTEXT_WINDOWS = {"small": 4096, "large": 32_768}
FACT_POSITIONS = (0.0, 0.25, 0.5, 0.75, 1.0)


def respond_with_delay(request):
    response = MockResponse(pipeline_config.REPLIES[request.model], delay=FIRST_TOKEN_DELAY_S)
    response.chunk_delay = GENERATION_S / len(response.text_chunks)
    return response


async def measure_first_token(instance, upstream, question, model):
    """Return the time to first token, the calls made until then, and whether the last is still streaming."""
    upstream.requests.clear()
    started, measurement = time.perf_counter(), None
    async with instance.http.stream(
        "POST", "/v1/chat/completions", json=pipeline_config.build_chat_body(question, model, stream=True)
    ) as reply:
        async for line in reply.aiter_lines():
            if (
                not measurement
                and line.startswith("data: {")
                and json.loads(line[6:])["choices"][0]["delta"].get("content")
            ):
                measurement = time.perf_counter() - started, list(upstream.requests), not upstream.requests[-1].finished
    return measurement


async def measure_calls(directory, upstream):
    """Memory is off, so that every run is a miss and no background call is counted."""
    upstream.script = respond_with_delay
    async with run_gateway(
        directory,
        pipeline_config.build_config(upstream, templates={"team": pipeline_config.build_template(enable_cache=False)}),
    ) as instance:
        services = instance.edge.services
        assert await services.classifier.wait_until_ready(services.templates.get("team"))
        for label, question, model in (
            ("The direct path", SIMPLE_QUESTION, "general@lab"),
            ("A simple question", SIMPLE_QUESTION, "team"),
            ("A two-expert question", pipeline_config.TWO_PART_QUESTION, "team"),
        ):
            # Each run has a distinct text, so that its embedding is not cached.
            runs = [
                await measure_first_token(instance, upstream, question + " " * run, model) for run in range(RUN_COUNT)
            ]
            seconds, requests = statistics.median(run[0] for run in runs), runs[-1][1]
            steps = 1 + sum(
                later.received_at - earlier.received_at > FIRST_TOKEN_DELAY_S / 2
                for earlier, later in pairwise(requests)
            )
            streamed = "streamed from the last" if all(run[2] for run in runs) else "NOT streamed"
            names = ", ".join(request.model for request in requests)
            print(f"{label}: calls {len(requests)} ({names}), in sequence {steps}, {streamed}; {seconds * 1000:.0f} ms")


def respond_within_context_window(request):
    """Reject input that exceeds the context window. Extract FACT from a chunk only if the chunk contains it."""
    if estimate_tokens(request.text) > CONTEXT_WINDOWS[request.model]:
        return MockResponse("context_length_exceeded", status=400)
    return (FACT if FACT in request.text.partition("<part ")[2] else "NOTHING") if "<part " in request.text else "Done."


async def measure_long_input(directory, upstream, data):
    upstream.script = respond_within_context_window
    corpus = [json.loads(line)["text"] for line in (data / "musique_corpus.jsonl").read_bytes().splitlines()]
    experts = {"general": "small", "long_context": "large"}
    template = pipeline_config.build_template(
        experts={kind: {"models": [{"model": f"{name}@lab"}]} for kind, name in experts.items()}
    )
    models = [
        {"model": f"{name}@lab", "context_window": context_window} for name, context_window in CONTEXT_WINDOWS.items()
    ]
    passages, tokens = [], 0
    while tokens < 10 * max(CONTEXT_WINDOWS.values()):
        passages.append(corpus[len(passages) % len(corpus)])
        tokens += estimate_tokens(passages[-1])
    config = pipeline_config.build_config(
        upstream, models=models, templates={"team": template | {"enable_cache": False}}
    )
    async with run_gateway(directory, config) as instance:
        for position in FACT_POSITIONS:
            index = round(position * len(passages))
            text = "\n\n".join([*passages[:index], FACT, *passages[index:], "What is the code of the harbour vault?"])
            upstream.requests.clear()
            started = time.perf_counter()
            (
                await instance.http.post("/v1/chat/completions", json=pipeline_config.build_chat_body(text))
            ).raise_for_status()
            *parts, last = upstream.requests
            reached = "reached" if FACT in last.text and "<part " not in last.text else "DID NOT REACH"
            summary = f"{len(parts)} parts, {time.perf_counter() - started:.2f} s"
            print(f"A fact at {position:.0%} of {tokens:,} tokens {reached} the answering call ({summary})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    configure_logs("error")
    print(f"Every model takes {FIRST_TOKEN_DELAY_S * 1000:.0f} ms to its first token.")
    with tempfile.TemporaryDirectory() as directory, MockModelServer() as upstream:
        asyncio.run(measure_calls(Path(directory, "calls"), upstream))
        asyncio.run(measure_long_input(Path(directory, "long"), upstream, data))


if __name__ == "__main__":
    main()
