import json
from dataclasses import dataclass

from tests.support import pipeline_config
from tests.support.pipeline_config import build_expert
from tests.support.running import RunningGateway, wait_until
from tests.support.scripted import MockModelServer, MockResponse

IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,cGljdHVyZQ=="}}


def build_solo_template(*models, template=None, **settings):
    return pipeline_config.build_template(
        experts={"general": build_expert(*models or ["general"], **settings)}, **template or {}
    )


def build_planned_template(**overrides):
    return pipeline_config.build_template(planner_prompt="Keep tasks short.") | overrides


def build_plan(*tasks, **fields):
    """Each task is a tuple: (id, category, text, *dependency_ids)."""
    items = [
        {"id": id, "category": category, "task": text, "depends_on": dependencies}
        for id, category, text, *dependencies in tasks
    ]
    return json.dumps({"tasks": items, **fields})


def stream_by_char(text, **fields):
    return MockResponse(text, split=list, **fields)


def build_message(role, content):
    return {"role": role, "content": content}


def get_tool_names(request):
    return [tool["function"]["name"] for tool in request.body.get("tools", [])]


@dataclass
class PipelineResponse:
    text: str
    raw_body: str  # the complete response body
    finish: str | None
    error: dict | None
    final_event: dict  # the request's judge.done event

    def get_decisions(self, kind):
        return [d for step in self.final_event["trace"] if (d := step["decision"]) and d["type"] == kind]

    @property
    def plan(self):
        return self.get_decisions("plan")[0]

    @property
    def result(self):
        return self.get_decisions("results")[0]["results"][0]


@dataclass
class PipelineHarness:
    gateway: RunningGateway
    upstream: MockModelServer

    @property
    def models_called(self):
        return self.upstream.models_called

    def get_last_request(self, model):
        """The model's last request."""
        return next(request for request in reversed(self.upstream.requests) if request.model == model)

    async def send_chat(self, question="Why?", *, headers=None, **fields):
        """`question` is a string or a list of messages."""
        self.upstream.requests.clear()
        messages = question if isinstance(question, list) else [build_message("user", question)]
        body = {"model": "team", "messages": messages, **fields}
        response = await self.gateway.http.post("/v1/chat/completions", json=body, headers=headers)
        lines = [line[6:] for line in response.text.split("\n") if line.startswith("data: {")]
        documents = [json.loads(line) for line in lines or [response.text]]
        choices = [choice for document in documents for choice in document.get("choices", [])]
        text = "".join((choice.get("delta") or choice.get("message") or {}).get("content") or "" for choice in choices)

        async def find_final_event():
            events = await self.gateway.read_events("judge.done")
            return next((event for event in events if event["id"] == response.headers["x-request-id"]), None)

        finish = choices[-1]["finish_reason"] if choices else None
        return PipelineResponse(
            text, response.text, finish, documents[-1].get("error"), await wait_until(find_final_event)
        )
