"""The benchmark cases. Each prints its rows as it runs."""

import asyncio
import statistics
import subprocess
import time

from benchmarks.speed.traffic import (
    MESSAGES,
    RESPONSES,
    build_agent_turn,
    build_chat,
    generate_question,
    generate_text,
    open_client,
)
from tests.support.running import MOEBUS_COMMAND, build_clean_environment

LOGGING_WAIT_S = 1.5  # background work after a response is counted too
EXTRACTION_WAIT_S = 6.0  # the learner waits until the gateway is idle


def print_row(label, text):
    print(f"{label:52} {text}", flush=True)


async def measure_cpu_ms(
    subject, build_request, count, *, concurrency=None, per_second=None, warm_up=None, drain_s=LOGGING_WAIT_S
):
    """CPU per request after a warm-up: the subject's own, and its servers'."""
    async with open_client(subject) as client:
        await client.send_concurrently(
            build_request, warm_up or max(10, count // 10), concurrency or (50 if warm_up else 10)
        )
        await asyncio.sleep(drain_s)
        before = subject.get_cpu_s()
        await (
            client.send_at_rate(build_request, count, per_second)
            if per_second
            else client.send_concurrently(build_request, count, concurrency)
        )
        await asyncio.sleep(drain_s)
        return [(after - earlier) * 1000 / count for after, earlier in zip(subject.get_cpu_s(), before, strict=True)]


async def _compare_cpu(bench, label, build_request, count, **load):
    moebus_time, _ = await measure_cpu_ms(
        bench.embedded, lambda: build_request("@lab"), count * (8 if "concurrency" in load else 1), **load
    )
    litellm_time, _ = await measure_cpu_ms(bench.litellm, lambda: build_request(""), count, **load)
    print_row(label, f"{moebus_time:.2f} ms CPU; LiteLLM {litellm_time:.1f} ms; 1/{litellm_time / moebus_time:.1f}")


async def measure_plain(bench):
    await _compare_cpu(
        bench, "Direct path, plain", lambda suffix: build_chat(f"writer-short{suffix}"), 1000, concurrency=16
    )


async def measure_stream(bench):
    def build_request(suffix):
        return build_chat(f"writer-paced{suffix}", stream=True)

    await _compare_cpu(bench, "Direct path, 100 tokens at 50/s", build_request, 160, per_second=10)
    for job in ("thinker", "caller"):
        await _compare_cpu(
            bench,
            f"The same, from a {job}",
            lambda suffix, j=job: build_chat(f"{j}-paced{suffix}", stream=True),
            160,
            per_second=10,
        )
    await _compare_cpu(bench, "The same, with only 4 streams open", build_request, 30, per_second=2)
    baseline, _ = await measure_cpu_ms(bench.relay, lambda: build_request(""), 30, per_second=2)
    print_row("The same, through a relay that only copies bytes", f"{baseline:.2f} ms CPU")


async def measure_agent(bench):
    for path in (MESSAGES, RESPONSES):
        turns = {suffix: build_agent_turn(path, f"writer-paced{suffix}") for suffix in ("@lab", "")}
        await _compare_cpu(bench, f"{path} to Chat, 100 KB, streamed", turns.get, 160, per_second=8)


async def _add_documents(subject):
    """Ingest documents for a separate owner, so that the other cases retrieve none."""
    reader = subject.as_owner("reader")
    async with open_client(reader) as client:
        await client.ingest_texts([" ".join(generate_question() for _ in range(10)) for _ in range(30)])
    return reader


async def _measure_litellm_stream_ms(bench):
    return (await measure_cpu_ms(bench.litellm, lambda: build_chat("writer-paced", stream=True), 160, per_second=10))[0]


async def measure_pipeline(bench):
    """A shared machine's speed drifts within minutes, so LiteLLM is measured just before and after each case."""
    litellm_time = [await _measure_litellm_stream_ms(bench)]
    # The warm-up lasts until the first vectors reach Chroma, so that importing it is not measured.
    load = {"per_second": 20, "warm_up": 100, "drain_s": EXTRACTION_WAIT_S}
    for bus, plain_subject in (("embedded", bench.start_moebus()), ("on Kafka", bench.on_kafka)):
        for memory, template in (("off", "two-experts-no-memory"), ("on", "two-experts"), ("documents", "two-experts")):
            subject = await _add_documents(plain_subject) if memory == "documents" else plain_subject
            moebus_time, servers = await measure_cpu_ms(
                subject, lambda t=template: build_chat(t, stream=True), 200, **load
            )
            server_cpu = f"; the servers {servers:.1f} ms" if servers else ""
            litellm_time = [litellm_time[-1], await _measure_litellm_stream_ms(bench)]
            samples = ", ".join(f"{sample:.0f}" for sample in litellm_time)
            ratio = f"{moebus_time / statistics.mean(litellm_time):.2f} of a LiteLLM stream ({samples} ms)"
            print_row(f"Pipeline {bus}, memory: {memory}", f"{moebus_time:.1f} ms CPU; {ratio}{server_cpu}")


async def _measure_median_ms(subject, model, count=15, until_complete=False):
    async with open_client(subject) as client:
        durations = []
        for _ in range(count):
            started = time.perf_counter()
            first = await client.send(*build_chat(model, stream=not until_complete))
            durations.append(time.perf_counter() - started if until_complete else first)
    return statistics.median(durations[2:]) * 1000


async def measure_first_token(bench):
    one_call = await _measure_median_ms(bench.upstream, "writer-late")
    three_calls = one_call + 2 * await _measure_median_ms(bench.upstream, "writer-late", 7, until_complete=True)
    full = [bench.start_moebus(data=bench.full_memory)] if bench.full_memory else []
    reader = await _add_documents(bench.on_kafka)
    for label, subject, model, baseline in (
        ("LiteLLM", bench.litellm, "writer-late", one_call),
        ("direct path", bench.embedded, "writer-late@lab", one_call),
        ("simple question, embedded", bench.embedded, "late", one_call),
        ("simple question, on Kafka", bench.on_kafka, "late", one_call),
        ("simple question, on Kafka, documents", reader, "late", one_call),
        *(("simple question, full memory", instance, "late", one_call) for instance in full),
        ("two experts, embedded", bench.embedded, "late-planned", three_calls),
        ("two experts, on Kafka", bench.on_kafka, "late-planned", three_calls),
    ):
        ms = await _measure_median_ms(subject, model, 25 if baseline == one_call else 17)
        print_row(
            f"First token, {label}", f"{ms:.0f} ms; the model calls alone {baseline:.0f} ms; +{ms / baseline - 1:.1%}"
        )


async def measure_burst(bench):
    async with open_client(bench.on_kafka) as client:
        await client.send(*build_chat("two-experts"))
        started = time.perf_counter()
        await client.send_concurrently(lambda: build_chat("slow"), 500, 500)
    print_row("500 at once on Kafka, three 2 s calls in sequence", f"{time.perf_counter() - started:.1f} s")


async def measure_memory(bench):
    edge = bench.start_moebus()
    async with open_client(edge) as client:
        streams = asyncio.create_task(
            client.send_at_rate(lambda: build_chat("writer-crawling@lab", stream=True), 1000, 200)
        )
        peak = 0
        while not (await asyncio.wait([streams], timeout=0.5))[0]:
            peak = max(peak, edge.get_memory_mb())
        await streams
        print_row("1,000 open streams", f"no error; at most {peak:.0f} MB")
        sizes = []
        for _ in range(5):
            await client.send_concurrently(lambda: build_chat("writer-short@lab"), 20_000, 16)
            sizes.append(f"{edge.get_memory_mb():.0f}")
        print_row("Memory after each 20,000 of 100,000 requests", f"{', '.join(sizes)} MB")


def _build_history(turns):
    return [{"role": role, "content": generate_text(200)} for _ in range(turns // 2) for role in ("user", "assistant")]


async def measure_growth(bench):
    for label, bodies in (
        (
            "prompt of 300 KB, 3 MB",
            [build_chat("writer-short@lab", generate_text(size)) for size in (300_000, 3_000_000)],
        ),
        (
            "history of 500, 5,000 turns",
            [build_chat("writer-short@lab", history=_build_history(size)) for size in (500, 5000)],
        ),
        ("answer of 2,000, 20,000 tokens", [build_chat(f"writer-{size}@lab", stream=True) for size in (2000, 20_000)]),
    ):
        small, large = [
            (await measure_cpu_ms(bench.embedded, lambda b=b: b, n, concurrency=1))[0]
            for b, n in zip(bodies, (200, 30), strict=True)
        ]
        print_row(f"Direct path, {label}", f"{small:.1f} ms, {large:.1f} ms CPU; {large / small:.1f} times")


async def measure_stall(bench):
    """Measure how long a large request blocks the event loop, by polling /health."""
    async with open_client(bench.embedded) as client:
        for model in ("writer-short@lab", "two-experts"):
            for label, body in (
                ("a 3 MB prompt", build_chat(model, generate_text(3_000_000))),
                ("5,000 turns", build_chat(model, history=_build_history(5000))),
            ):
                max_stalls = []
                for _ in range(5):
                    max_stalls.append(0)
                    body[1]["messages"][-1]["content"] += generate_question()  # forces a cache miss
                    request_task = asyncio.create_task(client.send(*body))
                    await asyncio.sleep(0)  # excludes this client's serialisation of the body
                    while not request_task.done():
                        max_stalls[-1] = max(max_stalls[-1], await client.time_health_check() * 1000)
                    await request_task
                summary = f"{statistics.median(max_stalls):.0f} ms at the median, {max(max_stalls):.0f} ms at most"
                print_row(f"Longest pause for others, {label} to {model}", summary)


async def measure_startup(bench):
    durations = []
    for _ in range(5):
        started = time.perf_counter()
        await asyncio.to_thread(
            subprocess.run, [*MOEBUS_COMMAND, "--help"], env=build_clean_environment(), check=True, capture_output=True
        )
        durations.append(time.perf_counter() - started)
    print_row("moebus --help", f"{statistics.median(durations):.2f} s")
    moebus_time, litellm_time = bench.embedded.startup_s, bench.litellm.startup_s
    print_row(
        "Ready to serve", f"{moebus_time:.2f} s; LiteLLM {litellm_time:.1f} s; 1/{litellm_time / moebus_time:.1f}"
    )


CASES = {
    case.__name__.removeprefix("measure_"): case
    for case in (
        measure_startup,
        measure_plain,
        measure_stream,
        measure_agent,
        measure_growth,
        measure_stall,
        measure_memory,
        measure_pipeline,
        measure_first_token,
        measure_burst,
    )
}
