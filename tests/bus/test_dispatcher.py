"""How the dispatcher retries a handler that raises."""

import sqlite3

import pytest
import structlog
from structlog.testing import capture_logs

from bus import dispatcher
from bus.protocols import BusUnavailableError, Record, Subscription
from moebus.core import retry_log
from moebus.core.retry import RetryPolicy
from moebus.store.protocols import StoreUnavailableError


@pytest.mark.parametrize(
    ("error", "expected_call_count", "expected_levels"),
    [
        (StoreUnavailableError("down"), 21, ["warning"]),
        (BusUnavailableError("down"), 21, ["warning"]),
        (sqlite3.OperationalError("database or disk is full"), 21, ["warning"]),
        (TypeError("a defect"), dispatcher.MAX_FAILURES, ["warning", "error"]),
    ],
)
async def test_only_outages_are_retried_without_limit(monkeypatch, error, expected_call_count, expected_levels):
    calls = []

    async def fail_20_times(record):
        calls.append(record)
        if len(calls) <= 20:
            raise error

    monkeypatch.setattr(dispatcher, "RETRY_POLICY", RetryPolicy(0))
    record_dispatcher = dispatcher.RecordDispatcher(Subscription("work", "group", fail_20_times, lambda: 1))
    with capture_logs() as lines:
        for module in (dispatcher, retry_log):
            monkeypatch.setattr(module, "log", structlog.get_logger())
        record_dispatcher.start_handler(Record("work", b"", offset=7))
        await record_dispatcher.stop_dispatching(timeout_s=20)
    assert (len(calls), record_dispatcher.get_commit_offsets()) == (expected_call_count, {0: 8})
    assert [(line["log_level"], line["offset"]) for line in lines] == [(level, 7) for level in expected_levels]
