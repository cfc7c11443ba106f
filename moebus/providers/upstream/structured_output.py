"""Validate a reply against `response_format`, and build the request for one repair."""

import re
from collections.abc import Iterator
from dataclasses import replace

import orjson

from moebus.core.chat import ChatRequest, Message, ResponseFormat, Text
from moebus.core.response import Delta, DeltaSink
from moebus.providers.upstream.json_schema import find_schema_violation

# A fence within a line counts only if no JSON opens before it, since it could be inside a string.
_FENCED = re.compile(r'(?:```(?:json)?[ \r]*\n|\A[^{\["`]*```(?:json)?)(.*?)```', re.DOTALL)


def add_instruction(request: ChatRequest, text: str) -> ChatRequest:
    first, *rest = request.messages
    if first.role == "system":
        return replace(request, messages=[replace(first, parts=[*first.parts, Text(text)]), *rest])
    return replace(request, messages=[Message.from_text("system", text), first, *rest])


def add_schema_prompt(request: ChatRequest, json_mode: bool) -> ChatRequest:
    """For a server that cannot enforce a schema. With `json_mode` it can at least enforce JSON."""
    assert request.response_format
    schema = request.response_format.schema
    schema_clause = f" It must fit this JSON Schema: {orjson.dumps(schema).decode()}" if schema else ""
    request = replace(request, response_format=ResponseFormat() if json_mode else None)
    return add_instruction(request, f"Give your answer as JSON and nothing else.{schema_clause}")


def build_repair_request(request: ChatRequest, reply_text: str, violation: str, temperature: float) -> ChatRequest:
    instruction = f"That is not what was asked for: {violation}. Reply with the corrected JSON and nothing else."
    messages = [
        *request.messages,
        Message.from_text("assistant", reply_text or "(nothing)"),
        Message.from_text("user", instruction),
    ]
    return replace(request, messages=messages, temperature=temperature)


async def extract_json(text: str, response_format: ResponseFormat) -> tuple[str, str | None]:
    """Return the JSON in `text`, without a code fence or surrounding prose, and its validation error if any."""
    for candidate in _find_candidates(text):
        try:
            value = orjson.loads(candidate)
        except orjson.JSONDecodeError:
            continue
        if not response_format.schema:
            return candidate, None if isinstance(value, dict | list) else "it is not a JSON object"
        return candidate, await find_schema_violation(value, response_format.schema)
    return text, "it is not valid JSON"


def _find_candidates(text: str) -> Iterator[str]:
    yield text
    if fenced := _FENCED.search(text):
        yield fenced[1].strip()
    before = text.partition("{")[0]
    opener, closer = "[]" if before.count("[") > before.count("]") else "{}"  # the first object may be one of a list
    yield text[text.find(opener) : text.rfind(closer) + 1]


class JsonOnlySink:
    """Streams a reply that starts as JSON. Any other is withheld, so that it can be unwrapped or repaired."""

    def __init__(self, sink: DeltaSink) -> None:
        self._sink = sink
        self._prefix = ""  # up to the first text that is not white space
        self.streamed = False

    async def send(self, delta: Delta) -> None:
        if delta.text and not self.streamed:
            if not self._prefix.strip():
                self._prefix += delta.text
            if not self._prefix.lstrip().startswith(("{", "[")):
                return
            self.streamed, delta = True, Delta(self._prefix)
        await self._sink.send(delta)

    def restart(self) -> bool:
        if restarted := self._sink.restart():
            self._prefix, self.streamed = "", False
        return restarted
