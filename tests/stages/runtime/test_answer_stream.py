"""A reader never returns text that is not a prefix of one attempt's answer."""

import random

from moebus.core.response import Delta
from stages.runtime.answer_stream import AnswerReader, AnswerWriter


async def test_client_text_is_one_attempt_despite_lost_and_interleaved_signals():
    for seed in range(300):
        generator, signals = random.Random(seed), []
        writers = {letter: AnswerWriter("key", signals.append, can_reset=True) for letter in "ab"}
        answers = dict.fromkeys(writers, "")
        for index in range(10):
            letter = generator.choice("aaab")
            answers[letter] += (text := f"{letter}{index}" * generator.randint(1, 2))
            await writers[letter].send(Delta(text))
        reader, client_text = AnswerReader(), ""
        for signal in signals:
            event = reader.read_message(signal) if generator.random() > 0.1 else None
            client_text = "" if event == "reset" else client_text + (signal.text if event else "")
            assert any(answer.startswith(client_text) for answer in answers.values()), seed
        for answer in answers.values():
            expected = answer.removeprefix(client_text) if answer.startswith(client_text) else None
            assert reader.get_remainder(answer) == expected, seed


async def test_writer_restarts_after_text_only_if_the_client_can_reset():
    for can_reset in (True, False):
        writer = AnswerWriter("key", [].append, can_reset=can_reset)
        await writer.send(Delta(reasoning="Thinking"))
        assert writer.restart()
        await writer.send(Delta("Text"))
        assert writer.restart() == can_reset
