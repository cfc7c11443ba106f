"""Parsers for control lines, final answers and plans; chunking; request heuristics."""

import asyncio
import json

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moebus.classification.heuristics import classify_complexity, is_auxiliary_request
from moebus.config.template import build_standard_template
from moebus.core.response import Delta
from moebus.core.tokens import estimate_tokens
from moebus.dialects.common.stop_sequences import StopSequenceFilter
from stages.common.control_lines import CONFIDENCE, NEEDS_MORE, parse_final_answer
from stages.common.map_reduce import split_chunks
from stages.common.stream_filter import StreamFilter
from stages.common.web_search import build_search_query
from stages.plan.plan_parser import parse_plan

seeded_settings = settings(derandomize=True, max_examples=200, deadline=None, database=None)
TEMPLATE = build_standard_template()
WORDS = ["CONFIDENCE", "Confidence", "NEEDS_MORE", ": ", "high", "low", "**", "\n", " ", "(so)", ".", "Paris", "x" * 90]


@pytest.mark.parametrize(
    ("parser", "text", "expected"),
    [
        (CONFIDENCE, "CONFIDENCE: high\r\n\r\n    code", ("high", "    code")),
        (CONFIDENCE, "\n**Confidence:** Low (a guess)\nA", ("Low", "A")),
        (CONFIDENCE, "Confidence level - very high. Paris is it.", ("high", "Paris is it.")),
        (CONFIDENCE, "CONFIDENCE: high -5 is the root", ("high", "-5 is the root")),
        (CONFIDENCE, "Confidence intervals are wide.", None),
        (CONFIDENCE, "Confidence: highly valued", None),
        (CONFIDENCE, "Paris.\nCONFIDENCE: high", None),
        (NEEDS_MORE, "**NEEDS_MORE:** the date", ("the date", "")),
        (NEEDS_MORE, "NEEDS MORE\nthe date", ("", "the date")),
        (NEEDS_MORE, "Needs more: salt", None),
    ],
)
def test_control_line_is_split_from_text(parser, text, expected):
    assert parser.split_line(text) == (expected or (None, text))


class TextCollector:
    text = ""

    async def send(self, delta):
        self.text += delta.text


@seeded_settings
@given(
    st.lists(st.lists(st.sampled_from(WORDS), max_size=12).map("".join), min_size=1, max_size=2),
    st.sampled_from([CONFIDENCE, NEEDS_MORE, None]),
    st.lists(st.sampled_from(["\n", "ris", ". "]), max_size=2),
    st.integers(1, 9),
)
def test_streamed_text_is_prefix_of_accepted_answer_for_any_chunk_size(turns, parser, stops, chunk_size):
    collector = TextCollector()
    stream_filter = StreamFilter(collector, parser, lambda value: value != "low", stops)

    async def write_turns():
        for index, text in enumerate(turns):
            if index:
                stream_filter.end_turn(turns[0], keeps_text=True)
            for start in range(0, len(text), chunk_size):
                await stream_filter.send(Delta(text[start : start + chunk_size]))

    asyncio.run(write_turns())
    value, answer = stream_filter.end_answer(turns[-1])
    stop_filter = StopSequenceFilter(stops)
    assert (stop_filter.feed(answer) + stop_filter.flush()).startswith(collector.text)
    assert not (collector.text and value == "low" and not stream_filter.committed_text)


@pytest.mark.parametrize(
    ("first", "second", "is_equal"),
    [
        ("1,200", "$1200.00.", True),
        ("(B) the second", "**B**", True),
        (r"$\boxed{42}$", "42", True),
        ("TRUE", "True.", True),
        ("[1, 2]", "`[1,2]`", True),
        ("'Paris'", "paris", True),
        ("100", "1", False),
        ("007", "7", False),
        ("-3", "3", False),
        ("tHis", "this", False),
        ("mW", "MW", False),
        ("'a '", "'a'", False),
    ],
)
def test_final_answers_are_normalized_before_comparison(first, second, is_equal):
    final_answers = (
        parse_final_answer(f"Final answer: 9?\nNo.\nFINAL ANSWER: {first}\n"),
        parse_final_answer(f"**Final Answer:**\n{second}"),
    )
    assert None not in final_answers and (final_answers[0] == final_answers[1]) == is_equal


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ('Sure [1]!\n```json\n{"tasks": [{"category": "Math", "task": "Add"},]}\n```', [("1", "math", "Add", [])]),
        ("[{'type': 'astrology', 'description': 'Say', 'id': 7}]", [("7", "general", "Say", [])]),
        ('{"category": "vision", "task": "Look"}', [("1", "general", "Look", [])]),
        ('{"tasks": [{"id": "a", "category": "...", "task": "...", "depends_on": []}]}', []),
        (
            '[{"id": "a", "task": "A", "depends_on": "b"}, {"id": "b", "task": "B", "depends_on": ["a", "z"]}]',
            [("a", "general", "A", []), ("b", "general", "B", ["a"])],
        ),
        (
            '[{"id": "a", "task": "A"}, {"id": "a", "task": "Use {result_of:a}"}, {"task": "A"}]',
            [("a", "general", "A", []), ("a+", "general", "Use (see the result above)", ["a"])],
        ),
        (
            '[{"id": "a", "task": "A"}, {"id": "b", "task": "A"}, {"id": "c", "task": "C", "depends_on": ["b"]}]',
            [("a", "general", "A", []), ("c", "general", "C", ["a"])],
        ),
        ('{"tool": "calculate", "arguments": {"n": "2+2"}}', [("1", "general", 'calculate({"n":"2+2"})', [])]),
        ("[" * 5000, []),
    ],
    ids=range(9),
)
async def test_plan_parser_accepts_malformed_replies(reply, expected):
    assert [(t.id, t.category, t.task, t.depends_on) for t in (await parse_plan(reply, TEMPLATE)).tasks] == expected


@pytest.mark.parametrize("value", [r'"\ud83d"', "1" + "0" * 30, "[" * 300 + "]" * 300], ids=["half", "huge", "deep"])
@pytest.mark.parametrize("prefix", ["", "Here: "])
async def test_parsed_plan_is_always_serializable(value, prefix):
    parsed_plan = await parse_plan(f'{prefix}{{"tool": "calculate", "arguments": {{"n": {value}}}}}', TEMPLATE)
    assert len(orjson.loads(orjson.dumps(parsed_plan))["tasks"]) == (not value.startswith("["))


VALUES = st.sampled_from(["a", "b", "c", "math", "", 1, None, True, ["a", "b"], [["c"]], {"x": 1}])
ITEMS = st.dictionaries(st.sampled_from(["id", "category", "depends_on", "tool", "arguments", "search"]), VALUES)


@seeded_settings
@given(st.lists(ITEMS, max_size=8), st.text(max_size=20))
def test_parsed_plan_is_executable_and_preserves_every_task(items, noise):
    reply = json.dumps({"tasks": [item | {"task": f"Job {index}."} for index, item in enumerate(items)]})
    tasks = asyncio.run(parse_plan(reply, TEMPLATE)).tasks
    assert len(tasks) == len({task.id for task in tasks}) == min(len(items), 4)
    assert all(f"Job {index}." in "".join(task.task for task in tasks) for index in range(len(items)))
    for task_index, task in enumerate(tasks):
        assert task.category in TEMPLATE.experts and set(task.depends_on) <= {t.id for t in tasks[:task_index]}
    assert len(asyncio.run(parse_plan(reply[: len(noise) * 9] + noise, TEMPLATE)).tasks) <= 4


@seeded_settings
@given(
    st.lists(st.sampled_from(["word ", "End. ", "\n\n", "港は静か", "aB3" * 30, " " * 99]), max_size=300),
    st.integers(50, 200),
)
def test_chunks_fit_token_limit_and_cover_text(fragments, tokens):
    text = "".join(f"{fragment}<{index}>" for index, fragment in enumerate(fragments))
    chunks = list(split_chunks(text, tokens))
    assert all(estimate_tokens(chunk) <= tokens and chunk in text for chunk in chunks)
    assert all(any(f"<{index}>" in chunk for chunk in chunks) for index in range(len(fragments)))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("### Task:\nSuggest follow-up questions.\n<chat_history>\nUSER: hi\n</chat_history>", True),
        ("Write a short title for this conversation, in its language.\nUser: hi", True),
        ("### Task:\nRespond to the user query using the provided context, citing <source> tags.", False),
        ("### Task:\nFix the title bar of my app.", False),
        ("Write a title for my essay on the conversation between Socrates and Crito.", False),
        ("Give me a title for the chat feature of our app.", False),
    ],
)
def test_auxiliary_request_detection(text, expected):
    assert is_auxiliary_request(text) == expected


def test_complexity_is_independent_of_word_separators():
    assert [classify_complexity("港は静かだ" * count) for count in (2, 12, 40)] == ["trivial", "moderate", "complex"]


def test_search_query_excludes_pasted_text():
    pasted_text = "Our password is hunter2. " * 20 + "\n```\nkey = 'what?'\n```\n"
    assert build_search_query(f"{pasted_text}Why does nginx return 502? Thanks.") == "Why does nginx return 502?"
