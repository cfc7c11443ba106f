"""The internal stream of deltas, and the reply that is assembled from them."""

from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from moebus.core.chat import ToolCall

FinishReason = Literal["stop", "length", "tool_calls", "content_filter"]


@dataclass(slots=True, frozen=True)
class Usage:
    input_tokens: int = 0  # cached ones included
    output_tokens: int = 0  # reasoning included
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
        )

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens


@dataclass(slots=True)
class CallDelta:
    """A fragment of the tool call at the 0-based `index`. A call's first fragment has its id and name."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None
    extra: dict[str, Any] | None = None


@dataclass(slots=True)
class PassthroughEvent:
    """Reply content other than text, reasoning or tool calls, in the dialect of the upstream that sent it.

    `kind` is "seal" for the preceding reasoning block with its signature, "event" for an unrecognised event,
    and "fields" for top-level fields of the reply.
    """

    dialect: str
    kind: Literal["seal", "event", "fields"]
    body: dict[str, Any]
    after: tuple[int, int, int] = (0, 0, 0)  # offset: reasoning characters, text characters, tool calls
    is_output: bool = False  # it holds content of an unknown kind, such as audio or a provider's search


@dataclass(slots=True)
class Delta:
    text: str = ""
    reasoning: str = ""
    call: CallDelta | None = None
    finish: FinishReason | None = None
    usage: Usage | None = None
    stop_sequence: str | None = None  # the one that ended the reply, if the upstream reports it
    aside: PassthroughEvent | None = None  # excludes the other fields; stream filters must forward it

    @property
    def has_content(self) -> bool:
        return bool(self.text or self.reasoning or self.call or (self.aside and self.aside.kind != "fields"))


@dataclass(slots=True, frozen=True)
class Attempt:
    """A model that failed or was skipped, and the reason."""

    model: str
    reason: str


@dataclass(slots=True)
class Reply:
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish: FinishReason = "stop"
    usage: Usage = Usage()
    model: str = ""  # model@endpoint
    cost: float | None = None  # USD; None when a price is unknown
    attempts: list[Attempt] = field(default_factory=list)
    cached: bool = False
    stop_sequence: str | None = None
    asides: list[PassthroughEvent] = field(default_factory=list)
    partial: bool = False  # a premature stop that could not be repaired

    def as_deltas(self) -> list[Delta]:
        """Split the content into deltas, for a client that requested a stream."""
        calls = [Delta(call=CallDelta(n, c.arguments, c.id, c.name, c.extra)) for n, c in enumerate(self.tool_calls)]
        deltas: list[Delta] = []
        start = (0, 0, 0)
        for aside in [*self.asides, None]:
            end = aside.after if aside else (len(self.reasoning), len(self.text), len(calls))
            reasoning, text, call_range = map(slice, start, end, strict=True)
            deltas += [Delta(reasoning=self.reasoning[reasoning]), Delta(self.text[text]), *calls[call_range]]
            deltas.append(Delta(aside=aside))
            start = end
        return [delta for delta in deltas if delta.has_content]


class DeltaSink(Protocol):
    """Receives a reply's content as it is generated. The finish reason and usage come with the complete reply."""

    async def send(self, delta: Delta) -> bool | None:
        """Return True if the sink needs more text before it can send the client its first token."""

    def restart(self) -> bool:
        """Discard the output so far, for a retry. Return False if the client has already received part of it."""


class ReplyAssembler:
    def __init__(self) -> None:
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: dict[int, tuple[ToolCall, list[str]]] = {}
        self._asides: list[PassthroughEvent] = []
        self._text_chars = self._reasoning_chars = 0
        self._stop_sequence: str | None = None
        self.finish: FinishReason | None = None
        self.usage: Usage | None = None

    def add(self, delta: Delta) -> None:
        if delta.text:
            self._text.append(delta.text)
            self._text_chars += len(delta.text)
        if delta.reasoning:
            self._reasoning.append(delta.reasoning)
            self._reasoning_chars += len(delta.reasoning)
        if call_delta := delta.call:
            if call_delta.index not in self._calls:
                self._calls[call_delta.index] = (ToolCall(call_delta.id or "", call_delta.name or "", ""), [])
            call, arguments = self._calls[call_delta.index]
            arguments.append(call_delta.arguments)
            if call_delta.extra:
                call.extra = (call.extra or {}) | call_delta.extra
        if delta.aside:
            delta.aside.after = (self._reasoning_chars, self._text_chars, len(self._calls))
            self._asides.append(delta.aside)
        if delta.finish:
            self.finish, self._stop_sequence = delta.finish, delta.stop_sequence
        if delta.usage:
            self.usage = delta.usage

    def build_reply(self) -> Reply:
        calls = [
            ToolCall(call.id, call.name, "".join(fragments), call.extra) for call, fragments in self._calls.values()
        ]
        finish = self.finish or "stop"
        if calls and finish == "stop":
            finish = "tool_calls"
        text, reasoning = "".join(self._text), "".join(self._reasoning)
        usage = self.usage or Usage()
        return Reply(text, reasoning, calls, finish, usage, stop_sequence=self._stop_sequence, asides=self._asides)
