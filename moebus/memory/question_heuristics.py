"""Heuristics that classify a question by its text, without a model call."""

import re
import unicodedata

MAX_CHARS = 2000  # a longer question is matched only exactly


def _compile_words(words: str, unspaced: str = "") -> re.Pattern[str]:
    """`unspaced` lists words of scripts that have no word boundaries.

    Apply the pattern to lower-case text, which is three times as fast as re.IGNORECASE.
    """
    return re.compile("|".join([rf"\b(?:{'|'.join(words.split())})\b", *unspaced.split()]))


# In code, quotations and questions about spelling, every character is significant.
_LITERAL = re.compile(r"""[\n\t`"“”„«»{}\[\]<>=_\\|;]|\w\(|(?:^|\s)['‘]|\w[./]\w*[^\W\d]""")
_ABOUT_LETTERS = _compile_words(
    r"""(?:upper|lower)?-?case capitali[sz]\w* letters? characters? strings? spell\w* words? sentences? phrases? text
    grammar grammatical\w* punctuat\w* spaces revers\w* repeat echo say (?:en|de)cod\w* hash md5 sha\d* base64 ascii
    unicode regex translat\w* pronounc\w* passwords? variables? class types? files? folders? rewrite proofread
    correct palindromes? length vowels?"""
)
_TEXT_OPERATION = _compile_words(
    r"""translat\w* übersetz\w* proofread\w* rewrit\w* rephras\w* paraphras\w* grammar spell\w* punctuat\w* typos?
    (?:upper|lower)-?case capitali[sz]\w* repeat echo revers\w* (?:en|de)cod\w* count convert extract\w* classif\w*
    sentiment verbatim (?:fix|correct|edit|improve|rate)\s(?:the|my|this|each|any)"""
)
_QUESTION_WORDS = "what|which|who|whom|whose|when|where|why|how"
_OPENING = re.compile(
    rf"(?:(?:please,? )?(?:(?:can|could) you (?:please )?)?tell me,? (?=(?:{_QUESTION_WORDS}) ))?"
    rf"(?:(what|where)['’]s|({_QUESTION_WORDS}|is|are|does|explain|describe)) ",
    re.IGNORECASE,
)
_ENDING = re.compile(r"(?<=\w)(?:, please)?\??$")


def normalize_question(question: str) -> str:
    """Normalise only a plain English question's opening and final "?". Case is significant elsewhere: Mpc, mpc."""
    text = unicodedata.normalize("NFC", question.strip()) if len(question) <= MAX_CHARS else ""
    if not (opening := _OPENING.match(text)) or _is_literal(text):
        return question
    first = f"{opening[1]} is" if opening[1] else opening[2]
    if first.isupper():  # WHO, WHERE
        return question
    return f"{first.lower()} {_ENDING.sub('', text[opening.end() :], count=1)}"


def _is_literal(text: str) -> bool:
    return bool(_LITERAL.search(text) or _ABOUT_LETTERS.search(text.lower()))


_SMALL_NUMBERS = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen
sixteen seventeen eighteen nineteen"""
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBER_VALUES = {word: value for value, word in enumerate(_SMALL_NUMBERS.split())}
_NUMBER_VALUES |= {word: 20 + 10 * place for place, word in enumerate(_TENS.split())}
_NUMBER = re.compile(
    rf"(?:(?<![\w)])[-−])?\.?\d+(?:[.,:/]\d+)*|\b(?:(?:{'|'.join(_TENS.split())})[- ])?(?:{'|'.join(_NUMBER_VALUES)})\b"
    r"|\b(?:hundred|thousand|[mb]illion|trillion)\b|[¹²³¼-¾⁰-₉⅐-⅞]"
)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")


def extract_numbers(question: str) -> list[str]:
    """Numbers in digits or words, in order. A bare "one" is skipped, since it often means "a"."""
    values = []
    for match in _NUMBER.findall(question.lower()):
        if match == "one":
            continue
        if (words := re.split("[- ]", match))[0] in _NUMBER_VALUES:
            match = str(sum(_NUMBER_VALUES[word] for word in words))
        values.append(match.replace(",", "") if _THOUSANDS.fullmatch(match) else match)
    return values


_WORDS = re.compile(r"[^\W_]+")
_OPERATOR = re.compile(r"(?<=[\w)]) ?([+*×÷^<>≤≥≠−]|[<>!]=|\*\*|(?<= )[-/](?= )) ?(?=[\w(])")
_UNIT = re.compile(r"\d ?([^\W\d]{1,4})\b")


def may_be_paraphrase(first: str, second: str) -> bool:
    """False for differences that a verifier may miss: a number, an operator, a unit's case or layout."""
    if extract_numbers(first) != extract_numbers(second):
        return False
    operators, other_operators = _OPERATOR.findall(first), _OPERATOR.findall(second)
    if operators and other_operators and operators != other_operators:
        return False
    units = zip(_UNIT.findall(first), _UNIT.findall(second), strict=False)
    if any(unit != other_unit and unit.lower() == other_unit.lower() for unit, other_unit in units):
        return False
    same_words = _WORDS.findall(first.lower()) == _WORDS.findall(second.lower())
    return not (
        same_words
        and (_is_literal(first) or _is_literal(second) or _extract_symbols(first) != _extract_symbols(second))
    )


def _extract_symbols(text: str) -> list[str]:
    return re.findall(r"[^\w\s,.'’-]", text.rstrip("? "))


_CREATIVE = _compile_words(
    r"""poems? poetry haikus? limericks? sonnets? stor(?:y|ies) songs? lyrics rap jokes? puns? riddles? slogans?
    taglines? brainstorm\w* imagine invent make\sup role-?play pretend random\w* surprise\sme come\sup\swith
    flip\sa\scoin roll\s\w+\s(?:dic?e|d\d+) uuid fun\sfacts? pick\s(?:a|any|one) (?:give\sme|suggest)\sanother
    (?:generate|create|suggest|give\sme)\s(?:\w+\s){0,4}(?:passwords?|passphrases?|names?|keys?|tokens?|secrets?)
    gedicht geschichte witz zufällig\w* po[eè]m[ae] poes[ií]a blague chiste cuento barzelletta piada al[eé]atoi?r\w+
    стих\w* анекдот шутку сказку""",
    "首诗 首詩 笑话 笑話 故事 随机 詩を 冗談 物語 俳句 ランダム 농담",
)
_QUESTION = re.compile(
    rf"^(?:{_QUESTION_WORDS}|explain|describe|is|are|does|was|wie|warum|wieso|wo|wer|wann|welche[rsmn]?)\b|[?？]$"
)
_CHANGE_REQUEST = _compile_words(
    r"""fix implement refactor write rewrite create delete remove edit add install deploy update upgrade migrate rename
    move build run execute change modify make commit push merge revert replace generate apply start stop restart
    (?:can|could|would|will)\syou(?!\s(?:please\s)?(?:explain|tell|describe))
    änder\w* schreib\w* erstell\w* lösch\w* entfern\w* füge\w* installier\w* implementier\w* beheb\w* reparier\w*
    aktualisier\w* verschieb\w* bau\w? fixe\w?"""
)


_RELATIVE_TIME = _compile_words(
    r"""today\w* tonight tomorrow yesterday now currently current(?!\s(?:flow|through|in|of|density|draw)\w*) latest
    newest recent\w* nowadays upcoming so\sfar at\s(?:present|the\smoment) these\sdays as\sof ago
    (?:this|last|next)\s(?:morning|evening|night|week\w*|month|quarter|season|year|\w+day)
    how\sold\s(?:is|am|are) (?:days|weeks|months|long)\s(?:\w+\s){0,2}(?:until|till|since)
    still\salive my\sage next\s(?:full\smoon|eclipse|election|holiday|train|bus|flight|game|match)
    heute morgen gestern jetzt aktuell\w* derzeit neueste\w* hoy ahora mañana ayer actualmente aujourd maintenant
    demain actuel\w* oggi domani ieri adesso attual\w+ hoje amanhã ontem agora atual\w* vandaag gisteren dziś dzisiaj
    jutro teraz bugün yar[ıi]n şi\u0307?mdi сегодня\w* завтра вчера сейчас текущ\w+ сьогодні зараз""",
    "今天 今日 明天 明日 昨天 昨日 今年 现在 現在 目前 最新 最近 오늘 내일 어제 지금 현재 최신 اليوم الآن आज अभी",
)
_LIVE_DATA = _compile_words(
    r"""weather forecast news headlines? trending (?:stock|share|gold|oil)\sprices? price\sof\s(?:gold|silver|oil)
    exchange\srates? bitcoin (?:usd|eur|gbp|jpy|dollars|euros)\s(?:in|to)\s(?:usd|eur|gbp|jpy|dollars|euros|yen)
    (?:time|day|date|week|month|year)\s(?:is\sit|are\swe) what(?:.s|\sis)\sthe\s(?:time|date|day)(?=\W*$|\sin\b)
    local\stime ^time\sin is\sit\s(?:rain|snow)ing ^is\s\S+\s(?:down|open)(?=\W*$)
    wetter nachrichten wie\sspät wie\s?viel\suhr quelle\sheure météo actualités qu[eé]\shoras? noticias notícias
    che\sor[ae] meteo notizie hoe\slaat pogoda погод\w+ новост\w+ который\sчас""",
    "天气 天氣 天気 新闻 ニュース 几点 幾點 何時 汇率 股价 株価 날씨 뉴스 الطقس मौसम",
)
_CALENDAR = _compile_words(
    r"when dates? (?:week)?days? weeks? weekend months? years? season age old long still yet next last"
)
_ENGLISH = _compile_words(f"{_QUESTION_WORDS}|the|explain|describe|does")
_SENTENCE_END = re.compile(r"[.?!]\s+\S")
_REAL_WORLD_REFERENCE = re.compile(r"\b(?:(?:19|20)\d\d|born|date|rates?|market)\b")


def is_time_sensitive(question: str) -> bool:
    """Whether the answer depends on the time of the request."""
    text = lowercase_ends(question)
    if _LIVE_DATA.search(text):
        return True
    if not _RELATIVE_TIME.search(text):
        return False
    # In a word problem, "now" does not refer to the current time.
    return not (len(extract_numbers(text)) > 1 and _SENTENCE_END.search(text)) or bool(
        _REAL_WORLD_REFERENCE.search(text)
    )


def may_depend_on_date(question: str) -> bool:
    """The experts' prompt has the date. Only an English question can be shown to be independent of it."""
    text = question.lower()
    return bool(_CALENDAR.search(text)) or not _ENGLISH.search(text)


def is_about_wording(instructions: str) -> bool:
    """Whether `instructions` operate on the message's text ("translate this"), so a paraphrase is another input."""
    return bool(_TEXT_OPERATION.search(lowercase_ends(instructions)))


def is_creative(question: str) -> bool:
    """Whether a repeated request should get a different answer."""
    return bool(_CREATIVE.search(lowercase_ends(question)))


def is_informational(question: str) -> bool:
    """Whether `question` requests information and no change."""
    if len(question) > MAX_CHARS:
        return False
    text = question.strip().lower()
    return bool(_QUESTION.search(text)) and not _CHANGE_REQUEST.search(text)


def lowercase_ends(text: str, max_chars: int = MAX_CHARS) -> str:
    """Lower-case `text`. Of one over `max_chars` only both ends are kept, since that is where the request is."""
    half = max_chars // 2
    return (text if len(text) <= max_chars else f"{text[:half]}\n{text[-half:]}").lower()
