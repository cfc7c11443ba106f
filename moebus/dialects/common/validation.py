"""Validate a client's request, so that every validation error names its field.

Pydantic validates the top level. Blocks and items are numerous open unions, and are validated as they are parsed.
"""

from collections.abc import Callable, Container, Iterable
from functools import reduce
from typing import Any

import orjson
from pydantic import BaseModel, ConfigDict, SkipValidation, ValidationError

from moebus.core.chat import Part, Text
from moebus.core.errors import MoebusError, build_body_error, build_field_error
from moebus.dialects.protocols import Json

JsonObjects = list[SkipValidation[Json]]  # validated by `parse_items`

MAX_DEPTH = 100  # JSON libraries parse deeper nesting than they can serialise
ORJSON_DEPTH = 254
_DEPTH_PADDING = reduce(lambda inner, _: [inner], range(ORJSON_DEPTH - MAX_DEPTH), object())
MAX_STOP_SEQUENCES = 256  # each one is searched for in every chunk of the reply

TYPE_DESCRIPTIONS: dict[type, str] = {str: "a string", list: "a list", dict: "an object", bool: "a boolean"}


class RequestModel(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True, extra="allow")


def is_too_deep(value: Any) -> bool:
    """orjson traverses much faster than Python, so `value` is nested MAX_DEPTH levels below orjson's own limit."""
    try:
        orjson.dumps(_DEPTH_PADDING, default=lambda _: value)
    except orjson.JSONEncodeError:
        return True
    return False


def validate_body[M: BaseModel](model: type[M], document: Any) -> M:
    if isinstance(document, dict) and is_too_deep(document):
        name = next(name for name, value in document.items() if is_too_deep([value]))
        raise build_field_error(name[:200], f"Input should be nested at most {MAX_DEPTH} levels deep")
    try:
        return model.model_validate(document)
    except ValidationError as error:
        raise build_body_error(error) from None


def require_field[T](fields: Json, name: str, kind: type[T]) -> T:
    value = fields.get(name)
    if isinstance(value, kind):
        return value
    raise build_field_error(name, "Field required" if value is None else f"Input should be {TYPE_DESCRIPTIONS[kind]}")


def get_field[T](fields: Json, name: str, kind: type[T]) -> T | None:
    return None if fields.get(name) is None else require_field(fields, name, kind)


def _prefix_error(name: str, error: MoebusError) -> MoebusError:
    """Prefix the error's field path with `name`."""
    return MoebusError("invalid_request", f"{name}.{error}", param=f"{name}.{error.info.param}")


def parse_object[T](parent: Json, name: str, read: Callable[[Json], T]) -> T:
    inner = require_field(parent, name, dict)
    try:
        return read(inner)
    except MoebusError as error:
        raise _prefix_error(name, error) from None


def parse_items[T](name: str, items: list[Any], read: Callable[[Json], T]) -> list[T]:
    parsed: list[T] = []
    for item in items:
        if not isinstance(item, dict):
            raise build_field_error(f"{name}[{len(parsed)}]", "Input should be an object")
        try:
            parsed.append(read(item))
        except MoebusError as error:
            raise _prefix_error(f"{name}[{len(parsed)}]", error) from None
    return parsed


def require_text_or_list(fields: Json, name: str) -> str | list[Any]:
    value = fields.get(name)
    if isinstance(value, str | list):
        return value
    raise build_field_error(name, "Field required" if value is None else "Input should be a string or a list")


def read_content(parent: Json, name: str, read_part: Callable[[Json], Part]) -> list[Part]:
    content = require_text_or_list(parent, name)
    return [Text(content)] if isinstance(content, str) else parse_items(name, content, read_part)


def build_turn_schema(roles: Iterable[str], **extra_properties: Json) -> Json:
    """A message's schema for the OpenAPI document, since pydantic does not model what is validated during parsing."""
    text = {"type": "string"}
    part = {"type": "object", "required": ["type"], "properties": {"type": text, "text": text}}
    properties = {"role": {"enum": list(roles)}, "content": {"anyOf": [text, {"type": "array", "items": part}]}}
    return {"type": "object", "required": ["role", "content"], "properties": properties | extra_properties}


def get_extra(fields: Json, known: Container[str]) -> Json | None:
    return {name: value for name, value in fields.items() if name not in known and value is not None} or None
