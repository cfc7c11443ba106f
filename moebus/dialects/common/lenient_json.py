"""Parse JSON from a model's output, repairing it if it is malformed."""

import asyncio
from typing import Any

import orjson

from moebus.dialects.common.validation import is_too_deep


async def parse_lenient_json(text: str) -> Any:
    """Return a value that can be serialised again, or None if `text` contains none."""
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError:
        value = await asyncio.to_thread(_repair_json, text)  # thousands of brackets take almost 1 s
    return None if is_too_deep(value) else value


def _repair_json(text: str) -> Any:
    import json_repair

    try:
        return orjson.loads(json_repair.repair_json(text, ensure_ascii=False).encode(errors="replace"))
    except ValueError, RecursionError:
        return None


def to_list(value: Any) -> list[Any]:
    """Normalise a field that may be a list, one item or null."""
    return value if isinstance(value, list) else [] if value is None else [value]
