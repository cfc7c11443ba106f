"""Aggregate run comparisons in constant memory."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass

from moebus.core.calls import Call
from moebus.dialects.protocols import Json
from replay.call_cache import CallSource
from replay.comparison import RunComparison, RunSummary, TimingSource
from replay.quality import compute_paired_interval, compute_wilson_interval

MAX_EXAMPLES = 100
MAX_EXAMPLE_CHARS = 8000
MAX_ROUTE_CHANGES = 1000
# Example priority, highest first.
VERDICTS = ("worse", "better", "changed", "rerouted")


class LatencyHistogram:
    """Logarithmic buckets, which give percentiles to within 1%."""

    STEP = math.log(1.02)

    def __init__(self) -> None:
        self._buckets: Counter[int] = Counter()

    def add(self, ms: float) -> None:
        self._buckets[round(math.log(max(ms, 0.001)) / self.STEP)] += 1

    def _get_percentile(self, quantile: float) -> float:
        rank = math.ceil(quantile * self._buckets.total())
        for bucket in sorted(self._buckets):
            rank -= self._buckets[bucket]
            if rank <= 0:
                return round(math.exp(bucket * self.STEP), 3)
        raise ValueError("no value was added")

    def summarize(self) -> Json:
        return {"count": self._buckets.total(), **{f"p{n}_ms": self._get_percentile(n / 100) for n in (50, 95, 99)}}


@dataclass(slots=True)
class RunTotals:
    errors: int = 0
    cached: int = 0
    escalated: int = 0
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = 0.0
    known_cost: float = 0.0
    background_cost: float = 0.0

    def add(self, run: RunSummary) -> None:
        self.errors += run.error is not None
        self.cached += run.cached
        self.escalated += run.escalated
        self.calls += run.calls
        self.input_tokens += run.input_tokens
        self.output_tokens += run.output_tokens
        self.cost = _add_costs(self.cost, run.cost)
        self.known_cost += run.known_cost
        self.background_cost += run.background_cost


def _add_costs(total: float | None, cost: float | None) -> float | None:
    return None if total is None or cost is None else total + cost


class ReportAggregator:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._baseline, self._candidate = RunTotals(), RunTotals()
        self._calls: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._spent: float | None = 0.0
        self._latency: defaultdict[tuple[str, TimingSource], LatencyHistogram] = defaultdict(LatencyHistogram)
        self._routes: Counter[tuple[str, str]] = Counter()
        self._gold: Counter[tuple[bool | None, bool | None]] = Counter()
        self._preferences: Counter[float] = Counter()
        self._examples: list[tuple[int, int, RunComparison]] = []

    def add_calls(self, calls: Iterable[tuple[CallSource, Call]]) -> None:
        for source, call in calls:
            self._calls[call.purpose if call.kind == "model" else _get_call_label(call)][source] += 1
            if source != "reused":
                self._spent = _add_costs(self._spent, call.cost)

    def add_timings(self, timings: Iterable[tuple[str, TimingSource, float]]) -> None:
        for name, clock, ms in timings:
            self._latency[name, clock].add(ms)

    def add(self, comparison: RunComparison) -> None:
        before, after, counts = comparison.baseline, comparison.candidate, self.counts
        counts["compared"] += 1
        self._baseline.add(before)
        self._candidate.add(after)
        if all(run.correct is not None or run.unscored for run in (before, after)):
            self._gold[before.correct, after.correct] += 1
            counts["unscored_unchanged"] += before.unscored and not comparison.has_changed
        if comparison.preference is not None:
            self._preferences[comparison.preference] += 1
        if (verdict := comparison.verdict) == "same":
            return
        counts["changed"] += comparison.has_changed
        counts["new_errors"] += bool(after.error and not before.error)
        if before.route != after.route:
            counts["rerouted"] += 1
            change = (
                _format_route_difference(before.route, after.route),
                _format_route_difference(after.route, before.route),
            )
            if len(self._routes) < MAX_ROUTE_CHANGES or change in self._routes:
                self._routes[change] += 1
        push = heapq.heappush if len(self._examples) < MAX_EXAMPLES else heapq.heappushpop
        push(self._examples, (-VERDICTS.index(verdict), -counts["compared"], comparison))

    def summarize(self) -> Json:
        names = ("compared", "changed", "rerouted", "new_errors", "untouched", "missed", "estimated")
        sources = ("reused", "live", "resumed", "estimated", "missed")
        by_purpose = {name: {s: calls[s] for s in sources} for name, calls in sorted(self._calls.items())}
        return {
            "requests": {name: self.counts[name] for name in names},
            "calls": {source: sum(calls[source] for calls in by_purpose.values()) for source in sources},
            "calls_by_purpose": by_purpose,
            "spent": self._spent,
            "baseline": asdict(self._baseline),
            "candidate": asdict(self._candidate),
            "gold": self._summarize_gold(),
            "judged": self._summarize_preferences(),
            "latency": [
                {"name": n, "clock": clock, **histogram.summarize()} for (n, clock), histogram in self._latency.items()
            ],
            "routes": [{"dropped": d, "added": a, "count": n} for (d, a), n in self._routes.most_common(10)],
            "examples": [_build_example(comparison) for *_, comparison in sorted(self._examples, reverse=True)],
        }

    def _summarize_gold(self) -> Json | None:
        if not (total := self._gold.total()):
            return None
        gold, results = self._gold, (True, False, None)
        baseline = {result: sum(gold[result, other] for other in results) for result in results}
        candidate = {result: sum(gold[other, result] for other in results) for result in results}
        # An unscored answer is no evidence of a gain, on either side.
        gained, lost = gold[False, True], gold[True, False] + gold[True, None]
        # The interval holds whatever the unscored answers are. An unchanged answer cannot gain or lose.
        both_unscored = gold[None, None] - self.counts["unscored_unchanged"]
        max_lost = lost + gold[None, False] + both_unscored
        max_gained = gained + gold[None, True] + gold[False, None] + both_unscored
        low, _ = compute_paired_interval(gained, max_lost, total)
        _, high = compute_paired_interval(max_gained, gold[True, False], total)
        return {
            "count": total,
            "scored": sum(count for scores, count in gold.items() if None not in scores),
            "unscored": {"baseline": baseline[None], "candidate": candidate[None]},
            "gained": gained,
            "lost": lost,
            "baseline": _estimate_accuracy(baseline[True], baseline[None], total),
            "candidate": _estimate_accuracy(candidate[True], candidate[None], total),
            "change": _build_estimate((gained - lost) / total, (low, high)),
        }

    def _summarize_preferences(self) -> Json | None:
        total, failed = self._preferences.total(), self.counts["unjudged"]
        if not (total or failed):
            return None
        wins, ties, losses = (self._preferences[score] for score in (1.0, 0.5, 0.0))
        win_rate = _estimate_proportion(wins + ties / 2, total) if total else None
        return {"count": total, "wins": wins, "ties": ties, "losses": losses, "failed": failed, "win_rate": win_rate}


def _get_call_label(call: Call) -> str:
    return call.name if call.kind == "search" else f"{call.kind}:{call.name}"


def _format_route_difference(route: list[str], other: list[str]) -> str:
    return ", ".join(Counter(route) - Counter(other))


def _estimate_proportion(successes: float, total: int) -> Json:
    return _build_estimate(successes / total, compute_wilson_interval(successes, total))


def _estimate_accuracy(correct_count: int, unscored_count: int, total: int) -> Json:
    """Unscored answers stay in the denominator, and raise only the interval's upper end."""
    return _estimate_proportion(correct_count, total) | {
        "high": compute_wilson_interval(correct_count + unscored_count, total)[1]
    }


def _build_estimate(value: float, interval: tuple[float, float]) -> Json:
    return {"value": value, "low": interval[0], "high": interval[1]}


def serialize_comparison(comparison: RunComparison) -> Json:
    return {**asdict(comparison), "verdict": comparison.verdict}


def _build_example(comparison: RunComparison) -> Json:
    example = serialize_comparison(comparison)
    for container, name in ((example, "question"), (example["baseline"], "text"), (example["candidate"], "text")):
        if (excess := len(container[name]) - MAX_EXAMPLE_CHARS) > 0:
            container[name] = f"{container[name][:MAX_EXAMPLE_CHARS]}\n[{excess:,} more characters; --results has them]"
    return example
