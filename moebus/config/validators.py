"""Shared field validators. Their errors never quote the value, which may contain a secret."""

import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator


def build_pattern_validator(pattern: str, error_message: str) -> AfterValidator:
    def validate_value(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(error_message)
        return text

    return AfterValidator(validate_value)


def is_valid_url(url: str, *schemes: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in schemes and bool(parts.hostname or parts.scheme == "unix") and parts.port != 0
    except ValueError:
        return False


def build_url_validator(*schemes: str) -> AfterValidator:
    def validate_value(url: str) -> str:
        if not is_valid_url(url, *schemes):
            prefixes = " or ".join(f"{scheme}://" for scheme in schemes)
            raise ValueError(f"write an address that starts with {prefixes}, then its host and any port")
        return url

    return AfterValidator(validate_value)


HttpUrl = Annotated[str, build_url_validator("http", "https")]
EnvVarName = Annotated[
    str,
    build_pattern_validator(
        r"[A-Z_][A-Z0-9_]*", "write a variable's name in upper case, such as LAB_KEY, and put the secret in .env"
    ),
]
