"""A replay repeats only the calls that an override affects, and reports the differences."""

import asyncio
import json
import threading
from collections import Counter

import pytest

from edge.cli.commands.replay import replay_requests as replay_command
from moebus.core.errors import SetupError
from tests.replay.support import (
    build_questions,
    count_live_calls,
    invoke_command,
    run_replay,
    send_requests,
    with_config,
    write_json,
)
from tests.support import pipeline_config
from tests.support.pipeline_config import REPLIES, build_chat_body
from tests.support.running import wait_until
from tests.support.scripted import MockResponse

TEMPLATE = pipeline_config.build_template(planner_prompt="Keep tasks short.")
PRICED_MODELS = [
    {"model": f"{name}@lab", "price": {"input": 1000, "output": 2000}}
    for name in ("general", *REPLIES.keys() - {"general"})
]
CALL_COST = 0.02  # USD for the mock server's 10 input and 5 output tokens


@pytest.fixture
async def logged_gateway(start_gateway, upstream):
    """Six requests that each called the planner, two experts and the judge."""
    gateway = await start_gateway(models=PRICED_MODELS, log_bodies=True)
    await send_requests(gateway, build_questions(6))
    upstream.requests.clear()
    return gateway


@pytest.fixture
def terse_template(tmp_path):
    return write_json(tmp_path / "terse.json", TEMPLATE | {"judge_prompt": "Be terse."})


def with_science_model(name):
    return TEMPLATE | {"experts": TEMPLATE["experts"] | {"science": {"models": [{"model": name, "endpoint": "lab"}]}}}


@pytest.mark.parametrize("stage", ["classify", "judge"])
async def test_a_new_judge_prompt_calls_only_the_judge(logged_gateway, upstream, terse_template, stage):
    await send_requests(logged_gateway, [build_chat_body("What is the capital of France?", "solo")])
    upstream.requests.clear()
    upstream.script = pipeline_config.build_script(judge="Blue.")
    report = await run_replay(
        logged_gateway.options, "--only-template", "team", "--template", terse_template, "--from-stage", stage
    )
    assert upstream.models_called == ["judge"] * 6
    assert all("Be terse." in request.text and REPLIES["science"] in request.text for request in upstream.requests)
    assert (report["requests"]["changed"], report["spent"]) == (6, pytest.approx(6 * CALL_COST))
    assert report["candidate"]["cost"] == pytest.approx(report["baseline"]["cost"]) == 24 * CALL_COST
    assert report["examples"][0]["candidate"]["text"] == "Blue."


@pytest.mark.parametrize("stage", ["classify", "judge"])
async def test_added_judge_prompt_calls_only_judge_for_single_expert(start_gateway, upstream, tmp_path, stage):
    gateway = await start_gateway()
    await send_requests(gateway, [build_chat_body("What is the capital of France?", "solo", max_tokens=50)])
    judged = pipeline_config.build_config(upstream)["templates"]["solo"] | {"judge_prompt": "Be terse."}
    await run_replay(gateway.options, "--template", write_json(tmp_path / "judged.json", judged), "--from-stage", stage)
    assert upstream.models_called == ["general", "judge"]


async def test_new_expert_model_reruns_judge_only_for_changed_results(logged_gateway, upstream):
    upstream.script = pipeline_config.build_script(
        physics=lambda request: "Rayleigh." if "Number 0" in request.text else REPLIES["science"]
    )
    config = pipeline_config.build_config(
        upstream, models=PRICED_MODELS, templates={"team": with_science_model("physics")}
    )
    report = await run_replay(with_config(logged_gateway.options, config))
    assert Counter(upstream.models_called) == {"physics": 6, "judge": 1}
    assert count_live_calls(report) == {"expert:science": 6, "judge": 1}
    assert (report["requests"]["changed"], report["requests"]["rerouted"]) == (0, 6)
    assert report["routes"] == [
        {"dropped": "expert:science (science@lab)", "added": "expert:science (physics@lab)", "count": 6}
    ]
    runs = {(row["name"], row["clock"]): row["count"] for row in report["latency"] if row["clock"] != "recorded"}
    assert runs == {
        ("expert", "mixed"): 6,
        ("expert/expert:science", "live"): 6,
        ("judge", "live"): 1,
        ("judge/judge", "live"): 1,
    }
    assert count_live_calls(await run_replay(with_config(logged_gateway.options, config), "--as-recorded")) == {}


async def test_a_task_that_depends_on_a_changed_expert_runs_again(start_gateway, upstream, tmp_path):
    first, second = pipeline_config.TWO_TASKS["tasks"]
    tasks = [first, second | {"depends_on": ["a"]}, {"id": "c", "category": "general", "task": "Name the planet"}]
    upstream.script = pipeline_config.build_script(planner=json.dumps({"tasks": tasks}), physics="Rayleigh.")
    gateway = await start_gateway()
    await send_requests(gateway, build_questions(1))
    upstream.requests.clear()
    await run_replay(gateway.options, "--template", write_json(tmp_path / "new.json", with_science_model("physics")))
    assert upstream.models_called == ["physics", "creative_writing", "judge"]


async def test_stage_only_compares_stage_decision(logged_gateway, upstream, tmp_path):
    upstream.script = pipeline_config.build_script(
        planner=json.dumps({"tasks": [{"category": "general", "task": "All of it"}]})
    )
    template = write_json(tmp_path / "new.json", TEMPLATE | {"planner_prompt": "Use one task."})
    report = await run_replay(logged_gateway.options, "--template", template, "--from-stage", "plan", "--stage-only")
    assert upstream.models_called == ["planner"] * 6
    assert (report["requests"]["changed"], report["baseline"]["calls"], report["candidate"]["calls"]) == (6, 6, 6)
    assert "Write a poem" in report["examples"][0]["baseline"]["text"]


async def test_live_makes_every_model_call_and_offline_none(logged_gateway, upstream, terse_template):
    report = await run_replay(logged_gateway.options, "--offline", "--template", terse_template)
    assert (upstream.requests, report["calls"]["missed"], report["requests"]["compared"]) == ([], 6, 0)
    report = await run_replay(logged_gateway.options, "--live")
    assert len(upstream.requests) == report["calls"]["live"] == 24


async def test_dry_run_estimates_calls_without_making_them(logged_gateway, upstream, tmp_path):
    template = write_json(tmp_path / "new.json", with_science_model("general"))
    report = await run_replay(logged_gateway.options, "--dry-run", "--template", template)
    assert upstream.requests == []
    estimated = {purpose: calls["estimated"] for purpose, calls in report["calls_by_purpose"].items()}
    assert +Counter(estimated) == {"expert:science": 6, "judge": 6}
    assert report["spent"] > 12 * CALL_COST / 2


async def test_max_cost_stops_replay_and_rerun_resumes(logged_gateway, upstream, terse_template):
    # Each call reserves about $10 and costs $9.
    upstream.script = pipeline_config.build_script(judge=MockResponse("Blue.", usage=(1000, 4000)))
    stopped = await run_replay(logged_gateway.options, "--template", terse_template, "--max-cost", 25, code=4)
    assert (len(upstream.requests), stopped["spent"], stopped["verdict"]) == (2, 18, "stopped")
    report = await run_replay(logged_gateway.options, "--template", terse_template, "--max-cost", 100)
    assert (len(upstream.requests), report["spent"], report["requests"]["changed"]) == (6, 54, 6)
    assert (report["calls"]["resumed"], report["calls"]["live"]) == (2, 4)
    assert count_live_calls(await run_replay(logged_gateway.options, "--template", terse_template)) == {"judge": 6}


async def test_an_interrupted_run_repeats_only_the_call_in_flight(logged_gateway, upstream, terse_template):
    release = threading.Event()
    upstream.script = lambda request: MockResponse(
        "Blue.", release_event=release if len(upstream.requests) == 4 else None
    )
    replay_task = asyncio.create_task(
        run_replay(logged_gateway.options, "--template", terse_template, "--concurrency", 1)
    )
    await wait_until(lambda: len(upstream.requests) == 4)
    with pytest.raises(SetupError, match="running in another process"):
        await run_replay(logged_gateway.options, "--template", terse_template)
    replay_task.cancel()
    await asyncio.wait([replay_task])
    report = await run_replay(logged_gateway.options, "--template", terse_template)
    assert (len(upstream.requests), report["requests"]["compared"], report["calls"]["resumed"]) == (7, 6, 3)


async def test_max_cost_rejects_model_with_unknown_price(logged_gateway, upstream, tmp_path):
    config = pipeline_config.build_config(upstream, templates={"team": with_science_model("unheard-of")})
    config["endpoints"]["lab"]["local"] = False
    report = await run_replay(with_config(logged_gateway.options, config), "--max-cost", 5, code=4)
    assert "price of unheard-of@lab is unknown" in report["stopped"]
    assert upstream.requests == []


async def test_tool_models_are_compared_by_their_calls(start_gateway, upstream):
    def build_responder(second_city):
        return lambda request: MockResponse(
            calls=[("weather", {"city": second_city if "Number 1" in request.text else "Oslo"})]
        )

    upstream.script = pipeline_config.build_script(general=build_responder("Rome"), other=build_responder("Bern"))
    gateway = await start_gateway(log_bodies=True)
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
    await send_requests(gateway, build_questions(3, "general@lab", tools=tools))
    report = await run_replay(gateway.options, "--model", "other@lab")
    assert upstream.models_called[3:] == ["other"] * 3
    assert report["requests"]["changed"] == 1
    assert report["examples"][0]["candidate"]["text"] == 'weather({"city":"Bern"})'


async def test_judge_compares_both_orders_and_position_bias_is_a_tie(logged_gateway, upstream, terse_template):
    def respond_as_referee(request):
        if "Number 0" in request.text:
            return "Hard to say."
        if "Number 1" in request.text or "Number 2" in request.text:
            return "FIRST"
        return "The shorter one.\n**FIRST**" if "<first>\nBlue." in request.text else "SECOND"

    upstream.script = pipeline_config.build_script(judge="Blue.", referee=respond_as_referee)
    models = [*PRICED_MODELS, {"model": "referee@lab", "tier": "reasoning"}]
    options = with_config(logged_gateway.options, pipeline_config.build_config(upstream, models=models))
    report = await run_replay(options, "--template", terse_template, "--judge")
    rate = report["judged"].pop("win_rate")
    assert report["judged"] == {"count": 5, "wins": 3, "ties": 2, "losses": 0, "failed": 1}
    assert rate["low"] < 0.5 < rate["value"] == 0.8 < rate["high"]
    assert (count_live_calls(report)["compare"], report["candidate"]["calls"]) == (12, 24)


async def test_thresholds_set_exit_code_and_fail_on_unmeasured_metrics(logged_gateway, upstream, terse_template):
    upstream.script = pipeline_config.build_script(
        judge=lambda request: "Blue." if "Number 0" in request.text else REPLIES["judge"]
    )
    await run_replay(logged_gateway.options, "--template", terse_template, "--fail-if", "changed_rate > 20%")
    result = await invoke_command(
        replay_command, logged_gateway.options, "--template", terse_template, "--fail-if", "changed_rate > 10%"
    )
    assert result.code == 3 and "FAILED" in result.output and "1 answer (16.7%) and 0 routes changed" in result.output
    unmeasured = await run_replay(logged_gateway.options, "--fail-if", "accuracy < 0.5", code=3)
    assert unmeasured["thresholds"] == [{"fail_if": "accuracy < 0.5", "value": None, "failed": True}]
    offline_report = await run_replay(
        logged_gateway.options, "--template", terse_template, "--offline", "--fail-if", "changed > 0", code=3
    )
    assert offline_report["thresholds"][-1] == {"fail_if": "misses > 0", "value": 6, "failed": True}


async def test_threshold_fails_when_change_is_estimated_or_matches_no_request(logged_gateway, terse_template):
    estimated = await run_replay(
        logged_gateway.options, "--template", terse_template, "--dry-run", "--fail-if", "changed > 0", code=3
    )
    assert estimated["thresholds"] == [{"fail_if": "changed > 0", "value": None, "failed": True}]
    await run_replay(logged_gateway.options, "--template", terse_template, "--dry-run", "--fail-if", "new_calls > 6")
    result = await invoke_command(
        replay_command, logged_gateway.options, "--model", "general@lab", "--fail-if", "changed > 0"
    )
    assert result.code == 3 and "The change applied to no request" in result.output


async def test_terminal_output_includes_candidate_error(logged_gateway, upstream):
    upstream.script = lambda request: MockResponse("No such parameter.", status=400)
    output = (await invoke_command(replay_command, logged_gateway.options, "--live")).output
    assert "6 new errors, such as" in output and "No such parameter." in output
