"""Find where a reply states its answer. Every pattern here takes linear time, since a reply is untrusted input."""

import json
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

MAX_STATEMENT_CHARS = 2000
MAX_STATEMENTS = 20
NEGATIONS = (
    r"\b(?:not|never|neither|nor|cannot|rather than|instead of|other than|except"
    r"|nicht|kein\w?\w?|pas|non|não|niet|nie|не|no es)\b|n't\b|不是|≠|!=|\\neq?\b"
)

_SIGNS = str.maketrans({"−": "-", "–": "-", "‐": "-", "⁄": "/", "’": "'", "≈": "="})
_EMPHASIS = re.compile(r"(?<![\w)}*\s])\*++|(?<![^\s])\*++(?=\S)|(?<=[\w)}])\*++(?![\w(\\])|`")
_LATEX_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\{,\}|,\\!", ","),
        (r"(?<![\\\w])\$\$?(?=\S)([^$\n]{1,300})(?<=[^\s\\])\$\$?(?!\d)", r"\1"),  # unlike "$5 and $6"
        (r"\\(?:text|textbf|textrm|mathrm|mathbf|mbox) ?\{([^{}]{0,200})\}", r" \1"),
        (r"\\(?:left|right|displaystyle)\b|(?<!\\)\\[!()\[\]]|\$\$", ""),
        (r"(?<!\\)\\[,;: ]|\\q?quad\b|~", " "),
        (r"\\([$%])", r"\1"),
        (r"\\[dt]frac", r"\\frac"),
        (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
        (r"\^(?:\{\\circ\}|\\circ)", "°"),
        (r"\\approx\b|&=", "="),
        (r"[ \t]+", " "),
        (r"(?<=\n) ?- ", ""),  # a list item, not a sign
    )
]
_JSON_FIELD = re.compile(r"""["'](?:final[_ ]?)?answer["']\s{0,9}:\s{0,9}""", re.IGNORECASE)
_JSON_STRING = re.compile(r'"((?:[^"\\]|\\.)*+)"(?=\s*(?:[,}]|$))', re.DOTALL | re.MULTILINE)
_MARKER = re.compile(
    r"(?P<box>\\(?:boxed|fbox) ?\{)|(?P<tag><answer>)|^####(?=[^\n]{1,40}+\s*+\Z)"
    r"|(?<!wrong )(?<!incorrect )\b(?:answer|(?:my|the|final|correct|best|right) (?:choice|option)"
    r"|antwort|réponse|respuesta|resposta|risposta)"
    r"(?: (?:is|would be|must be|should be|ist|lautet|est|es|é|è)\b:?| ?[:=])|答案[是为:]:?",
    re.IGNORECASE | re.MULTILINE,
)
_ADJACENT_BOX = re.compile(r"\}[\s$]{0,9}(?:,|or|and)[\s$]{0,9}\\boxed")
_RETRACTION = re.compile(r"\b(?:wait[,.!]|actually,|correction:|on second thought)", re.IGNORECASE)
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\b[A-Z][rs]\.)(?<!approx\.) |(?<=。)|\n")
_PRECEDING_NEGATION = re.compile(rf"(?:{NEGATIONS})(?: (?:be|in|the|an?|option|equal to))*[ ($\"']*$", re.IGNORECASE)
_FOLLOWING_NEGATION = re.compile(
    r"[)\"']? (?:is|would be) (?:wrong|incorrect|not (?:right|correct|the (?:\w+ )?answer))"
    r"|[)\"']? isn't (?:right|correct)"
)


@dataclass(frozen=True)
class Statement:
    text: str
    is_delimited: bool  # a box, a tag or a JSON field, as opposed to the rest of a sentence


def normalize_text(text: str) -> str:
    """Remove Markdown emphasis and LaTeX formatting, and unify the Unicode forms of digits and signs."""
    # NFKC alone would turn 2³ into 23, and 1½ into 11/2.
    text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", re.sub("[⁰¹²³⁴-⁹⁻]+", r"^{\g<0>}", text))
    text = re.sub(r"(?<=[^\W\d]{2}) – (?=[$\d])", ": ", text)  # an en dash between spaces is not a sign
    text = _EMPHASIS.sub("", unicodedata.normalize("NFKC", text).translate(_SIGNS))
    for pattern, replacement in _LATEX_REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip()


def split_sentences(text: str) -> list[str]:
    return [sentence.strip() for sentence in _SENTENCE_END.split(text) if sentence.strip()]


def is_negated(text: str, start: int, end: int) -> bool:
    """Whether the words directly around `text[start:end]` reject it."""
    return bool(_PRECEDING_NEGATION.search(text[max(0, start - 40) : start]) or _FOLLOWING_NEGATION.match(text, end))


def read_json_answer(reply: str) -> str | None:
    """Return the last `answer` field. The reply need not be valid JSON, which a model's often is not."""
    if not (fields := list(_JSON_FIELD.finditer(reply))):
        return None
    source = reply[fields[-1].end() :][:MAX_STATEMENT_CHARS]
    if string := _JSON_STRING.match(source):
        with suppress(ValueError):  # an unescaped \frac or \times is LaTeX, not a control character
            return str(json.loads(re.sub(r"(\\\\)|\\(?=frac|times|text|boxed)", r"\\\\", string[0]), strict=False))
        return string[1]
    with suppress(ValueError, RecursionError):
        value, end = json.JSONDecoder().raw_decode(source)
        if isinstance(value, list | dict):
            return source[:end]
    return re.split(r"""\n|, ?["']\w+["'] ?:""", source)[0].strip().removesuffix("}").rstrip(", ")


def find_statements(reply: str) -> Iterator[Statement]:
    """Yield what follows each answer marker in a normalized reply, from the last marker to the first."""
    for marker in reversed(list(_MARKER.finditer(reply))[-MAX_STATEMENTS:]):
        if _RETRACTION.search(reply, marker.end()):
            return
        rest = reply[marker.end() :][:MAX_STATEMENT_CHARS]
        if marker["box"]:
            if _ADJACENT_BOX.search(reply[max(0, marker.start() - 30) : marker.end()]):
                yield Statement("", is_delimited=True)  # several alternatives state no answer
            elif (end := _find_closing_brace(rest)) is not None:
                yield Statement(rest[:end].strip(), is_delimited=True)
        elif marker["tag"]:
            yield Statement(rest.partition("</answer>")[0].strip(), is_delimited=True)
        elif sentences := split_sentences(rest):
            yield Statement(sentences[0], is_delimited=False)


def _find_closing_brace(text: str) -> int | None:
    depth = 1
    for brace in re.finditer(r"(?<!\\)[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    return None
