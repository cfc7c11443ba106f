"""Forward jobs from `request.received` to `job.queued`, so that their backlog is not in front of interactive requests.

A forwarded record has the position of its original in a header, and is handled as that original. A job's default id,
timestamp and delivery lock are therefore the same in every copy, and a repeated forward is only a redelivery.
"""

import asyncio
import re
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import replace

import structlog

from bus.protocols import Bus, Handler, LogReader, Record, RecordRejectedError, Subscription
from bus.topics import QUEUED_JOBS, REQUESTS
from moebus.core.tasks import gather_or_cancel

log = structlog.get_logger()

JOBS_GROUP = "jobs"  # runs in the processes of the first stage
INTERACTIVE_HEADER = "moebus.interactive"
ORIGIN_HEADER = "moebus.origin"  # partition:offset:timestamp
MAX_CONCURRENT_FORWARDS = 32  # low, so that a burst leaves the event loop to interactive requests
MAX_PENDING_FORWARDS = 50_000  # how far the consumer reads ahead through a burst, within its `max_bytes`
_ORIGIN = re.compile(r"([0-9]{1,9}):([0-9]{1,19}):(-?[0-9]{1,16}\.[0-9]+)")


def is_interactive(record: Record) -> bool:
    """Every other record on `request.received` is a job."""
    return INTERACTIVE_HEADER in record.headers


def build_queued_record(record: Record) -> Record:
    headers = record.headers | {ORIGIN_HEADER: f"{record.partition}:{record.offset}:{record.timestamp!r}"}
    return Record(QUEUED_JOBS, record.value, record.key, headers)


def restore_origin(record: Record) -> Record:
    """Return a record of `job.queued` as it was on `request.received`, and any other record unchanged."""
    if record.topic != QUEUED_JOBS:
        return record
    original = replace(record, topic=REQUESTS, headers=dict(record.headers))
    if origin := _ORIGIN.fullmatch(original.headers.pop(ORIGIN_HEADER, "")):
        original.partition, original.offset, original.timestamp = int(origin[1]), int(origin[2]), float(origin[3])
    return original


def add_job_forwarding(subscription: Subscription, bus: Bus, run_job: Handler) -> Subscription:
    """Wrap the subscription to `request.received`. `run_job` gets the jobs that `job.queued` rejects."""
    semaphore, pending_count = asyncio.Semaphore(MAX_CONCURRENT_FORWARDS), 0

    async def route_record(record: Record) -> None:
        nonlocal pending_count
        if is_interactive(record):
            await subscription.handler(record)
            return
        pending_count += 1
        try:
            async with semaphore:
                await bus.publish([build_queued_record(record)])
        except RecordRejectedError as error:
            log.warning("a job bypasses its queue", topic=QUEUED_JOBS, origin=record.record_id, error=str(error))
        else:
            return
        finally:
            pending_count -= 1
        await run_job(record)

    def get_concurrency() -> int:
        return subscription.concurrency() + min(pending_count, MAX_PENDING_FORWARDS)

    return replace(subscription, handler=route_record, concurrency=get_concurrency, reads_batches=True)


async def deliver_skipped_jobs(log: LogReader, handler: Handler, offset_ranges: Mapping[int, range]) -> None:
    """Upgrade step. Before `job.queued` existed, jobs waited on `request.received`, where `classify` skipped them.

    `offset_ranges` has, by partition, the offsets that `classify` has committed and JOBS_GROUP has not.
    """
    if not any(offset_ranges.values()):
        return
    starts = {span.partition: span.end for span in await log.get_ranges(REQUESTS)}
    starts |= {partition: offsets.start for partition, offsets in offset_ranges.items() if offsets}
    batch: list[Record] = []
    async with aclosing(log.read_from(REQUESTS, starts)) as records:
        async for record in records:
            if record.offset in offset_ranges.get(record.partition, ()) and not is_interactive(record):
                batch.append(record)
            if len(batch) == MAX_CONCURRENT_FORWARDS:
                await gather_or_cancel(*map(handler, batch))
                batch = []
    await gather_or_cancel(*map(handler, batch))
