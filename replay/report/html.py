"""Render a report as one HTML page, with no scripts or external resources."""

import re
from difflib import SequenceMatcher
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from moebus.dialects.protocols import Json
from replay.report import tables
from replay.selection import format_timestamp

DiffSegments = list[tuple[str, bool]]
# Below this similarity the answers are unrelated, and highlighting around incidental common words would distract.
MIN_SIMILARITY = 0.3


def diff_words(before: str, after: str) -> tuple[DiffSegments, DiffSegments]:
    """Split each text into (segment, differs from the other text) pairs."""
    left, right = (re.findall(r"\w+ ?|\s+|. ?", text) for text in (before, after))
    matcher = SequenceMatcher(None, [word.rstrip(" ") for word in left], [word.rstrip(" ") for word in right])
    if matcher.ratio() < MIN_SIMILARITY:
        return [(before, False)], [(after, False)]
    edits = matcher.get_opcodes()
    return (
        [("".join(left[start:end]), edit != "equal") for edit, start, end, _, _ in edits if end > start],
        [("".join(right[start:end]), edit != "equal") for edit, _, _, start, end in edits if end > start],
    )


def render_report(report: Json) -> str:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html").render(
        report=report, fmt=tables, tables=tables.build_tables(report), timestamp=format_timestamp, diff=diff_words
    )
