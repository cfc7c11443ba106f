import asyncio
import re
import sys
from fractions import Fraction

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from moebus.tools.builtin.process_pool import ToolProcessPool
from replay.scoring.scorer import MAX_TEXT_CHARS, AnswerScorer
from tests.support.running import ROOT

CORRECT, WRONG, UNSCORED = True, False, None


@pytest.fixture(scope="module")
def score_reply():
    """One scorer for the module, since its worker process takes seconds to import SymPy."""
    scorer = AnswerScorer()
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        yield lambda *arguments: runner.run(scorer.score_reply(*arguments))
        runner.run(scorer.aclose())


NUMBERS = [
    ("6 times 7 is **42**.", "42", CORRECT),
    ("42 is too large, so it is 41.", "42", WRONG),
    ("It is 142.", "42", WRONG),
    ("It is 42.5", "42", WRONG),
    ("Zero: 0", "0", CORRECT),
    (r"\boxed{18}", "9 * 2 = 18\n#### 18", CORRECT),
    (r"\boxed{025}", "025", CORRECT),
    (r"\boxed{25}", "025", UNSCORED),
    (r"\boxed{26}", "025", WRONG),
    (r"\boxed{5!}", "5", UNSCORED),
    ("Answer: 2 hours 30 minutes", "2", UNSCORED),
    ("About .5", "0.5", CORRECT),
    ("A hexagon has six sides.", "6", CORRECT),
    ("A hexagon has five sides.", "6", WRONG),
    ("Two thirds of them.", "2", UNSCORED),
    ("Es sind sechs.", "6", UNSCORED),
    ("I do not know.", "0", WRONG),
    ("", "0", WRONG),
    ("The answer is 12, since 3 x 4 leaves 0.", "12", CORRECT),
    ("The answer is 12 apples in 3 baskets.", "3", WRONG),
    ("**Answer:**\n\n12", "12", CORRECT),
    (r"So \boxed{7} of the 9 remain.", "7", CORRECT),
    ("3 + 4 is easy.\n#### 7", "7", CORRECT),
    ("#### 1. Add them\nSo there are 7.", "7", CORRECT),
    ('```json\n{"answer": "7", "confidence": 0.9}\n```', "7", CORRECT),
    ('{"reasoning": "The answer is 7.", "answer": 8}', "7", WRONG),
    ("There are 42 apples, in 3 baskets.", "42", UNSCORED),
    ("There are 42 apples, in 3 baskets.", "3", UNSCORED),
    ("There are 42 apples, in 3 baskets.", "7", WRONG),
    ("There are 42 apples. They fill 3 baskets.", "3", UNSCORED),
    ("See pages 3-5", "5", UNSCORED),
    ("It starts at 3:30.", "30", UNSCORED),
    ("The answer is 41 or 42.", "41", UNSCORED),
    ("x = 3 or x = 4", "4", UNSCORED),
    (r"\boxed{3} or \boxed{4}", "4", UNSCORED),
    ("It is more than 42.", "42", UNSCORED),
    ("The answer is 42. Wait, that counts one twice, so it is 41.", "42", WRONG),
    ("The answer is not 42.", "42", WRONG),
    ("The answer is 41, not 42.", "42", WRONG),
    ("It is not 41; it is 42.", "42", CORRECT),
    ("I don't think that it is 42.", "42", UNSCORED),
    # Signs
    ("It falls to −5.", "-5", CORRECT),
    ("It falls to -5.", "5", WRONG),
    ("It falls to 5.", "-5", WRONG),
    ("It is minus 5 degrees.", "-5", CORRECT),
    ("The balance is -$5.", "-5", CORRECT),
    ("The balance is $-5.", "5", WRONG),
    ("Result:\n- 5 apples", "5", CORRECT),
    (r"\boxed{-\frac{1}{2}}", "-0.5", CORRECT),
    (r"\boxed{\pm 5}", "5", WRONG),
    ("The answer is –5.", "5", WRONG),
    ("Apples – 5", "5", CORRECT),
    ("He loses $5.", "-5", UNSCORED),
    ("It is 5 degrees below zero.", "-5", UNSCORED),
    # Separators, currency and magnitudes
    ("The total is $1,250.00.", "1250", CORRECT),
    (r"\boxed{\$4{,}250}", "4250", CORRECT),
    (r"\boxed{4\,250}", "4,250", CORRECT),
    ("Das sind 4.250,50 €.", "4250.5", CORRECT),
    ("Es sind 3,5.", "3.5", CORRECT),
    ("Es sind 4.250.", "4250", UNSCORED),
    ("It costs 42 dollars.", "$42", CORRECT),
    ("It costs €42.", "$42", WRONG),
    ("The answer is $42$.", "€42", CORRECT),
    ("About 2.5 million people.", "2500000", CORRECT),
    ("About 2.5 million people.", "2.5", UNSCORED),
    (r"\boxed{1.5 \times 10^{3}}", "1500", CORRECT),
    ("It is 2e-9.", "1e-9", WRONG),
    # Fractions and percentages
    (r"\boxed{\frac{1}{4}}", "0.25", CORRECT),
    (r"\boxed{\frac{3}{8}}", "3", WRONG),
    ("It is 3/8.", "8", WRONG),
    ("It is 6/16.", r"\dfrac38", CORRECT),
    ("It takes 1½ cups.", "1.5", CORRECT),
    (r"\boxed{2\frac{1}{2}}", "5/2", CORRECT),
    ("It is 0.333.", "1/3", UNSCORED),
    ("It is 0.4.", "1/3", WRONG),
    ("It is 25%.", "0.25", CORRECT),
    (r"\boxed{25\%}", "25", CORRECT),
    ("It is 1/4.", "25 percent", CORRECT),
    ("It is 0.25%.", "25%", WRONG),
    ("It is 0.25%.", "0.25", UNSCORED),
    # Units
    (r"\boxed{12 \text{ cm}^2}", "12", CORRECT),
    (r"\boxed{90^\circ}", "90", CORRECT),
    ("It is 5.", "5 km", CORRECT),
    ("It is 5 kilometres.", "5 km", CORRECT),
    ("It is 5,000 m.", "5 km", CORRECT),
    ("It is 5 miles.", "5 km", WRONG),
    ("It is 5 kg.", "5 km", WRONG),
    ("It is 5 ms.", "5 m", WRONG),
    ("It is 3.11 miles.", "5 km", UNSCORED),
    ("It boils at 212 °F.", "100 °C", CORRECT),
    ("It takes 1 hour 30 minutes.", "90 minutes", UNSCORED),
    ("She has 5 pears.", "5 apples", UNSCORED),
    # Equations and expressions
    ("Answer: 140 + 23 = 163", "163", CORRECT),
    ("Answer: 140 + 23 = 163", "140", WRONG),
    ("He gets 1/4 of 80, which is 80 - 60 = 20 votes.", "20", CORRECT),
    ("Answer: 140 + 23", "163", CORRECT),
    ("Answer: 163 (140 + 23)", "163", CORRECT),
    (r"\boxed{x = 5}", "5", CORRECT),
    ("x ≠ 5", "5", WRONG),
    ("The square root of 2", "2", UNSCORED),
    ("It is 5 squared.", "5", UNSCORED),
    ("It takes 5 months.", "5", CORRECT),
    (r"\boxed{10_2}", "10", UNSCORED),
    ("It is 5k.", "5", UNSCORED),
    (r"\boxed{5a}", "5", UNSCORED),
    ("It is 2³.", "8", CORRECT),
    ("It is 2³.", "23", WRONG),
    (r"\boxed{9\sqrt{2}}", "9", WRONG),
    (r"The area is $4\pi$.", "4", WRONG),
    (r"\boxed{3x}", "3", UNSCORED),
    (r"\boxed{\sqrt{12}}", r"2\sqrt{3}", CORRECT),
    ("The side is 2√3 cm.", r"2\sqrt{3}", CORRECT),
    (r"\boxed{3\sqrt{2}}", r"2\sqrt{3}", WRONG),
    ("It is 3.14.", r"\pi", UNSCORED),
    (r"\boxed{0.00000002}", "10^{-8}", WRONG),
    (r"So we get $(x+1)^2$.", "x^2 + 2x + 1", CORRECT),
    (r"\boxed{(x-1)^2}", "x^2 + 2x + 1", WRONG),
    (r"\boxed{2x - y + 1 = 0}", "y = 2x + 1", CORRECT),
    ("The answer is 5.", "x = 5", CORRECT),
    (r"\boxed{(\frac{1}{2}, 3)}", "(0.5, 3)", CORRECT),
    (r"\boxed{(2, 1)}", "(1, 2)", WRONG),
    (r"\boxed{\frac{1}{}}", r"\sqrt{2}", UNSCORED),
]
LABELS = [
    ("B) Photosynthesis", "B", CORRECT),
    ("A plant makes sugar, so the answer is C.", "C", CORRECT),
    ("A plant makes sugar, so the answer is C.", "A", WRONG),
    ("I think A is right.", "A", CORRECT),
    ("The answer is (I).", "I", CORRECT),
    ("Answer: (b)", "(B)", CORRECT),
    (r"\boxed{\text{D}}", "D", CORRECT),
    ("The answer is a matter of taste.", "A", UNSCORED),
    ("A is wrong. B is correct.", "B", CORRECT),
    ("The answer is not B.", "B", WRONG),
    ("It is not A, it is B.", "A", WRONG),
    ("The answer is A or B.", "A", UNSCORED),
    ("The answer is (A).\nThe answer is (B).", "B", UNSCORED),
    ("The answer is (A). Wait, I misread it. The answer is (B).", "B", CORRECT),
    ("Option A is close. Answer: None of the above.", "A", WRONG),
    ("Answer: A, C", "A", UNSCORED),
    ("A) Roots\nB) Leaves\nC) Bark", "A", UNSCORED),
    ("Oranges have vitamin C.", "C", UNSCORED),
    ("No. Yes would be wrong.", "yes", WRONG),
    ("Yes, it does.", "True", CORRECT),
    ("That is not true.", "true", WRONG),
    ("There is no doubt: yes.", "yes", CORRECT),
    ("Yes and no.", "yes", UNSCORED),
    ("Nobody knows.", "no", UNSCORED),
    ('{"Reasoning": "No sequel, no.", "Answer": true}', "True", CORRECT),
    ("The capital is PARIS.", "Paris", CORRECT),
    ("It is Brasília.", "Brasilia", CORRECT),
    ("A comparison of cities.", "Paris", WRONG),
    ("New\nYork, of course", "new york", CORRECT),
    ("It is written in C.", "C++", WRONG),
    ("首都は東京です。", "東京", CORRECT),
    ("It is not Paris; the capital is Lyon.", "Paris", WRONG),
    ("It is not Paris; the capital is Lyon.", "Lyon", CORRECT),
    ("It isn't Lyon but Paris.", "Paris", CORRECT),
    ("Lyon, rather than Paris.", "Paris", WRONG),
    ("Es ist nicht Paris.", "Paris", WRONG),
    ("Paris is not the capital.", "Paris", UNSCORED),
    ("Many say Paris, but it is Lyon.", "Paris", UNSCORED),
    ("Either Paris or Lyon.", "Paris", UNSCORED),
    ("Paris is larger. Answer: Lyon", "Paris", UNSCORED),
    (r"Paris is larger. \boxed{Lyon}", "Paris", WRONG),
    ("The capital of Australia is Sydney. Canberra is a smaller city.", "Canberra", UNSCORED),
    ("Lyon is the capital, while Paris is the largest city.", "Paris", UNSCORED),
    ("It could be Paris, maybe Lyon.", "Paris", UNSCORED),
    ("The capital of France is Paris. It is the largest city on the Seine.", "Paris", CORRECT),
    ("In Paris.", "Paris", CORRECT),
    ("It lies in the east of South Sudan.", "Sudan", UNSCORED),
    (r"\boxed{New Mexico}", "Mexico", UNSCORED),
    ("Answer: carbon monoxide", "carbon", UNSCORED),
    ("Answer: Paris, Lyon, Nice", "Paris", UNSCORED),
    ("Answer: 1, 2, 3, 4", "1, 2, 3", UNSCORED),
    ("The paint is non-toxic.", "toxic", UNSCORED),
    (r"\boxed{-x}", "x", UNSCORED),
    ("Answer: Beatles", "The Beatles", CORRECT),
    ("It was Shakespeare.", "William Shakespeare", UNSCORED),
    ("It was William Blake.", "William Shakespeare", WRONG),
    ("Answer: July 4, 1776", "4 July 1776", UNSCORED),
    ("Zurich", "Zürich", UNSCORED),
    ("It is a hard one. Answer: C", "a", WRONG),
    ("No, wait. Yes, it is.", "no", UNSCORED),
    ("True, it is round, so the claim is false.", "true", UNSCORED),
    ("It was on 4 June.", "4 July", WRONG),
    ("It was on 2020-01-05.", "2020-01-05", CORRECT),
    ("It was on 2020-05-01.", "2020-01-05", WRONG),
    ("It returns [1,-2].", "[1, -2]", CORRECT),
    ("It returns [1, 2].", "[1, -2]", WRONG),
    ("It returns [1, 2, 3].", "[1, 2]", WRONG),
    ('Answer: {"a": 1}', "{'a': 1}", CORRECT),
]


@pytest.mark.parametrize(("reply", "gold", "expected"), NUMBERS + LABELS)
def test_a_reply_is_scored_by_the_answer_that_it_states(score_reply, reply, gold, expected):
    assert score_reply(reply, gold) is expected


def test_the_examples_in_the_docs_are_scored_as_documented(score_reply):
    section = (ROOT / "docs/replay.md").read_text().split("## Gold answers")[1].split("\n## ")[0]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("|")][2:]
    assert rows
    for row in rows:
        (gold,), *columns = (re.findall("`([^`]+)`", cell) for cell in row)
        for replies, expected in zip(columns, (CORRECT, WRONG, UNSCORED), strict=True):
            assert {reply: score_reply(reply, gold) for reply in replies} == dict.fromkeys(replies, expected)


def test_number_from_question_is_not_treated_as_answer(score_reply):
    reply, question = "There are 42 apples, in 3 baskets.", "How many apples are in 3 baskets of 14?"
    assert score_reply(reply, "42", question) is CORRECT
    assert score_reply(reply, "3", question) is UNSCORED


STATEMENTS = ["{}", "The answer is {}.", r"\boxed{{{}}}", "So x = {}", '{{"answer": "{}"}}', "**{}**"]


@st.composite
def format_fraction(draw, value):
    sign, magnitude = draw(st.sampled_from("-−")) if value < 0 else "", abs(value)
    factor = draw(st.integers(1, 9))
    numerator, denominator = magnitude.numerator * factor, magnitude.denominator * factor
    forms = [f"{numerator}/{denominator}", rf"\frac{{{numerator}}}{{{denominator}}}"]
    if (magnitude * 100).denominator == 1:
        decimal = f"{float(magnitude):,.2f}"
        forms += [decimal, decimal.replace(",", ""), decimal.replace(",", "{,}"), rf"\${decimal}", f"{decimal} kg"]
    return sign + draw(st.sampled_from(forms))


@seed(1)
@settings(max_examples=300, deadline=None)
@given(st.integers(-(10**9), 10**9), st.sampled_from([1, 2, 3, 4, 7, 100]), st.sampled_from(STATEMENTS), st.data())
def test_every_notation_of_a_number_equals_that_number_only(score_reply, numerator, denominator, statement, data):
    value = Fraction(numerator, denominator)
    reply = statement.format(data.draw(format_fraction(value)))
    assert score_reply(reply, data.draw(format_fraction(value)).replace(r"\$", "").removesuffix(" kg")) is CORRECT
    assert score_reply(reply, str(value + 1)) is WRONG
    assert score_reply(reply, str(-value)) is (value == 0)


FRAGMENTS = [*"{}()[]$%*-/=,.:\"'\n 019AIx²½", r"\boxed{", r"\frac", "answer is ", '"answer":', "not ", " or ", "e9"]
ARBITRARY_TEXT = st.text() | st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)


@seed(1)
@settings(max_examples=300, deadline=None)
@given(ARBITRARY_TEXT, ARBITRARY_TEXT | st.sampled_from(["1", "A", "yes", "[1]", "5 km", "x + 1"]))
def test_any_reply_and_gold_answer_are_scored_or_unscored(score_reply, reply, gold):
    assert score_reply(reply, gold) in (CORRECT, WRONG, UNSCORED)


@seed(1)
@settings(max_examples=200, deadline=None)
@given(st.text(), st.integers())
def test_the_last_stated_number_outranks_the_text_before_it(score_reply, text, number):
    assert score_reply(f"{text}\nThe answer is {number:,}.", str(number)) is CORRECT
    assert score_reply(f"{text}\nThe answer is {number + 1:,}.", str(number)) is WRONG


@pytest.mark.parametrize("fragment", ["*", " ", "1", "1,", "$a", "{", "A ", "no ", "Paris, ", r"\boxed{", "answer is "])
def test_a_long_repetitive_reply_is_never_correct(score_reply, fragment):
    reply = fragment * (MAX_TEXT_CHARS // len(fragment))
    assert CORRECT not in [score_reply(reply, gold) for gold in ("7", "B", "yes", "Lyon", "[7]", "x^7")]


async def test_an_expression_that_exceeds_the_cpu_limit_is_unscored_and_the_next_is_scored():
    scorer = AnswerScorer(ToolProcessPool(cpu_seconds=2, module="replay.scoring.worker"))
    try:
        assert await scorer.score_reply(r"\boxed{9^{9^{9^{9}}}}", "1") is UNSCORED
        assert await scorer.score_reply(r"\boxed{2^{3}}", "8") is CORRECT
    finally:
        await scorer.aclose()


@pytest.mark.parametrize("wrapper", ["{}", r"1 + \text{{{}}}", r"\frac{{{}}}{{2}}", "2^{{{}}}", "f({})", "1e{}"])
def test_python_in_a_reply_is_not_executed(score_reply, tmp_path, wrapper):
    marker_file = tmp_path / "executed"
    expression = wrapper.format(f"open('{marker_file}','w').write('1')*1")
    for gold in ("1", "x + 1"):
        assert score_reply(rf"\boxed{{{expression}}}", gold) is not CORRECT
    assert not marker_file.exists()


def test_the_replay_process_does_not_import_math_verify(score_reply):
    assert score_reply(r"\boxed{\sqrt{4}}", "2") is CORRECT
    assert "math_verify" not in sys.modules
