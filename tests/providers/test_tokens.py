import base64
import random

import pytest

from moebus.core.chat import ChatRequest, Message, Text
from moebus.core.tokens import estimate_request_tokens, estimate_tokens

TEXTS = {
    "prose": "The ferry left before dawn, and by noon we could no longer see the coast that we had called home.",
    "code": "def mean(rows):\n    total = sum(row['value'] for row in rows if row.get('ok'))\n"
    "    return total / len(rows)\n",
    "Chinese": "渡轮在黎明前出发，到了中午，我们已经看不见那片曾经称为家乡的海岸了。",
    "Japanese": "フェリーは夜明け前に出発し、昼にはもう故郷と呼んでいた海岸は見えなくなった。",
    "base64": base64.b64encode(random.Random(1).randbytes(300)).decode(),
    "numbers": ",".join(str(number**3) for number in range(60)),
}
# Measured with the o200k tokenizer.
TOKEN_COUNTS = {"prose": 22, "code": 29, "Chinese": 30, "Japanese": 32, "base64": 272, "numbers": 169}


@pytest.mark.parametrize("copies", [1, 5000])
@pytest.mark.parametrize("kind", TEXTS)
def test_token_estimate_is_accurate_for_each_text_kind(kind, copies):
    assert estimate_tokens(TEXTS[kind] * copies) == pytest.approx(TOKEN_COUNTS[kind] * copies, rel=0.3)


def test_mixed_text_estimate_equals_sum_of_parts():
    parts = [text * (200_000 // len(text)) for text in TEXTS.values()]
    assert estimate_tokens("".join(parts)) == pytest.approx(sum(map(estimate_tokens, parts)), rel=0.05)


def test_only_empty_text_has_zero_tokens():
    assert [estimate_tokens(text) for text in ("", " ", "\ud800")] == [0, 1, 1]


def test_long_text_estimate_equals_sum_of_halves():
    half = "Plain words, 12 of them. " * 3000

    def count_tokens(*texts):
        return estimate_request_tokens(ChatRequest([Message("user", [Text(text) for text in texts])]))

    assert count_tokens(half + half) == pytest.approx(count_tokens(half, half), rel=0.02)
