"""Messages and Responses both stream a reply as a sequence of blocks, each closed before the next opens."""

from abc import abstractmethod
from typing import Literal

from moebus.core.response import CallDelta, Delta, PassthroughEvent, Reply
from moebus.dialects.common.event_reader import is_complete_object
from moebus.dialects.protocols import Json, StreamWriter

BlockKind = Literal["reasoning", "text", "call"]


class BlockWriter(StreamWriter):
    """Orders deltas into blocks. The methods of a subclass append their bytes to `output`."""

    dialect: str

    def __init__(self) -> None:
        self.output: list[bytes] = []
        self.blocks: list[Json] = []
        self.kind: BlockKind | None = None  # of the open block
        self.index = 0  # of the open block
        self._fragments: list[str] = []
        self._call_index = -1  # index of the most recently opened tool call
        self._opened_calls: set[int] = set()
        self._deferred: list[Delta] = []
        self.unknown_indexes: dict[int, int] = {}  # of unrecognised blocks: upstream index to output index

    @abstractmethod
    def open_block(self, call: CallDelta | None) -> Json: ...

    @abstractmethod
    def extend_block(self, fragment: str) -> None: ...

    @abstractmethod
    def close_block(self, content: str, signature: PassthroughEvent | None, truncated: bool) -> None: ...

    @abstractmethod
    def forward_event(self, event: Json) -> None:
        """Forward an event from an upstream of the same dialect."""

    def write_delta(self, delta: Delta) -> bytes:
        self._add_delta(delta)
        return self.drain_output()

    def drain_output(self) -> bytes:
        data, self.output = b"".join(self.output), []
        return data

    def end_blocks(self, reply: Reply) -> None:
        truncated = reply.finish in ("length", "content_filter")
        deferred, self._deferred = self._deferred, []
        self.close(truncated=truncated)
        # Emit each call contiguously and in index order, even if the upstream interleaved their fragments.
        for delta in sorted(deferred, key=lambda delta: delta.call.index if delta.call else -1):
            if delta.call and delta.call.index != self._call_index:
                self.close(truncated=truncated)
            self._add_delta(delta)
        self.close(truncated=truncated)

    def close(self, signature: PassthroughEvent | None = None, *, truncated: bool = False) -> None:
        if self.kind:
            truncated = truncated and not (self.kind == "call" and is_complete_object(self._fragments))
            self.close_block("".join(self._fragments), signature, truncated)
            self.kind, self._fragments = None, []

    def add_unknown_block(self, upstream_index: int, block: Json) -> None:
        self.close()
        self.unknown_indexes[upstream_index] = len(self.blocks)
        self.blocks.append(block)

    def _add_delta(self, delta: Delta) -> None:
        call = delta.call
        if self.kind == "call":
            if call and call.index == self._call_index and not (delta.text or delta.reasoning):
                self._add_fragment(call.arguments)
                return
            if self._deferred or not is_complete_object(self._fragments):
                self._deferred.append(delta)
                return
        if delta.reasoning:
            self._ensure_open("reasoning")
            self._add_fragment(delta.reasoning)
        if delta.text:
            self._ensure_open("text")
            self._add_fragment(delta.text)
        if call and call.index not in self._opened_calls:
            self.close()
            self._call_index = call.index
            self._opened_calls.add(call.index)
            self._ensure_open("call", call)
            self._add_fragment(call.arguments)
        if passthrough := delta.aside:
            if passthrough.kind == "seal":
                self._ensure_open("reasoning")
                self.close(passthrough)
            elif passthrough.dialect == self.dialect:
                self.forward_event(passthrough.body)

    def _ensure_open(self, kind: BlockKind, call: CallDelta | None = None) -> None:
        if self.kind != kind:
            self.close()
            self.kind, self.index = kind, len(self.blocks)
            self.blocks.append(self.open_block(call))

    def _add_fragment(self, fragment: str) -> None:
        if fragment:
            self._fragments.append(fragment)
            self.extend_block(fragment)
