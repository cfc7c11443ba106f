"""The built-in tools. A function's name, signature and docstring form the tool definition that models receive."""

import ipaddress
import re
import statistics as stats
from collections.abc import Callable
from decimal import Decimal, localcontext
from functools import cache
from typing import Annotated, Any

from pydantic import TypeAdapter, WithJsonSchema

from moebus.core.chat import Tool
from moebus.tools.builtin.dates import date_add, date_diff, timezone_convert
from moebus.tools.builtin.units import unit_convert

Number = Annotated[Decimal, WithJsonSchema({"type": "number"})]


def calculate(expression: str) -> str:
    """Evaluate exactly, such as (17.5*3)/sqrt(2), 2^100, ln(5), log10(5), sin(radians(30)) or diff(x^3, x)."""
    from moebus.tools.builtin import algebra

    return algebra.evaluate_expression(expression)


def solve_equation(equations: list[str], unknowns: list[str] = []) -> str:  # noqa: B006
    """Solve one equation or a system, such as ["x + y = 3", "x^2 = 4"]."""
    from moebus.tools.builtin import algebra

    return algebra.solve_equations(equations, unknowns)


def statistics_calc(numbers: list[Number]) -> str:
    """The count, sum, mean, median, mode, range, variance and standard deviation of some numbers."""
    if not numbers:
        raise ValueError("give at least one number")
    with localcontext(prec=60):
        results = {"count": Decimal(len(numbers)), "sum": sum(numbers, Decimal()), "mean": stats.mean(numbers)}
        results |= {"median": stats.median(numbers), "min": min(numbers), "max": max(numbers)}
        results |= {"range": max(numbers) - min(numbers)}
        results |= {"population variance": stats.pvariance(numbers), "population stdev": stats.pstdev(numbers)}
        if len(numbers) > 1:
            results |= {"sample variance": stats.variance(numbers), "sample stdev": stats.stdev(numbers)}
        modes = sorted(stats.multimode(numbers))
        mode = "none" if len(modes) == len(numbers) > 1 else ", ".join(map(_format_number, modes))
        return "\n".join([*(f"{name}: {_format_number(value)}" for name, value in results.items()), f"mode: {mode}"])


def _format_number(number: Decimal) -> str:
    """Exact up to 40 characters, and otherwise rounded to 15 significant digits."""
    exact = f"{number.normalize():f}"
    return exact if len(exact) <= 40 else f"{number.normalize():.15g}"


def subnet_calc(cidr: str) -> str:
    """The range, mask and host count of an IPv4 or IPv6 network, such as 10.0.1.40/27."""
    network = ipaddress.ip_network("/".join(cidr.replace("/", " ").split()), strict=False)
    has_reserved = network.num_addresses > 2  # point-to-point links and single hosts reserve no address
    broadcast = has_reserved and network.version == 4
    attributes = {
        "network": network,
        "netmask": network.netmask,
        "broadcast": network.broadcast_address if broadcast else "none",
        "first host": network[int(has_reserved)],
        "last host": network[-1 - broadcast],
        "usable hosts": network.num_addresses - has_reserved - broadcast,
    }
    return "\n".join(f"{name}: {value}" for name, value in attributes.items())


_NUMBER = re.compile(r"\d")
_DATE = re.compile(
    r"\d:\d\d|\d ?[ap]m\b|\b(1[6-9]|2[01])\d\d\b|time ?zone|\b(dates?|\w*days?|weeks?|months?|time)\b", re.IGNORECASE
)
# A tool is offered only if its pattern matches the request, which saves tokens and needless calls by small models.
TRIGGERS: dict[Callable[..., str], re.Pattern[str]] = {
    calculate: _NUMBER,
    solve_equation: _NUMBER,
    unit_convert: re.compile(r"\d|\bconver|\bhow many\b", re.IGNORECASE),
    statistics_calc: re.compile(r"\d[,; ]+-?[\d.]+[,; ]+(and )?-?\d|\d\r?\n.*\d\r?\n"),
    date_diff: _DATE,
    date_add: _DATE,
    timezone_convert: _DATE,
    subnet_calc: re.compile(r"\d\.\d+\.\d+\.\d|::|/\d\d?\b.{0,80}\b(hosts?|subnet)|\b(subnet|cidr)", re.IGNORECASE),
}
FUNCTIONS = {function.__name__: function for function in TRIGGERS}


@cache
def build_tool(name: str) -> Tool:
    function: Any = FUNCTIONS[name]
    schema = TypeAdapter(function).json_schema()
    properties = {
        key: {keyword: value for keyword, value in field.items() if keyword in ("type", "items")}
        for key, field in schema["properties"].items()
    }
    parameters = {"type": "object", "properties": properties, "required": schema["required"]}
    return Tool(name, function.__doc__ or "", parameters)


def suggest_tools(text: str) -> list[str]:
    return [function.__name__ for function, trigger in TRIGGERS.items() if trigger.search(text)]
