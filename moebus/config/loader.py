"""Load configuration files. Each error names the file, the line, the field and the fix."""

import difflib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import json5
from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, ValidationInfo, model_validator
from pydantic_core import PydanticCustomError
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from moebus.core.errors import SetupError, format_field_path


def _resolve_relative_path(path: Path, info: ValidationInfo) -> Path:
    directory: Path = info.context or Path()
    return directory / path.expanduser()


# A relative path is resolved against the directory of the file that contains it.
FilePath = Annotated[Path, AfterValidator(_resolve_relative_path)]


class ConfigModel(BaseModel):
    """Base class of configuration models. Rejects an unknown key, and suggests the closest valid one."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="wrap")
    @classmethod
    def _suggest_key(cls, data: Any, validate: Any) -> Any:
        try:
            return validate(data)
        except ValidationError as error:
            unknown_keys = [
                e["loc"][0] for e in error.errors() if e["type"] == "extra_forbidden" and len(e["loc"]) == 1
            ]
            if not unknown_keys:
                raise
            matches = difflib.get_close_matches(str(unknown_keys[0]), cls.model_fields, n=1)
            fix = f"did you mean '{matches[0]}'?" if matches else f"use one of {', '.join(cls.model_fields)}"
            context = {"key": unknown_keys[0], "fix": fix}
            raise PydanticCustomError("unknown_key", "unknown key '{key}'; {fix}", context) from None


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        raise SetupError(f"{path}: byte {error.start} is not UTF-8. Save the file as UTF-8.") from None


def read_document(path: Path) -> Any:
    """Parse YAML, or JSON with comments and trailing commas if `path` has a JSON suffix."""
    text = read_text(path)
    try:
        if path.suffix.lower() in (".json", ".jsonc", ".json5"):
            return json5.loads(text, allow_duplicate_keys=False)
        return YAML().load(text)
    except MarkedYAMLError as error:
        problem = error.problem.partition(" with value ")[0]  # the values of a repeated key may hold a secret
        raise SetupError(f"{path}: fix the syntax: line {error.problem_mark.line + 1}: {problem}") from None
    except TypeError:  # the parser cannot hash such a key
        raise SetupError(f"{path}: fix the syntax: a mapping stands where a key should be") from None
    except (YAMLError, ValueError) as error:
        reason = str(error).partition("\n")[0].replace("<string>:", "line ")
        raise SetupError(f"{path}: fix the syntax: {reason}") from None


def validate_document[M: BaseModel](model: type[M], document: Any, path: Path) -> M:
    try:
        return model.model_validate(_to_builtin_types(document), context=path.parent)
    except ValidationError as error:
        raise SetupError("\n".join(_format_errors(error, document, path))) from None


def load_file[M: BaseModel](model: type[M], path: Path) -> M:
    return validate_document(model, read_document(path), path)


def _to_builtin_types(value: Any) -> Any:
    """Convert the YAML parser's subclasses, which carry line numbers and quoting, to built-in types."""
    if isinstance(value, dict):
        return {_to_builtin_types(key): _to_builtin_types(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_to_builtin_types(item) for item in value]
    return next((builtin(value) for builtin in (bool, int, float, str) if isinstance(value, builtin)), value)


def _format_errors(error: ValidationError, document: Any, path: Path) -> Iterator[str]:
    for item in error.errors(include_url=False):
        location = [step for step in item["loc"] if not str(step).startswith(("<", "[key]"))]
        if item["type"] == "unknown_key":
            location.append(item["ctx"]["key"])
        reason = item["msg"].removeprefix("Value error, ")
        if item["type"] == "missing":
            reason = "this key is required; add it"
        elif item["type"] == "model_type":
            reason = "write keys and values here"
        elif item["type"] != "value_error" and isinstance(item["input"], int | float | str):
            reason += f", not {item['input']!r:.60}"
        line = _find_line_number(document, location)
        yield ": ".join(filter(None, [f"{path}:{line}" if line else str(path), format_field_path(location), reason]))


def _find_line_number(document: Any, location: list[str | int]) -> int | None:
    line = None
    for step in location:
        try:
            positions = document.lc
            line = (positions.item if isinstance(document, list) else positions.key)(step)[0] + 1
            document = document[step]
        except AttributeError, KeyError, TypeError:
            break
    return line
