import json
import random
import re
from collections import Counter

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from replay.quality import compute_paired_interval, compute_wilson_interval
from replay.report.aggregation import LatencyHistogram
from replay.report.html import diff_words
from replay.thresholds import Threshold
from tests.replay.support import run_replay, send_requests
from tests.support import pipeline_config


async def replay_gold_answers(gateway, upstream, answer_pairs, *arguments, code=0):
    """Replay one job with the gold answer 42 for each (baseline answer, candidate answer)."""

    def build_script(side_index):
        return lambda request: answer_pairs[int(re.search(r"Question (\d+)", request.text)[1]) - 100][side_index]

    upstream.script = build_script(0)
    jobs = [
        pipeline_config.build_chat_body(f"Question {100 + index}?", "solo", expected="42")
        for index in range(len(answer_pairs))
    ]
    await send_requests(gateway, jobs, "/v1/jobs")
    upstream.script = build_script(1)
    return await run_replay(gateway.options, "--live", *arguments, code=code)


CORRECT, WRONG, UNSCORED = r"\boxed{\sqrt{1764}}", "It is 41.", "It is 41 or 42."


async def test_unscored_answers_are_counted_and_shown_and_never_raise_accuracy(gateway, upstream, tmp_path):
    pairs = [(CORRECT, CORRECT), (WRONG, UNSCORED), (CORRECT, UNSCORED), (UNSCORED, CORRECT), (UNSCORED, UNSCORED)]
    arguments = ["--results", tmp_path / "results.jsonl", "--fail-if", "unscored_rate > 50%"]
    report = await replay_gold_answers(gateway, upstream, pairs, *arguments, code=3)

    gold, metrics = report["gold"], report["metrics"]
    assert (gold["count"], gold["scored"], gold["unscored"]) == (5, 1, {"baseline": 2, "candidate": 3})
    assert (metrics["accuracy"], metrics["accuracy_change"], metrics["unscored"]) == (0.4, -0.2, 3)
    assert (gold["candidate"]["low"], gold["candidate"]["high"]) == (
        compute_wilson_interval(2, 5)[0],
        compute_wilson_interval(5, 5)[1],
    )
    assert (gold["change"]["low"], gold["change"]["high"]) == (
        compute_paired_interval(0, 1, 5)[0],
        compute_paired_interval(2, 0, 5)[1],
    )
    assert report["thresholds"] == [{"fail_if": "unscored_rate > 0.5", "value": 0.6, "failed": True}]
    candidates = [json.loads(line)["candidate"] for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    assert Counter((run["correct"], run["unscored"]) for run in candidates) == {(True, False): 2, (None, True): 3}
    page = (await gateway.http.get(f"/v1/replays/{report['id']}/report")).text
    assert [text for text in ("Unscored answers", "Unscored, candidate", ">unscored<") if text not in page] == []


async def test_an_accuracy_rule_fails_when_no_answer_could_be_scored(gateway, upstream):
    arguments = ["--fail-if", "accuracy_change < -1%"]
    report = await replay_gold_answers(gateway, upstream, [(WRONG, UNSCORED)], *arguments, code=3)
    assert report["thresholds"] == [{"fail_if": "accuracy_change < -0.01", "value": None, "failed": True}]


def test_wilson_interval_matches_reference_values():
    assert compute_wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert compute_wilson_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)


def test_change_interval_has_95_percent_coverage():
    rng, covered_count = random.Random(1), 0
    for _ in range(2000):
        cases = rng.choices(["gained", "lost", "same"], [0.15, 0.05, 0.8], k=80)
        low, high = compute_paired_interval(cases.count("gained"), cases.count("lost"), 80)
        covered_count += low <= 0.10 <= high
    assert 0.93 < covered_count / 2000 < 0.98


def test_percentile_error_is_under_one_percent():
    histogram = LatencyHistogram()
    for ms in range(1, 1001):
        histogram.add(ms)
    assert histogram.summarize() == pytest.approx(
        {"count": 1000, "p50_ms": 500, "p95_ms": 950, "p99_ms": 990}, rel=0.01
    )


@seed(1)
@settings(max_examples=200, deadline=None)
@given(st.text("ab \n.é<"), st.text("ab \n.é<"))
def test_a_diff_loses_no_character(before, after):
    assert ["".join(text for text, _ in segments) for segments in diff_words(before, after)] == [before, after]


def test_threshold_parser_accepts_valid_rules_and_explains_errors():
    assert Threshold.parse(" accuracy_change<-2% ") == Threshold("accuracy_change", "<", -0.02)
    assert Threshold.parse("cost_ratio >= 1.5") == Threshold("cost_ratio", ">=", 1.5)
    with pytest.raises(ValueError, match="in quotes"):
        Threshold.parse("changed_rate")
    with pytest.raises(ValueError, match="changed_rate"):
        Threshold.parse("change > 1")
