"""Token estimates without a tokenizer, for prose, code, CJK and base64."""

import math
import string
from functools import lru_cache

import orjson

from moebus.core.chat import ChatRequest, Message, Text

MESSAGE_TOKENS = 4
ATTACHMENT_TOKENS = 1000
# A long text is estimated from evenly spaced samples, in constant time.
SAMPLE_COUNT = 48
SAMPLE_CHARS = 96
MAX_JOINED_CHARS = 100_000  # a longer text is estimated separately, to avoid copying it

# Each UTF-8 byte is mapped to the symbol of its class. Continuation bytes map to `~`.
_CLASSES = {
    b" ": string.whitespace.encode(),
    b"a": string.ascii_lowercase.encode(),
    b"A": string.ascii_uppercase.encode(),
    b"0": string.digits.encode(),
    b"~": range(0x80, 0xC0),
    b"w": range(0xC0, 0xE1),  # other alphabets
    b"c": range(0xE1, 0xF0),  # CJK and symbols
    b"e": range(0xF0, 0x100),  # emoji
}
_CLASS_TABLE = b"".join(
    next((symbol for symbol, bytes_ in _CLASSES.items() if byte in bytes_), b".") for byte in range(256)
)
# Tokens per occurrence, fitted to OpenAI's o200k tokenizer. Class changes within a word account for base64's cost.
_ASCII_WEIGHTS = (b"a", 0.235), (b" ", 0.05), (b"A", 0.36), (b"0", 0.66), (b".", 0.54), (b"aA", 1.83), (b"a0", 0.31)
_ALL_WEIGHTS = *_ASCII_WEIGHTS, (b"w", 0.34), (b"c", 0.82), (b"e", 1.5)


def estimate_tokens(text: str) -> int:
    sample, last_start = text, len(text) - SAMPLE_CHARS
    if len(text) > SAMPLE_COUNT * SAMPLE_CHARS:
        starts = [last_start * index // (SAMPLE_COUNT - 1) for index in range(SAMPLE_COUNT)]
        sample = "".join([text[start : start + SAMPLE_CHARS] for start in starts])
    return math.ceil(_estimate_sample(sample) * len(text) / len(sample)) if text else 0


@lru_cache(maxsize=256)  # fitting a prompt to a context window estimates its parts many times
def _estimate_sample(sample: str) -> float:
    count, tokens = sample.encode(errors="replace").translate(_CLASS_TABLE).count, 0.0
    for symbol, weight in _ASCII_WEIGHTS if sample.isascii() else _ALL_WEIGHTS:
        tokens += count(symbol) * weight
    return tokens


def estimate_message_tokens(message: Message) -> int:
    return _estimate_messages([message])


def estimate_request_tokens(request: ChatRequest) -> int:
    if not request.tools:
        return _estimate_messages(request.messages)
    tools = orjson.dumps([(tool.name, tool.description, tool.parameters) for tool in request.tools])
    return estimate_tokens(tools.decode()) + _estimate_messages(request.messages)


def _estimate_messages(messages: list[Message]) -> int:
    texts, tokens = [], MESSAGE_TOKENS * len(messages)
    for message in messages:
        for part in message.parts:
            if not isinstance(part, Text):
                tokens += ATTACHMENT_TOKENS
            elif len(part.text) > MAX_JOINED_CHARS:
                tokens += estimate_tokens(part.text)
            else:
                texts.append(part.text)
        for call in message.tool_calls:
            texts += call.name, call.arguments
    return tokens + estimate_tokens("".join(texts))
