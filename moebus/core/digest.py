"""Stable fingerprints of values."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import cache
from hashlib import sha256
from operator import attrgetter

import orjson
from pydantic_core import to_jsonable_python


def digest(*values: object) -> str:
    data = orjson.dumps(
        values, default=_to_serializable, option=orjson.OPT_SORT_KEYS | orjson.OPT_PASSTHROUGH_DATACLASS
    )
    return sha256(data).hexdigest()[:32]


def _to_serializable(value: object) -> object:
    value_type: type = type(value)
    return _get_serializer(value_type)(value)


@cache
def _get_serializer(value_type: type) -> Callable[[object], object]:
    """A dataclass is hashed by its field values without names, which halves the cost for a long conversation."""
    return attrgetter(*(field.name for field in fields(value_type))) if is_dataclass(value_type) else to_jsonable_python
