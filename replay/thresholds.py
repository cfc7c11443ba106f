"""Thresholds on a replay's metrics, for an exit code that can block a deployment."""

import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from moebus.dialects.protocols import Json
from replay.selection import UNREADABLE_REASONS

OPERATORS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}
_RULE_PATTERN = re.compile(r"\s*(\w+)\s*([<>]=?)\s*(-?\d*\.?\d+)\s*(%?)\s*")


def _compute_ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None


def _compute_change_ratio(report: Json, *names: str) -> float | None:
    before, after = ([report[side][name] for name in names] for side in ("baseline", "candidate"))
    if None in before or None in after:
        return None
    return 1.0 if sum(before) == sum(after) else _compute_ratio(sum(after), sum(before))


def _get_estimate(report: Json, section: str, name: str, statistic: str = "value") -> float | None:
    value: float | None = ((report[section] or {}).get(name) or {}).get(statistic)
    return value


def _get_accuracy(report: Json, name: str, statistic: str = "value") -> float | None:
    """Accuracy is not measured unless some request was scored on both sides."""
    return _get_estimate(report, "gold", name, statistic) if report["gold"] and report["gold"]["scored"] else None


METRICS: dict[str, Callable[[Json], float | None]] = {
    "changed": lambda r: r["requests"]["changed"],
    "changed_rate": lambda r: _compute_ratio(r["requests"]["changed"], r["requests"]["compared"]),
    "rerouted_rate": lambda r: _compute_ratio(r["requests"]["rerouted"], r["requests"]["compared"]),
    "new_errors": lambda r: r["requests"]["new_errors"],
    "error_rate": lambda r: _compute_ratio(r["candidate"]["errors"], r["requests"]["compared"]),
    "escalation_rate": lambda r: _compute_ratio(r["candidate"]["escalated"], r["requests"]["compared"]),
    "cache_rate": lambda r: _compute_ratio(r["candidate"]["cached"], r["requests"]["compared"]),
    "cost_ratio": lambda r: _compute_change_ratio(r, "cost"),
    "token_ratio": lambda r: _compute_change_ratio(r, "input_tokens", "output_tokens"),
    "accuracy": lambda r: _get_accuracy(r, "candidate"),
    "accuracy_change": lambda r: _get_accuracy(r, "change"),
    "accuracy_change_low": lambda r: _get_accuracy(r, "change", "low"),
    "unscored": lambda r: r["gold"] and r["gold"]["unscored"]["candidate"],
    "unscored_rate": lambda r: r["gold"] and r["gold"]["unscored"]["candidate"] / r["gold"]["count"],
    "win_rate": lambda r: _get_estimate(r, "judged", "win_rate"),
    "win_rate_low": lambda r: _get_estimate(r, "judged", "win_rate", "low"),
    "live_p95_ms": lambda r: max((row["p95_ms"] for row in r["latency"] if row["clock"] == "live"), default=None),
    "new_calls": lambda r: sum(r["calls"][source] for source in ("live", "resumed", "estimated")),
    "spent": lambda r: r["spent"],
    "misses": lambda r: r["calls"]["missed"],
    "unreadable": lambda r: sum(r["skipped"].get(reason, 0) for reason in UNREADABLE_REASONS),
}
# A dry run does not know the answers of the requests that it estimates, so it can measure only these.
DRY_RUN_METRICS = ("new_calls", "spent", "misses", "unreadable")


@dataclass(frozen=True)
class Threshold:
    """The replay fails when this condition is true."""

    metric: str
    operator: str
    limit: float

    @classmethod
    def parse(cls, text: str) -> Threshold:
        if not (rule := _RULE_PATTERN.fullmatch(text)):
            raise ValueError(f"'{text}' is not a threshold. Write one in quotes, such as 'changed_rate > 5%'.")
        if rule[1] not in METRICS:
            raise ValueError(f"Unknown metric '{rule[1]}'. Use one of {', '.join(METRICS)}.")
        return cls(rule[1], rule[2], float(rule[3]) / (100 if rule[4] else 1))


def evaluate_report(report: Json, thresholds: Sequence[Threshold]) -> Json:
    """Return the report's `metrics`, `thresholds` and `verdict`."""
    requests = report["requests"]
    available = DRY_RUN_METRICS if requests["estimated"] else METRICS
    metrics = {name: measure(report) if name in available else None for name, measure in METRICS.items()}
    results = _check_thresholds(metrics, thresholds)
    is_untested = report["change_unused"] or not (requests["compared"] or requests["estimated"])
    verdict = None
    if report["stopped"]:
        verdict = "stopped"
    elif thresholds:
        verdict = "failed" if is_untested or any(result["failed"] for result in results) else "passed"
    return {"metrics": metrics, "thresholds": results, "verdict": verdict}


def _check_thresholds(metrics: dict[str, float | None], thresholds: Sequence[Threshold]) -> list[Json]:
    """Fail closed: an unmeasured metric fails, and so do misses and unreadable records unless they have a threshold."""
    explicit = {threshold.metric for threshold in thresholds}
    implied = [Threshold(metric, ">", 0) for metric in ("misses", "unreadable") if explicit and metric not in explicit]
    results = []
    for threshold in (*thresholds, *implied):
        value = metrics[threshold.metric]
        failed = value is None or OPERATORS[threshold.operator](round(value, 12), round(threshold.limit, 12))
        if failed or threshold not in implied:
            rule = f"{threshold.metric} {threshold.operator} {threshold.limit:g}"
            results.append({"fail_if": rule, "value": value, "failed": failed})
    return results
