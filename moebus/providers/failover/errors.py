"""Classify an upstream error: its failure kind and its retry delay."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any

import aiohttp
import orjson

from moebus.core.redaction import redact_secrets
from moebus.dialects.protocols import UnreadableReplyError, UpstreamError
from moebus.providers.failure import AttemptError, FailureKind
from moebus.providers.targets import Target

# Default retry delays, for an upstream that specifies none.
RATE_LIMIT_DELAY_S = 29.0
QUEUE_DELAY_S = 15.0
ERROR_DELAY_S = 20.0
NETWORK_DELAY_S = 10.0
PERMANENT_ERROR_DELAY_S = 600.0
MAX_DELAY_S = 3600.0  # also the delay for an exhausted daily quota

MAX_REASON_CHARS = 500
MAX_READ_CHARS = 8000
MAX_UNWRAP_DEPTH = 6

_STATUS_BY_TYPE = {
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "RESOURCE_EXHAUSTED": 429,
    "queue_exceeded": 429,
    "authentication_error": 401,
    "not_found_error": 404,
    "invalid_request_error": 400,
}
# Vendors send these with status 400 or 429, although the request is valid and a retry cannot succeed.
_STATUS_BY_CODE = {
    "insufficient_quota": 402,
    "invalid_api_key": 401,
    "FAILED_PRECONDITION": 403,  # Gemini, in a country that it does not serve
    "model_not_found": 404,
    "unknown_model": 404,
    "model_decommissioned": 410,
}
# Match only the start of a message: the rest may quote a request, which the client controls.
_STATUS_BY_PREFIX = {
    re.compile(r"API key (not valid|expired)"): 401,
    re.compile(r"Your credit balance is too low|You have reached your specified \w* ?API usage limits"): 402,
    re.compile(r"\S+ is not a valid model ID"): 404,
}
_MODEL_OUTPUT_ERROR_CODES = ("tool_use_failed", "json_validate_failed")  # Groq's 400 for invalid model output
_OVERFLOW = re.compile(
    r"context.length.exceeded|exceed.context.size|maximum (context|model) length|(prompt|input) (is )?too long"
    r"|exceeds? (the )?(model's |available |max )*context|longer than the (max|context)"
    r"|reduce the length of the messages"
    r"|input token count.{0,40}exceeds|tokens_limit_reached|max_tokens.{0,60}too large.{0,80}context",
    re.IGNORECASE,
)
_OVERFLOW_NUMBERS = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        r"(?P<tokens>\d+) \+ (?P<output>\d+) > (?P<limit>\d+)",
        r"(?P<tokens>\d+) tokens > (?P<limit>\d+)",
        r"length is (?P<limit>\d+) .{0,80}\((?P<tokens>\d+) (in|of) [^,;]{0,30}[,;] (?P<output>\d+) (in|for) the",
        r"(?P<output>\d+) > (?P<limit>\d+) - (?P<tokens>\d+)",
        r"length is (?P<limit>\d+) .{0,80}?(requested|resulted in|has|contains)"
        r"( about| at least)? (?P<tokens>\d+)(?! ?\d*output)\b",
        r"n_prompt_tokens\W+(?P<tokens>\d+)\W+n_ctx\W+(?P<limit>\d+)",
        r"\((?P<tokens>\d+)( tokens)?\) exceeds [^(]{0,60}\((?P<limit>\d+)",
        r"length is (?P<tokens>\d+) while limit is (?P<limit>\d+)",
        r"(length is|Max size:) (?P<limit>\d+)",
    )
]
_ONE_REQUEST_TOO_LARGE = re.compile(r"request too large", re.IGNORECASE)
_TEMPLATE_CRASH = re.compile(r"jinja|chat.template|TemplateError|reasoning.effort", re.IGNORECASE)
_PER_DAY = re.compile(r"per.?day|daily|\b[RT]PD\b", re.IGNORECASE)
_DELAY_IN_TEXT = re.compile(
    r"(?:retryDelay\W+|(?:[Tt]ry again|[Rr]etry) (?:in|after) )"
    r"((?:[\d.]{1,12}(?:ms|h|m|s))+|[\d.]{1,12} (?:h(?=our)|m(?=inute)|s(?=econd)))"
)
_DURATION = re.compile(r"(\d{1,12}(?:\.\d+)?)(ms|h|m|s)")
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


# The errors that count against a model. Any other is a defect in moebus, and propagates with its traceback.
UPSTREAM_ERRORS = (UpstreamError, UnreadableReplyError, aiohttp.ClientError, OSError)


def redact_request_content(reason: str) -> str:
    """Strip upstream text for logging. A rejection often quotes the request, and a schema violation the reply."""
    return re.sub(r"(?s)(HTTP (?:400|413|422)|fit the response format(?:, even when repaired)?): .*", r"\1", reason)


def classify_error(error: Exception, target: Target, *, forward_message: bool = False) -> AttemptError:
    """With `forward_message`, the upstream's own message is also returned to the client, in `details["said"]`."""
    if isinstance(error, UpstreamError):
        return _classify_response(error, target, forward_message)
    if isinstance(error, UnreadableReplyError):
        return AttemptError("failing", f"its reply is unreadable ({error})", NETWORK_DELAY_S)
    if isinstance(error, TimeoutError):
        return AttemptError("failing", "timed out", NETWORK_DELAY_S, isinstance(error, aiohttp.ConnectionTimeoutError))
    # The HTTP parser's errors quote part of the reply, which may end in the middle of a secret.
    is_quotable = isinstance(error, OSError | aiohttp.InvalidURL)
    detail = (
        redact_secrets(str(error), target.provider.secrets)[:MAX_REASON_CHARS] if is_quotable else type(error).__name__
    )
    if isinstance(error, aiohttp.ClientConnectorError):
        return AttemptError("failing", detail, NETWORK_DELAY_S, whole_endpoint=True)
    return AttemptError("failing", f"the connection broke ({detail})", NETWORK_DELAY_S)


def _classify_response(error: UpstreamError, target: Target, forward_message: bool) -> AttemptError:
    body, secrets = _unwrap_error(error.body), target.provider.secrets
    body_json = orjson.dumps(body).decode()
    text, message = body_json[:MAX_READ_CHARS], str(body.get("message") or body.get("detail") or body_json)
    detail = redact_secrets(message, secrets)[:MAX_REASON_CHARS]
    status = _normalize_status(error.status or _find_body_status(body), body, message)
    reason = f"HTTP {error.status}: {detail}" if error.status else detail
    details: dict[str, Any] = {"said": detail} if forward_message else {}

    def build_failure(kind: FailureKind, delay_s: float = 0.0, whole_endpoint: bool = False) -> AttemptError:
        return AttemptError(kind, reason, delay_s, whole_endpoint, status, details)

    if body.get("code") in _MODEL_OUTPUT_ERROR_CODES:
        return build_failure("unfit")
    if status != 429 and _OVERFLOW.search(text):
        match = next(filter(None, (pattern.search(text) for pattern in _OVERFLOW_NUMBERS)), None)
        details |= {name: int(number) for name, number in match.groupdict().items()} if match else {}
        if details.get("tokens", 0) >= details.get("limit", 0):
            details.pop("output", None)  # a lower `max_tokens` would not help
        return build_failure("overflow")
    if status in (401, 402):
        has_free_models = bool(target.provider.preset.limited_suffix)  # which still work without credit
        return build_failure("failing", PERMANENT_ERROR_DELAY_S, whole_endpoint=status == 401 or not has_free_models)
    if status == 413 or (status == 429 and _ONE_REQUEST_TOO_LARGE.search(text)):
        return build_failure("unfit")  # the request alone exceeds a per-minute limit, so a retry cannot succeed
    if status == 429:
        retry_after_s = find_retry_delay(error.headers, body, text)
        default_s = MAX_DELAY_S if _PER_DAY.search(text) else QUEUE_DELAY_S if "queue" in text else RATE_LIMIT_DELAY_S
        return AttemptError(
            "limited",
            reason,
            default_s if retry_after_s is None else retry_after_s,
            False,
            status,
            details,
            retry_after_s,
        )
    if status in (403, 404, 410):
        reason += _get_retirement_hint(status, target)
        return build_failure("failing", PERMANENT_ERROR_DELAY_S if status == 410 else ERROR_DELAY_S)
    if status in (400, 422):
        return build_failure("invalid")
    if _TEMPLATE_CRASH.search(text):
        return build_failure("unfit")
    return build_failure("failing", max(ERROR_DELAY_S, parse_retry_after(error.headers) or 0.0))


def format_public_cause(failure: AttemptError, target: Target) -> str:
    """Return a cause for any caller. `failure.reason` may quote a request, so only its owner and admins see it."""
    return (
        f"HTTP {failure.status}.{_get_retirement_hint(failure.status, target)}"
        if failure.status
        else "no usable reply."
    )


def _get_retirement_hint(status: int, target: Target) -> str:
    preset, kind = target.provider.preset, target.provider.kind.upper()
    variable = {preset.router: f"ROUTER_{kind}_MODEL", preset.model: f"{kind}_MODEL"}.get(target.model)
    if status == 410:
        return f" {preset.retirement_message or 'The model has been retired. Choose another.'}"
    if status == 404 and variable:
        return f" This default model may have been retired. Name another in {variable}, or in the configuration."
    return ""


def _unwrap_error(body: Any) -> dict[str, Any]:
    """Vendors wrap an error in an array, in `error`, in nothing, or give a bare string, which may be JSON again."""
    for _ in range(MAX_UNWRAP_DEPTH):
        if isinstance(body, str) and body.lstrip()[:1] in ("{", "["):
            with suppress(ValueError):
                body = orjson.loads(body)
        elif isinstance(body, list) and body:
            body = body[0]
        elif isinstance(body, dict) and body.get("error") and not isinstance(body.get("message"), str):
            body = body["error"]
    return body if isinstance(body, dict) else {"message": str(body) or "no reason given"}


def _find_body_status(body: dict[str, Any]) -> int | None:
    """Return the HTTP status implied by an error body that came with status 200."""
    for value in (str(body.get(name)) for name in ("code", "status", "status_code", "type")):
        if value in _STATUS_BY_TYPE or re.fullmatch(r"[45]\d\d", value):
            return _STATUS_BY_TYPE.get(value) or int(value)
    return None


def _normalize_status(status: int | None, body: dict[str, Any], message: str) -> int | None:
    by_code = [_STATUS_BY_CODE.get(str(body.get(name))) for name in ("code", "type", "status")]
    by_prefix = [implied for prefix, implied in _STATUS_BY_PREFIX.items() if prefix.match(message)]
    return next(filter(None, [*by_code, *by_prefix]), status)


def find_retry_delay(headers: Mapping[str, str], body: dict[str, Any], text: str) -> float | None:
    """Return the retry delay of a 429 response. `text` is `body` serialised as JSON."""
    values, metadata = _lowercase_keys(headers), body.get("metadata")
    if isinstance(metadata, dict) and isinstance(metadata.get("headers"), dict):  # OpenRouter's
        values |= _lowercase_keys(metadata["headers"])
    if (delay := parse_retry_after(values)) is not None:
        return delay
    if re.search(r"quotaId\W+\w*PerDay", text):
        return MAX_DELAY_S  # Gemini's retryDelay is then only the rest of the minute
    if (match := _DELAY_IN_TEXT.search(text)) and (delay := parse_delay(match[1].replace(" ", ""))) is not None:
        return delay
    resets = [name for name in values if "ratelimit" in name and "reset" in name]
    exhausted = [name for name in resets if values.get(name.replace("reset", "remaining"), "0") == "0"]
    return max((delay for name in exhausted if (delay := parse_delay(values[name])) is not None), default=None)


def parse_retry_after(headers: Mapping[str, str]) -> float | None:
    values = _lowercase_keys(headers)
    precise = parse_delay(values.get("retry-after-ms", "") + "ms")
    return parse_delay(values.get("retry-after", "")) if precise is None else precise


def parse_delay(text: str) -> float | None:
    """Parse a delay given in seconds, as `6m0s`, as a date, or as epoch seconds or milliseconds."""
    text, now = text.strip()[:100], time.time()
    try:
        if re.fullmatch(r"\d+(\.\d+)?", text):
            delay = float(text)
            delay = delay / 1000 - now if delay > 1e12 else delay - now if delay > 1e9 else delay
        elif text and not _DURATION.sub("", text):
            delay = sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in _DURATION.findall(text))
        else:
            date = datetime.fromisoformat(text) if text[:4].isdigit() else parsedate_to_datetime(text)
            delay = date.timestamp() - now
    except ValueError, OverflowError, OSError:
        return None
    return min(max(delay, 0.0), MAX_DELAY_S)


def _lowercase_keys(headers: Mapping[str, Any]) -> dict[str, str]:
    return {name.lower(): str(value) for name, value in headers.items()}
