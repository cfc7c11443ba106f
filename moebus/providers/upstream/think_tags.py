"""Move text between think tags from the answer to the reasoning."""

import re

from moebus.core.response import Delta

TAG_PAIRS = {"<think>": "</think>", "<thought>": "</thought>"}
# A closing tag that is markup, not quoted in prose.
_CLOSING = re.compile(r"</think>(?<![ `'\"]</think>)")


class ThinkTagParser:
    """Only tags at the start of a reply count, so an answer can mention them. A stream may be split anywhere.

    `maybe_open` is for a model whose chat template writes the opening tag: text is buffered until the closing one.
    """

    def __init__(self, maybe_open: bool = False) -> None:
        self.passthrough = False  # the answer has started, so deltas need no parsing
        self._maybe_open = maybe_open
        self._closing: str | None = None
        self._buffer = ""
        self._undecided: list[str] = []
        self._has_thought = False

    def feed(self, delta: Delta) -> list[Delta]:
        if delta.reasoning:
            self._maybe_open = False  # the server extracts the reasoning itself
        if not delta.text:
            # Chat's passthrough events, such as logprobs, come with every token. Other dialects' must stay in order.
            ends = delta.call or delta.finish or (delta.aside and delta.aside.dialect != "chat")
            return [*self.flush(), delta] if ends else [delta]
        self._buffer += delta.text
        deltas = []
        while (
            self._buffer
            and not self.passthrough
            and (step := self._parse_reasoning() if self._closing else self._parse_start())
        ):
            deltas.append(step)
        if self.passthrough:
            deltas += self.flush()
        return [output for output in deltas if output.has_content]

    def flush(self) -> list[Delta]:
        text, self._buffer, self._undecided = "".join([*self._undecided, self._buffer]), "", []
        return [Delta(reasoning=text) if self._closing else Delta(text)] if text else []

    def _parse_start(self) -> Delta | None:
        start = self._buffer.lstrip()
        if self._has_thought:
            self._buffer = start
        if not self._undecided:
            if opening := next((tag for tag in TAG_PAIRS if start.startswith(tag)), None):
                self._closing, self._buffer, self._maybe_open = TAG_PAIRS[opening], start[len(opening) :], False
                return Delta()
            if any(tag.startswith(start) for tag in TAG_PAIRS):
                return None
        if self._maybe_open and "<think>" not in self._buffer:
            return self._seek_closing()
        self.passthrough = True
        return Delta()

    def _seek_closing(self) -> Delta | None:
        # The first character retained from earlier text is only context for the lookbehind.
        if match := _CLOSING.search(self._buffer, bool(self._undecided)):
            thought = "".join([*self._undecided, self._buffer[: match.start()]])
            self._undecided, self._buffer, self._maybe_open, self._has_thought = (
                [],
                self._buffer[match.end() :],
                False,
                True,
            )
            return Delta(reasoning=thought)
        if (split_at := len(self._buffer) - len("</think>")) > 0:
            self._undecided.append(self._buffer[:split_at])
            self._buffer = self._buffer[split_at:]
        return None

    def _parse_reasoning(self) -> Delta | None:
        assert self._closing
        thought, closed, rest = self._buffer.partition(self._closing)
        if closed:
            self._closing, self._buffer, self._has_thought = None, rest, True
            return Delta(reasoning=thought)
        split_at = thought.rfind("<")
        split_at = split_at if split_at >= 0 and self._closing.startswith(thought[split_at:]) else len(thought)
        self._buffer = thought[split_at:]
        return Delta(reasoning=thought[:split_at]) if split_at else None
