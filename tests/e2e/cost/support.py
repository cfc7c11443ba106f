"""A mock upstream that computes its own bill, and readers for each cost that moebus reports."""

import csv
import io
import itertools
import json
from collections import Counter
from dataclasses import dataclass, replace

import pytest
from prometheus_client import REGISTRY

from tests.memory import support as memory
from tests.support import pipeline_config
from tests.support.running import wait_until
from tests.support.scripted import MockResponse

# USD per million input tokens. Output costs three times as much. `unpriced` has no price.
PRICES = {
    "planner@lab": 2,
    "science@lab": 3,
    "creative_writing@lab": 5,
    "general@lab": 7,
    "judge@lab": 11,
    "learner@lab": 130,
    "verifier@lab": 17,
    "scorer@lab": 19,
    "router@lab": 23,
    "endings@lab": 29,
    "repairable@lab": 31,
    "down@lab": 37,
    "malformed@other": 41,
    "embedder@other": 43,
}
ENDPOINTS = {name.split("@")[0]: name.split("@")[1] for name in PRICES} | {"unpriced": "other"}
JSON_FORMAT = {"type": "json_object"}
TOOLS = [{"type": "function", "function": {"name": "read_file", "parameters": {"type": "object"}}}]


@dataclass
class BillItem:
    model: str
    endpoint: str
    tokens: int
    usd: float
    prompt: str


class Bill:
    """Gives each reply a distinct usage, so that an omitted call and a duplicated one cannot cancel out."""

    def __init__(self, upstream, **replies):
        self.items = []
        self._sequence = itertools.count(1)
        defaults = {
            "router": "TINY",
            "endings": json.dumps({"premature": False, "reasoning": "It is a result."}),
            "repairable": lambda request: '{"ok": true}' if "corrected JSON" in request.text else "No JSON here.",
            "malformed": "Never JSON.",
            "down": MockResponse("Internal error.", status=500),
        }
        self._script = memory.build_script(**defaults | replies)
        upstream.script = self._serve_chat
        upstream.pages["/v1/embeddings"] = self._serve_embeddings
        upstream.pages["/v1/completions"] = self._serve_completion

    def _add_item(self, request, has_output=True):
        number, endpoint = next(self._sequence), ENDPOINTS[request.model]
        input_tokens, output_tokens = 100 + number * number, (20 + number) * has_output
        usd = PRICES.get(f"{request.model}@{endpoint}", 0) * (input_tokens + 3 * output_tokens) / 1e6
        self.items.append(BillItem(request.model, endpoint, input_tokens + output_tokens, usd, request.text))
        return input_tokens, output_tokens

    def _serve_chat(self, request):
        response = self._script(request)
        response = response if isinstance(response, MockResponse) else MockResponse(response)
        return replace(response, usage=self._add_item(request)) if response.status == 200 else response

    def _serve_embeddings(self, request):
        data = [{"index": index, "embedding": [0.6, 0.8]} for index in range(len(request.body["input"]))]
        return {"data": data, "usage": {"prompt_tokens": self._add_item(request, has_output=False)[0]}}

    def _serve_completion(self, request):
        usage = dict(zip(("prompt_tokens", "completion_tokens"), self._add_item(request), strict=True))
        return {"choices": [{"index": 0, "text": "pass", "finish_reason": "stop"}], "usage": usage}

    def count_calls(self, model):
        return sum(item.model == model for item in self.items)


def sum_items(items):
    """(tokens, USD), for comparison with reported values."""
    return sum(item.tokens for item in items), pytest.approx(sum(item.usd for item in items))


def build_settings(upstream, **changes):
    roles = {"verifier@lab": {"tier": "light"}, "learner@lab": {"tags": ["extraction"]}}
    prices = {name: {"model": name, "price": {"input": usd, "output": 3 * usd}} for name, usd in PRICES.items()}
    embedder, router = prices.pop("embedder@other"), prices["router@lab"]
    settings = memory.build_settings(
        endpoints={"lab": upstream.endpoint(), "other": upstream.endpoint()},
        models=[spec | {"tier": "heavy"} | roles.get(name, {}) for name, spec in prices.items()],
        embedders=[embedder],
        routers=[router["model"]],
        aliases={"outage": ["down@lab", "general@lab"], "format": ["malformed@other", "repairable@lab"]},
    )
    settings["templates"]["team"] = pipeline_config.build_template(
        planner_prompt="Keep tasks short.", enable_graphrag=True
    )
    return settings | changes


def read_metrics():
    """Process-wide counters, by (unit, endpoint)."""
    units = {"moebus_tokens_total": "tokens", "moebus_cost_usd_total": "usd"}
    values = Counter()
    for sample in (sample for family in REGISTRY.collect() for sample in family.samples if sample.name in units):
        values[units[sample.name], sample.labels["endpoint"]] += sample.value
    return values


async def fetch_indexed(client, path, **query):
    async def fetch_if_complete():
        body = await client.request_json("GET", path, params=query)
        return body["complete"] and body

    return await wait_until(fetch_if_complete)


async def wait_for_overview(client, bill, request_count):
    """Wait until the index has every request and at least the billed tokens."""

    async def fetch_if_complete():
        overview = await fetch_indexed(client, "/v1/overview")
        total = overview["total"]
        return total["requests"] == request_count and total["tokens"] >= sum_items(bill.items)[0] and overview

    return await wait_until(fetch_if_complete, 20)


async def fetch_csv_rows(client):
    text = (await client.send("GET", "/v1/requests.csv")).text
    return list(csv.DictReader(io.StringIO(text.removeprefix("\ufeff"))))


def sum_summaries(rows):
    tokens = sum(int(row["input_tokens"]) + int(row["output_tokens"]) for row in rows)
    return tokens, sum(float(row["known_cost"]) for row in rows)
