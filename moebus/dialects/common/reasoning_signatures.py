"""Return a model's signed reasoning to it on the next turn, through a client of any dialect.

Messages and Responses clients return an opaque string, in which another dialect's signature is encoded. Chat clients
return only the tool call id, so signatures are also cached in this process under that id.
"""

import base64
import re
from typing import Any

import orjson
from cachetools import FIFOCache

from moebus.core.chat import Message, OpaquePart
from moebus.core.response import PassthroughEvent
from moebus.dialects.common.validation import is_too_deep
from moebus.dialects.protocols import Json

PREFIX = "moebus.1."
MAX_CACHE_BYTES = 32 * 1024 * 1024
# An id such as `call_0` recurs in other tenants' conversations, so it is never used as a cache key.
RANDOM_ID = re.compile(r"(?=[A-Za-z]{0,32}\d)[A-Za-z\d]{16}|[\da-f]{8}-[\da-f]{4}-[\da-f]{4}")


def encode_signature(signature: PassthroughEvent) -> str:
    return PREFIX + base64.b64encode(orjson.dumps([signature.dialect, signature.body])).decode()


def decode_signature(token: str | None, dialect: str, block: Json) -> OpaquePart | None:
    """Decode the signature of a thinking block or reasoning item. A `token` without PREFIX belongs to `dialect`."""
    if not token:
        return None
    if not token.startswith(PREFIX):
        return OpaquePart(dialect, block)
    try:
        match orjson.loads(base64.b64decode(token[len(PREFIX) :])):
            case [str(signer), dict(body)] if not is_too_deep(body):
                return OpaquePart(signer, body)
    except ValueError:
        pass
    return None


class SignatureCache:
    """FIFO cache. On a miss the model loses its earlier reasoning, but the request succeeds."""

    def __init__(self) -> None:
        self._values = FIFOCache[tuple[str, str], bytes](MAX_CACHE_BYTES, getsizeof=len)

    def put(self, model: str, call_id: str, value: Any) -> None:
        if RANDOM_ID.search(call_id) and len(data := orjson.dumps(value)) <= MAX_CACHE_BYTES:
            self._values[model, call_id] = data

    def get(self, model: str, call_id: str) -> Any:
        data = self._values.get((model, call_id))
        return data and orjson.loads(data)


SIGNATURE_CACHE = SignatureCache()


def get_signatures(message: Message, dialect: str, model: str) -> list[Json]:
    embedded = [signature.body for signature in message.seals if signature.dialect == dialect]
    if embedded or not message.tool_calls:
        return embedded
    return SIGNATURE_CACHE.get(f"{dialect}:{model}", message.tool_calls[0].id) or []


def cache_signatures(dialect: str, model: str, call_id: str, signatures: list[Json]) -> None:
    if signatures:
        SIGNATURE_CACHE.put(f"{dialect}:{model}", call_id, signatures)
