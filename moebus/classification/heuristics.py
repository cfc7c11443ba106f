"""Text heuristics for a question: its complexity, its number of parts, and whether a front end generated it."""

import re
from typing import Literal

from moebus.core.text import truncate_middle
from moebus.core.tokens import estimate_tokens

Complexity = Literal["trivial", "moderate", "complex"]

EXCERPT_CHARS = 3000  # in a long request, the question is at the start or the end
TRIVIAL_TOKENS = 25
COMPLEX_TOKENS = 120
RESEARCH_TOKENS = 15  # a request of this length is complex if it matches _RESEARCH_REQUEST
AUXILIARY_CHARS = 400  # a front end's instruction precedes the conversation that it refers to

_RESEARCH_REQUEST = re.compile(
    r"\b(?:compar(?:e|ison)|analy[sz]e|research|investigate|evaluate|assess|pros and cons|trade-?offs?"
    r"|state of the art|literature|(?:cite|with) sources|look up|search (?:the web|online|for))\b",
    re.IGNORECASE,
)
_TITLE_REQUEST = re.compile(
    r"\b(?:generate|write|create|provide|suggest|give)\b[^.\n]{0,80}\b(?:title|tags)\b[^.\n]{0,60}"
    r"\b(?:the|this|our) (?:following |above )?(?:conversation|chat)(?: history| above| below)?\s*(?:[.,:;\n]|$|in\b)",
    re.IGNORECASE,
)

_VERBS = (
    "analy[sz]e assess audit build calculate check compare compose compute convert create debug define derive describe "
    "design determine draft draw estimate evaluate explain find fix generate give identify implement list make name "
    "outline plan plot proofread prove provide recommend refactor research review rewrite show solve suggest "
    "summari[sz]e tell translate turn write"
)
_IMPERATIVE = (
    rf"(?:{'|'.join(_VERBS.split())}|look up|work out|come up with|set up|help me|i (?:also )?(?:need|want))\b"
)
_QUESTION = (
    r"(?:what|which|who|when|where|why|how|(?:is|are|do|does|can|could|should|would) (?:i|we|you|it|there|the))\b"
)
_ARTIFACTS = "poem|haiku|limerick|sonnet|story|song|joke|script|query|function|program|translation|summary|email|recipe"
_ARTIFACT = rf"an? (?:\w+ ){{0,2}}(?:{_ARTIFACTS})\b"
_CONNECTIVES = "and|then|also|plus|next|finally|lastly|first|second|third|afterwards|after that|separately"
_CONJ = rf"(?:{_CONNECTIVES}|as well as|along with)\b"

_QUOTED = re.compile(r"```.*?(?:```|$)|`[^`\n]*`|\"[^\"\n]*\"|“[^“”\n]*”", re.DOTALL)
_SENTENCE_END = re.compile(r"(?<=[.?!;])\s+|(?<=[\uff1f\uff01\u3002])|\n|\s(?=\(?\d\) )")
_LEADING_VERB = re.compile(rf"\W*(?:\w[.)] )?(?:(?:{_CONJ}|please|now|(?:can|could) you),? )*{_IMPERATIVE}(?![(=_.])")
_LEADING_QUESTION = re.compile(rf"\W*(?:\w[.)] )?{_CONJ},? {_QUESTION}")
_NEXT_REQUEST = re.compile(rf"[^\s,],? (?:{_CONJ},? ){{1,3}}(?:please )?(?:{_IMPERATIVE}|{_QUESTION}|{_ARTIFACT})")
_VERB_AFTER_COMMA = re.compile(rf", {_IMPERATIVE} (?:an?|the|it|me|them|this)\b")
# These specify the answer's style, and are not additional requests.
_STYLE_INSTRUCTION = re.compile(
    r"\b(?:(?:explain|show|give|provide|write) (?:me )?(?:all )?(?:your|the|each) (?:final )?"
    r"(?:reasoning|work(?:ing)?|steps?|answer)|make (?:it|them|sure)|explain(?: why| briefly)?(?=[.!]|$)"
    r"|(?:why|how)(?: not| so)?\?|i (?:need|want) to)"
)


def classify_complexity(question: str) -> Complexity:
    question = question[: 10 * COMPLEX_TOKENS]
    tokens = estimate_tokens(question)
    if tokens >= COMPLEX_TOKENS or (tokens >= RESEARCH_TOKENS and _RESEARCH_REQUEST.search(question)):
        return "complex"
    return "moderate" if tokens > TRIVIAL_TOKENS or has_multiple_parts(question) else "trivial"


def is_auxiliary_request(question: str) -> bool:
    """Whether a chat front end is requesting a title, tags or suggestions."""
    prefix = question[:AUXILIARY_CHARS].lstrip()
    # Open WebUI's retrieval prompts have the same heading, but contain no chat history.
    open_webui = prefix.startswith("### Task:") and "</chat_history>" in question[-AUXILIARY_CHARS:]
    return open_webui or bool(_TITLE_REQUEST.search(prefix))


def has_multiple_parts(text: str) -> bool:
    """Whether `text` contains more than one imperative or question."""
    text = _STYLE_INSTRUCTION.sub("_", _QUOTED.sub("_", truncate_middle(text, EXCERPT_CHARS).lower()))
    return sum(_count_requests(sentence.strip()) for sentence in _SENTENCE_END.split(text)) > 1


def _count_requests(sentence: str) -> int:
    imperative = _LEADING_VERB.match(sentence)
    is_request = imperative or sentence.endswith(("?", "\uff1f")) or _LEADING_QUESTION.match(sentence)
    extra_count = len(_NEXT_REQUEST.findall(sentence)) + bool(imperative and _VERB_AFTER_COMMA.search(sentence))
    return extra_count + bool(is_request or (extra_count and re.match(_QUESTION, sentence)))
