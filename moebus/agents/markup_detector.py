"""Detect the start of tool call markup in a model's text while it is streaming."""

import re

import regex

# An opening tag matches only if call syntax follows it, so prose that mentions a tag is not buffered.
_OPENING_TAG = regex.compile(
    r"""
      <(?:\w{1,12}:)?(?:tool_calls?|tool_use|function_calls?)>\s{0,40}(?:[{\[<]|[\w.-]{1,80}(?:[\n({]|\s{0,8}<))
    | <function=[\w.-] | <invoke\ name=" | <parameter=[\w.-]
    | <\|python_tag\|>[{\w] | <\|tool_calls?(?:_section)?_begin\|>\s{0,8}[<\w] | <｜tool▁calls?▁begin｜>[<\w]
    | (?:<\|start\|>assistant)?<\|channel\|>\w{1,12}\ to= | <\|tool_call>\w | <｜DSML｜\w
    | \[TOOL_CALLS\]\s{0,8}(?:[\[{]|[\w.-]{1,80}[\[{])
    | (?:\[\s{0,8})?\{\s{0,8}(?:"type"\s{0,2}:\s{0,2}"function",\s{0,8})?"name"\s{0,2}:
    """,
    regex.VERBOSE,
)
_TAG_CANDIDATE = re.compile(r'<(?![^\w|｜])|\[(?![^\sT{])|\{(?![^\s"])')
BARE_JSON = re.compile(r"[\[\s]*\{")
_FENCE = re.compile(r"\s*(?:[-*]\s+|\d+\.\s+)?(`{3,}(?=[^`]*$)|~{3,})(.*)")
_BACKTICKS = re.compile(r"`+")
_QUOTE_PREFIX = re.compile(r" {4}|\t| {0,3}>")
_PREFIX_CHARS = 8


class _QuoteTracker:
    """Tracks Markdown code blocks, code spans and block quotes across the chunks of a text."""

    def __init__(self) -> None:
        self._fence = ""
        self._backticks = ""
        self._line: list[str] = []
        self._line_prefix = ""

    @property
    def is_quoted(self) -> bool:
        return bool(self._fence or self._backticks or _QUOTE_PREFIX.match(self._line_prefix))

    @property
    def at_line_start(self) -> bool:
        return not self._line_prefix.strip()

    def read(self, text: str) -> None:
        """`text` must not end within a run of backticks."""
        for index, segment in enumerate(text.split("\n")):
            if index:
                self._end_line()
            self._line.append(segment)
            self._line_prefix = (self._line_prefix + segment[:_PREFIX_CHARS])[:_PREFIX_CHARS]
            for run in _BACKTICKS.findall(segment):
                self._backticks = "" if run == self._backticks else self._backticks or run

    def _end_line(self) -> None:
        if fence := _FENCE.match("".join(self._line)):
            if not self._fence:
                self._fence = fence[1]
            elif fence[1].startswith(self._fence) and not fence[2].strip():
                self._fence = ""
        self._backticks, self._line, self._line_prefix = "", [], ""


class MarkupDetector:
    """Passes text through up to the first unquoted opening tag, regardless of chunk boundaries."""

    def __init__(self) -> None:
        self._quotes = _QuoteTracker()
        self._unscanned: list[str] = []  # already emitted; scanned for quoting only if an opening tag follows
        self._partial = ""  # a partial match of an opening tag
        self._markup: list[str] = []

    @property
    def buffered(self) -> str:
        return "".join(self._markup) or self._partial

    @property
    def has_markup(self) -> bool:
        """Also true if the text ends with a complete opening tag."""
        return bool(self._markup) or self._partial.rstrip().endswith(("call>", "calls>", "CALLS]", "|>", "｜>"))

    def feed(self, text: str) -> str:
        """Return the text that can be emitted now."""
        if self._markup:
            self._markup.append(text)
            return ""
        text, self._partial, scan_offset = self._partial + text, "", 0
        for candidate in _TAG_CANDIDATE.finditer(text):
            start = candidate.start()
            match = _OPENING_TAG.match(text, start, partial=True)
            if match is None:
                continue
            self._quotes.read("".join(self._unscanned) + text[scan_offset:start])
            self._unscanned, scan_offset = [], start
            is_json = candidate[0] != "<" and not "[TOOL_CALLS]".startswith(match[0][:12])
            if self._quotes.is_quoted or (is_json and not self._quotes.at_line_start):
                continue
            if match.partial:
                self._partial = text[start:]
            else:
                self._markup = [text[start:]]
            return text[:start]
        self._unscanned.append(text[scan_offset:])
        return text
