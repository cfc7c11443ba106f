"""Parse mathematical text into a SymPy expression by walking its AST. The text is never executed."""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import sympy

MAX_CHARS = 2000
MAX_DIGITS = 4000
WORKING_DIGITS = 100  # of a power too long to keep exactly, as in interest compounded daily


def _compute_power(base: Any, exponent: Any) -> Any:
    if base.is_negative and exponent.is_Rational and exponent.q % 2:  # the real root, where SymPy takes a complex one
        return (-1 if exponent.p % 2 else 1) * _compute_power(-base, exponent)
    if base.is_Rational and exponent.is_Rational:
        bits = (max(abs(base.p), base.q).bit_length() - 1) * abs(exponent)
        if bits > MAX_DIGITS * 4:
            if base.is_Integer or (exponent * sympy.log(abs(base))).evalf() > WORKING_DIGITS:
                raise ValueError(f"the result would have over {MAX_DIGITS} digits")
            return sympy.Float(base, WORKING_DIGITS) ** exponent
    return base**exponent


def _round_half_up(value: Any, decimals: Any = sympy.S.Zero) -> Any:
    scale = _compute_power(sympy.Integer(10), decimals)
    return sympy.sign(value) * sympy.floor(abs(value) * scale + sympy.S.Half) / scale


_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _compute_power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_SYMPY_NAMES = (
    "sqrt exp log sin cos tan asin acos atan atan2 sinh cosh tanh floor factorial binomial "
    "diff integrate limit summation simplify expand factor"
)
_FUNCTIONS: dict[str, Callable[..., Any]] = {name: getattr(sympy, name) for name in _SYMPY_NAMES.split()} | {
    "abs": sympy.Abs,
    "ceil": sympy.ceiling,
    "comb": sympy.binomial,
    "perm": sympy.ff,
    "ln": sympy.log,
    "log2": lambda x: sympy.log(x, 2),
    "log10": lambda x: sympy.log(x, 10),
    "min": sympy.Min,
    "max": sympy.Max,
    "gcd": lambda *values: sympy.gcd_list(values),
    "lcm": lambda *values: sympy.lcm_list(values),
    "mod": operator.mod,
    "pow": _compute_power,
    "root": lambda x, n: _compute_power(x, 1 / n),
    "cbrt": lambda x: _compute_power(x, sympy.Rational(1, 3)),
    "radians": sympy.rad,
    "degrees": sympy.deg,
    "round": _round_half_up,
}
_RANGE_FUNCTIONS = ("integrate", "summation")
_SYMBOL_TABLE = str.maketrans({"^": "**", "×": "*", "·": "*", "÷": "/", "−": "-", "π": "(pi)", "∞": "oo"})
_SUPERSCRIPT_TABLE = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_NUMBER = r"(?<![\w.])(?!0[xob][\da-fA-F])(?>[\d.]+(?:[eE][+-]?\d+)?)"  # with its exponent, so that 2e3 stays whole
# Rewrites from mathematical notation to Python syntax, applied in order.
_REWRITES: list[tuple[re.Pattern[str], Any]] = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        ("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda raised: "**" + raised[0].translate(_SUPERSCRIPT_TABLE)),
        (r"(?<![\w.])0+(?=\d)", ""),
        (r"\b(?:math|sympy|np)\.", ""),
        (rf"({_NUMBER})% ?(?:of\b|\*(?!\*))", r"(\1/100)*"),
        (rf"(?<!\*)\* ?({_NUMBER})%(?! ?[\w(])", r"*(\1/100)"),
        (r"(?<![\w.])(\d+)!(?![!=])", r" factorial(\1)"),
        (rf"({_NUMBER}) ?x ?(?=\d)", r"\1*"),
        (r"(?<=[\w)]) mod ", " % "),
        (rf"({_NUMBER}|\)) *(?=[^\W\d_]|\()", r"\1*"),  # 2x, 2(x + 1) and (x + 1)(x - 1)
        (r"\b([a-ei-z]) ?\(", r"\1*("),  # but f, g and h are functions
    )
]
_THOUSANDS = re.compile(r"(?<![\w.])\d{1,3},\d{3}(?!\d)")
_PERCENT = re.compile(r"\d%(?! ?[\w(])")


def parse_expression(text: str, constants: Mapping[str, Any]) -> Any:
    if len(text) > MAX_CHARS:
        raise ValueError(f"an expression may have {MAX_CHARS} characters")
    source = " ".join(text.translate(_SYMBOL_TABLE).split())
    if _THOUSANDS.search(source):  # log(1,000) could be one number or two
        raise ValueError("write numbers without commas, and put a space after a comma that separates two of them")
    for pattern, replacement in _REWRITES:
        source = pattern.sub(replacement, source).strip()
    if _PERCENT.search(source):  # 200 + 10% is ambiguous: 220 or 200.1
        raise ValueError("write a percentage as a decimal, such as 200 * 1.1")

    def build_node(node: ast.expr, *, may_be_range: bool = False) -> Any:
        match node:
            case ast.Constant(int(value)) if not isinstance(value, bool):
                return sympy.Integer(value)
            case ast.Constant(float()):  # from the digits, so that 0.1 is one tenth
                digits, _, exponent = (ast.get_source_segment(source, node) or "").lower().partition("e")
                return sympy.Rational(digits) * _compute_power(sympy.Integer(10), sympy.Integer(int(exponent or 0)))
            case ast.Name(name) if name[0].isalpha() and name not in _FUNCTIONS:
                return constants.get(name, sympy.Symbol(name))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](build_node(left), build_node(right))
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](build_node(operand))
            case ast.Tuple(items) if may_be_range:
                return sympy.Tuple(*map(build_node, items))
            case ast.Tuple():
                raise ValueError("give one expression, and write numbers without commas")
            case ast.Call(ast.Name(name), arguments, []) if (name := name.lower()) in _FUNCTIONS:
                return _call_function(
                    name, [build_node(argument, may_be_range=name in _RANGE_FUNCTIONS) for argument in arguments]
                )
        raise ValueError(f"'{ast.unparse(node):.60}' is not allowed. Use numbers, letters and {', '.join(_FUNCTIONS)}")

    try:
        if "#" in source:  # Python would drop the rest as a comment
            raise SyntaxError
        return build_node(ast.parse(source, mode="eval").body)
    except SyntaxError:
        raise ValueError(f"cannot read '{text:.60}'. Write it like 2*x^2 + sqrt(3), with no units") from None
    except RecursionError, MemoryError:
        raise ValueError("the expression is too large or too deeply nested") from None


def _call_function(name: str, arguments: list[Any]) -> Any:
    if name in _RANGE_FUNCTIONS and len(arguments) == 4 and arguments[1].is_Symbol:  # integrate(f, x, 0, 1)
        arguments = [arguments[0], sympy.Tuple(*arguments[1:])]
    if name == "sqrt" and len(arguments) > 1:  # SymPy takes the second as a flag, so sqrt(1,5) would be 1
        raise ValueError("sqrt takes one number, written without commas")
    if name == "factor" and len(arguments) == 1 and arguments[0].is_Integer:
        return sympy.Symbol(str(sympy.factorint(arguments[0], visual=True)))  # a product would be multiplied out
    if name == "limit" and len(arguments) == 3 and arguments[2].is_finite:  # SymPy defaults to the right-hand limit
        return sympy.limit(*arguments, dir="+-")
    return _FUNCTIONS[name](*arguments)
