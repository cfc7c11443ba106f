"""Results of the built-in tools, run in-process. test_process_pool.py covers their resource limits."""

import builtins
import json
import re
from fractions import Fraction

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from moebus.config.pipeline import PipelineSettings
from moebus.tools.builtin import definitions
from moebus.tools.builtin.subprocess_main import run_tool
from tests.support.running import ROOT


def call_tool(name, *values, **keyword_arguments):
    """Return the tool's text, or its error message prefixed with `error: `."""
    reply = run_tool(
        name, dict(zip(definitions.build_tool(name).parameters["properties"], values, strict=False)) | keyword_arguments
    )
    return reply.get("text") or f"error: {reply['error']}"


@pytest.mark.parametrize(
    ("expression", "expected"),
    {
        "0.1 + 0.2": "0.3",
        "2^100": str(2**100),
        "-2^2": "-4",
        "1/3": "1/3 (about 0.333333333333333)",
        "1234567.891 * 7654321.123": "9449779085858.861593",
        "sqrt(8) * sqrt(2)": "4",
        "sqrt(2)": "sqrt(2) (about 1.4142135623731)",
        "cbrt(-8)": "-2",
        "(-8)^(2/3)": "4",
        "(1 + 0.05/365)^(365*30)": "about 4.48122868852452",
        "factorial(2000)": "about 3.31627509245063e+5735",
        "sin(1)^2 + cos(1)^2 - 1": "-1 + cos(1)**2 + sin(1)**2 (about 0)",
        "sin(radians(30))": "0.5",
        "log(8, 2) + log10(1000)": "6",
        "round(2.5) + round(1250, -2) + round(0.125, 2)": "1303.13",
        "15% of 80": "12",
        "80 * 15%": "12",
        "10 % 3 + (7 mod 4)": "4",
        "5! ÷ 4 × 2 − 1 =": "59",
        "3 x 4": "12",
        "007 + 0x10 + 2e3 + 10.05": "2033.05",
        "2¹⁰ + 10⁻¹": "1024.1",
        "2(3 + 4)\n+ math.sqrt(4)": "16",
        "factor(360)": "2**3*3**2*5**1",
        "gcd(12, 180)": "12",
        "expand(x(x + 1)(x - 1))": "x**3 - x",
        "diff(2x^3, x)": "6*x**2",
        "integrate(2x, x, 0, 3) + summation(k, (k, 1, 100))": "5059",
    }.items(),
)
def test_calculate(expression, expected):
    assert call_tool("calculate", expression) == expected


@pytest.mark.parametrize(
    ("expression", "reason"),
    {
        "9**9**9": "over 4000 digits",
        "1e999999999": "over 4000 digits",
        "1.5^100000 % 7": "over 4000 digits",
        "round(1/3, 10^9)": "over 4000 digits",
        "1/0": "undefined",
        "limit(1/x, x, 0)": "undefined",
        "20% - 5": "as a decimal",
        "200 + 10%": "as a decimal",
        "log(1,000)": "without commas",
        "sqrt(1,5)": "without commas",
        "(1, 2) * 3": "without commas",
        "2 + 2 # 3": "cannot read",
        "": "cannot read",
        "f(2)": "not allowed",
        "-" * 1900 + "1": "too deeply nested",
        "1" * 2001: "2000 characters",
    }.items(),
    ids=lambda text: text[:20],
)
def test_calculate_rejects_ambiguous_or_oversized_expression(expression, reason):
    assert call_tool("calculate", expression).startswith("error: ") and reason in call_tool("calculate", expression)


def _combine_expressions(left, operator, right):
    (a, x), (b, y) = left, right
    operator = "+" if operator == "/" and not y else operator
    return (
        f"({a} {operator} {b})",
        x + y if operator == "+" else x - y if operator == "-" else x * y if operator == "*" else x / y,
    )


NUMBERS = st.decimals(-1000, 1000, places=2).map(lambda number: (f"{number:f}", Fraction(number)))
EXPRESSIONS = st.recursive(
    NUMBERS, lambda inner: st.builds(_combine_expressions, inner, st.sampled_from("+-*/"), inner), max_leaves=8
)


@given(EXPRESSIONS)
@settings(derandomize=True, deadline=None, database=None, max_examples=150)
def test_arithmetic_agrees_with_fractions(case):
    text, value = case
    assert Fraction(call_tool("calculate", text).split()[0]) == value


@pytest.mark.parametrize(
    ("equations", "unknowns", "expected"),
    [
        (["x + y = 3", "x^2 = 4"], [], "x = -2, y = 5\nx = 2, y = 1"),
        (["x + y = 3", "x - y = 1"], ["x"], "x = 2, y = 1"),
        (["V = I*R"], ["R"], "R = V/I"),
        (["E == m*c^2"], ["m"], "m = E/c**2"),
        (["e + 1 = 3"], ["e"], "e = 2"),
        (["abs(x - 1) = 3"], [], "x = -2\nx = 4"),
        (["2(x + 1) = 2x + 2"], [], "Every value is a solution."),
        (["x + 1 = x"], [], "No solution was found."),
        (["tan(x) = 0"], [], "x = 0\nThe equation has a periodic function, so there may be more."),
        (["xy = 6", "x + y = 5"], [], "error: write xy as x*y, or give it another name"),
        (["x >= 3"], [], "error: give one or more equations; inequalities are not supported"),
        (["x = 3"], ["y"], "error: the equations have none of the unknowns"),
    ],
)
def test_solve_equation(equations, unknowns, expected):
    assert call_tool("solve_equation", equations, unknowns) == expected


def test_roots_without_closed_form_are_returned_as_decimals():
    roots = call_tool("solve_equation", ["x^5 - x + 1 = 0"]).splitlines()
    assert len(roots) == 5 and roots[0] == "x = about -1.16730397826142"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((212, "degF", "Celsius"), "100 degree_Celsius"),
        ((32, "F", "C"), "0 degree_Celsius"),
        ((100, "celsius", "F"), "212 degree_Fahrenheit"),
        ((60, "Hz", "rpm"), "3600 revolutions_per_minute"),
        ((90, "rpm", "1/min"), "90 1 / minute"),
        ((1, "Hz", "rad/s"), "6.28318530718 radian / second"),
        ((2, "kHz", "1/s"), "2000 1 / second"),
        ((60, "Bq", "1/s"), "60 1 / second"),
        ((60, "Hz", "baud"), "60 baud"),
        ((3.6, "C", "mAh"), "1 milliampere_hour"),
        ((60, "mph", "km/h"), "96.56064 kilometer / hour"),
        ((1, "mb", "KB"), "1000 kilobyte"),
        ((8, "Mb", "MB"), "1 megabyte"),
        ((1, "GiB", "MiB"), "1024 mebibyte"),
        ((1, "ft2", "square meters"), "0.09290304 meter ** 2"),
        ((128, "fl oz", "gallon"), "1 gallon"),
        ((1, "Calorie", "J"), "4184 joule"),
        ((1, "Mm", "mm"), "1000000000 millimeter"),
    ],
)
def test_unit_convert(arguments, expected):
    assert call_tool("unit_convert", *arguments).endswith(f" = {expected}")


def test_statistics_are_exact():
    statistics = dict(line.split(": ") for line in call_tool("statistics_calc", [2, 4, 4, 4, 5, 5, 7, 9]).splitlines())
    assert statistics == {
        "count": "8",
        "sum": "40",
        "mean": "5",
        "median": "4.5",
        "mode": "4",
        "min": "2",
        "max": "9",
        "range": "7",
        "population variance": "4",
        "population stdev": "2",
        "sample variance": "4.57142857142857",
        "sample stdev": "2.13808993529940",
    }
    assert "sum: 0.3\n" in call_tool("statistics_calc", [0.1, 0.2])
    assert "sum: 9007199254740994\n" in call_tool("statistics_calc", [2**53 + 1, 1])
    assert call_tool("statistics_calc", [2, 2, 1, 1, 3]).endswith("mode: 1, 2")
    assert call_tool("statistics_calc", [1, 2, 3]).endswith("mode: none")


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (("date_diff", "2024-01-31", "2024-03-01"), "30 days or 720 hours in all (1 months, 1 days)"),
        (("date_diff", "2024-01-01T00:00+06:00", "2024-01-01T00:00Z"), "0.25 days or 6 hours in all (6 hours)"),
        (("date_add", "2024-01-31", None, 1), "2024-02-29 (Thursday, ISO week 9)"),
        (("date_add", "2021-01-10", 0, 0, -1), "2021-01-03 (Sunday, ISO week 53)"),
        (("date_add", "2024-01-31T10", 0, 0, 0, 1, 2, 30), "2024-02-01T12:30:00 (Thursday, ISO week 5)"),
        (
            ("timezone_convert", "2024-07-01T20:00", "america/new york", "Asia/Tokyo"),
            "2024-07-02T09:00:00+09:00 (Tuesday, JST)",
        ),
        (("timezone_convert", "2024-07-01T12:00", "UTC+5:30", "utc"), "2024-07-01T06:30:00+00:00 (Monday, UTC)"),
        (
            ("timezone_convert", "2024-10-27T02:30", "Europe/Berlin", "UTC"),
            "2024-10-27T00:30:00+00:00 (Sunday, UTC) or 2024-10-27T01:30:00+00:00 (Sunday, UTC)",
        ),
    ],
)
def test_date_tools(call, expected):
    assert call_tool(*call) == expected


@pytest.mark.parametrize(
    ("cidr", "expected"),
    {
        "10.0.1.40/27": "10.0.1.32/27 255.255.255.224 10.0.1.63 10.0.1.33 10.0.1.62 30",
        "10.0.1.40 255.255.255.0": "10.0.1.0/24 255.255.255.0 10.0.1.255 10.0.1.1 10.0.1.254 254",
        "10.0.0.0/31": "10.0.0.0/31 255.255.255.254 none 10.0.0.0 10.0.0.1 2",
        "fd00::/64": f"fd00::/64 ffff:ffff:ffff:ffff:: none fd00::1 fd00::ffff:ffff:ffff:ffff {2**64 - 1}",
    }.items(),
)
def test_subnet_calc(cidr, expected):
    assert [line.split(": ")[1] for line in call_tool("subnet_calc", cidr).splitlines()] == expected.split()


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (("calculate",), "expression: Missing required argument"),
        (("unit_convert", 1, "m", "kg"), "Cannot convert"),
        (("unit_convert", 1, "USD", "EUR"), "'USD' is not a known unit"),
        (("unit_convert", 1e308, "km", "m"), "too large"),
        (("unit_convert", "nan", "km", "m"), "value: "),
        (("statistics_calc", []), "at least one"),
        (("statistics_calc", [1, "inf"]), "numbers[1]: "),
        (("date_diff", "2023-02-29", "2024-01-01"), "'2023-02-29' is not a real date"),
        (("date_diff", "2024-01-01T00:00Z", "2024-01-02"), "with both times or with neither"),
        (("date_add", "2024-01-01", 10**12), "outside the years"),
        (("timezone_convert", "2024-03-31T02:30", "Europe/Berlin", "UTC"), "skip"),
        (("timezone_convert", "2024-07-01T12:00", "EST", "UTC"), "'EST' is not a zone"),
        (("timezone_convert", "2024-07-01T12:00", "UTC", "Europe"), "'Europe' is not a zone"),
        (("subnet_calc", "10.0.0.1/33"), "does not appear to be"),
    ],
)
def test_invalid_input_error_names_cause(call, reason):
    assert call_tool(*call).startswith("error: ") and reason in call_tool(*call)


@pytest.mark.parametrize(
    "code",
    [
        "open('ran', 'w')",
        "__import__('pathlib').Path('ran').touch()",
        "simplify(\"open('ran', 'w')\")",  # SymPy evaluates string arguments
        "sqrt.__globals__",
        "(lambda: open('ran', 'w'))()",
        "[open('ran', 'w') for x in (1,)]",
    ],
)
def test_input_is_never_executed_as_code(code, tmp_path):
    for call in (
        ("calculate", code),
        ("solve_equation", [f"x = {code}"]),
        ("solve_equation", ["x = 1"], [code]),
        ("unit_convert", 1, code, "m"),
        ("unit_convert", 1, "m", code),
    ):
        assert call_tool(*call).startswith("error: ")
    assert not (tmp_path / "ran").exists()


def test_libraries_do_not_call_eval(monkeypatch):
    def run_tool_calls(n):
        yield call_tool("calculate", f"simplify(integrate({n}.5x^2, x)) + limit(sin({n}x)/x, x, 0)")
        yield call_tool("solve_equation", [f"x^2 = {n}.5", "y = 2x"])
        yield call_tool("unit_convert", n, f"kg*(m/s)**{n}", f"g*km^{n}/hour^{n}")

    list(run_tool_calls(2))  # imports use eval
    evaluated = []
    with monkeypatch.context() as patched:
        patched.setattr(builtins, "eval", lambda *arguments: evaluated.append(arguments))
        answers = list(run_tool_calls(3))
    assert not evaluated and not any(text.startswith("error") for text in answers)


@pytest.mark.parametrize("name", definitions.FUNCTIONS)
def test_tool_schema_is_valid_and_typed(name):
    tool = definitions.build_tool(name)
    jsonschema.Draft202012Validator.check_schema(tool.parameters)
    assert tool.description and all(
        "type" in field.get("items", field) for field in tool.parameters["properties"].values()
    )


def test_tools_are_suggested_by_request_content():
    assert definitions.suggest_tools("Write a poem about the sea") == []
    assert "calculate" in definitions.suggest_tools("What is 17 * 23?")
    assert "statistics_calc" in definitions.suggest_tools("The mean of these:\r\n12\r\n15\r\n19\r\n")
    assert "subnet_calc" in definitions.suggest_tools("How many hosts has 10.0.0.0/22?")
    assert "timezone_convert" in definitions.suggest_tools("When is 3 pm in Berlin in Tokyo?")


def test_documented_examples_match_tool_output():
    page = (ROOT / "docs/tools.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| `(\{.*\})` \| `(.*)` \|$", page, re.MULTILINE)
    assert {name for name, _, _ in rows} == set(definitions.FUNCTIONS)
    for name, arguments, result in rows:
        assert result in call_tool(name, **json.loads(arguments))
    settings = PipelineSettings(**YAML(typ="safe").load(re.search("```yaml(.*?)```", page, re.DOTALL)[1]))
    assert [server.is_remote for server in settings.mcp_servers.values()] == [False, True]
