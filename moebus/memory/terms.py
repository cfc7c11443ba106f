"""Search terms and entity names, by which passages are indexed."""

import re
import unicodedata
from functools import lru_cache
from itertools import dropwhile

from py_rust_stemmers import SnowballStemmer

MAX_TERM_CHARS = 60
MAX_NAME_CHARS = 120

STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        """a about after all also an and any are as at be been being but by can could did do does for from had has
        have he her him his how i if in into is it its me my of on or our please s she should so some tell than that
        the their them then there these they this those to us was we were what when where which while who whom whose
        why will with would you your""",
    )
)
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese put no space between words
_WORD = re.compile(rf"[{_UNSPACED}]+|[^\W_{_UNSPACED}]+[+#]*")
_IS_UNSPACED = re.compile(rf"[{_UNSPACED}]")
_ACCENT = re.compile("[\u0300-\u036f]")
_CAPITALISED = r"[A-ZÀ-ÖØ-Þ][\w'’-]*"
_NAME = re.compile(rf"(?<!\w){_CAPITALISED}(?: (?:(?:of|the|de|van|von|la) ){{0,2}}{_CAPITALISED}){{0,7}}")
_stemmer = SnowballStemmer("english")


def split_words(text: str) -> list[str]:
    if not text.isascii():
        text = unicodedata.normalize("NFC", _ACCENT.sub("", unicodedata.normalize("NFKD", text)))
    return _WORD.findall(text.casefold())


@lru_cache(50_000)
def _stem_word(word: str) -> tuple[str, ...]:
    if _IS_UNSPACED.match(word):
        return tuple(word[start : start + 2] for start in range(max(1, len(word) - 1)))
    if word in STOP_WORDS:
        return ()
    return (_stemmer.stem_word(word[:MAX_TERM_CHARS].replace("+", "plus").replace("#", "sharp")),)


def extract_terms(text: str) -> list[str]:
    """Stems of letters and digits only, so that no query language needs them escaped."""
    return [term for word in split_words(text) for term in _stem_word(word)]


@lru_cache(50_000)
def normalize_entity(name: str) -> str:
    """Two names are one entity only if they differ in case, accents, punctuation or a leading "the"."""
    return " ".join(split_words(name[:MAX_NAME_CHARS])).removeprefix("the ")[:MAX_NAME_CHARS]


def extract_names(text: str) -> list[str]:
    """Runs of capitalised words. They link passages before fact extraction, and add the entities that it missed."""
    names = []
    for match in _NAME.findall(text):
        words = normalize_entity(match.removesuffix("'s").removesuffix("’s")).split()
        if name := " ".join(dropwhile(STOP_WORDS.__contains__, words)):
            names.append(name)
    return names
