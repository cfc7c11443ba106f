"""How often the second question of a pair gets the first one's answer, through the HTTP API."""

import asyncio
import re

from benchmarks.memory.stores import load_rows
from moebus.memory import review
from moebus.memory.cache.verifier import PROBE
from stages.registry import REGISTRY
from tests.memory.support import build_reviewer
from tests.support import pipeline_config
from tests.support.running import run_gateway, wait_until

DATASETS = ("pairs_math", "pairs_paws", "pairs_short")
VERIFIERS = {"no verifier": None, "always yes": "yes@lab", "from the labels (an upper bound)": "labels@lab"}
BASELINE_THRESHOLD = 0.15
CONCURRENCY = 2  # low, so that no cache lookup times out


def _build_responder(pairs):
    labels = {(a, b): same for a, b, same in [*PROBE, *((row["a"], row["b"], row["same"]) for row in pairs)]}

    def respond_from_labels(request):
        if review.PROMPT in request.text:
            return build_reviewer("STANDS LASTING")(request)
        return "YES" if labels[tuple(re.findall("<question>\n(.*?)\n</question>", request.text, re.DOTALL))] else "NO"

    return pipeline_config.build_script(yes="YES", labels=respond_from_labels)


async def _send_questions(instance, pairs, side):
    """Each pair has a distinct seed, and therefore a distinct cache scope."""
    await instance.edge.services.embedder.embed_query("Load the model.")
    semaphore = asyncio.Semaphore(CONCURRENCY)

    async def is_cache_hit(seed, row):
        async with semaphore:
            body = pipeline_config.build_chat_body(row[side], "solo", seed=seed, user="bench")
            reply = await instance.http.post("/v1/chat/completions", json=body, headers={"cache-control": "max-stale"})
        return reply.raise_for_status().headers.get("x-moebus-cache") == "hit"

    return await asyncio.gather(*(is_cache_hit(seed, row) for seed, row in enumerate(pairs)))


async def _is_ingested(instance):
    progress = await instance.edge.log.get_group_lag(
        {name: REGISTRY.consumer_groups[name] for name in ("curate", "ingest", "learn")}
    )
    return not any(group.lag for group in progress.values())


def _print_hit_rates(label, pairs, cache_hits):
    def format_rate(name, same):
        hits = [hit for row, hit in zip(pairs, cache_hits, strict=True) if (row["set"], row["same"]) == (name, same)]
        return f"{sum(hits) / len(hits):.1%} of {len(hits)}"

    print(
        f"| {label} | {' | '.join(f'{format_rate(name, True)} / {format_rate(name, False)}' for name in DATASETS)} |",
        flush=True,
    )


async def measure_pairs(data, directory, embedder, split, upstream):
    selected = [row | {"set": name} for name in DATASETS for row in load_rows(data, name) if row["split"] == split]
    print(f"| Served: same answer / different answer | {' | '.join(DATASETS)} |\n|---|---|---|---|")
    first, second = [await embedder.embed([row[side] for row in selected]) for side in "ab"]
    _print_hit_rates(
        f"distance under {BASELINE_THRESHOLD} alone", selected, 1 - (first * second).sum(axis=1) < BASELINE_THRESHOLD
    )
    upstream.script = _build_responder(selected)
    async with run_gateway(
        directory, pipeline_config.build_config(upstream, cache={"verifier": "labels@lab"}, models=[])
    ) as instance:
        await _send_questions(instance, selected, "a")
        await wait_until(lambda: _is_ingested(instance), 600)
    for label, verifier in VERIFIERS.items():
        config = pipeline_config.build_config(upstream, cache={"verifier": verifier}, models=[])
        async with run_gateway(
            directory, config, ("classify", "plan", "expert", "judge")
        ) as instance:  # stores nothing
            _print_hit_rates(label, selected, await _send_questions(instance, selected, "b"))
