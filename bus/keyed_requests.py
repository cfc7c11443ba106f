"""Detect from the log whether API keys have been in use."""

from contextlib import aclosing

import orjson

from bus.protocols import LogReader
from bus.topics import DIRECT_LOG, PIPELINE_LOG, REQUESTS

# Once a key exists, nearly every request has one, so the newest records are enough.
RECORDS_PER_PARTITION = 200


async def has_keyed_requests(log: LogReader) -> bool:
    for topic in (DIRECT_LOG, PIPELINE_LOG, REQUESTS):
        ranges = [span for span in await log.get_ranges(topic) if span.count]
        if not ranges:
            continue
        offsets = {span.partition: max(0, span.end - RECORDS_PER_PARTITION) for span in ranges}
        async with aclosing(log.read_from(topic, offsets)) as records:
            async for record in records:
                if _has_key_id(record.value):
                    return True
    return False


def _has_key_id(value: bytes) -> bool:
    try:
        return bool(orjson.loads(value)["request"]["caller"]["key_id"])
    except ValueError, LookupError, TypeError:  # a tombstone, or a job from another producer
        return False
