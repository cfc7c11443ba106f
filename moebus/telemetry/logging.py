"""Log to standard error as JSON, or as plain text on a terminal. Log lines contain no prompts or secrets."""

import logging
import sys
import time
from typing import Any

import orjson
import structlog

# During a broker outage the Kafka client logs the same line thousands of times.
REPEAT_INTERVAL_S = 10.0


class _RepeatFilter(logging.Filter):
    """Pass one record per call site every REPEAT_INTERVAL_S."""

    def __init__(self) -> None:
        super().__init__()
        self._last_logged: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        call_site, now = (record.pathname, record.lineno), time.monotonic()
        if is_due := now - self._last_logged.get(call_site, float("-inf")) > REPEAT_INTERVAL_S:
            self._last_logged[call_site] = now
        return is_due


def configure_logs(level: str) -> None:
    is_terminal = sys.stderr.isatty()
    processors: list[Any] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.format_exc_info,
        structlog.processors.TimeStamper("%H:%M:%S" if is_terminal else "iso", utc=not is_terminal),
    ]
    renderer = structlog.dev.ConsoleRenderer() if is_terminal else structlog.processors.JSONRenderer(_dump_json)
    # moebus's own lines bypass the slower `logging` module. Libraries' lines get the same format through it.
    structlog.configure(
        [*processors, renderer],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    handler = logging.StreamHandler()
    handler.addFilter(_RepeatFilter())
    library_processors = [structlog.stdlib.add_logger_name, *processors]
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(renderer, foreign_pre_chain=library_processors))
    handler.setLevel(level.upper())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)


def _dump_json(event: object, **options: Any) -> str:
    return orjson.dumps(event, **options).decode()
