"""Filter a model's stream to the client: strip the control line, and forward only an accepted answer."""

from collections.abc import Callable

from moebus.core.response import Delta, DeltaSink
from moebus.dialects.common.stop_sequences import StopSequenceFilter
from stages.common.control_lines import ControlLineParser


class StreamFilter:
    """Filters one answer, which may span several model turns with tool calls between them.

    The streamed text is always a prefix of the text from `end_answer`, which does not depend on `sink`.
    """

    def __init__(
        self,
        sink: DeltaSink | None = None,
        parser: ControlLineParser | None = None,
        accepts: Callable[[str | None], bool] | None = None,
        stops: list[str] | None = None,
    ) -> None:
        self.sink = sink
        self.committed_text = ""  # accepted in earlier turns; cannot be retracted
        self._parser = parser
        self._accepts = accepts or (lambda _: True)
        self._buffers_reasoning = not self._accepts(None)  # reasoning would leak a rejected answer
        self._stop_sequences = stops or []
        self._sent_chars = 0  # over all turns
        self._reset_turn()

    def _reset_turn(self) -> None:
        self._prefix = ""
        self._reasoning: list[str] = []
        self._stop_filter: StopSequenceFilter | None = None  # set once this turn is accepted
        self._answer_chars = 0  # the first `_sent_chars` of them have been sent
        self._rejected = self._has_sent = False

    def end_turn(self, text: str, keeps_text: bool) -> None:
        """`text` is the model's output before a tool call."""
        value, body = self._split_line(text)
        if keeps_text and body.strip() and (self.committed_text or self._accepts(value)):
            self.committed_text = self._join_committed(body)
        self._reset_turn()

    def end_answer(self, text: str) -> tuple[str | None, str]:
        """Return the control line's value and the complete answer."""
        value, body = self._split_line(text)
        self._reset_turn()
        return value, self._join_committed(body) if body.strip() else self.committed_text

    async def send(self, delta: Delta) -> bool:
        assert self.sink
        if delta.reasoning and self._buffers_reasoning and not self._stop_filter:
            self._reasoning.append(delta.reasoning)
        elif delta.reasoning:
            await self.sink.send(Delta(reasoning=delta.reasoning))
        if not (text := delta.text) or self._rejected:
            return False
        if not self._stop_filter:
            self._prefix += text
            parsed = self._parser.split_line(self._prefix, is_complete=False) if self._parser else (None, self._prefix)
            if not (parsed and parsed[1].strip()):
                return True
            if not (self.committed_text or self._accepts(parsed[0])):
                self._rejected = True
                return False
            if self._reasoning:
                await self.sink.send(Delta(reasoning="".join(self._reasoning)))
            self._stop_filter, text = StopSequenceFilter(self._stop_sequences), self._join_committed(parsed[1])
        text = self._stop_filter.feed(text)
        self._answer_chars += len(text)
        if (unsent_chars := self._answer_chars - self._sent_chars) > 0:
            self._sent_chars, self._has_sent = self._answer_chars, True
            await self.sink.send(Delta(text[-unsent_chars:]))
        return False

    def restart(self) -> bool:
        if self._has_sent and self.sink:
            if not self.sink.restart():
                return False
            self._sent_chars = 0
        self._reset_turn()
        return True

    def _split_line(self, text: str) -> tuple[str | None, str]:
        return (self._parser and self._parser.split_line(text)) or (None, text)

    def _join_committed(self, body: str) -> str:
        return f"{self.committed_text}\n\n{body}" if self.committed_text else body
