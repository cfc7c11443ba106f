"""Client JSON Schemas: validate a schema, validate a value against it, and simplify it for a vendor."""

import asyncio
import re
import time
from collections.abc import Iterator
from contextvars import ContextVar
from fractions import Fraction
from functools import cache, lru_cache, partial
from typing import Any

import orjson
from cachetools import LRUCache

from moebus.core.errors import build_field_error
from moebus.dialects.protocols import Json

# The client controls the schema, whose patterns and references can take unbounded time.
CHECK_TIMEOUT_S = 2.0
MAX_ERROR_CHARS = 300
MAX_VALIDATORS = 64
MAX_PATTERN_SIZE = 20_000
RARE_KEYWORDS = frozenset(
    {"$schema", "$id", "$comment", "additionalProperties", "propertyNames", "patternProperties", "examples"}
    | {"if", "then", "else", "not", "contains", "exclusiveMinimum", "exclusiveMaximum"}
)
_PATTERN_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\\\]])*\]?|\{\d{1,12}|.", re.DOTALL)
_LITERAL_PATTERN = re.compile(r"\$?\w*")
_check_deadline: ContextVar[float] = ContextVar("check_ends")
_validators = LRUCache[bytes, "_Validator"](MAX_VALIDATORS)


async def find_schema_violation(value: Any, schema: Json) -> str | None:
    return await asyncio.to_thread(_find_violation, value, await get_validator(schema))


def simplify_schema(schema: Any) -> Any:
    """Remove RARE_KEYWORDS at every depth. A property with the same name as a keyword is kept."""
    if isinstance(schema, list):
        return [simplify_schema(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    simplified: Json = {}
    for keyword, value in schema.items():
        if keyword in ("properties", "$defs", "definitions") and isinstance(value, dict):
            simplified[keyword] = {name: simplify_schema(item) for name, item in value.items()}
        elif keyword == "const":
            simplified["enum"] = [value]
        elif keyword not in RARE_KEYWORDS:
            simplified[keyword] = value if keyword in ("enum", "default") else simplify_schema(value)
    return simplified


async def get_validator(schema: Json) -> _Validator:
    """Raises MoebusError for an invalid schema."""
    schema_json = orjson.dumps(schema)
    if (validator := _validators.get(schema_json)) is None:
        validator = _validators[schema_json] = await asyncio.to_thread(_Validator, schema_json)
    return validator


def _find_violation(value: Any, validator: _Validator) -> str | None:
    import regex
    from referencing.exceptions import Unresolvable

    _check_deadline.set(time.monotonic() + CHECK_TIMEOUT_S)
    try:
        error = validator.find_error(value)
    except TimeoutError, RecursionError:
        reason = "checking a reply against this schema takes too long"
    except Unresolvable as ref_error:
        reason = f"the schema has a $ref to something that is not in it: {ref_error.ref}"
    except regex.error as regex_error:
        reason = f"the schema has a broken pattern: {regex_error}"
    except Exception:  # noqa: BLE001 - an invalid schema must not count as the model's failure
        reason = "the schema cannot be applied: check that each $ref points to a schema"
    else:
        if not error:
            return None
        # Omit the value, which could push the cause beyond MAX_ERROR_CHARS.
        cause = error.message.removeprefix(f"{error.instance!r} ")
        return f"at {error.json_path}, {'the value ' * (cause != error.message)}{cause}"[:MAX_ERROR_CHARS]
    raise build_field_error("response_format", reason[:MAX_ERROR_CHARS])


class _Validator:
    """A jsonschema validator that checks the deadline at every keyword, and runs no client's pattern in `re`."""

    def __init__(self, schema_json: bytes) -> None:
        from jsonschema import Draft202012Validator, SchemaError, validators

        self._schema = orjson.loads(schema_json)
        try:
            draft: Any = validators.validator_for(self._schema, Draft202012Validator)
            draft.check_schema(self._schema, format_checker=None)
            self._draft = draft
            self._reusable = None if b'"patternProperties"' in schema_json else self._build([])
        except (SchemaError, RecursionError, TypeError, AttributeError) as error:
            reason = getattr(error, "message", "it cannot be read")
            raise build_field_error("response_format", f"not a valid JSON Schema: {reason}"[:MAX_ERROR_CHARS]) from None

    def find_error(self, value: Any) -> Any:
        validator = self._reusable or self._build(sorted(set(_find_property_names(value))))
        return next(validator.iter_errors(value), None)

    def _build(self, property_names: list[str]) -> Any:
        from jsonschema import ValidationError, validators

        def check_multiple(validator: Any, step: float, value: Any, _schema: Any) -> Iterator[Any]:
            """In decimals, since 19.99 is no multiple of 0.01 in binary."""
            if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
                yield ValidationError(f"{value!r} is not a multiple of {step}")

        def check_pattern(validator: Any, pattern: str, value: Any, _schema: Any) -> Iterator[Any]:
            if validator.is_type(value, "string") and not _search_pattern(pattern, value):
                yield ValidationError(f"{value!r} does not match {pattern!r}")

        def run_keyword(name: str, validator: Any, argument: Any, value: Any, schema: Any) -> Any:
            if time.monotonic() > _check_deadline.get():
                raise TimeoutError
            if name in ("const", "enum"):  # their arguments were rewritten along with the schema
                value = _rewrite_schema(value, property_names)
            return keywords[name](validator, argument, value, schema)

        keywords = self._draft.VALIDATORS | {"multipleOf": check_multiple, "pattern": check_pattern}
        timed = {name: partial(run_keyword, name) for name in keywords}
        validator_class = validators.extend(self._draft, timed)  # type: ignore[no-untyped-call]
        return validator_class(_rewrite_schema(self._schema, property_names), registry=_load_metaschemas())


@cache
def _load_metaschemas() -> Any:
    """A registry that fetches nothing. It is rewritten too, since a `$dynamicRef` can lead to a client's schema."""
    from jsonschema_specifications import REGISTRY
    from referencing import Registry
    from referencing.jsonschema import specification_with

    resources = [
        (uri, specification_with(resource.contents["$schema"]).create_resource(_rewrite_schema(resource.contents, [])))
        for uri, resource in REGISTRY.items()
    ]
    return Registry().with_resources(resources).crawl()


def _rewrite_schema(node: Any, property_names: list[str]) -> Any:
    """Disarm the two keywords with which jsonschema bypasses custom ones, at every depth that a `$ref` can reach.

    At `$schema` it switches to its stock validator. `additionalProperties` and `unevaluatedProperties` pass the keys of
    `patternProperties` to `re`, which has no timeout.
    """
    if isinstance(node, list):
        return [_rewrite_schema(item, property_names) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: _rewrite_schema(item, property_names) for key, item in node.items()}
    if isinstance(node.get("$schema"), str):
        node["$schema "] = node.pop("$schema")
    if isinstance(patterns := node.get("patternProperties"), dict):
        node["patternProperties"] = {_expand_pattern(key, property_names): item for key, item in patterns.items()}
    return node


def _expand_pattern(pattern: str, property_names: list[str]) -> str:
    """A pattern of literals that matches the same `property_names`. The original stays as a comment, for messages."""
    if _LITERAL_PATTERN.fullmatch(pattern):  # which includes the keywords of a property named "patternProperties"
        return pattern
    alternatives = "|".join(
        [re.escape(name) + r"\Z" for name in property_names if _search_pattern(pattern, name)] or ["(?!)"]
    )
    comment = pattern.replace("\\", "\\\\").replace(")", "\\)")
    return re.compile(rf"(?#{comment})\A(?:{alternatives})").pattern  # compiled here, between checks of the deadline


def _find_property_names(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _find_property_names(item)


def _search_pattern(pattern: str, text: str) -> Any:
    remaining_s = max(_check_deadline.get() - time.monotonic(), 0)
    return _compile_pattern(pattern).search(text, timeout=remaining_s, concurrent=True)


@lru_cache(MAX_VALIDATORS)
def _compile_pattern(source: str) -> Any:
    """Compilation has no timeout and unrolls each repeat, so the unrolled size is checked first."""
    import regex

    sizes, last = [0], 0  # of each open group, and of what a repeat would copy
    for token in _PATTERN_TOKEN.findall(source[: MAX_PATTERN_SIZE + 1]):
        if token == "(":
            sizes.append(0)
        elif token == "+" or (token[0] == "{" and token[1:]):
            sizes[-1] += last * int(token[1:] or 1)
        else:
            last = sizes.pop() if token == ")" and len(sizes) > 1 else 1
            sizes[-1] += last
    if max(len(source), sum(sizes)) > MAX_PATTERN_SIZE:
        raise regex.error("it is too long, or has too many repeats")
    return regex.compile(source, cache_pattern=False)
