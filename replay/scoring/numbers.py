"""Score a reply whose gold answer is a quantity or a mathematical expression."""

import re
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

import structlog

from moebus.core.errors import MoebusError
from moebus.tools.builtin.process_pool import ToolProcessPool
from replay.scoring.quantities import (
    CURRENCIES,
    Quantity,
    compare_values,
    find_quantities,
    parse_quantity,
    replace_number_words,
)
from replay.scoring.statements import MAX_STATEMENT_CHARS, NEGATIONS, Statement, split_sentences

log = structlog.get_logger()

_CONCLUSION = re.compile(r"\b(?:so|therefore|thus|hence|in total|altogether|finally)\b", re.IGNORECASE)
_LEADING_REASON = re.compile(r"^(?:since|because|if|after|as|given|with)\b.*?, (?=.*\d)", re.IGNORECASE)
_TRAILING_REASON = re.compile(r"\b(?:since|because)\b|, (?:as|not)\b")
_RELATIVE_CLAUSE = re.compile(r"\b(?:which|where|when)\b")
_PARENTHESIS = re.compile(r"(?<=[\w%]) \([^()=]*\)")
_EQUALS = re.compile(
    r"(?<![<>!])=|\bequals\b|\bwhich (?:is|gives us|gives)(?= -?[$\d])|(?<=\d) (?:is|gives|makes)(?= -?[$\d])"
)
_ALTERNATIVES = re.compile(r"\b(?:or|either|between)\b|\d (?:and|to) -?[$\d]|\d, -?\d|\?")
_BOUND = re.compile(r"(?:\b(?:(?:more|less|fewer|greater) than|at (?:least|most)|over|under|up to)|[<>≤≥]=?) ?$")
_SIGN_WORD = re.compile(r"\b(?:los[est]+|decreas\w+|drop\w*|below|deficit|debt|owes?)\b", re.IGNORECASE)
_FUNCTIONS = "sqrt|pi|sin|cos|tan|log|ln|exp"
# Two or more letters that are neither a function nor next to an operator, as the product in "2ab + c" is.
_PROSE_WORD = re.compile(rf"(?<![^\s])(?<![-+*/=^] )(?!(?:{_FUNCTIONS})\b)[^\W\d_]{{2,}}+(?![(^_]| ?[+*/=]| - )[,:]?")
_MATH = re.compile(r"\\[a-zA-Z{]|[\^√π]|sqrt|[\d)][a-z]?\)? ?[+*] ?[\w(]|\b\d*[a-z] ?[-+*/=<>≤≥] ?-?(?:\d|[a-z]\b)")


def is_expression(gold: str) -> bool:
    return bool(_MATH.search(gold)) and len(_split_expressions(gold)) == 1 and not re.search("['\"]", gold)


async def score_quantity(
    workers: ToolProcessPool, reply: str, statements: Sequence[Statement], gold: Quantity, question: str
) -> bool | None:
    statement = next((item for item in statements if item.is_delimited or _find_asserted(item.text)), None)
    text = statement.text if statement else reply
    input_values = {quantity.value for quantity in find_quantities(question)}
    if is_spelled_out := not re.search(r"\d", text):
        text = replace_number_words(text)
    sentences = [sentence for sentence in split_sentences(text) if _find_asserted(sentence)]
    if not sentences:
        return False if any(compare_values(number, gold) for number in find_quantities(text)) else None
    is_factorial = statement and statement.is_delimited and re.search(r"\d!", text)
    if is_factorial or len(sentences[-1]) > MAX_STATEMENT_CHARS:
        return None
    result = _extract_result(_remove_suffix(sentences[-1], _RELATIVE_CLAUSE) if statement else sentences[-1])
    candidates = _find_asserted(result)
    if any(candidate.is_operand for candidate in candidates):
        expressions = _split_expressions(result)
        if any(parse_quantity(expression) for expression in expressions):  # the operation is in words
            return None
        if len(expressions) != 1 or re.search(rf"\d(?:[-:]\d|_)|{NEGATIONS}", result) or gold.unit == "%":
            return None
        latex = rf"\frac{{{gold.value.numerator}}}{{{gold.value.denominator}}}"
        return await _compare_expressions(workers, expressions[0], latex)
    answer = _select_answer(result, candidates, gold, input_values, is_stated=statement is not None)
    if answer and answer.value == -gold.value > 0 and _SIGN_WORD.search(sentences[-1]):
        return None
    if answer and (statement or _is_conclusion(text, sentences, answer, input_values)):
        return await _compare_quantities(workers, answer, gold)
    # The answer is ambiguous, but it is wrong if every number in the reply differs from `gold`.
    mentioned = _find_asserted(text)
    if is_spelled_out or gold.unit or any(number.is_operand for number in _find_asserted(result)):
        return None
    return False if all(compare_values(number, gold) is False for number in mentioned) else None


async def score_expression(
    workers: ToolProcessPool, reply: str, statements: Sequence[Statement], gold: str
) -> bool | None:
    statement = next(
        (candidate for candidate in statements if candidate.is_delimited or _split_expressions(candidate.text)), None
    )
    text = statement.text if statement else "".join(split_sentences(reply)[-1:])
    if len(text) > MAX_STATEMENT_CHARS or re.search(NEGATIONS, text):
        return None
    if not (statement and statement.is_delimited):
        text = _remove_suffix(_remove_suffix(text, _TRAILING_REASON), _RELATIVE_CLAUSE)
    expressions = _split_expressions(text)
    units, gold_units = _PROSE_WORD.findall(text), _PROSE_WORD.findall(gold)
    if len(expressions) != 1 or (gold_units and units and not set(gold_units) <= set(units)):
        return None
    return await _compare_expressions(workers, expressions[0], _split_expressions(gold)[0])


def _find_asserted(text: str) -> list[Quantity]:
    return [quantity for quantity in find_quantities(text) if not quantity.is_negated]


def _split_expressions(text: str) -> list[str]:
    """Return the runs of mathematical notation between the words of `text`."""
    runs = (run.strip(" .,:;") for run in _PROSE_WORD.split(text))
    return [run for run in runs if re.search(r"\d|\\[a-z]|[-+*/^=<>π]|\bpi\b", run)]


def _extract_result(sentence: str) -> str:
    """Remove the reasons and the calculation that surround a sentence's result."""
    conclusion = _CONCLUSION.split(sentence)[-1]
    sentence = _LEADING_REASON.sub("", (conclusion if _find_asserted(conclusion) else sentence).strip(" ,"))
    sentence = _remove_suffix(sentence, _TRAILING_REASON)
    *steps, result = _EQUALS.split(sentence)
    is_one_chain = not any(re.search(r"\b(?:or|and|but)\b|[,;] ", step) for step in steps[1:])
    result = result.strip() if is_one_chain and find_quantities(result) else sentence
    without_remarks = _PARENTHESIS.sub("", result)
    return without_remarks if _find_asserted(without_remarks) else result


def _remove_suffix(sentence: str, start_pattern: re.Pattern[str]) -> str:
    """Cut `sentence` at the first match of `start_pattern` that follows a number."""
    starts = (match.start() for match in start_pattern.finditer(sentence))
    return sentence[: next((start for start in starts if _find_asserted(sentence[:start])), None)]


def _select_answer(
    result: str, candidates: list[Quantity], gold: Quantity, input_values: set[Fraction], *, is_stated: bool
) -> Quantity | None:
    """Return the one candidate that `result` offers as its answer."""
    if not candidates or _ALTERNATIVES.search(result):
        return None
    if len({candidate.value for candidate in candidates}) > 1:
        if gold.unit or (candidates[0].unit and candidates[1].start == candidates[0].end + 1):  # "1 hour 30 minutes"
            return None
        if is_stated and candidates[0].start == 0 and not re.search(r"\b(?:and|but)\b|[=,;]", result):
            candidates = candidates[:1]
        elif gold.value not in input_values:
            candidates = [candidate for candidate in candidates if candidate.value not in input_values]
        if len({candidate.value for candidate in candidates}) != 1:
            return None
    prefix = result[: candidates[0].start]
    return None if _BOUND.search(prefix) or re.search(NEGATIONS, re.split("[,;]", prefix)[-1]) else candidates[0]


def _is_conclusion(reply: str, sentences: list[str], answer: Quantity, input_values: set[Fraction]) -> bool:
    """Whether the last sentence's number is the answer, and not a remark that follows the answer."""
    *earlier, last = sentences
    if earlier and last not in split_sentences(reply)[-2:]:  # later sentences have no result
        return False
    if _CONCLUSION.search(last) or _EQUALS.search(last):
        return True
    values = [
        number.value for sentence in earlier for number in _find_asserted(sentence) if number.value not in input_values
    ]
    return not values or values[-1] == answer.value


async def _compare_quantities(workers: ToolProcessPool, answer: Quantity, gold: Quantity) -> bool | None:
    units = {re.sub(r"(?<=[a-z]{3})s$", "", quantity.unit) for quantity in (answer, gold)}  # "hours", but not "ms"
    if len(units) == 1 or "" in (answer.unit, gold.unit):
        return compare_values(answer, gold)
    if units <= set(CURRENCIES.values()):
        return False
    if units & {"%", *CURRENCIES.values()}:
        return False if compare_values(answer, gold) is False else None
    converted = await _call_worker(workers, "convert_unit", str(answer.value), answer.unit, gold.unit)
    if converted == "incompatible":
        return False
    if converted is None:
        return None
    value = Fraction(converted)
    if value != gold.value and abs(value - gold.value) < abs(gold.value) / 100:  # a rounded conversion
        return None
    return compare_values(replace(answer, value=value, unit=gold.unit, decimal_places=0, alternatives=()), gold)


async def _compare_expressions(workers: ToolProcessPool, answer: str, gold: str) -> bool | None:
    if answer.replace(" ", "") == gold.replace(" ", ""):
        return True
    verdict = await _call_worker(workers, "compare_expressions", answer, gold)
    return {"equal": True, "different": False}.get(verdict or "")


async def _call_worker(workers: ToolProcessPool, function: str, *arguments: str) -> str | None:
    """Return None if the worker cannot parse the arguments, or reaches its CPU or memory limit."""
    try:
        return await workers.call_tool(function, {"arguments": arguments})
    except MoebusError as error:
        if error.info.code == "unavailable":  # one reply that crashes a worker must not end a paid run
            log.warning("a reply is unscored", cause=str(error))
        return None
