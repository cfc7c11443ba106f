"""Parse the control lines in model output: CONFIDENCE, NEEDS_MORE and FINAL ANSWER."""

import re
from dataclasses import dataclass
from decimal import Decimal

MAX_LINE_CHARS = 200  # the first line is parsed at this length, so that output with no newline still streams
_DECORATION = " \t\r\n*_`#>\"'[("


@dataclass(slots=True, frozen=True)
class ControlLineParser:
    label: str
    pattern: re.Pattern[str]  # group 1 is the value

    def split_line(self, text: str, *, is_complete: bool = True) -> tuple[str | None, str] | None:
        """Return the control value and the remaining text, or None while more input could change either."""
        start = len(text) - len(text.lstrip(_DECORATION))
        prefix = text[start : start + MAX_LINE_CHARS]
        if not self.label.startswith(prefix[: len(self.label)].lower().replace(" ", "_")):
            return None, text
        line, newline, _ = prefix.partition("\n")
        if not (is_complete or newline or len(line) == MAX_LINE_CHARS):
            return None
        if not (match := self.pattern.match(line)):
            return None, text
        rest = text[start + match.end() :]
        if not (body := rest.lstrip()):
            return (match[1], "") if is_complete else None
        # Preserve the indentation of the answer's first line.
        return match[1], rest[rest.rfind("\n", 0, len(rest) - len(body)) + 1 :]


_PUNCTUATION = r"[\s*_`\"'\[\]()]*"
CONFIDENCE = ControlLineParser(
    "confidence",
    re.compile(
        rf"confidence(?: level)?{_PUNCTUATION}[:=–-]{_PUNCTUATION}(?:very )?(high|medium|moderate|low)(?![^\W_])"
        r"[*_`\"'\])]*(?: *\([^()]*\)[\s.*]*$)?(?:\s*[.,;:|–—-](?=\s|$))?[ \t]*",
        re.IGNORECASE,
    ),
)
NEEDS_MORE = ControlLineParser(
    "needs_more", re.compile(r"(?:(?i:needs_more)|NEEDS MORE)[*_`\"']*\s*(?::|$)[*_`\s]*(.*)")
)

_FINAL = re.compile(r"final[ _]answer[*_` ]*(?:is\b[*_` ]*:?|:)(?:\*\*)?\s*(.*)", re.IGNORECASE)
_WRAPPED = re.compile(r"\\boxed\{(.*)\}|\\text\{(.*)\}|\\\((.*)\\\)|\*\*(.*)\*\*|`(.*)`|\$(.*)\$|'(.*)'|\"(.*)\"")
_CHOICE = re.compile(r"\(([A-Z])\)(?: .*)?|([A-Z])\)(?: .*)?")
_NUMBER = re.compile(r"[$€£]?(-?(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d*|0)(?:\.\d+)?)")
_NO_SHORT_ANSWER = re.compile(r"[*#\s]*final[ _]answer[*: ]+n/a[*.]*", re.IGNORECASE)
TAIL_CHARS = 1000


def parse_final_answer(text: str) -> str | None:
    """Return the value of the FINAL ANSWER line, normalised so that equivalent answers compare equal."""
    if not (matches := _FINAL.findall(text[-TAIL_CHARS:])):
        return None
    answer: str = matches[-1].strip().removesuffix(".")
    while wrapped := _WRAPPED.fullmatch(answer):
        answer = wrapped[wrapped.lastindex or 0]
    answer = answer.removesuffix("**").removesuffix(".")
    if choice := _CHOICE.fullmatch(answer):
        answer = choice[1] or choice[2]
    if number := _NUMBER.fullmatch(answer):
        digits = f"{Decimal(number[1].replace(',', '')):f}"
        return digits.rstrip("0").removesuffix(".") if "." in digits else digits
    # Mixed case within a word is preserved, since it may be the subject of the question.
    ignores_case = answer[1:].islower() or answer.lower() in ("yes", "no", "true", "false", "n/a")
    return (answer.lower() if ignores_case else answer).replace(", ", ",") or None


def strip_empty_final_answer(text: str) -> str:
    """Remove a trailing `FINAL ANSWER: n/a`. Any other value stays, since the reply may not state it elsewhere."""
    head, _, last_line = text.rstrip().rpartition("\n")
    return head.rstrip() if len(last_line) < MAX_LINE_CHARS and _NO_SHORT_ANSWER.fullmatch(last_line) else text


def filter_safe_stops(stops: list[str]) -> list[str]:
    """Return the stop sequences that cannot match within a control line."""
    control_text = "**confidence: high medium low** needs_more: final answer:"
    return [stop for stop in stops if stop.strip().lower() not in control_text]
