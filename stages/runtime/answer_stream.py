"""Stream an answer to another process. Messages may be lost, and two attempts may write concurrently.

An interactive request's messages go through pub/sub, and a job's through the store. In both cases the result has the
whole answer, and the reader takes from it any text that the messages did not deliver.
"""

import secrets
from collections.abc import Callable

from bus.pubsub.protocols import PubSubMessage
from moebus.core.response import Delta


class AnswerWriter:
    """A Sink. `can_reset` says whether the client can discard the text that it has received."""

    def __init__(self, request_key: str, send_message: Callable[[PubSubMessage], None], *, can_reset: bool) -> None:
        self._key = request_key
        self._send_message = send_message
        self._can_reset = can_reset
        self._attempt = secrets.token_hex(4)
        self._length = 0

    async def send(self, delta: Delta) -> None:
        if delta.reasoning:
            self._send_message(PubSubMessage(self._key, "reasoning", delta.reasoning, self._attempt, self._length))
        if delta.text:
            if not self._length:
                self._send_message(PubSubMessage(self._key, "begin", "", self._attempt))
            self._send_message(PubSubMessage(self._key, "delta", delta.text, self._attempt, self._length))
            self._length += len(delta.text)

    def restart(self) -> bool:
        if self._can_reset:
            self._attempt, self._length = secrets.token_hex(4), 0
        return not self._length

    def send_progress(self, text: str) -> None:
        self._send_message(PubSubMessage(self._key, "progress", text, self._attempt, self._length))


class AnswerReader:
    """Accepts only the contiguous text of the latest attempt."""

    def __init__(self) -> None:
        self._attempt = ""
        self._chunks: list[str] = []
        self._length = 0

    def read_message(self, message: PubSubMessage) -> str | None:
        """Return the event for the client: `reset` if a new attempt replaces its text, `message.kind`, or None."""
        if message.kind == "begin":
            had_text = self._length > 0
            self._attempt, self._chunks, self._length = message.attempt, [], 0
            return "reset" if had_text else None
        if message.kind == "delta":
            if message.attempt != self._attempt or message.start != self._length:
                return None  # from an earlier attempt, or after a gap
            self._chunks.append(message.text)
            self._length += len(message.text)
        return message.kind

    def get_remainder(self, answer: str) -> str | None:
        """The part of the final `answer` that has not been read, or None if the text so far is not a prefix of it."""
        return answer[self._length :] if answer.startswith("".join(self._chunks)) else None
