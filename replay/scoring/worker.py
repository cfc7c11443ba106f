"""The process that compares expressions and converts units, under the built-in tools' CPU and memory limits.

Math-Verify's own timeouts are off: they use SIGALRM, which cannot interrupt a long integer operation.
"""

import re
import sys
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import math_verify
import pint
import sympy

from moebus.tools.builtin.subprocess_main import serve_calls
from moebus.tools.builtin.units import unit_convert

EXACT_TOLERANCE = 1e-12  # relative, for the error of a float
ROUNDING_TOLERANCE = 0.01  # relative, for a decimal such as 3.14 that stands for an exact value
# Only the LaTeX grammar is used: ExprExtractionConfig passes its input to eval(). With `units`, 2ab would be read as 2.
_EXTRACTION = math_verify.LatexExtractionConfig(
    normalization_config=math_verify.LatexNormalizationConfig(
        basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="all", equations=False
    )
)
_TO_LATEX = [
    (r"\*\*", "^"),
    (r"\^(-?\d+)", r"^{\1}"),
    (r"√ ?(\d+|[a-z])", r"\\sqrt{\1}"),
    (r"√", "sqrt"),
    (r"(?<![\\a-z])(pi|sin|cos|tan|log|ln|exp)\b", r"\\\1 "),
    (r"(?<=\d) x (?=\d)", r" \\times "),
    (r"[$°]", ""),
]


def parse_expression(text: str) -> Any:
    for pattern, replacement in _TO_LATEX:
        text = re.sub(pattern, replacement, text)
    (expression,) = math_verify.parse(
        f"${text}$", [_EXTRACTION], fallback_mode="no_fallback", extraction_mode="first_match", parsing_timeout=None
    )
    return expression


def compare_expressions(answer_text: str, gold_text: str) -> str:
    answer, gold = parse_expression(answer_text), parse_expression(gold_text)
    if isinstance(answer, sympy.Eq) and isinstance(gold, sympy.Expr) and answer.lhs.is_Symbol:
        answer = answer.rhs
    if all(isinstance(operand, sympy.Expr) and operand.is_number for operand in (answer, gold)):
        return _compare_numbers(answer, gold)
    if math_verify.verify(gold, answer, float_rounding=12, timeout_seconds=None, raise_on_error=True):
        return "equal"
    # The grammar reads any stray letter as a variable, so a new variable may be a unit or a word.
    return "different" if answer.free_symbols <= gold.free_symbols else "undecided"


def _compare_numbers(answer: Any, gold: Any) -> str:
    answer_value, gold_value = answer.doit(), gold.doit()
    if answer_value == gold_value:
        return "equal"
    error, magnitude = abs((answer_value - gold_value).evalf(50)), abs(gold_value.evalf(50))
    if not (answer.has(sympy.Float) or gold.has(sympy.Float)):
        return {True: "equal", False: "different", None: "undecided"}[answer_value.equals(gold_value)]
    if error <= magnitude * EXACT_TOLERANCE:
        return "equal"
    return "undecided" if error < magnitude * ROUNDING_TOLERANCE else "different"


def convert_unit(value: str, from_unit: str, to_unit: str) -> str:
    units = [re.sub(r"^degrees? ", "", unit) for unit in (from_unit, to_unit)]
    try:
        return unit_convert(float(Fraction(value)), *units).partition(" = ")[2].split()[0]
    except pint.DimensionalityError:
        return "incompatible"


_FUNCTIONS: dict[str, Callable[..., str]] = {"compare_expressions": compare_expressions, "convert_unit": convert_unit}


def handle_call(name: str, call: Any) -> dict[str, str]:
    try:
        return {"text": _FUNCTIONS[name](*call["arguments"])}
    except Exception as error:  # noqa: BLE001 - ANTLR, SymPy and Pint each raise many types for bad input
        return {"error": type(error).__name__}


if __name__ == "__main__":
    serve_calls(handle_call, float(sys.argv[1]))
