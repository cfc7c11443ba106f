"""The total size of each owner's jobs that were submitted over HTTP and have not started."""

import time

from moebus.core.errors import MoebusError
from moebus.providers.limits.counters import DAY_S
from moebus.store.protocols import KeyValueStore
from stages.runtime.checkpoints import JOB_TTL_S

MIN_JOB_BYTES = 16 * 1024  # the minimum that a job counts for, since it also has entries in the store
RETRY_AFTER_S = 10


class JobQueueQuota:
    """Counted per day of arrival, so that sizes that are never subtracted, as after a crash, expire with their jobs."""

    def __init__(self, store: KeyValueStore, owner: str) -> None:
        self._store = store
        self._key = f"queued:{owner}"

    async def check_quota(self, max_mb: int) -> None:
        total = 0
        for day, size in (await self._store.get_fields(self._key)).items():
            if (int(day) + 1) * DAY_S + JOB_TTL_S < time.time():
                await self._store.delete_field(self._key, day)
            else:
                total += int(size)
        if total >= max_mb * 2**20:
            message = f"Your queued jobs have reached `max_queued_mb`, {max_mb} MiB. Send more when some have started."
            raise MoebusError("rate_limited", message, retry_after_s=RETRY_AFTER_S)

    async def add(self, size: int, received_at: float) -> None:
        await self._store.increment_field(self._key, str(int(received_at // DAY_S)), size, JOB_TTL_S)
