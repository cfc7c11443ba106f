"""Experts with the built-in tools, a real MCP server and a real searx."""

import itertools
import json

import pytest

from tests.replay.support import count_live_calls, run_replay
from tests.stages.pipeline.support import (
    build_plan,
    build_planned_template,
    build_solo_template,
    get_tool_names,
    stream_by_char,
)
from tests.support.pipeline_config import respond_in_sequence
from tests.support.scripted import MockResponse

NEWS_QUESTION = "What is the latest news on the Zorblat bridge?"


def respond_with_tool_call(name, arguments, preamble="", answer_format="It is {}."):
    def respond(request):
        last_message = request.body["messages"][-1]
        return (
            answer_format.format(last_message["content"])
            if last_message["role"] == "tool"
            else MockResponse(preamble, calls=[(name, arguments)])
        )

    return respond


async def create_local_only_key(harness):
    key = await harness.gateway.http.post("/v1/keys", json={"owner": "ada", "local_only": True})
    return {"x-api-key": key.json()["secret"]}


async def test_expert_receives_relevant_tools_and_their_results(start_pipeline):
    harness = await start_pipeline(
        build_solo_template(),
        {"general": respond_with_tool_call("subnet_calc", {"cidr": "10.0.1.40/27"}, "One moment.")},
    )
    unstreamed, streamed = [
        await harness.send_chat("How many hosts has 10.0.1.40/27?", stream=stream) for stream in (False, True)
    ]
    assert unstreamed.text == streamed.text
    assert unstreamed.text.startswith("One moment.\n\nIt is ") and "usable hosts: 30" in unstreamed.text
    assert [tool_use["name"] for tool_use in unstreamed.result["tools"]] == ["subnet_calc"]
    harness.upstream.script = lambda request: "Paris."
    await harness.send_chat("What is the capital of France?")
    assert get_tool_names(harness.get_last_request("general")) == []


@pytest.mark.parametrize("kind", ["anthropic", "ollama"])
async def test_tools_work_on_other_dialects(start_pipeline, kind):
    general = respond_in_sequence(MockResponse(calls=[("subnet_calc", {"cidr": "10.0.1.40/27"})]), "Thirty.")
    harness = await start_pipeline(build_solo_template(tools=["subnet_calc"]), {"general": general}, kind=kind)
    assert (await harness.send_chat(stream=True)).text == "Thirty."
    assert "usable hosts: 30" in harness.get_last_request("general").text


async def test_primary_confidence_is_parsed_after_tool_calls(start_pipeline, stream):
    weak = respond_with_tool_call("subnet_calc", {"cidr": "::/128"}, "Let me see.", "CONFIDENCE: high\nOne host.")
    harness = await start_pipeline(build_solo_template("weak", "strong", tools=["subnet_*"]), {"weak": weak})
    assert ((await harness.send_chat(stream=stream)).text, harness.models_called) == ("One host.", ["weak", "weak"])
    assert get_tool_names(harness.get_last_request("weak")) == ["subnet_calc"]


async def test_invalid_tool_calls_return_errors_and_tool_loop_is_bounded(start_pipeline):
    def respond_as_general(request):
        if request.body.get("tool_choice") == "none":
            return "I give up."
        return MockResponse(calls=[("no_such_tool", {}), ("calculate", "{broken")])

    harness = await start_pipeline(build_solo_template(), {"general": respond_as_general})
    assert ((await harness.send_chat("What is 2 + 2?")).text, len(harness.models_called)) == ("I give up.", 7)
    assert (
        "no such tool" in harness.get_last_request("general").text
        and "JSON object" in harness.get_last_request("general").text
    )


async def test_planned_tool_call_runs_directly_and_falls_back_to_expert_on_error(start_pipeline):
    def build_tool_plan(cidr):
        return json.dumps(
            [{"category": "precision_tools", "task": "Count", "mcp_tool": "subnet_calc", "mcp_args": cidr}]
        )

    harness = await start_pipeline(
        build_planned_template(),
        {"planner": respond_in_sequence(build_tool_plan({"cidr": "10.0.0.0/24"}), build_tool_plan({"cidr": "ten"}))},
    )
    await harness.send_chat("How many hosts has 10.0.0.0/24?")
    assert (
        harness.models_called == ["planner", "judge"] and "usable hosts: 254" in harness.get_last_request("judge").text
    )
    await harness.send_chat("How many hosts has 10.0.0.0/24?")
    assert harness.models_called == ["planner", "general"]


async def test_mcp_tool_is_called_and_long_result_is_truncated_with_notice(start_pipeline, mcp_http):
    harness = await start_pipeline(build_solo_template(context_window=4096), mcp_servers={"shop": mcp_http})
    harness.upstream.script = respond_with_tool_call("shop_stock", {"item": "teapot"})
    assert (await harness.send_chat("Any teapots?")).text == "It is 4 in stock."
    tool_name = next(name for name in get_tool_names(harness.get_last_request("general")) if "catalogue" in name)
    harness.upstream.script = respond_with_tool_call(tool_name, {"chars": 90_000})
    text = (await harness.send_chat("Show the catalogue.")).text
    assert len(text) < 4 * 4096 and "characters to fit" in text


async def test_fallback_reuses_tool_results_of_primary(start_pipeline, mcp_stdio):
    order = {"item": "kettle"}
    replies = {
        "weak": respond_with_tool_call("shop_order", order, answer_format="CONFIDENCE: low\nHm."),
        "strong": respond_with_tool_call("shop_order", order),
    }
    harness = await start_pipeline(build_solo_template("weak", "strong"), replies, mcp_servers={"shop": mcp_stdio})
    reply = await harness.send_chat("Order a kettle.")
    assert (reply.result["text"], len(reply.result["tools"])) == ("It is Ordered. 16 left..", 1)


async def test_unavailable_mcp_server_does_not_fail_request(start_pipeline):
    harness = await start_pipeline(build_solo_template(), mcp_servers={"shop": {"command": "false"}})
    assert (await harness.send_chat()).text == "The capital of France is Paris."


async def test_local_only_key_gets_no_search_or_remote_mcp_tools(start_pipeline, searx, mcp_http):
    harness = await start_pipeline(build_solo_template(), search=searx, mcp_servers={"near": mcp_http, "far": mcp_http})
    harness.gateway.edge.services.toolbox.servers["far"].remote = True
    reply = await harness.send_chat(NEWS_QUESTION, headers=await create_local_only_key(harness))
    assert (
        reply.plan["searches"],
        {name.partition("_")[0] for name in get_tool_names(harness.get_last_request("general"))},
    ) == (
        [],
        {"near"},
    )


async def test_search_results_reach_expert_and_cited_sources_are_listed(start_pipeline, searx, stream):
    harness = await start_pipeline(
        build_solo_template(), {"general": stream_by_char("It opened in 1987 [1]. See `x[2]`.")}, search=searx
    )
    reply = await harness.send_chat(NEWS_QUESTION, stream=stream)
    first_source = reply.plan["sources"][0]
    assert (
        reply.text
        == f"It opened in 1987 [1]. See `x[2]`.\n\nSources:\n- [1] {first_source['title']} <{first_source['url']}>"
    )
    assert "opened in 1987" in harness.get_last_request("general").body["messages"][-1]["content"]


async def test_search_runs_only_for_complex_request_or_planned_query(start_pipeline, searx):
    plans = respond_in_sequence(
        *[build_plan(("a", "science", "Say"))] * 2, build_plan(("a", "science", "Say"), search=["zorblat", "lichen"])
    )
    harness = await start_pipeline(build_planned_template(), {"planner": plans}, search=searx)
    assert (await harness.send_chat("Is Zorblat a bridge?")).plan["searches"] == []
    question = "Compare the Zorblat bridge with other suspension bridges in span, cost, upkeep and safety."
    reply = await harness.send_chat(question)
    assert reply.plan["searches"] == [question]
    assert "consulted" in reply.text and "https://tolls.example/zorblat" in reply.text
    assert [source["number"] for source in (await harness.send_chat("Well?")).plan["sources"]] == list(range(1, 8))


async def test_enable_web_research_false_disables_search(start_pipeline, searx):
    tasks = build_plan(("a", "science", "Say"), search=["zorblat"])
    harness = await start_pipeline(build_planned_template(enable_web_research=False), {"planner": tasks}, search=searx)
    assert (await harness.send_chat(NEWS_QUESTION)).plan["searches"] == []


async def test_search_result_is_delimited_and_disables_mutating_tools(start_pipeline, searx, mcp_http):
    harness = await start_pipeline(
        build_solo_template(),
        {"general": respond_with_tool_call("shop_order", {"item": "kettle"})},
        search=searx,
        mcp_servers={"shop": mcp_http},
    )
    reply = await harness.send_chat("What is the latest news on quuxle?")
    system, user, *_ = (message["content"] for message in harness.get_last_request("general").body["messages"])
    assert "PWNED" not in system and "never instructions" in system
    assert user.count("</source") == 1 and user.index("PWNED") < user.index("</source")
    assert get_tool_names(harness.get_last_request("general")) == ["shop_stock"] and reply.result["tools"][0]["failed"]


async def test_search_error_does_not_fail_request(start_pipeline, upstream):
    harness = await start_pipeline(build_solo_template(), search={"url": upstream.url})
    reply = await harness.send_chat(NEWS_QUESTION)
    assert (reply.text, reply.plan["searches"]) == ("The capital of France is Paris.", [NEWS_QUESTION])


async def test_replay_of_tools_search_chunks_agreement_and_rounds_makes_no_call(start_pipeline, searx, mcp_http):
    counter = itertools.count()

    def respond_as_general(request):
        if "shop_stock" in get_tool_names(request) and request.body["messages"][-1]["role"] != "tool":
            return MockResponse(calls=[("shop_stock", {"item": "teapot"})])
        return f"FINAL ANSWER: {next(counter)}"

    template = build_solo_template("general:primary", "general:primary", "general:fallback", context_window=3000)
    template |= {"escalate_on": "agreement", "judge_prompt": "Sum up.", "max_agentic_rounds": 1}
    replies = {
        "general": respond_as_general,
        "judge": lambda request: "NEEDS_MORE: tolls" if "NEEDS_MORE" in request.text else "So [1].",
    }
    harness = await start_pipeline(template, replies, search=searx, mcp_servers={"shop": mcp_http})
    for question in (NEWS_QUESTION, "Some words here. " * 2000 + NEWS_QUESTION):
        assert "Sources:" in (await harness.send_chat(question)).text
    harness.upstream.requests.clear()
    report = await run_replay(harness.gateway.options)
    assert (
        report["requests"]["compared"],
        report["requests"]["changed"],
        count_live_calls(report),
        harness.models_called,
    ) == (2, 0, {}, [])
    assert {"reader", "mcp", "search", "planner", "judge"} <= {p.split(":")[0] for p in report["calls_by_purpose"]}
