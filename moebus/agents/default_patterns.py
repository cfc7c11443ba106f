"""The built-in patterns for a stated intent followed by a stop. They match a reply's tail, one sentence per line."""

# One more sentence may follow the stated intent: a request to wait, or the purpose of the action.
_TRAILER = (
    r"(?:\n(?:(?:one |einen )?moment|one sec|just a |h[oa]\w+ on|please wait|stand by"
    r"|(?:this|that|it) (?:will|should|may|might) ).*)?$"
)

# An action that follows a request to the user is conditional on the user's reply.
_NO_REQUEST = r"(?!(?:please|bitte) (?!wait|hold|warte).*\n)"


def _build_pattern(words: str, unless: str) -> str:
    """A pattern for an unquoted match of `words` in the last sentence, with no match of `unless`."""
    return rf"""^{_NO_REQUEST}(?:.*\n)?(?=(?:.*[ *(—])?(?:{words}).*{_TRAILER})(?!.*\b(?:{unless})\b)"""


_CONDITIONS = (
    r"(?<!see )(?<!check )(?:if (?:you|that|it|so|needed|any\w+|there|not)|whenever|unless)|(?:once|when|after) you"
    r"|as soon as|until you|should you|let me know|tell me|send me|say the word|with (?:that|those|your)"
    r"|(?:paste|share|send|say|give|confirm|reply|pick|choose|ping|approve|provide|point|ask|name|drop|upload)"
    r"\b.*(?:and|then) I"
    r"|your (?:go-ahead|approval|confirmation|reply|answer|call)|next time|in (?:the )?future|from (?:now|here) on"
    r"|going forward|later|tomorrow|another time|in production|(?:to|for) you to|up to you|otherwise"
)
_ADVERBS = (
    r"(?:(?:now|first|next|then|also|just|still|(?!only)[a-z]+(?<!p)ly|(?:try|need|have|make sure) to|go ahead and),? )"
    r"{0,3}"
)
# Every verb counts as an action, except verbs of speaking, waiting and abstaining.
_NON_ACTIONS = (
    r"not|never|no|only|always|be|know|let|say|tell|admit|agree|answer|apologi[sz]e|ask|assume|avoid|bear|clarify|conclude|consider"
    r"|defer|describe|discuss|emphasi[sz]e|end|explain|flag|give you|hand|happily|gladly|hear|hold|hope"
    r"|keep(?! (?:going|digging|looking|working))|leave|mention|miss|need|note|pause|point|recap|recommend|refrain"
    r"|remember|rephrase|respond|show you|skip|stand|stay|stick|stop (?:here|there|now)|stress|suggest|sum|summari[sz]e"
    r"|suppose|talk|treat|trust|wait|warn|wrap (?:it |this |things )?up|do my|go with|look forward|see you|take that"
    r"|make a note|work with you|call (?:it|this|that)|a|an|the|your|you|more|some"
    r"|confess|disagree|decline|correct (?:myself|my (?:earlier|last|previous))|illustrate"
    r"|put (?:it|that|this) (?:differently|another|this|simply|plainly)"
)
_ACTION = rf"(?!(?:{_NON_ACTIONS})\b)[a-z]"
_GERUND = (
    r"(?:re-?)?(?:adding|analy[sz]ing|applying|building|calling|checking|committing|continuing|creating|deleting"
    r"|editing|examining|executing|exploring|fetching|fixing|generating|implementing|inspecting|installing"
    r"|investigating|launching|listing|loading|looking|moving|opening|patching|proceeding|pushing|reading|removing"
    r"|renaming|replacing|reverting|reviewing|running|scanning|searching|starting|switching|testing|trying|updating"
    r"|verifying|working|writing|digging|diving|grepping|pulling|cloning|compiling|refactoring|tracing|querying|getting"
    r"|taking a look|setting up|wiring|downloading|gathering|locating|kicking off|double-checking|beginning)\b"
)
_FINITE_VERB = (
    r"is|are|was|were|has|will|would|should|can|works|takes|gives|shows|prints|returns|passes|builds|succeeds|fails"
    r"|fixed|dropped|fell|rose|went|requires|needs|means"
)
# A verb that makes "Checking the lock" the subject of a statement: a past tense, or a present one with its object.
_PREDICATE = (
    rf"{_FINITE_VERB}|(?<!the )\w+ed|\w+s (?:the|an?|it|this|that|every\w*|all|no\w*|about|\d+)|\w+n't"
    r"|did|does|made|makes|took|broke|cut|gave|found|helps|could|may|might|must|you|your|good|fine|great|forward|again"
)
_READ_VERB = r"(?:check|look|read|run|verify|inspect|search|open|call|use|list|view|examine|find|see|grep)\b"
_READ_GERUND = (
    r"(?:check|read|inspect|examin|investigat|review|scann|explor|analy[sz]|verify|search(?=ing (?:for|the)))ing\b"
)
_CONDITIONS_DE = (
    r"wenn|falls|sobald|bescheid|wissen|künftig|in zukunft|nächste\w mal|nichts?|kein\w*|gerne?|achten|merken"
)
_ACTION_DE = (
    r"(?:schaue?|sehe mir|prüfe|überprüfe|lese|öffne|suche|starte|führe|fixe|behebe|korrigiere|ändere|erstelle|schreibe"
    r"|passe|füge|teste|installiere|aktualisiere|entferne|analysiere|implementiere|untersuche|beginne|mache|baue"
    r"|lege|lösche|ergänze|ersetze|lade|rufe|setze|wende|kümmere)\b"
)

# id: (language, regular expression)
BUILT_IN_PATTERNS = {
    "let-me": ("en", _build_pattern(rf"(?:let me|let's|let us|allow me to) {_ADVERBS}+{_ACTION}", _CONDITIONS)),
    "i-will": (
        "en",
        _build_pattern(
            r"(?:I'll|I will|I shall|I(?:'m| am) (?:now )?(?:going|about) to|my next step is to"
            r"|I (?:now |still |also |first |just )?(?:need|want|have) to|I(?:'ve got to|'d better)"
            rf"|I should(?! have)(?=.* {_READ_VERB})|we (?:need to|should|must)(?= {_ADVERBS}{_READ_VERB})"
            r"|(?:now|first|next),? (?:I should|I can|I must|I have to|we'll|we will|we need to))"
            rf" {_ADVERBS}+{_ACTION}",
            _CONDITIONS,
        ),
    ),
    "doing-now": (
        "en",
        r"^(?:.*\n)?(?:(?:ok|okay|alright|right|good|great|so),? )?"
        rf"(?:(?:now|next,?|now I'm|I'm now|I am now) {_GERUND}|(?:continuing|proceeding) (?:with|to)\b"
        r"|(?:now (?:for|to)|time to|(?:now |moving )?on to)\b"
        rf"|(?:I'm )?{_GERUND}(?=.*(?:\b(?:now|next)\W{{0,3}}|\.\.\.|…)$))(?!.*\b(?:{_FINITE_VERB})\b).*$",
    ),
    "caption": ("en", rf"^(?:.*\n)?{_READ_GERUND}(?!.*\b(?:{_PREDICATE})\b)(?: [^\s,;:]+){{1,10}}$"),
    "i-am-doing": (
        "en",
        _build_pattern(
            rf"(?:I'm|I am) (?:now {_GERUND}|{_GERUND}(?=.* (?:now|next|first)\W*$))"
            rf"|(?:(?<=[,;—] )|(?<=—)|(?<=, so )){_GERUND}(?=.* now\W*$)(?!.*\b(?:{_FINITE_VERB})\b)",
            _CONDITIONS,
        ),
    ),
    "going-to": (
        "en",
        rf"^(?:.*\n)?(?:going to|about to|need to) {_ADVERBS}+{_ACTION}(?!.*\b(?:{_FINITE_VERB}|you)\b).*$",
    ),
    "please-wait": (
        "en",
        r"^(?:.*\n)?(?:(?:one|just a|give me a) (?:moment|sec|second)|h(?:old|ang) on|please (?:wait|hold))"
        rf"(?:,? please|,? (?:while I\b|(?<!on )to \w|{_GERUND}).*)?[.!…]*$",
    ),
    "use-the-tool": ("en", r"^(?:.*\n)?(?:(?:so|now|next|first),? )?(?:use|using|call|calling) the \S+ tool\W*$"),
    "colon": ("any", r"[:：]\**$"),
    "closing-tag": ("any", r"</(?:\w+:)?(?:tool_calls?|tool_use|function(?:_calls?)?|invoke|parameter)>$"),
    "action-input": ("any", r"^Action: [\w.-]+\nAction Input:.*$"),
    "ich-werde": (
        "de",
        _build_pattern(
            rf"ich werde|werde ich|lass(?:en sie)? mich|ich muss (?:jetzt|nun|noch|zuerst)|ich {_ACTION_DE}"
            rf"|(?:jetzt|nun|zuerst|zunächst|dann|als nächstes) (?:{_ACTION_DE}|muss) ich",
            _CONDITIONS_DE,
        ),
    ),
    "je-vais": (
        "fr",
        _build_pattern(
            r"je vais (?:maintenant |d'abord |donc |l[ea]s? |l')*\w+(?:er|ir|re)\b|laissez?-moi",
            "si|dès|quand|une fois|savoir",
        ),
    ),
    "voy-a": ("es", _build_pattern(r"voy a \w+r(?:l[oa]s?)?\b|déjame|permíteme", "si|cuando|en cuanto|saber|no")),
    "vou": ("pt", _build_pattern(r"vou (?:agora )?\w+r\b|deixe?a?-me", "se|quando|assim que|saber|não")),
    "ora": (
        "it",
        _build_pattern(
            r"(?:ora|adesso|prima) (?:controllo|leggo|eseguo|creo|modifico|aggiorno|verifico|cerco|provo|correggo)"
            r"|(?:fammi|lasciami|vado a|procedo a) \w+re\b",
            "se|quando|appena|sapere|non",
        ),
    ),
    "seichas": (
        "ru",
        _build_pattern(r"(?:сейчас|теперь|сначала|давайте) (?:я )?\w+(?:[юу]|[ие]м)\b", "если|когда|могу|можем|не"),
    ),
    "rang-wo": ("zh", r"^(?:.*\n)?(?!.*(?:如果|如需|告诉|知道|建议)).{0,30}(?:让我|我来|我将|我现在|我先|接下来我).*$"),
    "shimasu": (
        "ja",
        r"^(?:.*\n)?(?:まず|次に|では|それでは|これから|続いて)(?!.*(?:ください|場合)).*(?:ます|ましょう)。?$",
    ),
    "gesseumnida": ("ko", r"^(?:.*\n)?(?:먼저|이제|우선|다음으로)(?!.*(?:주시면|시면|경우)).*겠습니다\.?$"),
}
