"""The inputs of an embedding request."""

from typing import Literal

from moebus.core.chat import ChatRequest, Message
from moebus.dialects.common.event_reader import to_json_text

DIALECT = "embeddings"

EmbeddingTask = Literal["retrieval_document", "retrieval_query"]
EmbeddingInput = str | list[int]  # a text, or its tokens


def to_chat_request(inputs: list[EmbeddingInput]) -> ChatRequest:
    """The request that represents `inputs` in budget accounting and the call log."""
    return ChatRequest(
        [Message.from_text("user", to_json_text(item)) for item in inputs], max_tokens=1, dialect=DIALECT
    )
