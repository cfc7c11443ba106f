"""Lookup latency in large stores. It includes the embedding, since each question is new to the embedder."""

import statistics
import time

from benchmarks.memory.stores import OWNER, build_cache_query, load_questions, load_rows, open_memory
from moebus.memory.graph.passage import Namespace

WARM_UP_COUNT = 30
SERVER_WARM_UP_COUNT = 300  # Neo4j is twice as slow until the JVM has compiled its hot paths


async def _time_lookups(label, questions, lookup):
    durations_ms, hit_count = [], 0
    for question in questions:
        started = time.perf_counter()
        hit_count += bool(await lookup(question))
        durations_ms.append((time.perf_counter() - started) * 1000)
    durations_ms = durations_ms[WARM_UP_COUNT:]
    median, p95 = statistics.median(durations_ms), statistics.quantiles(durations_ms, n=20)[-1]
    print(
        f"{label}: median {median:.2f} ms, p95 {p95:.2f} ms; {hit_count} of {len(questions)} found something",
        flush=True,
    )


async def measure_scale(data, data_dir, embedder, servers):
    async with open_memory(data_dir, embedder, servers) as memory:

        async def search_passages(question):
            return (await memory.retriever.search(Namespace(OWNER), question)).matches

        short, long = ([row["b"] for row in load_rows(data, name)][:250] for name in ("pairs_short", "pairs_math"))
        await _time_lookups(
            "Exact hit", load_questions(data)[:1000], lambda text: memory.cache.get(build_cache_query(text))
        )
        for label, questions in (("short questions", short), ("word problems", long)):
            await _time_lookups(
                f"Semantic look-up, {label}",
                questions,
                lambda text: memory.cache.find_similar(build_cache_query(text), 2),
            )
        for row in load_rows(data, "musique_corpus")[-SERVER_WARM_UP_COUNT:] if servers else ():
            await search_passages(f"What is known about {row['title']}?")
        hops = [row["question"] for name in ("hotpot", "musique") for row in load_rows(data, f"{name}_questions")]
        await _time_lookups("Graph retrieval, multi-hop questions", hops[100 - WARM_UP_COUNT :], search_passages)
        await _time_lookups(
            "Graph retrieval, unrelated questions",
            [row["a"] for row in load_rows(data, "pairs_short")][:150],
            search_passages,
        )
