"""A pool of all vendors on one mock server. Each worker's model is named after its endpoint."""

import json

from tests.support.scripted import MockResponse

WORKERS = ["ollama", "gemini", "nvidia", "groq", "cerebras", "openrouter", "github"]
ROUTERS = ["first@cerebras", "second@groq"]
ADD_TOOL = {
    "name": "add",
    "description": "a+b",
    "input_schema": {"type": "object", "properties": {"a": {"type": "number"}}},
}
CITY_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
SERVER_ERROR = MockResponse(status=500, raw={"error": "down"})
USAGE = {"prompt_tokens": 4, "completion_tokens": 2, "total_tokens": 6}


def build_pool_config(upstream, workers=WORKERS, settings=None, **overrides):
    """`settings` maps endpoint names to overrides. Empty `limits` disables the vendor's free-tier limits."""
    endpoints = {name: upstream.endpoint(name, limits={}) | (settings or {}).get(name, {}) for name in workers}
    models = [{"model": f"{name}@{name}"} for name in workers]
    return {"endpoints": endpoints, "models": models, "templates": {}, "router_timeout_s": 60} | overrides


def generate_words(token_count):
    return "word " * token_count


def parse_events(response):
    assert response.headers["content-type"] == "text/event-stream", response.text
    return [json.loads(line[5:]) for line in response.content.splitlines() if line.startswith(b"data: {")]


def get_attempt_reasons(reply):
    return {attempt["provider"]: attempt["reason"] for attempt in reply["attempted"]}


async def post_json(gateway, path, key=None, **body):
    return await gateway.http.post(path, json=body, headers=key)


async def post_chat(gateway, prompt="Hello", key=None, **fields):
    return await post_json(gateway, "/v1/chat", key, prompt=prompt, **fields)


async def get_json(gateway, path, key=None, **query):
    response = await gateway.http.get(path, params=query, headers=key)
    assert response.status_code == 200, response.text
    return response.json()


class MockEmbeddingServer:
    """Mocks the embedding routes. The first element of each vector is the length of its input."""

    def __init__(self, upstream, size=768):
        self.size = size
        self.requests = []
        self.response_overrides = {}  # keyed by server kind
        upstream.pages |= {
            "/api/embed": lambda request: self._build_response("ollama", request),
            "/v1/embeddings": lambda request: self._build_response("openai", request),
            "/v1/models/gemini-embedding-001:batchEmbedContents": lambda request: self._build_response(
                "gemini", request
            ),
        }

    def _build_response(self, kind, request):
        self.requests.append(request)
        if kind in self.response_overrides:
            return self.response_overrides[kind]
        inputs = request.body.get("input") or [item["content"]["parts"][0]["text"] for item in request.body["requests"]]
        vectors = [[float(len(item))] + [0.0] * (request.body.get("dimensions", self.size) - 1) for item in inputs]
        if kind == "gemini":
            return {"embeddings": [{"values": vector} for vector in vectors]}
        if kind == "ollama":
            return {"embeddings": vectors, "prompt_eval_count": 7}
        data = [{"index": index, "embedding": vector} for index, vector in enumerate(vectors)]
        return {"data": data[::-1], "usage": {"prompt_tokens": 3 * len(vectors)}}


def build_completion_stream():
    choices = [[{"index": 0, "text": text, "finish_reason": None if text else "stop"}] for text in ("One", " two", "")]
    chunks = [*({"choices": item} for item in choices), {"choices": [], "usage": USAGE}]
    return [*(b"data: %b\n\n" % json.dumps(chunk).encode() for chunk in chunks), b"data: [DONE]\n\n"]


def build_completion_response(request):
    choice = {"index": 0, "text": "One two", "finish_reason": "stop", "logprobs": {"tokens": ["One"]}}
    return MockResponse(
        raw=build_completion_stream() if request.body.get("stream") else {"choices": [choice], "usage": USAGE}
    )
