"""A replay's isolation from live state, and the rate limits that it shares with live traffic."""

import re

from edge.cli.commands.replay import replay_requests as replay_command
from tests.memory import support as memory
from tests.replay.support import (
    build_questions,
    count_live_calls,
    invoke_command,
    run_replay,
    send_requests,
    with_config,
)
from tests.replay.traffic import build_single_expert
from tests.support import pipeline_config
from tests.support.pipeline_config import build_chat_body
from tests.support.scripted import MockResponse


async def test_unrecorded_mcp_call_runs_only_with_allow_tool(start_gateway, upstream, mcp_http):
    order_count = 1

    def respond_as_clerk(request):
        results = [message["content"] for message in request.body["messages"] if message["role"] == "tool"]
        return results[-1] if len(results) == order_count else MockResponse(calls=[("shop_order", {"item": "kettle"})])

    async def order_and_get_stock(order_number):
        (response,) = await send_requests(
            gateway, [build_chat_body(f"Order a kettle for room {order_number}.", "shop")]
        )
        return int(re.search(r"(-?\d+) left", response.text)[1]), response.headers["x-request-id"]

    upstream.script = respond_as_clerk
    gateway = await start_gateway(
        templates={"shop": build_single_expert("clerk", tools=["shop_*"])}, mcp_servers={"shop": mcp_http}
    )
    stock, first = await order_and_get_stock(1)
    assert count_live_calls(await run_replay(gateway.options, "--live")) == {"expert:general": 2}

    order_count = 2  # a second identical call, which has no recording
    for flags in ([], ["--allow-tool", "shop_stock"], ["--allow-tool", "shop_order", "--dry-run"]):
        report = await run_replay(gateway.options, "--live", *flags)
        assert report["requests"]["compared"] == 0 and "mcp:shop_order" not in count_live_calls(report)
    result = await invoke_command(replay_command, gateway.options, "--live")
    assert "1 request, for 1 call" in result.output and "add: --allow-tool shop_order" in result.output
    order_count = 1
    assert (await order_and_get_stock(2))[0] == stock - 1

    order_count = 2
    report = await run_replay(gateway.options, "--id", first, "--live", "--allow-tool", "shop_order")
    assert report["examples"][0]["candidate"]["text"] == f"Ordered. {stock - 2} left."


async def test_new_graph_lookup_returns_documents_and_excludes_baseline_answer(start_gateway, upstream):
    upstream.script = memory.build_script(general="Quillon Harbour is guarded by Piet Brand.")
    gateway = await start_gateway(**memory.build_settings())
    client = memory.MemoryClient(gateway, upstream).as_user("ann")
    first = await client.send_chat(memory.HARBOUR_QUESTION, "neither")
    await client.send_chat(memory.HARBOUR_QUESTION, "graph")
    await client.ingest_document("ferries.md", "Quillon Harbour is guarded day and night.")
    assert any("Piet Brand" in text for text in await client.find_passages(memory.HARBOUR_QUESTION))
    upstream.requests.clear()
    await run_replay(gateway.options, "--id", first.id, "--template", "graph")
    (request,) = upstream.requests
    assert "day and night" in request.text and "Piet Brand" not in request.text


async def test_candidate_failure_does_not_open_live_circuit_breaker(gateway, upstream):
    await send_requests(gateway, build_questions(1, "solo"))
    upstream.script = pipeline_config.build_script(general=MockResponse("Down.", status=401))
    assert (await run_replay(gateway.options, "--live"))["requests"]["new_errors"] == 1
    assert await gateway.edge.services.store.get_fields("providers:holds") == {}


async def test_replay_stops_at_its_share_of_rate_limit(start_gateway, upstream):
    settings = {"endpoints": {"lab": upstream.endpoint(limits={"rpd": 10})}, "log_bodies": True}
    gateway = await start_gateway(**settings)
    await send_requests(gateway, build_questions(5, "general@lab"))
    report = await run_replay(gateway.options, "--live", code=4)
    assert "rate limit is exhausted" in report["stopped"]
    assert (len(upstream.requests), report["requests"]["new_errors"]) == (7, 0)
    assert [response.status_code for response in await send_requests(gateway, build_questions(4, "general@lab"))].count(
        200
    ) == 3


async def test_recorded_expert_timeout_is_reproduced(start_gateway, upstream, tuning):
    tuning["expert_time_fraction"] = 0.002
    upstream.script = pipeline_config.build_script(
        science="CONFIDENCE: low\nDust.", slow=MockResponse("Air.", delay=600)
    )
    template = pipeline_config.build_template(planner_prompt="Keep tasks short.")
    template["experts"]["science"]["models"].append({"model": "slow", "endpoint": "lab"})
    gateway = await start_gateway(templates={"team": template})
    await send_requests(gateway, build_questions(1))
    assert "slow" in upstream.models_called
    report = await run_replay(gateway.options, "--offline")
    assert (report["requests"]["compared"], report["examples"]) == (1, [])
    assert report["baseline"] == report["candidate"]


async def test_profile_and_default_template_edits_apply_to_replay(start_gateway, upstream):
    def build_settings(default, **profile):
        profiles = {"polite": {"expert_template_id": "a", "tool_model": "native@lab", **profile}}
        return {
            "templates": {"a": build_single_expert("a"), "b": build_single_expert("b")},
            "default_template": default,
            "profiles": profiles,
        }

    gateway = await start_gateway(**build_settings("a", system_prompt_prefix="Be polite.", reasoning_max_tokens=100))
    await send_requests(gateway, [build_chat_body("Who is there?", "auto"), build_chat_body("Who is that?", "polite")])
    upstream.requests.clear()
    edited = pipeline_config.build_config(upstream, **build_settings("b", system_prompt_prefix="Be blunt."))
    await run_replay(with_config(gateway.options, edited))
    by_model = {request.model: request for request in upstream.requests}
    assert "Who is there?" in by_model["b"].text
    assert (
        "Be blunt." in by_model["a"].text
        and "polite" not in by_model["a"].text
        and "100" not in str(by_model["a"].body)
    )
    upstream.requests.clear()
    await run_replay(
        with_config(gateway.options, pipeline_config.build_config(upstream, **build_settings("a", moe_mode="native")))
    )
    assert upstream.models_called == ["native"]
