"""Exact arithmetic and equations."""

import re
from decimal import Context, Decimal, Inexact
from typing import Any

import sympy
from sympy.functions.elementary.trigonometric import TrigonometricFunction

from moebus.tools.builtin.expressions import MAX_DIGITS, parse_expression

DISPLAY_DIGITS = 15
MAX_EXACT_CHARS = 100  # a longer fraction or radical is less useful than its decimal value

# In an equation, E and I are more often an energy and a current.
_EQUATION_CONSTANTS = {"pi": sympy.pi, "e": sympy.E}
_CONSTANTS = _EQUATION_CONSTANTS | {"Pi": sympy.pi, "PI": sympy.pi, "E": sympy.E, "I": sympy.I}
_CONSTANTS |= dict.fromkeys(["oo", "inf"], sympy.oo)


def evaluate_expression(expression: str) -> str:
    return _format_value(parse_expression(expression.strip().removesuffix("="), _CONSTANTS))


def solve_equations(equations: list[str], unknowns: list[str]) -> str:
    if not equations or any(re.search("[<>≤≥≠]|!=", equation) for equation in equations):
        raise ValueError("give one or more equations; inequalities are not supported")
    constants = {name: value for name, value in _EQUATION_CONSTANTS.items() if name not in unknowns}
    sides = [
        [parse_expression(side, constants) for side in re.split("==?", equation, maxsplit=1)] for equation in equations
    ]
    symbols = {symbol.name: symbol for pair in sides for side in pair for symbol in side.free_symbols}
    for name in symbols:
        if len(name) > 1 and set(name) <= symbols.keys():
            raise ValueError(f"write {name} as {'*'.join(name)}, or give it another name")
    residuals = [left - sum(right) for left, *right in sides]
    if any(residual.has(sympy.Abs) for residual in residuals):  # which SymPy solves for real numbers only
        real = {symbol: sympy.Symbol(name, real=True) for name, symbol in symbols.items()}
        residuals, symbols = (
            [residual.xreplace(real) for residual in residuals],
            {item.name: item for item in real.values()},
        )

    targets = [symbols[name] for name in sorted(symbols) if not unknowns or name in unknowns]
    if not targets:
        raise ValueError("the equations have none of the unknowns")
    if all(residual.expand() == 0 for residual in residuals):
        return "Every value is a solution."
    # With fewer unknowns than equations, SymPy treats other symbols as constants and reports a conflict.
    others = [symbols[name] for name in sorted(symbols) if symbols[name] not in targets]
    targets += others[: max(0, len(residuals) - len(targets))]
    # For a list of equations, SymPy omits roots that have no closed form.
    solutions = sympy.solve(residuals[0] if len(residuals) == len(targets) == 1 else residuals, targets, dict=True)
    lines = [", ".join(f"{symbol} = {_format_value(value)}" for symbol, value in item.items()) for item in solutions]
    if lines and any(
        periodic.has(*targets) for residual in residuals for periodic in residual.atoms(TrigonometricFunction)
    ):
        lines.append("The equation has a periodic function, so there may be more.")
    return "\n".join(lines) or "No solution was found."


def _format_value(value: Any) -> str:
    if value.has(sympy.zoo, sympy.nan, sympy.AccumBounds):
        raise ValueError("the result is undefined, as in a division by zero")
    if not value.is_number or value.is_infinite or (value.is_Integer and abs(value.p) < 10**MAX_DIGITS):
        return str(value)
    if value.is_Rational:
        if max(abs(value.p), value.q) > 10**MAX_EXACT_CHARS:
            return f"about {_format_decimal(value)}"
        context = Context(prec=40)
        quotient = context.divide(Decimal(value.p), Decimal(value.q))
        if not context.flags[Inexact]:
            return f"{quotient:f}"
    exact = "" if value.has(sympy.Float, sympy.CRootOf) else str(value)
    return (
        f"{exact} (about {_format_decimal(value)})"
        if 0 < len(exact) <= MAX_EXACT_CHARS
        else f"about {_format_decimal(value)}"
    )


def _format_decimal(value: Any) -> str:
    parts = value.evalf(DISPLAY_DIGITS).as_real_imag()
    if not all(part.is_Number for part in parts):
        raise ValueError("no value could be found for this")
    # A part whose digits all cancelled is numerical noise, and has `is_comparable` False.
    real, imaginary = (part if part.is_comparable else 0 for part in parts)
    return str(sympy.sstr(real + imaginary * sympy.I, full_prec=False))
