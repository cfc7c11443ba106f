import itertools
import threading

import pytest

from tests.stages.pipeline.support import (
    build_message,
    build_plan,
    build_planned_template,
    build_solo_template,
    stream_by_char,
)
from tests.support import pipeline_config
from tests.support.pipeline_config import REPLIES, TWO_PART_QUESTION, build_expert, respond_in_sequence
from tests.support.scripted import MockResponse

CODE = "```python\ndef f():\n\tif x:\n        return  '<result>'\n```\n" + "A long explanation.  " * 2000
FAILURE_NOTICE = "This part could not be done: Explain the colour of the sky"
ERROR_RESPONSE = MockResponse("No.", status=400)
TITLE_REQUEST = (
    "### Task:\nGenerate a concise title for the chat history.\n<chat_history>\nUSER: compare a and b\n</chat_history>"
)


def respond_with_counter(text):
    counter = itertools.count()
    return lambda request: f"{text} {next(counter)}"


def request_replan(request):
    return stream_by_char("NEEDS_MORE: the wavelength") if "NEEDS_MORE" in request.text else "Enough."


async def test_planner_runs_only_for_multi_part_request(start_pipeline):
    template = pipeline_config.build_template()
    template["experts"]["billing"] = build_expert("billing", examples=[f"Where is my invoice {w}?" for w in "abcde"])
    harness = await start_pipeline(template)
    services = harness.gateway.edge.services
    assert await services.classifier.wait_until_ready(services.templates.get("team"))
    for question, model in (
        ("Why do noble gases so rarely form chemical bonds with other elements?", "science"),
        ("Write a sonnet about a lighthouse keeper.", "creative_writing"),
        ("Where is my invoice?", "billing"),
    ):
        assert ((await harness.send_chat(question)).plan["chosen_by"], harness.models_called) == ("classifier", [model])
    await harness.send_chat(TWO_PART_QUESTION)
    assert (harness.models_called[0], len(harness.models_called), harness.models_called[-1]) == ("planner", 4, "judge")


async def test_planner_prompt_includes_rules_custom_experts_and_history(start_pipeline):
    experts = {"general": build_expert("general"), "Tax law": build_expert("tax", description="VAT and duties")}
    harness = await start_pipeline(
        build_planned_template(experts=experts), {"planner": build_plan(("a", "tax_law", "Find the rate"))}
    )
    await harness.send_chat(
        [
            build_message("user", "Tell me of Norway."),
            build_message("assistant", "It is north."),
            build_message("user", "Its VAT?"),
        ]
    )
    assert harness.models_called == ["planner", "tax"]
    assert all(
        text in harness.get_last_request("planner").text
        for text in ("Keep tasks short.", "Tax law: VAT and duties", "Norway")
    )
    assert "Find the rate" in harness.get_last_request("tax").text


async def test_title_request_routes_directly_to_light_model(start_pipeline):
    models = [{"model": "big@lab", "tier": "heavy"}, {"model": "small@lab", "tier": "light"}]
    experts = {"general": build_expert("big"), "science": build_expert("small")}
    template = build_planned_template(planner_model=None, judge_prompt="Be terse.", experts=experts)
    harness = await start_pipeline(template, {"small": "Two things"}, models=models)
    assert ((await harness.send_chat(TITLE_REQUEST)).text, harness.models_called) == ("Two things", ["small"])


async def test_results_reach_dependent_tasks_and_judge_untruncated(start_pipeline):
    tasks = build_plan(("b", "creative_writing", "Praise it", "a"), ("a", "science", "Write it"))
    harness = await start_pipeline(build_planned_template(), {"planner": tasks, "science": CODE})
    conversation = [
        build_message("system", "Be Welsh."),
        build_message("user", "Hello"),
        build_message("assistant", "Shwmae"),
        build_message("user", "Go"),
    ]
    await harness.send_chat(conversation)
    assert harness.models_called == ["planner", "science", "creative_writing", "judge"]
    assert CODE in harness.get_last_request("creative_writing").text and CODE in harness.get_last_request("judge").text
    for model in harness.models_called[1:]:
        assert all(message["content"] in harness.get_last_request(model).text for message in conversation)


async def test_two_tasks_for_one_expert_both_reach_the_judge(start_pipeline):
    tasks = build_plan(("a", "science", "First"), ("b", "science", "Second"))
    harness = await start_pipeline(
        build_planned_template(), {"planner": tasks, "science": respond_with_counter("Finding")}
    )
    await harness.send_chat()
    assert (
        "Finding 0" in harness.get_last_request("judge").text and "Finding 1" in harness.get_last_request("judge").text
    )


async def test_client_generation_limits_apply_only_to_final_answer(start_pipeline):
    harness = await start_pipeline(build_planned_template(), {"judge": '{"sky": "blue"}'})
    limits = {"max_tokens": 40, "stop": ["END"], "response_format": {"type": "json_object"}, "frequency_penalty": 1}
    assert (await harness.send_chat(temperature=0.3, **limits)).text == '{"sky": "blue"}'
    assert harness.get_last_request("judge").body.items() >= (limits | {"temperature": 0.3}).items()
    assert not limits.keys() & harness.get_last_request("science").body.keys()
    assert "NEEDS_MORE" not in harness.get_last_request("judge").text


async def test_judge_prompt_runs_judge_after_single_expert_without_token_limit(start_pipeline, stream):
    def respond_as_general(request):
        return MockResponse("Well,", finish="length") if "max_tokens" in request.body else "Well, Paris."

    harness = await start_pipeline(
        build_solo_template(template={"judge_prompt": "Say ANSWER: x"}),
        {"general": respond_as_general, "judge": "ANSWER: Paris"},
    )
    assert (await harness.send_chat(stream=stream, max_tokens=8)).text == "ANSWER: Paris"
    assert (
        "Say ANSWER: x" in harness.get_last_request("judge").text
        and "Well, Paris." in harness.get_last_request("judge").text
    )


async def test_expert_failure_is_reported_to_judge_and_client(start_pipeline, stream):
    harness = await start_pipeline(build_planned_template(), {"science": ERROR_RESPONSE})
    reply = await harness.send_chat(stream=stream)
    assert (reply.text, reply.final_event["partial"]) == (f"{REPLIES['judge']}\n\n{FAILURE_NOTICE}", True)
    assert "<failure>\nTask: Explain the colour of the sky" in harness.get_last_request("judge").text


@pytest.mark.parametrize("final_reply", ["Blue.", ERROR_RESPONSE], ids=["judged", "stitched"])
@pytest.mark.parametrize(("retried_category", "notice_count"), [("general", 1), ("science", 0)])
async def test_failure_in_earlier_round_is_reported_unless_expert_recovers(
    start_pipeline, final_reply, retried_category, notice_count
):
    replies = {
        "planner": respond_in_sequence(REPLIES["planner"], build_plan(("a", retried_category, "Try this"))),
        "science": respond_in_sequence(ERROR_RESPONSE, "Scattering."),
        "judge": respond_in_sequence("NEEDS_MORE: the sky", final_reply),
    }
    reply = await (await start_pipeline(build_planned_template(), replies)).send_chat()
    assert (len(reply.get_decisions("results")), reply.text.count(FAILURE_NOTICE)) == (2, notice_count)


async def test_expert_timeout_returns_partial_answer(start_pipeline, tuning):
    tuning["expert_time_fraction"] = 0.01
    harness = await start_pipeline(
        build_planned_template(), {"science": MockResponse(release_event=threading.Event())}, request_timeout_s=200
    )
    reply = await harness.send_chat()
    assert (reply.text, reply.result["error"]["code"]) == (
        f"{REPLIES['judge']}\n\n{FAILURE_NOTICE}",
        "deadline_exceeded",
    )


async def test_judge_failure_returns_concatenated_results_with_failure_notice(start_pipeline, stream):
    harness = await start_pipeline(build_planned_template(), {"science": ERROR_RESPONSE, "judge": ERROR_RESPONSE})
    reply = await harness.send_chat(stream=stream)
    assert reply.text == f"{FAILURE_NOTICE}\n\nBlue above, blue beyond."
    assert reply.final_event["partial"]
    assert (await harness.send_chat(stream=stream, response_format={"type": "json_object"})).error


async def test_request_fails_when_every_expert_fails(start_pipeline):
    harness = await start_pipeline(
        build_planned_template(), {"science": ERROR_RESPONSE, "creative_writing": ERROR_RESPONSE}
    )
    assert "No." in (await harness.send_chat()).error["message"]
    assert "judge" not in harness.models_called


@pytest.mark.parametrize(
    ("round_limit", "round_count"), [({"max_agentic_rounds": 0}, 1), ({"max_agentic_rounds": 1}, 2), ({}, 4)]
)
async def test_replanning_stops_at_max_agentic_rounds(start_pipeline, round_limit, round_count):
    harness = await start_pipeline(
        build_planned_template(**round_limit), {"judge": request_replan, "science": respond_with_counter("Finding")}
    )
    reply = await harness.send_chat(stream=True)
    assert (reply.text, harness.models_called.count("planner"), harness.models_called.count("judge")) == (
        "Enough.",
        round_count,
        round_count,
    )
    assert all(f"Finding {index}" in harness.get_last_request("judge").text for index in range(round_count))
    assert all(f"Finding {index}" in harness.get_last_request("planner").text for index in range(round_count - 1))
    assert ("the wavelength" in harness.get_last_request("planner").text) == (round_count > 1)


async def test_replanning_stops_when_round_has_no_new_results(start_pipeline):
    harness = await start_pipeline(build_planned_template(max_agentic_rounds="unlimited"), {"judge": request_replan})
    assert ((await harness.send_chat()).text, harness.models_called.count("planner")) == ("Enough.", 2)


async def test_replanning_is_skipped_when_round_would_exceed_deadline(start_pipeline, tuning):
    tuning["replan_time_factor"] = 10**9
    harness = await start_pipeline(build_planned_template(max_agentic_rounds="unlimited"), {"judge": request_replan})
    assert ((await harness.send_chat()).text, harness.models_called.count("planner")) == ("Enough.", 1)


async def test_needs_more_line_after_last_round_is_hidden_from_client(start_pipeline, stream):
    judge = respond_in_sequence(stream_by_char("NEEDS_MORE: x\nBlue."), stream_by_char("NEEDS_MORE: x"))
    harness = await start_pipeline(build_planned_template(max_agentic_rounds=0), {"judge": judge})
    for text in ("Blue.", f"{REPLIES['science']}\n\n{REPLIES['creative_writing']}"):
        reply = await harness.send_chat(stream=stream)
        assert (reply.text, reply.final_event["partial"]) == (text, True)
