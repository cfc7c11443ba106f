"""A pipeline with memory enabled. Mock answers are numbered, to distinguish a new answer from a cached one."""

import itertools
import json
import re
from dataclasses import dataclass, field, replace

from moebus.memory import review
from moebus.memory.cache.verifier import PROBE
from stages.registry import REGISTRY
from tests.support import pipeline_config
from tests.support.running import wait_until

HARBOUR_FACT = "Quillon Harbour is guarded by Marta Voss."
HARBOUR_QUESTION = "Who guards Quillon Harbour?"
PARAPHRASES = [("What is the tallest mountain in Peru?", "Which mountain in Peru is the tallest?")]
_FACT_PATTERN = re.compile(r"([A-Z]\w+(?: [A-Z]\w+)*) (is guarded by|was born in) ([A-Z]\w+(?: [A-Z]\w+)*)\.")
# Short delays, and timeouts that are long enough for a loaded machine.
TUNING = {
    "offset_commit_interval_s": 0.05,
    "learner_idle_s": 0,
    "memory_write_interval_s": 0,
    "learner_start_delay_s": 0,
    "cache_lookup_timeout_s": 30,
}


def respond_as_learner(request):
    triples = _FACT_PATTERN.findall(request.body["messages"][-1]["content"])
    return json.dumps({"facts": [{"subject": s, "relation": r, "object": o, "exclusive": True} for s, r, o in triples]})


def build_reviewer(reply):
    """A verifier model that passes the reviewer's probe, and gives `reply` for every other conversation."""

    def respond(request):
        expected = review.PROBE.get(request.body["messages"][-1]["content"])
        if expected is None:
            return reply(request) if callable(reply) else reply
        first_word = "STANDS" if expected.earlier_answers_valid else "DISPUTED"
        return f"{first_word} {'LASTING' if expected.is_durable else 'OTHER'}"

    return respond


def respond_as_verifier(request):
    if request.body["messages"][0]["content"] == review.PROMPT:
        return build_reviewer("STANDS LASTING")(request)
    pair = tuple(re.findall("<question>\n(.*?)\n</question>", request.text, re.DOTALL))
    return "YES" if pair in PARAPHRASES or (*pair, True) in PROBE else "NO"


def build_script(**replies):
    counter = itertools.count(1)
    defaults = {
        "general": lambda request: f"Answer {next(counter)}.",
        "learner": respond_as_learner,
        "verifier": respond_as_verifier,
    }
    return pipeline_config.build_script(**defaults | {"scorer": "SCORE: 9"} | replies)


def build_settings(cache=None, graph=None, **overrides):
    experts = {"general": {"models": [{"model": "general", "endpoint": "lab"}]}}
    return {
        "models": [
            {"model": "verifier@lab", "tier": "light"},
            {"model": "learner@lab", "tier": "heavy", "tags": ["extraction"]},
            {"model": "scorer@lab", "tier": "reasoning"},
        ],
        "roles": {"verifier": {"tier": "light"}, "judge": {"tier": "reasoning"}},
        "cache": {"semantic": False, "verifier_timeout_s": 30} | (cache or {}),
        "graph": {"timeout_s": 30} | (graph or {}),
        "templates": {
            "both": pipeline_config.build_template(experts=experts, enable_graphrag=True),
            "cache": pipeline_config.build_template(experts=experts),
            "graph": pipeline_config.build_template(experts=experts, enable_graphrag=True, enable_cache=False),
            "sharing": pipeline_config.build_template(experts=experts, enable_graphrag=True, learn_from_answers=True),
            "brief": pipeline_config.build_template(
                experts=experts, enable_graphrag=True, enable_cache=False, graphrag_max_chars=150
            ),
            "neither": pipeline_config.build_template(experts=experts, enable_cache=False),
        },
    } | overrides


@dataclass
class MemoryResponse:
    text: str
    hit: bool
    id: str
    prompt: str  # received by the answering model


@dataclass
class MemoryClient:
    gateway: object
    upstream: object
    headers: dict = field(default_factory=dict)

    def with_headers(self, **headers):
        return replace(self, headers=self.headers | {name.replace("_", "-"): text for name, text in headers.items()})

    def as_user(self, name):
        return self.with_headers(x_openwebui_user_id=name)

    async def with_new_key(self, owner, **limits):
        admin = self.with_headers(x_api_key=self.gateway.edge.authenticator.local_token)
        return self.with_headers(
            x_api_key=(await admin.request_json("POST", "/v1/keys", json={"owner": owner, **limits}))["secret"]
        )

    async def send(self, method, path, **options):
        return await self.gateway.http.request(method, path, headers=self.headers, **options)

    async def request_json(self, method, path, **options):
        response = await self.send(method, path, **options)
        assert response.is_success, response.text
        return response.json()

    async def post(self, path, body):
        """Send `body` to any API path, then wait until the memory stages are idle."""
        start_index = len(self.upstream.requests)
        response = await self.send("POST", path, json=body)
        assert response.is_success, response.text
        prompt = "\n".join(
            request.text for request in self.upstream.requests[start_index:] if request.model == "general"
        )
        request_id = response.headers["x-request-id"]
        if "tools" in body:  # the direct path publishes after its reply
            await wait_until(lambda: self._is_logged(request_id))
        await self.wait_until_idle()
        return MemoryResponse(response.text, response.headers.get("x-moebus-cache") == "hit", request_id, prompt)

    async def send_chat(self, question, model="both", **fields):
        answer = await self.post("/v1/chat/completions", pipeline_config.build_chat_body(question, model) | fields)
        return replace(answer, text=json.loads(answer.text)["choices"][0]["message"]["content"])

    async def ingest_document(self, source, text, **fields):
        await self.request_json("POST", "/v1/memory", json={"source": source, "text": text, **fields})
        await self.wait_until_idle()

    async def search_memory(self, question, **query):
        return await self.request_json("GET", "/v1/memory/search", params={"q": question, **query})

    async def find_passages(self, question):
        return [passage["text"] for passage in (await self.search_memory(question))["passages"]]

    async def delete_memory(self, **query):
        return (await self.request_json("DELETE", "/v1/memory", params=query))["removed"]

    async def send_feedback(self, request_id, rating="bad"):
        return await self.send("POST", "/v1/feedback", json={"request_id": request_id, "rating": rating})

    async def wait_until_idle(self):
        async def has_no_lag():
            groups = {name: REGISTRY.consumer_groups[name] for name in ("curate", "ingest", "learn")}
            return not any(progress.lag for progress in (await self.gateway.edge.log.get_group_lag(groups)).values())

        await wait_until(has_no_lag, 120)
        assert await self.gateway.read_events("dead.letters") == []

    async def _is_logged(self, request_id):
        return any(event["id"] == request_id for event in await self.gateway.read_events("direct.done"))


def build_body(path, question, model, system=None, tools=False, **fields):
    """Build a single-question request body in the dialect of `path`."""
    message, schema = {"role": "user", "content": question}, {"type": "object", "properties": {}}
    if path == "/v1/messages":
        body = {"messages": [message], "max_tokens": 500, "system": system}
        tool = {"name": "read", "input_schema": schema}
    elif path == "/v1/responses":
        body = {"input": [message], "instructions": system}
        tool = {"type": "function", "name": "read", "parameters": schema}
    else:
        body = {"messages": [{"role": "system", "content": system}, message] if system else [message]}
        tool = {"type": "function", "function": {"name": "read", "parameters": schema}}
    body |= {"model": model, "tools": [tool] if tools else None}
    return {name: value for name, value in body.items() if value} | fields


API_PATHS = ("/v1/chat/completions", "/v1/messages", "/v1/responses")
