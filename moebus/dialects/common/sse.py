"""Split a byte stream into lines and server-sent events."""

from typing import Any

import orjson


class LineDecoder:
    """Splits on CR and LF only. Text methods would also split on U+2028 and U+0085, which JSON may hold raw."""

    def __init__(self) -> None:
        self._partial: list[bytes] = []
        self._after_cr = False

    def feed(self, data: bytes) -> list[bytes]:
        """Empty `data` marks the end of the stream and flushes the last line."""
        if not data:
            last, self._partial = b"".join(self._partial), []
            return [last] if last else []
        if self._after_cr:
            data = data.removeprefix(b"\n")
        self._after_cr = data.endswith(b"\r")
        lines = data.splitlines()
        tail = lines.pop() if lines and data[-1] not in b"\r\n" else None
        if lines and self._partial:
            lines[0] = b"".join([*self._partial, lines[0]])
            self._partial = []
        if tail:
            self._partial.append(tail)
        return lines


class SseDecoder:
    """Returns the data of each server-sent event. Skips comments, including those that a proxy resent as data."""

    def __init__(self) -> None:
        self._lines = LineDecoder()
        self._data: list[bytes] = []

    def feed(self, data: bytes) -> list[bytes]:
        events = []
        for line in self._lines.feed(data) if data else [*self._lines.feed(data), b""]:
            if line.startswith(b"data:"):
                self._data.append(line[5:])
            elif line.startswith(b"\xef\xbb\xbfdata:"):  # a stream may start with a byte order mark
                self._data.append(line[8:])
            elif not line and self._data:
                event, self._data = b"\n".join(self._data).strip(), []
                if event and not event.startswith(b":"):
                    events.append(event)
        return events


def encode_sse(payload: Any, name: str | None = None) -> bytes:
    data = b"data: %b\n\n" % orjson.dumps(payload)
    return b"event: %b\n%b" % (name.encode(), data) if name else data
