"""Unit conversion. Pint reads unit names with a parser of its own, which runs no code."""

import math
import re
from functools import cache
from typing import Any

_DEGREES = {"c": "degC", "f": "degF", "k": "kelvin"}
# Common names that Pint lacks or misreads, such as "fl" as femtolitres.
_ALIASES = {
    **dict.fromkeys(["fl oz", "fluid ounce", "fluid ounces"], "fluid_ounce"),
    **dict.fromkeys(["nautical mile", "nautical miles"], "nautical_mile"),
    **dict.fromkeys(["light year", "light years"], "light_year"),
    **dict.fromkeys(["metric ton", "metric tons"], "tonne"),
    "mpg": "mile/gallon",
    "kmh": "km/hour",
}
_TEMPERATURE = re.compile("^[cfk]$|deg|°|celsius|fahrenheit|kelvin", re.IGNORECASE)
_DATA_UNIT = re.compile(r"\b([kmgt])(b)\b", re.IGNORECASE)
_POWER = re.compile(r"\b([kcm]?m|ft|in|yd|mi|s)([23])\b")


def unit_convert(value: float, from_unit: str, to_unit: str) -> str:
    """Convert between units, such as mile/hour to m/s or degF to degC. Gallons, cups and tons are US ones."""
    names = [from_unit.strip(), to_unit.strip()]
    if all(_TEMPERATURE.search(name) for name in names):  # not coulombs and farads
        names = [_DEGREES.get(name.lower(), name) for name in names]
    source, target = map(_parse_unit, names)
    result = (
        _get_registry()
        .Quantity(value, _convert_to_revolutions(source, target))
        .to(_convert_to_revolutions(target, source))
        .magnitude
    )
    if not math.isfinite(result):
        raise ValueError("the result is too large")
    if source.is_compatible_with("kelvin") and abs(result) < 1e-12 < abs(value):  # rounding error of the offset
        result = 0
    # Full unit names let the model see how an abbreviation was interpreted.
    return f"{value:.15g} {source} = {result:.12g} {target}"


def _parse_unit(name: str) -> Any:
    name = "kilocalorie" if name in ("Cal", "Calorie", "Calories") else name
    expanded = _POWER.sub(r"\1^\2", _DATA_UNIT.sub(_expand_data_unit, _ALIASES.get(name.lower(), name)))
    # Only words of four or more letters are lower-cased: Mm is not mm.
    for candidate in (expanded, re.sub("[A-Za-z]{4,}", lambda word: word[0].lower(), expanded)):
        try:
            return _get_registry().parse_units(candidate)
        except Exception:  # noqa: BLE001 - Pint also raises tokenizer and assertion errors
            continue
    raise ValueError(f"'{name:.40}' is not a known unit. Write it like km/hour, m^2 or kilocalorie")


def _convert_to_revolutions(unit: Any, other: Any) -> Any:
    """If `other` is an angular velocity, treat a frequency as revolutions. Pint would equate 1 Hz with 1 rad/s."""
    registry = _get_registry()
    roots = [registry.get_root_units(operand)[1] for operand in (unit, other)]
    return unit * registry.turn if roots == [registry.second**-1, registry.radian / registry.second] else unit


def _expand_data_unit(match: re.Match[str]) -> str:
    prefix, letter = match.groups()
    return ("k" if prefix in "kK" else prefix.upper()) + ("bit" if prefix.isupper() and letter == "b" else "byte")


@cache
def _get_registry() -> Any:
    import pint

    return pint.UnitRegistry()
