"""Choose the comparison that fits a gold answer."""

import re

from moebus.tools.builtin.process_pool import ToolProcessPool
from replay.scoring.labels import BOOLEANS, score_boolean, score_choice, score_literal, score_text
from replay.scoring.numbers import is_expression, score_expression, score_quantity
from replay.scoring.quantities import parse_quantity
from replay.scoring.statements import Statement, find_statements, normalize_text, read_json_answer

MAX_TEXT_CHARS = 200_000  # text is scanned on the event loop
_REFUSAL = re.compile(r"(?:sorry, )?I (?:do not|don't|cannot|can't) (?:know|say|tell|answer)\.?", re.IGNORECASE)


class AnswerScorer:
    """Its worker processes start only when an expression or a unit conversion needs them."""

    def __init__(self, workers: ToolProcessPool | None = None) -> None:
        self._workers = workers or ToolProcessPool(module="replay.scoring.worker")

    async def score_reply(self, reply: str, gold: str, question: str = "") -> bool | None:
        """Return None if the reply's answer cannot be identified, or cannot be compared with `gold`."""
        if max(len(reply), len(gold)) > MAX_TEXT_CHARS:
            return None
        json_answer = None if read_json_answer(gold) else read_json_answer(reply)
        reply, gold = normalize_text(reply if json_answer is None else json_answer), normalize_text(gold)
        question = normalize_text(question[:MAX_TEXT_CHARS])
        if marked := re.fullmatch(r"\\boxed\{(.*)\}", gold) or re.search(r"^####(.{1,40})\Z", gold, re.MULTILINE):
            gold = marked[1].strip()
        if not gold:
            return None
        if reply == gold:
            return True
        if not reply or _REFUSAL.fullmatch(reply):
            return False
        statements = list(find_statements(reply))
        if json_answer is not None and not statements:
            statements = [Statement(reply, is_delimited=True)]
        if choice := re.fullmatch(r"\(?([A-Ja-d])[).]?", gold):
            return score_choice(reply, statements, choice[1].upper())
        if (boolean := BOOLEANS.get(gold.lower().removesuffix("."))) is not None:
            return score_boolean(reply, statements, boolean)
        # A capitalized word after the number makes a name or a date, such as "4 July".
        if (quantity := parse_quantity(gold)) and not re.fullmatch("[A-Z][a-z]{2,}", quantity.unit):
            return await score_quantity(self._workers, reply, statements, quantity, question)
        if re.fullmatch(r"0\d{1,30}", gold) and gold not in reply and (number := parse_quantity(str(int(gold)))):
            is_equal = await score_quantity(self._workers, reply, statements, number, question)
            return None if is_equal else is_equal  # the zeros are either padding or part of an identifier
        is_literal = gold[0] + gold[-1] in ("[]", "()", "{}")
        if is_expression(gold) or re.fullmatch(r"\([-\d./ ]+(?:,[-\d./ ]+)+[)\]]|\[[-\d./, ]+\)", gold):
            verdict = await score_expression(self._workers, reply, statements, gold)
            if verdict is not None or not is_literal:
                return verdict
        return score_literal(reply, statements, gold) if is_literal else score_text(reply, statements, gold, question)

    async def aclose(self) -> None:
        await self._workers.close()
