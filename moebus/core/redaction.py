"""Remove known secrets from text that is logged or shown."""

from collections.abc import Iterable
from urllib.parse import quote, quote_plus

PLACEHOLDER = "[secret]"


def redact_secrets(text: str, secrets: Iterable[str | None]) -> str:
    """Replace each secret in its literal, URL-encoded and JSON slash-escaped forms."""
    forms = {
        form
        for secret in filter(None, secrets)
        for form in (secret, quote(secret), quote(secret, safe=""), quote_plus(secret), secret.replace("/", "\\/"))
    }
    for form in sorted(forms, key=len, reverse=True):  # longest first, since one secret can contain another
        text = text.replace(form, PLACEHOLDER)
    return text
