"""Traffic of every request type. Mock replies are unique, so only a reused call can reproduce an answer."""

import asyncio
import itertools
import json
import re
from collections import defaultdict

from tests.memory import support as memory
from tests.memory.support import API_PATHS, HARBOUR_FACT, HARBOUR_QUESTION, PARAPHRASES, build_body
from tests.replay.support import count_logged
from tests.support import pipeline_config
from tests.support.pipeline_config import TWO_PART_QUESTION, build_chat_body
from tests.support.running import wait_until
from tests.support.scripted import MockResponse
from tests.support.tool_servers import SHOP_COMMAND

CHAT, JOBS = "/v1/chat/completions", "/v1/jobs"
WEATHER_TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
KANBAN_TOOLS = [{"type": "function", "function": {"name": name}} for name in ("kanban_show", "kanban_complete")]
SEARCH_RESULTS = {
    "results": [{"title": "Harbour news", "url": "https://news.example/harbour", "content": "The ferry is late."}]
}
AGENT_PROMPT = "You are an agent.\nWorking directory: /home/ann/project"
HANG_MARKER = "Never mind"


def build_expert(*models, **settings):
    return {"models": [{"model": model, "endpoint": "lab"} for model in models], "tools": [], **settings}


def build_single_expert(*models, tools=(), **overrides):
    return pipeline_config.build_template(experts={"general": build_expert(*models, tools=list(tools))}, **overrides)


def build_config(upstream, **overrides):
    experts = {name: build_expert(name) for name in ("general", "science", "creative_writing")}
    planned = pipeline_config.build_template(experts=experts, planner_prompt="Keep tasks short.")
    voting_expert = build_expert("voter", "voter", "general", escalate_on="agreement")
    for model, role in zip(voting_expert["models"], ("primary", "primary", "fallback"), strict=True):
        model["role"] = role
    templates = {
        "team": planned,
        "sorted": pipeline_config.build_template(experts=experts),
        "thorough": planned | {"judge_model": "doubter@lab", "max_agentic_rounds": 2},
        "misjudged": planned | {"judge_model": "refuser@lab"},
        "solo": build_single_expert("general"),
        "careful": build_single_expert("unsure", "general"),
        "voting": pipeline_config.build_template(experts={"general": voting_expert}),
        "narrow": pipeline_config.build_template(experts={"general": build_expert("general", context_window=2048)}),
        "sums": build_single_expert("reckoner", tools=["calculate"]),
        "shop": build_single_expert("clerk", tools=["shop_stock", "shop_order"]),
        "broken": build_single_expert("refuser"),
        "flaky": build_single_expert("flaky"),
        "learned": build_single_expert("general", enable_graphrag=True),
    }
    agent = {"tool_model": "general@lab", "agent_cache": True, "agent_graphrag": True, "agent_ingest": True}
    settings = memory.build_settings(cache={"semantic": True}) | {
        "templates": templates,
        "profiles": {"coder": agent, "polite": {"expert_template_id": "solo", "system_prompt_prefix": "Be polite."}},
        "routers": ["router@lab"],
        "search": {"url": upstream.url},
        "mcp_servers": {"shop": {"command": SHOP_COMMAND[0], "args": SHOP_COMMAND[1:]}},
        "log_bodies": True,
    }
    return pipeline_config.build_config(upstream) | settings | overrides


def build_script():
    counter, failed_prompts, memory_script = itertools.count(), set(), memory.build_script()
    call_counters = defaultdict(itertools.count)  # per model, so that a small request count covers every branch

    def respond(request):
        number, model, text = next(counter), request.model, request.text
        tools = [tool["function"]["name"] for tool in request.body.get("tools", [])]
        if model in ("planner", "learner", "verifier", "scorer"):
            return memory_script(request)
        if model == "router":
            return ("TINY", "LARGE", "Who knows?")[next(call_counters[model]) % 3]
        if HANG_MARKER in text:
            return MockResponse("Too late.", delay=600)
        if model == "refuser" or (model == "science" and "with a gap" in text):
            return MockResponse("Not that.", status=400)
        if model == "flaky" and text not in failed_prompts:
            failed_prompts.add(text)
            return MockResponse("This will break off.", disconnect_after=2)
        if model == "unsure":
            return f"CONFIDENCE: {'low' if next(call_counters[model]) % 2 else 'high'}\nPerhaps {number}."
        if model == "voter":
            return f"Reason {number}.\nFINAL ANSWER: {next(call_counters[model]) % 3 // 2}"
        if model == "doubter" and "NEEDS_MORE" in text and next(call_counters[model]) % 2:
            return f"NEEDS_MORE: detail {number}"
        if tools and "in markup" in text:
            return f"<tool_call>{json.dumps({'name': tools[0], 'arguments': {'day': number}})}</tool_call>"
        if tools and "and dawdle" in text and "called no tool" not in text:
            return f"It is day {number}. Let me check the weather."
        if tools and "read" not in tools and request.body["messages"][-1]["role"] != "tool":
            arguments = {"item": "kettle"} if model == "clerk" else {"expression": f"{number} * 7"}
            return MockResponse(calls=[(tools[number % len(tools)], arguments)])
        return MockResponse(
            f"Reply {number} of {model}. " + "It goes on for a sentence or two more. " * 8, usage=(400, 90)
        )

    return respond


def build_conversation(number):
    turns = [("user", f"I am at gate {number}."), ("assistant", "Noted."), ("user", "Where am I?")]
    return {"model": "polite", "messages": [{"role": role, "content": text} for role, text in turns]}


def build_kanban_body(number):
    show_call = {"id": "c1", "type": "function", "function": {"name": "kanban_show", "arguments": "{}"}}
    body = build_chat_body(f"work kanban task t{number}", tools=KANBAN_TOOLS)
    body["messages"].append({"role": "assistant", "tool_calls": [show_call]})
    body["messages"].append({"role": "tool", "tool_call_id": "c1", "content": f"Write poem {number}."})
    return body


def build_dialect_request(number, *arguments, **fields):
    path = API_PATHS[number % len(API_PATHS)]
    return path, build_body(path, *arguments, **fields)


# Each builder maps a per-type sequence number to a request's (path, body).
REQUEST_BUILDERS = [
    lambda n: (CHAT, build_chat_body(f"{TWO_PART_QUESTION} Number {n}.")),
    lambda n: build_dialect_request(n, f"{TWO_PART_QUESTION} Stream {n}.", "team", stream=True),
    lambda n: (CHAT, build_chat_body(f"{TWO_PART_QUESTION} Number {n}, with a gap.")),
    lambda n: (CHAT, build_chat_body(f"{TWO_PART_QUESTION} Number {n}.", "thorough", stream=n % 2 == 0)),
    lambda n: (JOBS if n % 2 else CHAT, build_chat_body(f"{TWO_PART_QUESTION} Number {n}.", "misjudged")),
    lambda n: (CHAT, build_chat_body(f"Why does isotope {n} of uranium decay?", "sorted")),
    lambda n: (CHAT, build_chat_body(f"Who lives at number {n}?", "careful", stream=n % 3 == 0)),
    lambda n: (CHAT, build_chat_body(f"Is {n} a lucky number?", "voting")),
    lambda n: (CHAT, build_chat_body(PARAPHRASES[0][n % 2], "solo")),
    lambda n: (CHAT, build_chat_body(f"Sum up report {n}. " + "The tide came in and went out again. " * 250, "narrow")),
    lambda n: (CHAT, build_chat_body(f"Calculate {n} * 7 exactly.", "sums")),
    lambda n: (CHAT, build_chat_body(f"Get a kettle for room {n}.", "shop")),
    lambda n: (CHAT, build_chat_body(f"What is the latest news today on ferry {n}, and why is it late?", "solo")),
    lambda n: (CHAT, build_chat_body(f"{HARBOUR_QUESTION[:-1]} on day {n}?", "learned", max_tokens=200, temperature=1)),
    lambda n: (CHAT, build_chat_body(f"Refuse {n}", "broken" if n % 2 else "refuser@lab")),
    lambda n: (CHAT, build_conversation(n)),
    lambda n: build_dialect_request(n, f"Say {n}", "general@lab", stream=n % 2 == 0, temperature=1),
    lambda n: (
        CHAT,
        build_chat_body(f"Is it raining in town {n}?", "general@lab" if n % 2 else "team", tools=[WEATHER_TOOL]),
    ),
    lambda n: (
        CHAT,
        build_chat_body(f"Check town {n} in markup.", "general@lab", tools=[WEATHER_TOOL], stream=n % 2 == 0),
    ),
    lambda n: (
        CHAT,
        build_chat_body(f"Check town {n} and dawdle.", "general@lab", tools=[WEATHER_TOOL], stream=n % 2 == 0),
    ),
    lambda n: build_dialect_request(
        n, HARBOUR_QUESTION if n % 2 else f"What does module {n} do?", "coder", AGENT_PROMPT, tools=True
    ),
    lambda n: (CHAT, build_kanban_body(n)),
    lambda n: ("/v1/chat", {"prompt": f"Say {n}", "auto_route": "decision"}),
    lambda n: (
        JOBS,
        build_chat_body(f"Name town {n}.", ("solo", "general@lab", "flaky")[n % 3], stream=False, expected="Reply"),
    ),
    lambda n: (JOBS, build_chat_body(f"{TWO_PART_QUESTION} Job {n}.", expected="Blue")),
]


async def send_traffic(client, count, cancel_count=0):
    """Send `count` requests and `cancel_count` cancelled jobs, then wait until all are in the log."""
    gateway, semaphore = client.gateway, asyncio.Semaphore(8)
    initial_count, requests = (
        await count_logged(gateway),
        [REQUEST_BUILDERS[n % len(REQUEST_BUILDERS)](n // len(REQUEST_BUILDERS)) for n in range(count)],
    )
    await gateway.edge.services.classifier.wait_until_ready(gateway.edge.services.templates.get("sorted"))
    await client.ingest_document("harbour.md", HARBOUR_FACT)

    async def post_body(path, body):
        async with semaphore:
            response = await client.send("POST", path, json=body)
        assert response.is_success or re.search("refuser|broken", body["model"]), response.text

    async def is_fully_logged():
        return await count_logged(gateway) == initial_count + count + cancel_count

    warmup_count = 2 * len(REQUEST_BUILDERS)  # these populate the cache for the remaining requests
    await asyncio.gather(*itertools.starmap(post_body, requests[:warmup_count]))
    await client.wait_until_idle()
    await asyncio.gather(*itertools.starmap(post_body, requests[warmup_count:]))
    for number in range(cancel_count):
        job = await client.request_json("POST", JOBS, json=build_chat_body(f"{HANG_MARKER} {number}.", "solo"))
        await client.request_json("DELETE", f"{JOBS}/{job['id']}")
    await wait_until(is_fully_logged, 120)
