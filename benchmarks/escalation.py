"""Accuracy and cost of escalation, with recorded answers of real models replayed through the whole pipeline.

Run: python -m benchmarks.escalation DATA_DIRECTORY [--split test]

The replaying server only reformats: a reply's first or last line comes from that reply's own stated confidence or
extracted answer. Its judge repeats the leading result. So this measures the decisions, and not the prompts or a merge.
"""

import argparse
import asyncio
import json
import re
import statistics
import tempfile
from collections import Counter
from pathlib import Path

from moebus.core.tokens import estimate_tokens
from moebus.telemetry.logging import configure_logs
from tests.support.pipeline_config import build_chat_body
from tests.support.running import run_gateway, wait_until
from tests.support.scripted import MockModelServer

WEAK_MODEL = "llama-3.1-8b"
# Each dataset's second primary model and fallback model.
DATASETS = {
    "gsm8k": ("qwen2-7b", "gpt-4o"),
    "cruxeval": ("qwen2.5-7b", "gpt-4o"),
    "mmlu_pro": ("phi-3-mini", "gemini-1.5-pro"),
    "boolq_confidence": ("claude-3-haiku", "gpt-4o"),
}
PRICE_RATIOS = (20, 4)
CONCURRENCY = 16
_FIRST_RESULT_PATTERN = re.compile(r"<result>\n(.*?)\n</result>", re.DOTALL)


def format_question(row):
    options = [f"({letter}) {option}" for letter, option in zip("ABCDEFGHIJ", row.get("options", []), strict=False)]
    return "\n".join([row["question"], *options])


def format_reply(recorded, signal):
    """Add the control line for `signal`. If no text was recorded, the reply is that line alone."""
    text = recorded.get("text") or ""
    if signal == "agreement" and recorded["pred"] is not None:
        return f"{text}\nFINAL ANSWER: {recorded['pred']}"
    if signal == "confidence" and (stated := recorded["stated"]) is not None:
        return f"CONFIDENCE: {'high' if stated >= 0.85 else 'medium' if stated >= 0.65 else 'low'}\n{text}"
    return text


class Replayer:
    def __init__(self, rows, peer, strong):
        self._rows = {format_question(row): row["models"] for row in rows}
        self._names = {"weak": WEAK_MODEL, "peer": peer, "strong": strong}
        self.tokens = Counter()

    def __call__(self, request):
        system, user = (message["content"] for message in request.body["messages"])
        if request.model == "judge":
            text = reply = _FIRST_RESULT_PATTERN.search(user)[1]
        else:
            signal = "agreement" if "FINAL ANSWER" in system else "confidence" if "CONFIDENCE" in system else None
            models = self._rows[user]
            reply = format_reply(models[self._names[request.model]], signal)
            text = reply if "text" in models[self._names[request.model]] else format_reply(models[WEAK_MODEL], signal)
        self.tokens[request.model] += estimate_tokens(system + user + text)
        return reply or "(no reply)"


def build_template(signal):
    roles = {"weak": "primary", "peer": "primary", "strong": "fallback"}
    names = roles if signal == "agreement" else ("weak", "strong")
    models = [{"model": name, "endpoint": "lab", "role": roles[name]} for name in names]
    experts = {"general": {"models": models, "tools": []}}
    disabled_features = {"enable_cache": False, "enable_graphrag": False, "max_agentic_rounds": 0}
    return {"judge_model": "judge@lab", "escalate_on": signal, "experts": experts} | disabled_features


async def collect_answers(directory, upstream, rows, signal):
    """Return each row's answer, and whether it was escalated."""
    config = {"endpoints": {"lab": upstream.endpoint()}, "templates": {"team": build_template(signal)}}
    semaphore = asyncio.Semaphore(CONCURRENCY)
    async with run_gateway(directory, config) as instance:

        async def send_question(row):
            async with semaphore:
                response = await instance.http.post("/v1/chat/completions", json=build_chat_body(format_question(row)))
            return response.raise_for_status().headers["x-request-id"], response.json()["choices"][0]["message"]

        async def get_traces():
            traces_by_id = {event["id"]: event["trace"] for event in await instance.read_events("judge.done")}
            return len(traces_by_id) == len(rows) and traces_by_id

        replies = await asyncio.gather(*map(send_question, rows))
        steps = await wait_until(get_traces)
    return [(message["content"], steps[id][2]["decision"]["results"][0]["escalated"]) for id, message in replies]


def measure_dataset(name, rows, signal):
    peer, strong = DATASETS[name]
    replayer = Replayer(rows, peer, strong)
    with tempfile.TemporaryDirectory() as directory, MockModelServer(replayer, record_requests=False) as upstream:
        outcomes = asyncio.run(collect_answers(Path(directory), upstream, rows, signal))
    correct_count = escalated = 0
    for row, (answer, was_escalated) in zip(rows, outcomes, strict=True):
        author = row["models"][strong if was_escalated else WEAK_MODEL]
        assert (author.get("text") or "").strip() in answer, f"{row['id']}: the client got another model's answer"
        correct_count, escalated = correct_count + author["correct"], escalated + was_escalated

    def is_correct(row, model):
        return row["models"][model]["correct"]

    def count_tokens(model, subset=rows):
        return sum(estimate_tokens(format_question(row) + (row["models"][model].get("text") or "")) for row in subset)

    def print_row(label, accuracy, cheap, expensive, suffix=""):
        costs = " / ".join(f"{(cheap / ratio + expensive) / count_tokens(strong):.2f}" for ratio in PRICE_RATIOS)
        print(f"  {label:32} {accuracy:6.1%}   cost {costs}{suffix}")

    weak_only, strong_only = (statistics.mean(is_correct(row, model) for row in rows) for model in (WEAK_MODEL, strong))
    fixable = [row for row in rows if is_correct(row, strong) and not is_correct(row, WEAK_MODEL)]
    escalation_rate, used = escalated / len(rows), replayer.tokens
    random_baseline = weak_only + escalation_rate * (strong_only - weak_only)
    lift = 100 * (correct_count / len(rows) - random_baseline)
    print(f"{name}, {len(rows)} questions, by {signal}")
    print_row("weak only", weak_only, count_tokens(WEAK_MODEL), 0)
    print_row("strong only", strong_only, 0, count_tokens(strong))
    print_row("oracle", weak_only + len(fixable) / len(rows), count_tokens(WEAK_MODEL), count_tokens(strong, fixable))
    print_row(
        f"random, {escalation_rate:.0%} escalated",
        random_baseline,
        count_tokens(WEAK_MODEL),
        escalation_rate * count_tokens(strong),
    )
    cheap, expensive = used["weak"] + used["peer"], used["strong"]
    print_row("moebus", correct_count / len(rows), cheap + used["judge"], expensive, f"   lift {lift:+.1f}")
    if used["judge"]:
        print_row("moebus, if its judge is strong", correct_count / len(rows), cheap, expensive + used["judge"])
    return lift


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", choices=("dev", "test"), default="test")
    arguments = parser.parse_args()
    configure_logs("error")

    def load_rows(name):
        lines = (arguments.data / f"replay_{name}.jsonl").read_bytes().splitlines()
        return [row for row in map(json.loads, lines) if row["split"] == arguments.split]

    print(
        f"Cost is against the strong model alone, at {' / '.join(map(str, PRICE_RATIOS))} times the cheap ones' price."
    )
    lifts = [measure_dataset(name, load_rows(name), "agreement") for name in DATASETS]
    print(f"Mean lift over random escalation of the same share: {statistics.mean(lifts):+.1f} points")
    measure_dataset("boolq_confidence", load_rows("boolq_confidence"), "confidence")


if __name__ == "__main__":
    main()
