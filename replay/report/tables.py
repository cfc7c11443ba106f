"""Format a report as text and tables, for both the terminal and the HTML page."""

from collections.abc import Mapping
from dataclasses import dataclass
from textwrap import shorten

from moebus.dialects.protocols import Json
from replay.selection import SKIP_REASONS, SkipReason
from stages.registry import REGISTRY

CLOCKS = {"recorded": "baseline, recorded", "live": "candidate, live", "mixed": "candidate, mixed"}
STAGE_ORDER = REGISTRY.step_names  # report.html reads it too
SIDES = ("baseline", "candidate")
MAX_CAUSE_CHARS = 400


@dataclass(frozen=True)
class ReportTable:
    title: str
    columns: list[str]
    rows: list[list[str]]
    text_columns: int = 1  # leading columns that contain text; the rest are numeric
    note: str = ""


def format_usd(usd: float | None) -> str:
    if usd is None:
        return "unknown"
    return f"${usd:,.{2 if usd >= 10 or usd == 0 else 4 if usd >= 0.001 else 6}f}"


def format_duration(ms: float) -> str:
    return f"{ms / 1000:,.2f} s" if ms >= 1000 else f"{ms:.0f} ms" if ms >= 10 else f"{ms:.1f} ms"


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_change(before: float | None, after: float | None) -> str:
    return "" if before is None or after is None or not before or before == after else f"{after / before - 1:+.1%}"


def format_interval(estimate: Json, sign: str = "") -> str:
    return f"{estimate['low']:{sign}.1%} to {estimate['high']:{sign}.1%}"


def format_headline(report: Json) -> list[str]:
    requests, calls = report["requests"], report["calls"]
    compared, new_calls = requests["compared"], calls["live"] + calls["resumed"]
    if report["mode"] == "dry-run":
        return [
            f"Dry run: {requests['estimated']:,} of {format_count(requests['selected'], 'request')}"
            " would need new calls.",
            f"About {format_count(calls['estimated'], 'call')} would be made and {calls['reused']:,} reused. "
            f"Estimated cost: {format_usd(report['spent'])}.",
        ]
    resumed = f" ({calls['resumed']:,} before resuming)" if calls["resumed"] else ""
    rate_text = f" ({requests['changed'] / compared:.1%})" if compared else ""
    return [
        f"Compared {format_count(compared, 'request')} in {report['seconds']:.1f} s: "
        f"{format_count(requests['changed'], 'output' if report['only'] else 'answer')}{rate_text} "
        f"and {format_count(requests['rerouted'], 'route')} changed.",
        f"Reused {format_count(calls['reused'], 'call')} and made {new_calls:,}{resumed}. "
        f"Cost of this replay: {format_usd(report['spent'])}.",
    ]


def format_warnings(report: Json) -> list[str]:
    """Return lines on why requests failed, and on what the comparison excludes."""
    requests = report["requests"]
    lines = [f"Stopped early. {report['stopped']} The same command resumes."] if report["stopped"] else []
    if report["change_unused"]:
        lines.append(
            "The change applied to no request: --template is for those that had a template, "
            "and --model for those on the direct path."
        )
    failures = [pair for pair in report["examples"] if pair["candidate"]["error"] and not pair["baseline"]["error"]]
    if failures:
        cause = shorten(failures[0]["candidate"]["text"], MAX_CAUSE_CHARS, placeholder=" …")
        lines.append(f"{format_count(requests['new_errors'], 'new error')}, such as {cause}")
    if requests["missed"]:
        lines.append(
            f"Not compared: {format_count(requests['missed'], 'request')}, "
            f"for {format_count(report['calls']['missed'], 'call')}"
            " with no record that the replay was not allowed to make."
        )
    by_name = report["calls_by_purpose"].items()
    tools = [name.removeprefix("mcp:") for name, calls in by_name if name.startswith("mcp:") and calls["missed"]]
    if tools and report["mode"] != "offline" and not report["stopped"]:
        lines.append(f"If these tools are safe to call again, add: {' '.join(f'--allow-tool {t}' for t in tools)}")
    if requests["untouched"]:
        lines.append(f"Counted as unchanged: {format_count(requests['untouched'], 'request')} with nothing to rerun.")
    return [*lines, *format_skipped(report["skipped"], report["notes"])]


def format_skipped(skipped: Mapping[SkipReason, int], notes: list[str]) -> list[str]:
    return [
        *(f"Left out, {SKIP_REASONS[reason]}: {skipped[reason]:,}" for reason in SKIP_REASONS if reason in skipped),
        *notes,
    ]


def build_tables(report: Json) -> dict[str, ReportTable]:
    measured = report["requests"]["compared"] and report["mode"] != "dry-run"
    builders = (
        {
            "totals": _build_totals_table,
            "quality": _build_quality_table,
            "routes": _build_routes_table,
            "latency": _build_latency_table,
        }
        if measured
        else {}
    )
    by_name = {
        name: build(report)
        for name, build in (builders | {"calls": _build_calls_table, "thresholds": _build_thresholds_table}).items()
    }
    return {name: table for name, table in by_name.items() if table.rows}


def _build_totals_table(report: Json) -> ReportTable:
    before, after, compared = report["baseline"], report["candidate"], report["requests"]["compared"]
    rows = []
    for label, name in (("Errors", "errors"), ("Escalated", "escalated"), ("Cache hits", "cached")):
        rates = [f"{report[side][name]:,} ({report[side][name] / compared:.1%})" for side in SIDES]
        rows.append([label, *rates, f"{after[name] - before[name]:+,}" if after[name] != before[name] else ""])
    for label, name in (("Model calls", "calls"), ("Input tokens", "input_tokens"), ("Output tokens", "output_tokens")):
        rows.append([label, f"{before[name]:,}", f"{after[name]:,}", format_change(before[name], after[name])])
    rows.append(
        ["Cost", format_usd(before["cost"]), format_usd(after["cost"]), format_change(before["cost"], after["cost"])]
    )
    note = "What serving these requests takes on each side, reused calls included."
    # A report of an earlier release has neither of these fields.
    if None in (before["cost"], after["cost"]) and before.get("known_cost"):
        rows.append(["Cost of priced calls", format_usd(before["known_cost"]), format_usd(after["known_cost"]), ""])
    if before.get("background_cost"):
        rows.append(
            ["Of which background", format_usd(before["background_cost"]), format_usd(after["background_cost"]), ""]
        )
        note += " Background calls, such as the learner's, are not rerun: both sides include the recorded ones."
    return ReportTable("Totals", ["", *SIDES, "change"], rows, note=note)


def _build_quality_table(report: Json) -> ReportTable:
    rows, notes = [], []
    if gold := report["gold"]:
        for side in SIDES:
            rows.append(
                [f"Correct, {side}", f"of {gold['count']:,}", f"{gold[side]['value']:.1%}", format_interval(gold[side])]
            )
        basis = f"{gold['gained']:,} gained, {gold['lost']:,} lost"
        rows.append(["Change", basis, f"{gold['change']['value']:+.1%}", format_interval(gold["change"], "+")])
        if any((unscored := gold["unscored"]).values()):
            for side in SIDES:
                rate_text = f"{unscored[side] / gold['count']:.1%}"
                rows.append([f"Unscored, {side}", f"{unscored[side]:,} of {gold['count']:,}", rate_text, ""])
            notes.append("An unscored answer counts as not correct and never as a gain. It widens the intervals.")
    if judged := report["judged"]:
        basis = "{wins:,} won, {ties:,} tied, {losses:,} lost".format(**judged)
        basis += f", {judged['failed']:,} with no verdict" if judged["failed"] else ""
        rate = judged["win_rate"]
        rows.append(
            ["Judge's win rate", basis, *([f"{rate['value']:.1%}", format_interval(rate)] if rate else ["", ""])]
        )
        notes.append("The win rate is the candidate's, among changed answers. A tie is half a win.")
    return ReportTable("Quality", ["", "basis", "value", "95% interval"], rows, 2, " ".join(notes))


def _build_routes_table(report: Json) -> ReportTable:
    rows = [
        [route["dropped"] or "nothing", route["added"] or "nothing", f"{route['count']:,}"]
        for route in report["routes"]
    ]
    return ReportTable("Route changes", ["dropped", "added", "requests"], rows, 2)


def select_latency_rows(report: Json) -> list[Json]:
    """Return rows in stage order. A stage with mixed timing is followed by its live calls."""
    mixed = tuple(f"{row['name']}/" for row in report["latency"] if row["clock"] == "mixed")
    live_names = {row["name"] for row in report["latency"] if row["clock"] == "live" and row["name"].startswith(mixed)}
    rows = [row for row in report["latency"] if "/" not in row["name"] or row["name"] in live_names]
    return sorted(
        rows,
        key=lambda r: (STAGE_ORDER.index(r["name"].split("/")[0]), r["name"], list(CLOCKS).index(r["clock"])),
    )


def _build_latency_table(report: Json) -> ReportTable:
    rows, last = [], None
    for row in select_latency_rows(report):
        stage, _, call = row["name"].partition("/")
        label = "" if row["name"] == last else f"└ {call}" if call else stage
        rows.append(
            [
                label,
                CLOCKS[row["clock"]],
                f"{row['count']:,}",
                *(format_duration(row[f"p{n}_ms"]) for n in (50, 95, 99)),
            ]
        )
        last = row["name"]
    note = "The candidate is timed only where it made calls."
    if any(row["clock"] == "mixed" for row in report["latency"]):
        note += " Mixed is a lower bound: some calls were reused."
    return ReportTable("Latency", ["", "timing", "runs", "p50", "p95", "p99"], rows, 2, note)


def _build_calls_table(report: Json) -> ReportTable:
    sources = [source for source, total in report["calls"].items() if total]
    rows = [
        [name, *(f"{calls[s]:,}" if calls[s] else "" for s in sources)]
        for name, calls in report["calls_by_purpose"].items()
    ]
    return ReportTable("Calls of this replay", ["", *sources], rows)


def _build_thresholds_table(report: Json) -> ReportTable:
    rows = [
        [
            r["fail_if"],
            "FAILED" if r["failed"] else "passed",
            "not measured" if r["value"] is None else f"{round(r['value'], 4):g}",
        ]
        for r in report["thresholds"]
    ]
    return ReportTable("Thresholds", ["fail if", "result", "value"], rows, 2)
