"""Score a reply whose gold answer is a choice letter, a yes or no, a code literal or other text."""

import re
import unicodedata
from collections.abc import Sequence

from replay.scoring.statements import NEGATIONS, Statement, is_negated, split_sentences

BOOLEANS = {"yes": True, "true": True, "no": False, "false": False}

# A or I before a lower-case word is the article or the pronoun.
_LETTER = re.compile(r"(?<![\w'.-])(?![AI] (?!(?:is|or|and|because)\b)[a-z]|I')([A-J])(?![\w+#'-])")
_LEADING_LETTER = re.compile(
    r"\W*(?i:(?:option|choice|letter) )?\(?"
    r"(?:([a-jA-J])(?:[).:,]|$)|([B-HJ]) |([AI]) (?:[-(]|because))"
)
_MORE_LETTERS = re.compile(r"\W*(?:(?:or|and|/)\W*(?i:option )?\(?)[A-J]\b|[ ,(]*[A-J](?:[,)]|\.?$| (?:and|or)\b)")
_CHOICE = re.compile(
    r"(?:^|\(|\b(?i:option|choice|choose|pick|select|with|is|be|it's) )([A-J])(?:[).:,]|$)"
    r"|\b(?i:option|choice) ([A-J])\b|\b([A-J])\)? is (?:the )?(?:right|correct|best)",
    re.MULTILINE,
)
# Neither "no doubt" nor "true that" is an answer.
_BOOLEAN = re.compile(
    r"\b(?:yes|(?:true|false)(?! (?:that|or)\b)"
    r"|no(?= ?[^\w\s]|$| (?:it|i|they|he|she|there)\b))\b",
    re.I,
)
_BOOLEAN_HEDGE = re.compile(r"\b(?:yes|true|no|false) ?(?:and|or|/) ?(?:yes|true|no|false)\b", re.IGNORECASE)
_UNCERTAINTY = re.compile(rf"{NEGATIONS}|\?|\b(?:or|unlike|wrongly|mistakenly|no longer)\b|ではな", re.IGNORECASE)
_CONTRAST = re.compile(r"\b(?:but|however|although|though|actually|in fact)\b", re.IGNORECASE)
_CLAUSE_END = re.compile(r"[,;:] ")
_UNSPACED_SCRIPTS = r"\u0e00-\u0e7f\u3040-\u9fff"  # taken one character at a time
_WORD = re.compile(
    rf"(?:(?<!\w)-)?\d++(?:\.\d++)*+(?![^\W{_UNSPACED_SCRIPTS}])|[{_UNSPACED_SCRIPTS}]|[^\W{_UNSPACED_SCRIPTS}]++[+#]*"
)
_REVISION = re.compile(r"\?|\b(?:wait|actually|so|therefore|thus|hence)\b", re.IGNORECASE)
# Capitalized at the start of a sentence, and never part of another answer.
_FUNCTION_WORDS = frozenset(
    re.findall(
        r"\w+",
        "a an the it its s this that there here he she they we i his her their is was are were be in on at of by to "
        "for from as and so yes answer which who what",
    )
)
_NAME = r"[A-ZÀ-Þ]\w*+"
_COPULA = r"(?:is|was|are|were|be|maybe|perhaps)"
_ASSERTED_NAME = re.compile(rf"\b{_COPULA} (?P<complement>{_NAME})|\b(?P<subject>{_NAME}) {_COPULA} the\b")
MAX_PHRASE_WORDS = 3  # with more extra words than this, a text is a sentence about its answer
_LITERAL_TOKEN = re.compile(r"""'[^'\n]{0,500}'|"[^"\n]{0,500}"|-?\w++(?:\.\d++)?|\S""")


def score_choice(reply: str, statements: Sequence[Statement], gold: str) -> bool | None:
    stated = [match for statement in statements if (match := _LEADING_LETTER.match(statement.text))]
    if statements and re.match(r"\W*none of", statements[0].text, re.IGNORECASE):
        return False
    if stated:
        letters = {match[match.lastindex or 0].upper() for match in stated}
        if any(_MORE_LETTERS.match(match.string, match.end(match.lastindex or 0)) for match in stated):
            return None
        return None if len(letters) > 1 and gold in letters else gold in letters
    if statements and statements[0].is_delimited:
        return None
    asserted = {match[1] for match in _LETTER.finditer(reply) if not is_negated(reply, *match.span())}
    chosen = asserted & {match[match.lastindex or 0] for match in _CHOICE.finditer(reply)}
    if len(chosen) == 1 and not _has_uncertainty(reply, *chosen):
        return chosen == {gold}
    return False if gold not in asserted and (chosen or gold in _LETTER.findall(reply)) else None


def _has_uncertainty(reply: str, letter: str) -> bool:
    clauses = (clause for sentence in split_sentences(reply) for clause in _CLAUSE_END.split(sentence))
    return any(letter in _LETTER.findall(clause) and _UNCERTAINTY.search(clause) for clause in clauses)


def score_boolean(reply: str, statements: Sequence[Statement], gold: bool) -> bool | None:
    text = next(
        (statement.text for statement in statements if statement.is_delimited or _BOOLEAN.search(statement.text)), reply
    )
    if _BOOLEAN_HEDGE.match(text) or not (matches := list(_BOOLEAN.finditer(text))):
        return None
    values = [BOOLEANS[match[0].lower()] != is_negated(text, *match.span()) for match in matches]
    if not re.search(r"\w", text[: matches[0].start()]):
        return None if len(set(values)) > 1 and _REVISION.search(text) else values[0] == gold
    prefix = _CLAUSE_END.split(split_sentences(text[: matches[0].end()])[-1])[-1]
    is_uncertain = re.search(rf"{NEGATIONS}|\b(?:if|whether)\b", prefix) and not is_negated(text, *matches[0].span())
    return None if is_uncertain or len(set(values)) > 1 or _BOOLEAN_HEDGE.search(text) else values[0] == gold


def score_literal(reply: str, statements: Sequence[Statement], gold: str) -> bool | None:
    """Compare a list, tuple or dictionary token by token, since its punctuation and signs matter."""
    text = next(
        (statement.text for statement in statements if statement.is_delimited or gold[0] in statement.text), reply
    )
    gold_tokens, tokens = _join_tokens(gold), _join_tokens(text)
    if gold_tokens not in tokens:
        return False
    before, _, after = tokens.rpartition(gold_tokens)
    has_other_literal = re.search(r"[\[\](){}]", before.rpartition("\0=")[2] + after)
    return None if has_other_literal or _UNCERTAINTY.search((before + after).replace("\0", " ")) else True


def _join_tokens(text: str) -> str:
    tokens = _LITERAL_TOKEN.findall(text)
    unified = (token.lower() if token.lower() in BOOLEANS else token.replace('"', "'") for token in tokens)
    return "".join(f"\0{token}" for token in unified) + "\0"


def score_text(reply: str, statements: Sequence[Statement], gold: str, question: str) -> bool | None:
    text = statements[0].text if statements else reply
    if not (gold_words := _WORD.findall(re.sub(r"^the (?=\w)", "", _fold_text(gold)))):
        return gold in text
    verdict = _score_mentions(text, gold_words)
    if verdict and _has_other_answer(text, gold, gold_words, question):
        return None
    if verdict is False and statements and not statements[0].is_delimited:
        return False if _score_mentions(reply, gold_words) is False else None
    return verdict


def _has_other_answer(text: str, gold: str, gold_words: list[str], question: str) -> bool:
    """Whether `text`, which mentions `gold`, may give a longer answer ("West Virginia") or a different one."""
    known_words = _FUNCTION_WORDS.union(gold_words)
    words = _WORD.findall(_fold_text(text))
    is_phrase = len(words) - len(gold_words) <= MAX_PHRASE_WORDS and not _FUNCTION_WORDS.intersection(words[1:])
    if is_phrase and not known_words.issuperset(words) and not re.search(f"[{_UNSPACED_SCRIPTS}]", text):
        return True
    escaped_gold = f"(?i:{re.escape(gold)})"
    if re.search(rf"(?<!\n)-{escaped_gold}|{escaped_gold}-\w", text) and words.count(gold_words[0]) == 1:
        return True
    names = re.findall(rf"\b({_NAME}) (?={escaped_gold})", text) + re.findall(rf"{escaped_gold} ({_NAME})", text)
    if gold[0].isupper():
        question_words = set(_WORD.findall(_fold_text(question)))
        asserted_names = (match["complement"] or match["subject"] for match in _ASSERTED_NAME.finditer(text))
        names += (name for name in asserted_names if _fold_text(name) not in question_words)
    return not known_words.issuperset(map(_fold_text, names))


def _is_variant(words: list[str], gold_words: list[str]) -> bool:
    """Whether `words` may be the gold answer abbreviated, reordered or without its diacritics."""
    answer, gold = ({_remove_diacritics(word) for word in group} - _FUNCTION_WORDS for group in (words, gold_words))
    is_ordered = any(word.lstrip("-").isdigit() for word in gold) and not any(word.isalpha() for word in gold)
    return bool(answer and gold) and not is_ordered and (gold <= answer or answer <= gold)


def _remove_diacritics(word: str) -> str:
    return re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", word))


def _fold_text(text: str) -> str:
    """Remove case, and the acute, grave and circumflex accents that English text often omits."""
    return unicodedata.normalize("NFC", re.sub("[\u0300-\u0302]", "", unicodedata.normalize("NFD", text.casefold())))


def _score_mentions(text: str, gold_words: list[str]) -> bool | None:
    """Return True if `text` plainly asserts the words, and False if it lacks or rejects them."""
    text = _fold_text(text)
    words = list(_WORD.finditer(text))
    spellings, word_count = [word[0] for word in words], len(gold_words)
    verdicts: set[bool | None] = set()
    for index, spelling in enumerate(spellings):
        if spelling != gold_words[0] or spellings[index : index + word_count] != gold_words:
            continue
        start, end = words[index].start(), words[index + word_count - 1].end()
        before = re.split(r"[.!?。] |\n", text[max(0, start - 200) : start])[-1]
        after = re.split(r"[.!。] |\n", text[end : end + 200])[0]
        clause = f"{_CLAUSE_END.split(before)[-1]} {_CLAUSE_END.split(after)[0]}"
        if is_negated(text, start, end):
            verdicts.add(False)
        elif _UNCERTAINTY.search(_CONTRAST.split(clause)[-1]) or _CONTRAST.search(after) or after.startswith(", or "):
            verdicts.add(None)
        else:
            verdicts.add(True)
    if True in verdicts:
        return None if False in verdicts else True
    return None if verdicts == {None} or (not verdicts and _is_variant(spellings, gold_words)) else False
