"""Read the numbers in normalized text exactly, with their signs, separators and units."""

import re
from dataclasses import dataclass
from fractions import Fraction

from replay.scoring.statements import is_negated

CURRENCIES = {
    name: code
    for code, names in {
        "USD": "$ usd dollar dollars",
        "EUR": "€ eur euro euros",
        "GBP": "£ gbp",
        "JPY": "¥ jpy yen",
        "INR": "₹ inr rupee rupees",
    }.items()
    for name in names.split()
}
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12, "dozen": 12}
# Suffixes that may or may not scale the number: 5k is 5,000 or 5 kelvin.
_POSSIBLE_SCALES: dict[str, int | Fraction] = {
    "k": 10**3,
    "K": 10**3,
    "M": 10**6,
    "B": 10**9,
    "bn": 10**9,
    "cents": Fraction(1, 100),
}
_NOT_UNITS = "a|an|and|or|to|of|as|at|is|are|was|for|the|by|on|with|each|so|but|if|more|left|total|in(?= \\w)"
_UNIT_WORD = r"[^\W\d_]{1,20}+(?:\^\{?-?\d\}?)?"
_QUANTITY = re.compile(
    rf"""
    (?<![A-Za-z\d_.])
    (?P<sign>(?<![\w)}}%])-\ ?(?<![\d)]\ -\ )|\b(?<!\d\ )(?:minus|negative)\ )?
    (?P<currency>[$€£¥₹]\ ?|(?:USD|EUR|GBP)\ )?(?P<inner_sign>(?<=[$€£¥₹])-)?
    (?:
        (?:(?P<whole>\d{{1,30}})(?:\ |(?=\\)))?
        (?:(?P<numerator>\d{{1,30}})\ ?/\ ?(?P<denominator>\d{{1,30}})(?![.,]?\d)
          |\\frac\{{(?P<latex_numerator>-?\d{{1,30}})\}}\{{(?P<latex_denominator>\d{{1,30}})\}})
      | (?P<digits>\d{{1,3}}(?:[\ ']\d{{3}}){{1,9}}(?!\d)(?:[.,]\d{{1,30}})?|\d{{1,200}}(?:[.,]\d{{1,200}}){{0,12}}
          |\.\d{{1,200}})(?!\d)
        (?:(?:[eE]|\ ?(?:[x×*·]|\\times|\\cdot)\ ?10\^)\{{?(?P<exponent>[-+]?\d{{1,3}})(?!\d)\}}?)?
    )
    (?:\ (?P<scale>(?i:{"|".join(_SCALES)}))\b)?
    (?:\ ?(?P<unit>%|(?<=\d)a\b|[$€£¥₹](?!\ ?\d)|°\ ?[CF]\b|°|per\ ?cent\b
        |(?!(?:{_NOT_UNITS}|minus|negative|x)\b)(?:(?:square|cubic|degrees?)\ (?!(?:{_NOT_UNITS})\b))?
         {_UNIT_WORD}(?:(?:/|\ per\ ){_UNIT_WORD}){{0,2}}))?
    """,
    re.VERBOSE,
)
_OPERATOR = r"[-+*/^×÷·±√π:]|\\[a-z]{2,12}|\b(?:x|times|plus|minus|divided by|mod|sqrt|pi)\b"
_OPERATOR_BEFORE = re.compile(
    rf"(?:(?:[\d)}}%]|\b[a-z]) ?(?!: )(?:{_OPERATOR})|[±√^]|\\[a-z]+|\b(?:sqrt|log|ln|sin|cos|tan)|[}}_]\{{)[ ({{]*$"
)
_OPERATOR_AFTER = re.compile(rf"\)* ?(?:(?!: )(?:{_OPERATOR}) ?[-$(\d\\{{√]|[π√^]|\\[a-z]|[-+*/] [a-z]\b)|[x(_]")
_OPERATION_WORDS_BEFORE = re.compile(r"\b(?:(?:root|half|third|quarter|square|cube|power) of|twice) $", re.IGNORECASE)
# Variables and operations that the pattern takes for a unit.
_ALGEBRAIC_UNITS = re.compile(
    r"(?:[abinyzπ]|pi|sqrt|squared|cubed|factorial|halves|thirds"
    r"|(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand)ths)(?:\^.*)?"
)
_SMALL_NUMBERS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORD_VALUES = {word: value for value, word in enumerate(_SMALL_NUMBERS.split())} | {
    word: 10 * value for value, word in enumerate(_TENS.split(), 2)
}
_NUMBER_WORDS = re.compile(
    rf"(?<!no )(?<!the )\b(?:({_TENS.replace(' ', '|')})[- ])?({'|'.join(_WORD_VALUES)})\b"
    r"(?![- ](?:of|half|third|quarter|\w+ths?\b(?<!month)(?<!months)|and an?\b))",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Quantity:
    value: Fraction
    unit: str  # "%", a currency code, the word after the number, or empty
    decimal_places: int
    alternatives: tuple[Fraction, ...]  # less likely readings, such as 4250 for "4.250"
    start: int
    end: int
    is_operand: bool  # part of an expression, a range or a time
    is_negated: bool


def find_quantities(text: str) -> list[Quantity]:
    return [quantity for match in _QUANTITY.finditer(text) if (quantity := _read_quantity(match))]


def parse_quantity(text: str) -> Quantity | None:
    """Return the quantity that is all of `text`. Digits with a leading zero are an identifier."""
    if re.match(r"0\d", text):
        return None
    match = _QUANTITY.fullmatch(text.removeprefix("+"))
    quantity = _read_quantity(match) if match else None
    return quantity if quantity and not quantity.is_operand else None


def replace_number_words(text: str) -> str:
    """Write the English numbers below 100 as digits."""
    return _NUMBER_WORDS.sub(lambda match: str(sum(_WORD_VALUES[w.lower()] for w in match.groups() if w)), text)


def compare_values(answer: Quantity, gold: Quantity) -> bool | None:
    """Compare two quantities whose units need no conversion. A bare number takes the other's unit."""
    if answer.value == gold.value:
        if answer.unit == "k" != gold.unit:  # 5k is probably 5,000
            return None
        bare = gold if answer.unit == "%" else answer if gold.unit == "%" else None
        return None if bare and not bare.unit and 0 < abs(bare.value) < 1 else True  # 0.25% or 25% for 0.25
    if (answer.unit == "%") != (gold.unit == "%"):
        answer_ratio, gold_ratio = (side.value / 100 if side.unit == "%" else side.value for side in (answer, gold))
        if answer_ratio == gold_ratio:
            return True
        if _is_rounded(answer_ratio, gold_ratio, answer.decimal_places + 2 * (answer.unit == "%")):
            return None
    for one, other in ((answer, gold), (gold, answer)):
        if other.value in one.alternatives or _is_rounded(one.value, other.value, one.decimal_places):
            return None
    return False


def _is_rounded(rounded: Fraction, exact: Fraction, decimal_places: int) -> bool:
    """Whether `rounded` approximates `exact`. Such a pair is unscored, since only the question says if that counts."""
    error = abs(rounded - exact)
    return decimal_places > 0 and error < Fraction(1, 10**decimal_places) and error < abs(exact) / 20


def _read_quantity(match: re.Match[str]) -> Quantity | None:
    decimal_places, alternatives = 0, []
    if match["digits"]:
        if not (readings := _read_digits(match["digits"])):
            return None
        decimal_places = len(readings[0].partition(".")[2])
        value, *alternatives = (Fraction(reading) * Fraction(10) ** int(match["exponent"] or 0) for reading in readings)
    elif denominator := int(match["denominator"] or match["latex_denominator"]):
        value = int(match["whole"] or 0) + Fraction(int(match["numerator"] or match["latex_numerator"]), denominator)
    else:
        return None
    if match["scale"]:
        alternatives.append(value)  # the question may ask for the answer in millions
        value *= _SCALES[match["scale"].casefold()]
    unit = re.sub(r"[{}]|(?<=°) ", "", match["unit"] or "")
    if unit in _POSSIBLE_SCALES:
        alternatives.append(value * _POSSIBLE_SCALES[unit])
    sign = -1 if match["sign"] or match["inner_sign"] else 1
    text, start, end = match.string, match.start(), match.end()
    number_end = match.start("unit") if unit else end
    is_operand = bool(
        _OPERATOR_BEFORE.search(text[max(0, start - 20) : start])
        or _OPERATION_WORDS_BEFORE.search(text[max(0, start - 20) : start])
        or _OPERATOR_AFTER.match(text, end)
        or _OPERATOR_AFTER.match(text, number_end)
        or _ALGEBRAIC_UNITS.fullmatch(unit)
    )
    unit = "%" if unit in ("percent", "per cent") else (match["currency"] or unit).strip()
    signed_alternatives = tuple(sign * reading for reading in alternatives)
    unit = CURRENCIES.get(unit.lower(), unit)
    return Quantity(
        sign * value, unit, decimal_places, signed_alternatives, start, end, is_operand, is_negated(text, start, end)
    )


def _read_digits(digits: str) -> list[str]:
    """Return the readings in Python's notation, the English one first. A date or a version number has none."""
    digits = re.sub("[ ']", "", digits)
    readings = []
    if re.fullmatch(r"(?:\d*|[1-9]\d{0,2}(?:,\d{2,3})*,\d{3})(?:\.\d+)?", digits):
        readings.append(digits.replace(",", ""))
    if re.fullmatch(r"(?:\d+|[1-9]\d{0,2}(?:\.\d{3})+)(?:,\d+)?", digits):
        readings.append(digits.replace(".", "").replace(",", "."))
    return list(dict.fromkeys(readings))
