"""Error text for requests with `Cache-Control: no-store`. Any upstream error can quote the request."""

import re

NOT_STORED = "the message is not stored (no-store)"
_HTTP_STATUS = re.compile(r"\bHTTP [1-5][0-9]{2}\b")


def redact_error_text(text: str) -> str:
    """Keep only the upstream's HTTP status, if `text` has one."""
    status = _HTTP_STATUS.search(text)
    return f"{status[0]}: {NOT_STORED}" if status else NOT_STORED
