"""Temporary storage for the text of a running `Cache-Control: no-store` request."""

import secrets

from bus.protocols import Record
from moebus.store.body_stores import BodyStore, EmbeddedStore
from moebus.store.protocols import KeyValueStore

CACHE_CONTROL = "cache-control"
JOB_RESULT_TTL_S = 15 * 60.0


def mark_no_store(record: Record) -> None:
    record.headers = record.headers | {CACHE_CONTROL: "no-store"}


def is_no_store(record: Record) -> bool:
    """Does not parse the value, which may be malformed. Quotes inside JSON strings are escaped, so cannot match."""
    return "no-store" in record.get_header(CACHE_CONTROL).lower() or b'"remember":false' in record.value


class RequestBodies:
    """The text of one request. Durable records and checkpoints are redacted, and refer to it by body id.

    With Redis the bodies are in Redis. Embedded, a job's are in files and an interactive request's are in memory.
    """

    def __init__(self, store: KeyValueStore, request_key: str, *, is_job: bool) -> None:
        self._store: BodyStore = store
        if isinstance(store, EmbeddedStore):
            self._store = store.file_bodies if is_job else store.memory_bodies
        self._is_job = is_job
        self._key = f"no-store:{request_key}"
        self._result_key = f"no-store-result:{request_key}"

    async def add_body(self, body: bytes, ttl: float) -> str:
        body_id = secrets.token_hex(8)
        await self._store.set_field(self._key, body_id, body, ttl)
        return body_id

    async def get_body(self, body_id: str) -> bytes | None:
        body = await self._store.get_field(self._key, body_id)
        return await self._store.get_field(self._result_key, body_id) if body is None and self._is_job else body

    async def delete_checkpoints(self, outcome_body_id: str | None) -> None:
        """Keep only a job's outcome, for JOB_RESULT_TTL_S. A second call does not extend that time."""
        if self._is_job and outcome_body_id and (body := await self._store.get_field(self._key, outcome_body_id)):
            await self._store.set_field(self._result_key, outcome_body_id, body, JOB_RESULT_TTL_S)
        await self._store.delete(self._key)

    async def delete_all(self) -> None:
        await self._store.delete(self._key)
        await self._store.delete(self._result_key)
