"""The mock model server as a process. The model name selects the response."""

import json
import re
import sys

from moebus.memory import review
from moebus.memory.cache import verifier
from moebus.memory.graph import fact_extraction
from tests.support.pipeline_config import TWO_TASKS
from tests.support.scripted import MockModelServer, MockResponse

FIRST_TOKEN_S = 0.3
SLOW_CALL_S = 2.0
TOKEN_INTERVAL_S = 1 / 50
TOKEN_PATTERN = re.compile(r"\s*\S+")


def generate_words(count):
    return " ".join(f"word{number % 100}" for number in range(count))


def build_response(request):
    """Model names are ROLE-MODE, such as `planner-quick` or `writer-paced`."""
    first_message = request.body["messages"][0]["content"]
    if (
        first_message == fact_extraction.EXTRACTION_PROMPT
    ):  # no delay, so that all extraction calls fall within the measurement
        return '{"facts": []}'
    if first_message == verifier.PROMPT:  # if the verifier fails its probe, the cache embeds nothing
        return "YES" if any(same and question in request.text for question, _, same in verifier.PROBE) else "NO"
    if first_message == review.PROMPT:  # or no answer would be stored
        expected = review.PROBE.get(request.body["messages"][-1]["content"], review.ReviewVerdict(True, True))
        return "STANDS LASTING" if expected.is_durable else "STANDS OTHER" if expected.earlier_answers_valid else ""
    role, _, mode = request.model.partition("-")
    text = json.dumps(TWO_TASKS) if role == "planner" else generate_words(100)
    if role == "thinker":
        return MockResponse(
            " word99", reasoning=generate_words(99), split=TOKEN_PATTERN.findall, chunk_delay=TOKEN_INTERVAL_S
        )
    if role == "caller":
        return MockResponse(
            calls=[("write", {"text": text})], split=TOKEN_PATTERN.findall, chunk_delay=TOKEN_INTERVAL_S
        )
    if mode.isdigit():
        return MockResponse(generate_words(int(mode)))
    return {
        "quick": MockResponse(text),
        "short": MockResponse("Hello there."),
        "paced": MockResponse(text, chunk_delay=TOKEN_INTERVAL_S),
        "crawling": MockResponse(text, chunk_delay=10 * TOKEN_INTERVAL_S),
        "late": MockResponse(text, delay=FIRST_TOKEN_S, chunk_delay=TOKEN_INTERVAL_S / 10),
        "slow": MockResponse(text, delay=SLOW_CALL_S),
    }[mode]


if __name__ == "__main__":
    with MockModelServer(build_response, record_requests=False) as server:
        print(server.url, flush=True)
        sys.stdin.read()
