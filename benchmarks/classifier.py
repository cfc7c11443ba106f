"""Measure how many prompts skip the planner, how many of those reach the correct expert, and the added latency.

Run: python -m benchmarks.classifier DOMAINS.jsonl [--split dev]
Each row of the file has `split`, `label`, `source` and `text`. Prompts go through the whole pipeline, over HTTP, to
scripted models that answer with their own names.
"""

import argparse
import asyncio
import json
import statistics
import sys
import tempfile
from pathlib import Path

from ruamel.yaml import YAML

from moebus.config.template import CATEGORIES, Template
from moebus.telemetry.logging import configure_logs
from tests.support import pipeline_config
from tests.support.running import run_gateway
from tests.support.scripted import MockModelServer

MIN_SKIP_RATE, MIN_ACCURACY = 0.5, 0.9
PLAN = json.dumps({"tasks": [{"id": "a", "category": "general", "task": "Answer."}]})


def load_everyday_prompts(split):
    labelled = YAML(typ="safe").load(Path(__file__).with_name("everyday_prompts.yaml"))
    return [{"label": label, "text": text} for label, texts in labelled.items() for text in texts[split == "test" :: 2]]


async def classify_prompts(upstream, rows, *, cache):
    """Set row["chosen"] to the expert that was called without planning, if any. Return classification times in ms."""
    experts = {name: {"models": [{"model": name, "endpoint": "lab"}]} for name in CATEGORIES}
    template = pipeline_config.build_template(experts=experts, enable_cache=cache)
    config = pipeline_config.build_config(
        upstream, templates={"team": template}, models=[{"model": "other@lab"}], cache={}
    )
    with tempfile.TemporaryDirectory() as directory:
        async with run_gateway(Path(directory), config) as instance:
            if not await instance.edge.services.classifier.wait_until_ready(Template(**template)):
                sys.exit("The embedding model could not be loaded.")
            for row in rows:
                upstream.requests.clear()
                (
                    await instance.http.post("/v1/chat/completions", json=pipeline_config.build_chat_body(row["text"]))
                ).raise_for_status()
                called = [request.model for request in upstream.requests]
                row["chosen"] = None if "planner" in called else next(filter(experts.get, called), None)
            events = await instance.read_events("plan.created")
    # The call is in the classify step if the cache lookup embedded the prompt, and in the plan step otherwise.
    calls = [call for event in events for step in event["trace"] for call in step["calls"]]
    return [call["duration_ms"] for call in calls if call["name"] == "classifier"]


def print_accuracy(name, rows):
    skipped = [row for row in rows if row["chosen"]]
    correct = sum(row["chosen"] == row["label"] for row in skipped)
    rates = len(skipped) / len(rows), correct / max(len(skipped), 1)
    print(f"{name:<26}{len(rows):>8}{len(skipped):>7} {rates[0]:>6.1%}{correct:>7} {rates[1]:>6.1%}")
    return rates


def print_latency(name, durations_ms):
    quantiles = statistics.quantiles(durations_ms, n=20)
    print(f"{name:<30} adds {quantiles[9]:5.1f} ms at the median, {quantiles[18]:5.1f} ms at p95")


async def main(upstream, path, split):
    rows = [row for row in map(json.loads, path.read_text("utf-8-sig").splitlines()) if row["split"] == split]
    chats = load_everyday_prompts(split)
    durations_ms = {
        f"{path.name}, cache off": await classify_prompts(upstream, rows, cache=False),
        "everyday prompts, cache off": await classify_prompts(upstream, chats, cache=False),
        f"{path.name}, cache on": await classify_prompts(upstream, [dict(row) for row in rows[::8]], cache=True),
    }

    print(f"{split:<26}{'prompts':>8}{'skip planner':>14}{'right expert':>14}")
    skipped, correct = print_accuracy(path.name, rows)
    for key in ("label", "source"):
        print()
        for value in sorted({row[key] for row in rows}):
            print_accuracy(f"  {value}", [row for row in rows if row[key] == value])
    print()
    single = [row for row in chats if row["label"] != "several"]
    planned = [not row["chosen"] for row in chats if row["label"] == "several"]
    print_accuracy("everyday prompts", single)
    print(f"Of {len(planned)} prompts with several parts, {sum(planned)} reach the planner")
    print()
    for name, samples in durations_ms.items():
        print_latency(name, samples)
    if skipped < MIN_SKIP_RATE or correct < MIN_ACCURACY:
        sys.exit(f"Short of the goal: {MIN_SKIP_RATE:.0%} skip the planner and {MIN_ACCURACY:.0%} of those are right.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--split", choices=["dev", "test"], default="test")
    configure_logs("error")
    with MockModelServer(lambda request: PLAN if request.model == "planner" else request.model) as server:
        asyncio.run(main(server, **vars(parser.parse_args())))
