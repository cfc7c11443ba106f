import re

import pytest

from bus.events.requests import Event
from moebus.core.tokens import estimate_tokens
from tests.stages.pipeline.support import (
    IMAGE_PART,
    build_message,
    build_plan,
    build_planned_template,
    build_solo_template,
)
from tests.support import pipeline_config
from tests.support.pipeline_config import build_expert, respond_in_sequence
from tests.support.scripted import MockResponse

FACT = "The vault's code is 7291."
FILLER = "The harbour was quiet that morning, and the boats lay still. "
IMAGE_QUESTION = [{"type": "text", "text": "What is this?"}, IMAGE_PART]


def build_text(tokens, fact_position=0.5):
    repeat_count = tokens * 100 // estimate_tokens(FILLER * 100)
    return FILLER * int(repeat_count * fact_position) + f"{FACT} " + FILLER * int(repeat_count * (1 - fact_position))


def build_responder(context_window, reports_limit=True):
    """Mock a model that rejects a prompt over `context_window` tokens and answers only from its prompt."""

    def respond(request):
        if (tokens := estimate_tokens(request.text)) > context_window:
            error_message = f"This model's maximum context length is {context_window} tokens."
            error_message += f" However, you requested {tokens} tokens."
            return MockResponse(error_message if reports_limit else "context_length_exceeded", status=400)
        if "<part " in request.text:
            return FACT if FACT in request.text.partition("<part ")[2] else "NOTHING"
        return "7291" if FACT in request.text else "I was not told."

    return respond


def build_sized_models(**windows):
    return [{"model": f"{name}@lab", "context_window": context_window} for name, context_window in windows.items()]


def build_vision_models(**supports_vision):
    return [{"model": f"{name}@lab", "capabilities": {"vision": vision}} for name, vision in supports_vision.items()]


async def test_fact_at_any_position_of_oversized_input_reaches_final_call(start_pipeline):
    harness = await start_pipeline(
        build_solo_template(), {"general": build_responder(2048)}, models=build_sized_models(general=2048)
    )
    for fact_position in (0, 0.5, 1):
        document, question = build_text(20_480, fact_position), "What is the vault's code?"
        for messages in (
            [build_message("user", f"{document}\n\n{question}")],
            [build_message("system", document), build_message("user", question)],
            [build_message("user", document), build_message("user", question)],
        ):
            reply = await harness.send_chat(messages, stream=True)
            assert (reply.text, reply.result["parts_read"]) == ("7291", len(harness.models_called) - 1)
            assert all(question in request.text for request in harness.upstream.requests)


async def test_every_chunk_prompt_includes_question_from_any_message(start_pipeline):
    harness = await start_pipeline(
        build_solo_template(), {"general": build_responder(2048)}, models=build_sized_models(general=2048)
    )
    question, document = "What is the vault's code?", build_message("user", build_text(4000))
    for history in (
        [build_message("system", question)],
        [build_message("user", question)],
        [build_message("user", question), build_message("assistant", "Send me the text.")],
    ):
        await harness.send_chat([*history, document])
        assert len(harness.models_called) > 2 and all(
            question in request.text for request in harness.upstream.requests[:-1]
        )


async def test_oversized_summaries_are_chunked_again(start_pipeline):
    def respond_verbosely(request):
        reply = build_responder(2048)(request)
        return f"{reply} {FILLER * 15}" if "<part " in request.text else reply

    harness = await start_pipeline(build_solo_template(context_window=2048), {"general": respond_verbosely})
    assert (await harness.send_chat(build_text(20_480))).text == "7291"
    assert len({re.search(r' of="(\d+)"', request.text)[1] for request in harness.upstream.requests[:-1]}) > 1


@pytest.mark.parametrize("reports_limit", [True, False])
async def test_unconfigured_context_window_is_detected_from_upstream_error(start_pipeline, reports_limit):
    harness = await start_pipeline(build_solo_template(), {"general": build_responder(2048, reports_limit)})
    assert (await harness.send_chat(build_text(20_480))).text == "7291"


async def test_primary_context_overflow_escalates_to_fallback(start_pipeline):
    harness = await start_pipeline(
        build_solo_template("weak", "strong"), {"weak": build_responder(2048), "strong": build_responder(50_000)}
    )
    assert ((await harness.send_chat(build_text(20_480))).text, harness.models_called) == ("7291", ["weak", "strong"])


@pytest.mark.parametrize("tokens", [112_000, 400_000])  # 112_000 exceeds the limit only because chunks overlap
async def test_input_over_chunk_limit_is_rejected_without_model_call(start_pipeline, tokens):
    harness = await start_pipeline(build_solo_template(context_window=1024))
    error = (await harness.send_chat(build_text(tokens))).error
    assert (len(harness.models_called), error and error["code"]) == (0, "context_length_exceeded")


@pytest.mark.parametrize("finish", ["content_filter", "length"])
async def test_empty_chunk_summary_fails_request(start_pipeline, finish):
    empty_response = MockResponse(raw={"choices": [{"message": {"content": ""}, "finish_reason": finish}]})
    harness = await start_pipeline(
        build_solo_template(context_window=2048),
        {"general": lambda request: empty_response if FACT in request.text else "NOTHING"},
    )
    assert finish in (await harness.send_chat(build_text(8000))).error["message"]


async def test_chunk_upstream_error_fails_request(start_pipeline):
    harness = await start_pipeline(
        build_solo_template(context_window=2048),
        {"general": lambda request: MockResponse("No.", status=400) if FACT in request.text else ""},
    )
    assert "No." in (await harness.send_chat(build_text(8000))).error["message"]


async def test_long_message_routes_to_larger_model_before_chunking(start_pipeline):
    experts = {"general": build_expert("small", "medium"), "long_context": build_expert("large")}
    replies = {"small": "CONFIDENCE: high\nYes."}
    harness = await start_pipeline(
        pipeline_config.build_template(experts=experts),
        replies,
        models=build_sized_models(small=2048, medium=8192, large=100_000),
    )
    for tokens, model, chosen_by in ((500, "small", "rule"), (4000, "medium", "rule"), (20_000, "large", "rule")):
        assert ((await harness.send_chat(build_text(tokens))).plan["chosen_by"], harness.models_called) == (
            chosen_by,
            [model],
        )
    assert ((await harness.send_chat(build_text(40_000))).plan["chosen_by"], harness.models_called) == (
        "length",
        ["large"],
    )
    assert build_text(40_000) in harness.get_last_request("large").text


async def test_history_truncation_drops_oldest_turns_and_reserves_output_tokens(start_pipeline):
    harness = await start_pipeline(build_solo_template(context_window=4096))
    turns = [build_message(role, f"Turn {n}. {FILLER * 5}") for n in range(50) for role in ("user", "assistant")]
    reply = await harness.send_chat(
        [build_message("system", "Be Welsh."), *turns, build_message("user", "Well?")], max_tokens=2000
    )
    system, *retained, last = harness.get_last_request("general").body["messages"]
    assert retained == turns[-len(retained) :] and retained[0]["role"] == "user" and last["content"] == "Well?"
    assert 1000 < estimate_tokens(harness.get_last_request("general").text) < 4096 - 2000
    assert reply.result["messages_left_out"] == 100 - len(retained)
    assert "Be Welsh." in system["content"] and f"first {100 - len(retained)} messages" in system["content"]


async def test_small_planner_and_judge_receive_head_and_tail_of_long_request(start_pipeline):
    harness = await start_pipeline(build_planned_template(), models=build_sized_models(planner=2048, judge=2048))
    await harness.send_chat(f"Opening words. {build_text(10_000)} Closing words.")
    assert len(harness.models_called) == 4 and FACT in harness.get_last_request("science").text
    for request in map(harness.get_last_request, ("planner", "judge")):
        assert (
            "Opening words." in request.text
            and "Closing words." in request.text
            and estimate_tokens(request.text) < 1536
        )


async def test_planner_with_truncated_input_is_offered_no_tool(start_pipeline):
    harness = await start_pipeline(build_planned_template())
    for count, has_tool in ((10, True), (1000, False)):
        await harness.send_chat(f"Calculate the mean of {list(range(count))}.")
        assert ('"arguments"' in harness.get_last_request("planner").text) == has_tool


async def test_planner_prompt_excludes_assistant_prefill(start_pipeline):
    harness = await start_pipeline(build_planned_template())
    await harness.send_chat([build_message("user", "Why?"), build_message("assistant", "Because")])
    assert harness.get_last_request("planner").body["messages"][-1] == build_message("user", "Why?")


async def test_planner_context_overflow_uses_fallback_plan_without_chunking(start_pipeline):
    harness = await start_pipeline(build_planned_template(), {"planner": build_responder(1200)})
    reply = await harness.send_chat([build_message("user", build_text(500))] * 8)
    assert (reply.plan["chosen_by"], harness.models_called) == ("fallback", ["planner", "general"])


async def test_results_over_judge_context_window_reach_client_untruncated(start_pipeline):
    harness = await start_pipeline(
        build_planned_template(), {"science": build_text(5000)}, models=build_sized_models(judge=2048)
    )
    assert (await harness.send_chat()).text == f"{build_text(5000)}\n\n{pipeline_config.REPLIES['creative_writing']}"


async def test_image_routes_to_vision_capable_model(start_pipeline):
    experts = {"general": build_expert("general"), "vision": build_expert("blind", "eyes")}
    harness = await start_pipeline(
        pipeline_config.build_template(experts=experts), models=build_vision_models(blind=False, eyes=True)
    )
    follow_up = [
        build_message("user", IMAGE_QUESTION),
        build_message("assistant", "A cat."),
        build_message("user", "Its colour?"),
    ]
    for messages in (follow_up[:1], follow_up):
        await harness.send_chat(messages)
        assert (
            harness.models_called == ["eyes"]
            and IMAGE_PART["image_url"]["url"] in harness.get_last_request("eyes").text
        )
    await harness.send_chat([*follow_up, build_message("assistant", "Grey."), build_message("user", "Thanks")])
    assert harness.models_called == ["general"] and "base64" not in harness.get_last_request("general").text


async def test_plan_runs_vision_task_first_and_sends_image_only_to_it(start_pipeline):
    template = build_planned_template()
    template["experts"]["vision"] = build_expert("eyes")
    tasks = build_plan(("a", "science", "Name the animal"), ("b", "creative_writing", "Praise it"))
    harness = await start_pipeline(template, {"planner": tasks, "eyes": "A cat."})
    await harness.send_chat([build_message("user", IMAGE_QUESTION)])
    assert harness.models_called == ["planner", "eyes", "creative_writing", "judge"]
    assert [request.model for request in harness.upstream.requests if "base64" in request.text] == ["eyes"]
    assert "A cat." in harness.get_last_request("creative_writing").text


async def test_image_without_vision_expert_routes_to_any_vision_model_of_template(start_pipeline):
    harness = await start_pipeline(build_solo_template(), models=build_vision_models(general=False, judge=True))
    await harness.send_chat([build_message("user", IMAGE_QUESTION)])
    assert harness.models_called == ["judge"]


async def test_image_without_vision_model_is_rejected(start_pipeline):
    harness = await start_pipeline(build_solo_template(), models=build_vision_models(general=False))
    assert (
        "can see" in (await harness.send_chat([build_message("user", IMAGE_QUESTION)])).error["message"],
        harness.models_called,
    ) == (True, [])


async def test_long_conversation_is_not_decoded_again_by_each_stage(start_pipeline, monkeypatch):
    decoded, decode = [], Event.model_validate_json.__func__

    def record_decode(event_class, *arguments, **options):
        decoded.append(event_class.__name__)
        return decode(event_class, *arguments, **options)

    harness = await start_pipeline(
        build_planned_template(), {"judge": respond_in_sequence("NEEDS_MORE: the sunset", "Blue, then red.")}
    )
    monkeypatch.setattr(Event, "model_validate_json", classmethod(record_decode))
    history = [build_message(role, FILLER * 3) for role in ("user", "assistant") * 200]
    reply = await harness.send_chat([*history, build_message("user", pipeline_config.TWO_PART_QUESTION)])
    assert (reply.text, len(reply.get_decisions("plan"))) == ("Blue, then red.", 2)
    assert decoded == []
