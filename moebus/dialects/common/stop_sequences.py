"""Stop sequences, for an upstream that does not support them."""


class StopSequenceFilter:
    """Truncates a text at the stop sequence that completes first, regardless of chunk boundaries."""

    def __init__(self, sequences: list[str]) -> None:
        self._sequences = sequences
        self._overlap_chars = max(map(len, sequences), default=1) - 1
        self._buffer = ""
        self.matched: str | None = None

    def feed(self, chunk: str) -> str:
        if not self._sequences:
            return chunk
        if self.matched:
            return ""
        text = self._buffer + chunk
        matches = [(start + len(stop), start, stop) for stop in self._sequences if (start := text.find(stop)) >= 0]
        if matches:
            _, end, self.matched = min(matches)
        else:
            end = max(len(text) - self._overlap_chars, 0)
        self._buffer = "" if matches else text[end:]
        return text[:end]

    def flush(self) -> str:
        buffered, self._buffer = self._buffer, ""
        return buffered
