import threading

import pytest

from tests.stages.pipeline.support import build_solo_template, stream_by_char
from tests.support import pipeline_config
from tests.support.pipeline_config import build_expert, respond_in_sequence
from tests.support.running import create_openai_client
from tests.support.scripted import MockResponse

CONFIDENCE_TEMPLATE = build_solo_template("weak:primary", "strong:fallback")
AGREEMENT_TEMPLATE = build_solo_template("weak:primary", "peer:primary", "strong:fallback", escalate_on="agreement")
JSON_FORMAT = {"type": "json_object"}


async def test_confident_primary_answers_without_fallback_or_control_line(start_pipeline, stream):
    replies = respond_in_sequence(
        stream_by_char("CONFIDENCE: high\n\n  Paris."), stream_by_char("**Confidence: Medium**\n  Paris.")
    )
    harness = await start_pipeline(CONFIDENCE_TEMPLATE, {"weak": replies})
    for confidence in ("high", "medium"):
        reply = await harness.send_chat(stream=stream)
        assert (reply.text, harness.models_called, reply.result["confidence"]) == ("  Paris.", ["weak"], confidence)


async def test_confident_primary_streams_before_completion(start_pipeline):
    release = threading.Event()
    chunks = ["CONFIDENCE: high\nOne", " two."]
    harness = await start_pipeline(
        CONFIDENCE_TEMPLATE,
        {"weak": MockResponse("".join(chunks), split=lambda text: chunks if text else [], release_event=release)},
    )
    async for chunk in await create_openai_client(harness.gateway.url).chat.completions.create(
        **pipeline_config.build_chat_body("Why?", stream=True)
    ):
        if chunk.choices[0].delta.content:
            break
    assert (chunk.choices[0].delta.content, harness.get_last_request("weak").finished) == ("One", False)
    release.set()


async def test_escalated_answer_reaches_judge_after_fallback_answer_and_not_client(start_pipeline, stream):
    escalated_replies = {"low_confidence": "CONFIDENCE: low\nLyon.", "unparseable": "Lyon."}
    weak = respond_in_sequence(*(MockResponse(text, reasoning="It is Lyon") for text in escalated_replies.values()))
    harness = await start_pipeline(
        CONFIDENCE_TEMPLATE, {"weak": weak, "strong": "Paris, on the Seine.", "judge": "Paris."}
    )
    for reason in escalated_replies:
        reply = await harness.send_chat(stream=stream)
        assert (reply.text, harness.models_called, reply.result["doubt"]) == (
            "Paris.",
            ["weak", "strong", "judge"],
            reason,
        )
        assert "Lyon" not in reply.raw_body + harness.get_last_request("strong").text
        assert harness.get_last_request("judge").text.index("on the Seine") < harness.get_last_request(
            "judge"
        ).text.index("Lyon.")


async def test_empty_or_failed_primary_returns_fallback_answer_without_judge(start_pipeline, stream):
    failures = [("empty", ""), ("empty", "CONFIDENCE: high\n"), ("error", MockResponse("No.", status=400))]
    weak = respond_in_sequence(*(mock_reply for _, mock_reply in failures))
    harness = await start_pipeline(CONFIDENCE_TEMPLATE, {"weak": weak, "strong": "CONFIDENCE: high\nParis."})
    for reason, _ in failures:
        reply = await harness.send_chat(stream=stream, max_tokens=70)
        assert (reply.text, harness.models_called, reply.result["doubt"]) == ("Paris.", ["weak", "strong"], reason)
        assert harness.get_last_request("strong").body["max_tokens"] == 70


async def test_interrupted_primary_escalates_only_before_first_client_chunk(start_pipeline):
    interrupted_replies = (
        MockResponse(f"CONFIDENCE: {level}\nOne two three four five.", disconnect_after=5) for level in ("high", "low")
    )
    harness = await start_pipeline(
        CONFIDENCE_TEMPLATE, {"weak": respond_in_sequence(*interrupted_replies), "strong": "Paris."}
    )
    assert ((await harness.send_chat(stream=True)).error["code"], harness.models_called) == ("interrupted", ["weak"])
    assert (await harness.send_chat(stream=True)).text == "Paris."


async def test_fallback_failure_marks_draft_as_unverified(start_pipeline):
    replies = {"weak": "CONFIDENCE: low\nLyon.", "strong": MockResponse("No.", status=400)}
    harness = await start_pipeline(
        CONFIDENCE_TEMPLATE,
        replies | {"judge": respond_in_sequence("Perhaps Lyon; unsure.", MockResponse("No.", status=400))},
    )
    reply = await harness.send_chat()
    assert (reply.text, reply.final_event["partial"]) == ("Perhaps Lyon; unsure.\n\nThis could not be checked.", True)
    assert "may be wrong" in harness.get_last_request("judge").text
    failed_reply = await harness.send_chat()
    assert failed_reply.error and "Lyon" not in failed_reply.raw_body


async def test_client_stop_sequences_apply_after_control_line(start_pipeline, stream):
    harness = await start_pipeline(CONFIDENCE_TEMPLATE, {"weak": stream_by_char("CONFIDENCE: high\nParis.\nAnd more.")})
    reply = await harness.send_chat(stream=stream, stop=["\n", "END"])
    assert (reply.text, reply.finish, harness.get_last_request("weak").body["stop"]) == ("Paris.", "stop", ["END"])


@pytest.mark.parametrize("template", [CONFIDENCE_TEMPLATE, AGREEMENT_TEMPLATE], ids=["confidence", "agreement"])
async def test_json_format_or_small_max_tokens_disables_control_line(start_pipeline, template):
    harness = await start_pipeline(template, {"weak": '{"city": "Paris"}'})
    for limits in ({"response_format": JSON_FORMAT}, {"max_tokens": 5}):
        assert ((await harness.send_chat(**limits)).text, harness.models_called) == ('{"city": "Paris"}', ["weak"])
        assert (
            "CONFIDENCE" not in harness.get_last_request("weak").text
            and "FINAL" not in harness.get_last_request("weak").text
        )


@pytest.mark.parametrize(
    ("models", "expected_models"),
    [
        (("weak", "strong"), ["weak", "strong", "judge"]),
        (("strong:fallback", "weak"), ["weak", "strong", "judge"]),
        (("strong:fallback", "weak:always", "peer:primary"), ["weak"]),
    ],
)
async def test_model_roles_determine_call_order(start_pipeline, models, expected_models):
    harness = await start_pipeline(build_solo_template(*models), {"weak": "Lyon."})
    await harness.send_chat()
    assert harness.models_called == expected_models


async def test_agreeing_primaries_skip_fallback(start_pipeline, stream):
    weak = respond_in_sequence("Ten times 120.\nFINAL ANSWER: 1200", "Roses are red.\nFINAL ANSWER: n/a")
    peer = respond_in_sequence("**Final answer:** $1,200.00", "Violets are blue.\nFinal answer: N/A")
    harness = await start_pipeline(AGREEMENT_TEMPLATE, {"weak": weak, "peer": peer})
    for text in ("Ten times 120.\nFINAL ANSWER: 1200", "Roses are red."):
        assert ((await harness.send_chat(stream=stream)).text, sorted(harness.models_called)) == (
            text,
            ["peer", "weak"],
        )


async def test_disagreeing_primaries_escalate_to_fallback(start_pipeline, stream):
    peer_replies = {
        "disagreement": "FINAL ANSWER: Nice",
        "unparseable": "Hmm.",
        "error": MockResponse("No.", status=400),
    }
    harness = await start_pipeline(
        AGREEMENT_TEMPLATE,
        {"weak": "FINAL ANSWER: Lyon", "peer": respond_in_sequence(*peer_replies.values()), "strong": "Paris."},
    )
    for reason in peer_replies:
        reply = await harness.send_chat(stream=stream)
        assert (reply.text, harness.models_called[2:], reply.result["doubt"]) == ("Paris.", ["strong"], reason)
        assert "Lyon" not in reply.raw_body


async def test_same_model_as_both_primaries_gets_distinct_call_ids(start_pipeline):
    template = build_solo_template(
        "weak:primary", "weak:primary", "strong:fallback", template={"escalate_on": "agreement"}
    )
    harness = await start_pipeline(template, {"weak": respond_in_sequence("FINAL ANSWER: 1", "FINAL ANSWER: 2")})
    reply = await harness.send_chat()
    assert harness.models_called == ["weak", "weak", "strong"]
    assert (
        len({call["id"] for step in reply.final_event["trace"] for call in step["calls"] if call["name"] == "weak@lab"})
        == 2
    )


async def test_escalation_savings_are_recorded(start_pipeline):
    prices = {"weak": 1000, "strong": 5000}  # the mock server reports 15 tokens per call
    models = [{"model": f"{name}@lab", "price": {"input": usd, "output": usd}} for name, usd in prices.items()]
    harness = await start_pipeline(
        CONFIDENCE_TEMPLATE, {"weak": respond_in_sequence("CONFIDENCE: high\nA", "CONFIDENCE: low\nA")}, models=models
    )
    assert [(await harness.send_chat()).result["saved"] for _ in range(2)] == pytest.approx([0.06, -0.015])


async def test_a_local_only_key_is_not_escalated_to_a_hosted_model(start_pipeline, upstream):
    template = pipeline_config.build_template(experts={"general": build_expert("weak")})
    template["experts"]["general"]["models"].append({"model": "strong", "endpoint": "cloud", "role": "fallback"})
    endpoints = {"lab": upstream.endpoint(), "cloud": upstream.endpoint(local=False)}
    harness = await start_pipeline(template, {"weak": "Lyon."}, endpoints=endpoints)
    key = (await harness.gateway.http.post("/v1/keys", json={"owner": "ada", "local_only": True})).json()["secret"]
    assert ((await harness.send_chat(headers={"x-api-key": key})).text, harness.models_called) == ("Lyon.", ["weak"])


async def test_single_model_is_retried_once_after_empty_reply(start_pipeline, stream):
    harness = await start_pipeline(build_solo_template(), {"general": respond_in_sequence(" \n", "Paris.", "")})
    assert (await harness.send_chat(stream=stream)).text == "Paris."
    assert ((await harness.send_chat(stream=stream)).error["code"], harness.models_called) == (
        "upstream_failed",
        ["general"] * 2,
    )
