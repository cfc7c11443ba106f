"""OpenAI's legacy Completions. Bodies and events pass through unchanged."""

from collections.abc import Iterator
from dataclasses import dataclass

from moebus.core.errors import ErrorInfo
from moebus.core.response import Delta, PassthroughEvent, Reply, Usage
from moebus.dialects.common.event_reader import EventReader, get_count
from moebus.dialects.common.sse import encode_sse
from moebus.dialects.openai_chat.render_response import write_error
from moebus.dialects.protocols import Json, StreamWriter, UpstreamError, write_provenance

DIALECT = "completions"


class CompletionReader(EventReader):
    """Each delta carries its entire event as a PassthroughEvent."""

    def read_event(self, event: Json) -> Iterator[Delta]:
        usage = event.get("usage")
        choices = event.setdefault("choices", []) if usage else event["choices"]
        reasons = {choice.get("finish_reason") for choice in choices} - {None, ""}
        if "error" in reasons:
            raise UpstreamError(event)
        text = "".join([choice.get("text") or "" for choice in choices])
        yield Delta(
            text,
            finish="length" if "length" in reasons else "stop" if reasons else None,
            usage=Usage(get_count(usage, "prompt_tokens"), get_count(usage, "completion_tokens")) if usage else None,
            # An event with no content does not commit the stream to this model.
            aside=PassthroughEvent(DIALECT, "fields" if text or reasons or usage else "event", event),
        )


def write_reply(reply: Reply, model: str) -> Json:
    return reply.asides[-1].body | {"model": model} | write_provenance(reply)


@dataclass(slots=True)
class CompletionWriter(StreamWriter):
    model: str
    include_usage: bool

    def write_delta(self, delta: Delta) -> bytes:
        if delta.aside and (delta.aside.body["choices"] or self.include_usage):
            return encode_sse(delta.aside.body | {"model": self.model})
        return b""

    def write_end(self, reply: Reply) -> bytes:
        return b"data: [DONE]\n\n"

    def write_failure(self, error: ErrorInfo) -> bytes:
        return encode_sse(write_error(error))
