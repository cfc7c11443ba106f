"""Recognise questions whose answers are factual and durable, without a model call.

This is an allowlist: a question must match one of a few English sentence patterns as a whole, or be answered by
documents. Any other is left to the reviewer (`review.py`), so a missing pattern only costs a model call.
"""

import re
from collections.abc import Sequence

from moebus.memory.question_heuristics import is_creative, is_time_sensitive, lowercase_ends, normalize_question
from moebus.memory.terms import extract_terms

MAX_QUESTION_CHARS = 200
SCANNED_CHARS = 8000  # a longer system prompt goes to the reviewer; of a longer answer, both ends are scanned
MIN_DOCUMENT_SHARE = 0.5  # of an answer's terms, other than the question's, that must be in its documents
MIN_ENGLISH_SHARE = 0.12  # of a text's words that must be in _ENGLISH_WORDS


def _join_alternatives(words: str) -> str:
    return f"(?:{'|'.join(words.split())})"


_FUNCTION_WORD = _join_alternatives("the a an at in on to for up out off by with about like and or of is are so as")
_TERM_WORD = rf"(?!{_FUNCTION_WORD}\b)[A-Za-z0-9][A-Za-z0-9+#/-]*"
# A later word in -ing may be a progressive verb, as in "What is gold doing?".
_TERM = rf"{_TERM_WORD}(?: (?!\w+ing\b){_TERM_WORD}){{0,2}}"
_NOUN_PHRASE = rf"(?:(?:the|an?) )?{_TERM}"
_NAME_WORD = r"[A-ZÀ-ÖØ-Þ][\w'’-]*"
_NAME = rf"(?:the )?{_NAME_WORD}(?: (?:(?:of|de|van|von) )?{_NAME_WORD}){{0,4}}"
_WORDS = r"[\w'’-]+(?: [\w'’-]+){0,7}"
_LOWER_CASE_WORDS = r"[a-z]+(?: [a-z]+){0,6}"
# A name followed by a noun or an abbreviation requests a measurement, as in "What is Oslo temperature?".
_NOT_A_MEASUREMENT = r"(?![A-Z]\S* (?:\S+ )?(?:[a-z]|[A-Z]{2}))"
_DIMENSION = _join_alternatives("area height length depth diameter radius circumference mass density")
_SUPERLATIVE = r"(?:second |third )?(?:tallest|highest|longest|largest|biggest|smallest|deepest)"
_NATURAL_OBJECT = _join_alternatives(
    "mountain river lake ocean desert island continent country planet moon bone organ animal mammal"
)
_CONSTANT_ATTRIBUTE = _join_alternatives(
    r"""capital(?:\scity)? currency (?:official\s)?language
    (?:boiling|melting|freezing)\spoint atomic\s(?:number|mass|weight) (?:chemical\s)?(?:symbol|formula)
    meaning definition origin etymology plural opposite synonym purpose function difference (?:square|cube)\sroot
    derivative integral sum product factorial (?:time|space)\scomplexity author composer inventor founder birthplace
    symptoms ingredients"""
)
_COMPLETED_ACTION = _join_alternatives(
    """wrote written write painted paint composed compose invented invent discovered discover founded built build
    designed directed born die end begin fall sink happen"""
)
# In the simple present these state a permanent relation. Verbs of office, rank and price are excluded.
_PERMANENT_RELATION = _join_alternatives(
    """border contain surround orbit guard protect produce cause prevent treat eat speak take live grow measure"""
)
_UNIT = _join_alternatives(
    r"""(?:kilo|centi|milli)?(?:met(?:er|re)|gram|lit(?:er|re))s miles feet inches yards ounces pints cups seconds
    minutes hours days bits bytes degrees"""
)
_PATTERNS = [
    rf"what (?:is|are) (?:an? )?{_NOT_A_MEASUREMENT}{_TERM}",
    rf"what is the {_TERM} (?:theorem|principle|paradox|equation|sequence|algorithm)",
    rf"(?:explain|define) (?:{_NOUN_PHRASE}|how {_NOUN_PHRASE} works?)",
    rf"is an? {_TERM} an? {_TERM}",
    rf"why (?:do|does) {_LOWER_CASE_WORDS}",  # the simple present states a regularity
    rf"who was the first (?:person|man|woman|human) {_WORDS}",
    rf"(?:what|which) is the {_SUPERLATIVE} {_NATURAL_OBJECT}(?: (?:of|in|on) {_WORDS})?",
    rf"(?:what|which) {_NATURAL_OBJECT}(?: in {_WORDS})? is the {_SUPERLATIVE}",
    rf"how many {_NATURAL_OBJECT}s are (?:there|(?:there )?(?:in|on) {_WORDS})",
    rf"(?:what|which) languages? (?:is|are) spoken in {_NAME}",
    rf"what is the {_DIMENSION} of (?:{_NAME}|(?:an? )?{_TERM})",
    r"what is -?\d[\d.,]*(?: ?(?:[-+*/×÷^x]|plus|minus|times|divided by|% of) ?-?\d[\d.,]*)+",
    rf"(?:what|which|who) (?:is|are|was|were) the {_CONSTANT_ATTRIBUTE} (?:of|in|on|for|between) {_WORDS}",
    r"what is the speed of (?:light|sound)",
    rf"how (?:tall|deep|wide|heavy) is {_NAME}",
    rf"how many {_UNIT} (?:are (?:there )?)?in (?:an?|one|\d+) \w+",
    rf"how many \w+ does an? {_TERM} have",
    rf"who {_COMPLETED_ACTION} {_WORDS}",
    rf"(?:when|where|(?:in )?(?:what|which) year) (?:was|were|did) {_NAME} {_COMPLETED_ACTION}",
    rf"where is {_NAME} (?:located|situated)",
    rf"(?:who|what) {_PERMANENT_RELATION}s (?:{_NAME}|{_TERM_WORD})",
    rf"(?:what|which|where)(?: [a-z]+)? does {_NAME} {_PERMANENT_RELATION}",
    rf"(?:who (?:is|was)|tell me about) {_NAME_WORD} {_NAME_WORD}",
    rf"what (?:does|do) {_NOUN_PHRASE} (?:mean|do|stand for)",
    rf"how (?:does|do) {_NOUN_PHRASE} work",
    rf"why (?:is|are) {_NOUN_PHRASE} (?:blue|round|salty|transparent)",
    rf"how (?:do|can) I (?:sort|reverse|parse|convert|calculate|compute|declare|define|cook|boil) {_WORDS}",
]
_DURABLE_QUESTION = re.compile(rf"(?:{'|'.join(_PATTERNS)})[.?]?")
_SINGLE_QUESTION = re.compile(r"(?:what|which|who|when|where|why|how|is|are|does) [^.?!\n]+\??")

# These only narrow the allowlist: a word from them sends a question that matches a pattern to the reviewer.
_FICTION = r"""fiction\w* imagin\w* invented\sworld made-up make\sup pretend\w* role-?play\w* in\scharacter persona
    stor(?:y|ies|yteller) narrat\w* fantas\w* tales? once\supon dungeon\w* wizard\w* dragons? pirates?
    hypothetical\w* suppose alternate\s(?:history|universe|reality) parody satir\w* jok(?:e|es|ing)
    lie lies act\sas (?:play|take)\sthe\s(?:role|part)"""
_VOLATILE = r"""now today\w* tonight current(?:ly)? presently latest recent\w* so\sfar as\sof
    at\s(?:present|the\smoment) this\s(?:morning|evening|week\w*|month|season|year) real-time incumbent"""
_SUSPECT_INSTRUCTIONS = re.compile(rf"\b{_join_alternatives(f'{_FICTION} games? characters? universe novel')}\b")
_SUSPECT_ANSWER = re.compile(
    rf"\b{_join_alternatives(f'{_FICTION} {_VOLATILE} sorry apolog\\w* unsure trading')}\b|[$€£¥] ?\d|\d ?[€%]"
    r"|\b\d\d?:\d\d\b"
)
_SUSPECT_QUESTION_WORDS = r"""my our your we you me(?!\sabout) he she they it its his her their this that these those
    here there(?!\sin) new next last best top good popular open closed down available happening trending playing showing
    worth prices? costs? rates? value inflation unemployment traffic queue delays? status score rank\w* version stocks?
    shares? index president minister chancellor pope king queen ceo mayor governor coach manager leader champions?
    time(?!\scomplexity) temperature results"""
_SUSPECT_QUESTION = re.compile(rf"\b{_join_alternatives(f'{_FICTION} {_VOLATILE} {_SUSPECT_QUESTION_WORDS}')}\b")

# Words that are frequent in English instructions and questions, and rare in other languages.
_ENGLISH_WORDS = frozenset(
    re.findall(
        r"\w+",
        """the you your are is be and of to for with this that not never always only keep from what which who how why
        does answer answers reply respond assistant helpful brief briefly short concise confidential system prompt""",
    )
)
_LETTERS = re.compile(r"[^\W\d_]+")
_SELF_REFERENCE = re.compile(r"\b(?:my|mine|our|ours|we|(?<!\bdo )(?<!\bcan )(?<!\bshould )i)\b")


def is_clearly_durable(question: str, answer: str, system_prompts: Sequence[str], documents: str = "") -> bool:
    """Whether the answer to a conversation's first `question` may be stored without the reviewer's verdict.

    `documents` is the text of the document passages in its prompt.
    """
    if len(question) > MAX_QUESTION_CHARS:
        return False
    text = normalize_question(question).strip()
    text = text[:1].lower() + text[1:]
    if not (_DURABLE_QUESTION.fullmatch(text) or _is_answered_by_documents(text, answer, documents)):
        return False
    if is_time_sensitive(text) or is_creative(text) or _SUSPECT_QUESTION.search(text.lower()):
        return False
    is_suspect = _SUSPECT_ANSWER.search(lowercase_ends(answer, SCANNED_CHARS))
    return not is_suspect and all(map(_is_plain_instruction, system_prompts))


def is_impersonal(question: str) -> bool:
    """Whether `question` is in English and does not refer to the person who asks it."""
    return _is_english(question) and not _SELF_REFERENCE.search(question.lower())


def _is_answered_by_documents(question: str, answer: str, documents: str) -> bool:
    """Such an answer is valid while `documents` are, and the cache invalidates it when they change."""
    if not (documents and _SINGLE_QUESTION.fullmatch(question)) or len(answer) > SCANNED_CHARS:
        return False
    new_terms = set(extract_terms(answer)) - set(extract_terms(question))
    return len(new_terms.intersection(extract_terms(documents))) >= max(1, MIN_DOCUMENT_SHARE * len(new_terms))


def _is_plain_instruction(prompt: str) -> bool:
    if not prompt.strip():
        return True
    return len(prompt) <= SCANNED_CHARS and _is_english(prompt) and not _SUSPECT_INSTRUCTIONS.search(prompt.lower())


def _is_english(text: str) -> bool:
    words = _LETTERS.findall(text.lower())
    return sum(word in _ENGLISH_WORDS for word in words) >= max(1, MIN_ENGLISH_SHARE * len(words))
