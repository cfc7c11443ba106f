"""Question heuristics, parsing of the learner's replies, and document parsing."""

import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moebus.core.errors import MoebusError
from moebus.memory.graph import documents, fact_extraction
from moebus.memory.graph.passage import Fact, is_contradiction
from moebus.memory.question_heuristics import (
    extract_numbers,
    is_creative,
    is_informational,
    is_time_sensitive,
    may_be_paraphrase,
    normalize_question,
)
from moebus.memory.terms import extract_terms, normalize_entity

seeded_settings = settings(max_examples=150, derandomize=True, deadline=None, database=None)
BIRTH_FACT = Fact("Ada", "was born in", "London")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("What is the capital of France?", "what is the capital of France"),
        ("What's a lemur?", "Please tell me what is a lemur"),
        ("Why don't cats swim?", "why don't cats swim, please?"),
    ],
)
def test_equivalent_questions_have_same_canonical_form(first, second):
    assert normalize_question(first) == normalize_question(second)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Trains from Berlin to Paris?", "Trains from Paris to Berlin?"),
        ("What is 5!", "What is 5"),
        ("What is 1.5 MW in watts?", "What is 1.5 mW in watts?"),
        ("What does ls -R do?", "What does ls -r do?"),
        ("What is Polish?", "What is polish?"),
        ("What is C++?", "What is C?"),
        ("Count the capital letters in Hello", "Count the capital letters in hello"),
        ("if a:\n  b\nc", "if a:\n  b\n  c"),
        ("What is x²?", "What is x2?"),
        ("What is 5 Mmol in mol?", "What is 5 mmol in mol?"),
        ("Where is Split?", "Where is split?"),
        ("Was bedeutet Weg?", "Was bedeutet weg?"),
        ("What is the operator ??", "What is the operator ?"),
        ("It is safe?", "It is safe."),
        ("How long is a   b", "How long is a b"),
        ("WHO funds what?", "Who funds what?"),
    ],
)
def test_canonical_form_preserves_significant_differences(first, second):
    assert normalize_question(first) != normalize_question(second)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("What is 5 + 3?", "How much is 5 plus 3?", True),
        ("Where is France?", "where is france", True),
        ("What is 5 + 3?", "How much is 5 - 3?", False),
        ("Is 5 MW a lot?", "Is 5 mW much?", False),
        ("Integrate x²", "Integrate x³", False),
        ("What is C#?", "What is C?", False),
        ("if a:\n  b\nc", "if a:\n  b\n  c", False),
    ],
)
def test_paraphrase_prefilter_rejects_number_and_symbol_differences(first, second, expected):
    assert may_be_paraphrase(first, second) == expected


def test_numbers_are_parsed_from_digits_and_words():
    assert extract_numbers("Twenty-one of 1,200 pay -3.5 on one day, 2-4") == ["21", "1200", "-3.5", "2", "4"]


@pytest.mark.parametrize(
    ("question", "time_sensitive", "creative", "informational"),
    [
        ("What time is it in Lima?", True, False, True),
        ("Who is the current pope?", True, False, True),
        ("I was born on 3 May 1990. How old am I now?", True, False, True),
        ("Bo had 5 pens and lost 2. How many has he now?", False, False, True),
        ("What is the time complexity of heapsort?", False, False, True),
        ("What day of the week is it?", True, False, True),
        ("¿Qué hora es?", True, False, True),
        ("ŞİMDİ SAAT KAÇ?", True, False, True),
        ("YARIN TATİL Mİ?", True, False, True),
        ("今天是几号？", True, False, True),
        ("Écris un poème", False, True, False),
        ("Generate a strong password", False, True, False),
        ("Tell me a joke", False, True, False),
        ("Can you fix the bug in auth.py?", False, False, False),
        ("Kannst du die Datei ändern?", False, False, False),
    ],
)
def test_question_classification(question, time_sensitive, creative, informational):
    assert (is_time_sensitive(question), is_creative(question), is_informational(question)) == (
        time_sensitive,
        creative,
        informational,
    )


@pytest.mark.parametrize(
    "reply",
    [
        '{"facts": [{"subject": "Ada", "relation": "was born in", "object": "London"}]}',
        'Here:\n```json\n[["Ada", "was born in", "London"], ["Zeus", "rules", "Olympus"], ["Ada", "", "x"]]\n```',
        '{"entities": ["Ada", "London", "Ada"], "relations": [{subject: "Ada", predicate: "was born in", '
        'object: "London"},]',
    ],
)
async def test_fact_parser_accepts_malformed_json_and_drops_unsupported_facts(reply):
    assert await fact_extraction.parse_facts(reply, "Ada was born in London.") == [BIRTH_FACT]


async def test_last_fact_of_truncated_reply_is_dropped():
    reply = '[["Ada", "was born in", "London"], ["Ada", "worked with", "Charles Bab'
    assert await fact_extraction.parse_facts(
        reply, "Ada, born in London, worked with Charles Bab.", is_truncated=True
    ) == [BIRTH_FACT]


@pytest.mark.parametrize(
    ("answer", "triple"),
    [
        # The first three triples are real SmolLM2-135M output.
        ("Frank Herbert wrote Dune. His son Brian Herbert went on.", ["Frank Herbert", "son-in-law", "Brian Herbert"]),
        ("Hello! How can I help you?", ["Hello!", "What?", "How?"]),
        ("Ibuprofen does not cure diabetes.", ["Does ibuprofen cure diabetes?", "true", "benefits"]),
        ("Ibuprofen doesn't cure diabetes.", ["Ibuprofen", "cures", "diabetes"]),
        ("Ibuprofen cures pain. Insulin treats diabetes.", ["Ibuprofen", "cures", "diabetes"]),
    ],
)
async def test_fact_not_stated_in_answer_is_dropped(answer, triple):
    assert (
        fact_extraction.select_sentences(await fact_extraction.parse_facts(json.dumps([triple]), answer), answer)[1]
        == []
    )


def test_stored_passage_quotes_answer_verbatim():
    reversed_fact = Fact("Carthage", "defeated", "Rome")
    assert (
        fact_extraction.select_sentences([reversed_fact], "Sure! Rome defeated Carthage. Anything else?")[0]
        == "Rome defeated Carthage."
    )


@pytest.mark.parametrize(
    ("reply", "score"),
    [("SCORE: 9", 9), ("**Score:** 10/10", 10), ("3", 3), ("Step 9 is wrong.\nScore: 2", 2), ("Score: 85", None)],
)
def test_score_parsing(reply, score):
    assert fact_extraction.parse_score(reply) == score


@seeded_settings
@given(st.text() | st.recursive(st.text(max_size=5) | st.integers(), st.lists).map(json.dumps))
def test_parsers_accept_arbitrary_text(text):
    assert all(normalize_entity(fact.subject) for fact in asyncio.run(fact_extraction.parse_facts(text, text)))
    assert fact_extraction.parse_score(text) in (None, *range(11))
    assert all(term.isalnum() for term in extract_terms(text))
    assert normalize_question(text) or not text


@seeded_settings
@given(st.lists(st.sampled_from(["# Head\n", "word ", "\n\n", "```\n", "x" * 700, "End. ", "\r\n", "長" * 90])))
def test_splitting_loses_no_character(fragments):
    text = "".join(fragments)
    passages = [passage for _, passage in documents.split_passages(text, "title")]
    assert "".join("".join(passages).split()) == "".join(text.split())
    assert all(0 < len(passage) <= documents.PASSAGE_CHARS for passage in passages)


def test_similar_entity_names_have_distinct_keys():
    assert normalize_entity("Hypertension") != normalize_entity("hypotension")
    assert normalize_entity("The Café Müller") == normalize_entity("cafe muller")


def test_contradiction_detection():
    assert is_contradiction(Fact("Ada", "was born in", "Paris", exclusive=True), BIRTH_FACT)
    assert is_contradiction(Fact("ada", "wasn't born in", "London"), BIRTH_FACT)
    assert not is_contradiction(Fact("Ada", "likes", "tea"), Fact("Ada", "likes", "cake"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_decoding_is_independent_of_encoding(encoding):
    encoded = "# Café\r\n\r\nThe crème brûlée costs 5 € – “cheap”.\r\n".encode(encoding)
    passages = list(documents.split_passages(documents.extract_text(encoded, "markdown"), "menu"))
    assert passages == [("Café", "# Café\n\nThe crème brûlée costs 5 € – “cheap”.")]


def test_html_extraction_returns_only_visible_content():
    page = b"<title>Port</title><script>x()</script><nav>Home</nav><p>Tom &amp; <b>Ann</b>\n sail.</p><!-- no -->"
    assert list(documents.split_passages(documents.extract_text(page, "html"), "")) == [
        ("Port", "# Port\n\nTom & Ann sail.")
    ]


@pytest.mark.parametrize(
    ("content", "kind", "cause"),
    [
        (b"%PDF-1.4 broken", "pdf", "cannot be read"),
        (b" \n", "text", "no text"),
        (bytes(range(256)), "text", "not text"),
    ],
)
def test_unreadable_file_error_names_cause(content, kind, cause):
    with pytest.raises(MoebusError, match=cause):
        documents.extract_text(content, kind)
