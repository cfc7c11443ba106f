"""Usage records: one for each billed model call of a stage or of background work. They contain no text.

A trace lacks the calls that follow the result, and those of a delivery whose step was not stored. Readers therefore
merge a request's trace with its usage records, and `Call.compute_key` keeps a call that is in both from counting twice.
"""

from collections.abc import Callable, Iterable
from typing import Any, Literal

from pydantic import ValidationError

from bus.events.redaction import redact_call
from bus.events.requests import Envelope, RequestCompleted
from bus.protocols import Record
from moebus.core.caller import Caller
from moebus.core.calls import Call, Cause, Spend, select_model_calls, sum_costs

USAGE_TOPIC = "usage"


class UsageRecord(Envelope):
    """A billed model call. `id` and `at` are those of the request or the `ingest` event that caused it."""

    type: Literal["usage"] = "usage"
    user: str | None = None
    key_id: str | None = None
    at: float
    background: bool
    call: Call

    @property
    def key(self) -> str:
        """Unique per call, so that compaction keeps every record."""
        return f"{super().key}:{self.call.compute_key()}"


def parse_usage_record(value: bytes) -> UsageRecord | None:
    """None for a tombstone or an invalid record, since any producer can write to the topic."""
    try:
        return UsageRecord.model_validate_json(value)
    except ValidationError:
        return None


class BilledResult(RequestCompleted):
    """A result with the billed calls that its trace lacks. `usage` and `cost` include them."""

    background_calls: list[Call] = []

    @classmethod
    def merge_calls(cls, completed: RequestCompleted, logged_calls: Iterable[Call]) -> BilledResult:
        """`logged_calls` are those of the request's usage records, in any order and with any duplicates."""
        traced_keys = {call.compute_key() for call in list_traced_calls(completed)}
        calls = [call for call in select_model_calls(logged_calls) if call.compute_key() not in traced_keys]
        added_cost = Spend.from_calls(calls).cost
        fields: dict[str, Any] = {name: getattr(completed, name) for name in RequestCompleted.model_fields}
        fields |= {
            "background_calls": sorted(calls, key=lambda call: call.started_at),
            "usage": sum((call.usage for call in calls), completed.usage),
            "cost": sum_costs([completed.cost, added_cost]),
        }
        return cls.model_construct(**fields)


def list_traced_calls(completed: RequestCompleted) -> list[Call]:
    return select_model_calls(call for step in completed.trace for call in step.calls)


class UsageLog:
    def __init__(self) -> None:
        self.publish: Callable[[Record], None] | None = None  # set on connecting to the bus, which replay never does

    def add_call(self, caller: Caller, cause: Cause | None, call: Call) -> None:
        if self.publish is None:
            return
        cause = cause or Cause(call.compute_key(), call.started_at)
        record = UsageRecord(
            id=cause.id,
            owner=caller.owner,
            user=caller.end_user,
            key_id=caller.key_id,
            at=cause.received_at,
            background=cause.background,
            call=redact_call(call),
        )
        self.publish(Record.from_event(record))
