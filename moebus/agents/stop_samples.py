"""The review queue: the tails of text replies that no pattern matched."""

import time
from collections.abc import Callable

from pydantic import BaseModel

from moebus.core.errors import MoebusError
from moebus.store.protocols import KeyValueStore

MAX_SAMPLES = 1000  # ring buffer: the newest sample overwrites the oldest
_COUNTER_KEY = "endings"
_CLASSIFIER_KEY = "endings:classifier"


class StopSample(BaseModel):
    version: int = 1
    id: int = 0
    owner: str
    end_user: str | None = None
    key_id: str | None = None  # the API key that is charged for the classifier call
    request_id: str
    at: float
    model: str
    tail: str  # with secrets redacted
    suggestion: str  # the literal pattern that a promotion adds
    local_only: bool = False  # if true, it is never sent to a hosted classifier
    premature: bool | None = None  # the classifier's verdict
    reasoning: str = ""


class StopSampleStore:
    def __init__(self, store: KeyValueStore, retention_days: float) -> None:
        self._store = store
        self.retention_s = retention_days * 86400

    async def add(self, sample: StopSample) -> None:
        sample.id = await self._store.increment_field(_COUNTER_KEY, "last", 1)
        await self._store.set(_build_key(sample.id), sample.model_dump_json().encode(), self._get_ttl(sample))

    async def update(self, old: StopSample, new: StopSample) -> None:
        """Does nothing if the stored sample has since been changed or removed."""
        before, after = old.model_dump_json().encode(), new.model_dump_json().encode()
        await self._store.compare_and_swap(_build_key(old.id), before, after, self._get_ttl(old))

    async def list_samples(self, owner: str | None) -> list[StopSample]:
        """Newest first. `owner` None lists the samples of all owners."""
        rows = await self._store.get_many([_build_key(index) for index in range(MAX_SAMPLES)])
        samples = (StopSample.model_validate_json(row) for row in rows if row)
        return sorted((sample for sample in samples if owner in (None, sample.owner)), key=lambda e: -e.id)

    async def get(self, sample_id: int, owner: str | None) -> StopSample:
        row = await self._store.get(_build_key(sample_id))
        sample = StopSample.model_validate_json(row) if row else None
        if sample is None or sample.id != sample_id or owner not in (None, sample.owner):
            raise MoebusError("not_found", f"There is no ending {sample_id}.")
        return sample

    async def remove(self, sample: StopSample) -> None:
        await self._store.delete(_build_key(sample.id))

    async def erase_samples(self, owner: str, is_erased: Callable[[str | None, float], bool]) -> None:
        """`is_erased` takes a sample's end user and timestamp."""
        for sample in await self.list_samples(owner):
            if is_erased(sample.end_user, sample.at):
                await self.remove(sample)

    async def get_classifier(self) -> str | None:
        return (await self._store.get(_CLASSIFIER_KEY) or b"").decode() or None

    async def set_classifier(self, model: str | None) -> None:
        await self._store.set(_CLASSIFIER_KEY, (model or "").encode())

    def _get_ttl(self, sample: StopSample) -> float:
        return max(sample.at + self.retention_s - time.time(), 0.001)


def _build_key(sample_id: int) -> str:
    return f"ending:{sample_id % MAX_SAMPLES}"
