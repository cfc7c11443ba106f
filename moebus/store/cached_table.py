"""Small, rarely changed tables that every process caches, so that a request reads them without a round trip."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import structlog
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json, to_json

from moebus.core.errors import build_body_error, build_field_error
from moebus.core.tasks import run_in_background, run_periodically
from moebus.store.protocols import KeyValueStore, StoreUnavailableError
from moebus.store.versions import UNCONDITIONAL, Precondition, compute_version

log = structlog.get_logger()

MAX_ERROR_CHARS = 300
REFRESH_INTERVAL_S = 2.0


def check_name(name: str) -> None:
    """Validate a user-supplied row name."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", name):
        raise build_field_error("name", "use up to 64 letters, digits, dots, dashes and underscores")


class CachedTable[M: BaseModel]:
    """A change is visible at once in the process that made it, and within REFRESH_INTERVAL_S in the others.

    A row that cannot be parsed, or for which `check` raises, is in `unreadable` and affects no other row. Unknown
    fields are ignored and survive an edit. With `strict` they make the row unreadable, and default values are not
    stored, so that an older release refuses only the rows that use a newer field.
    """

    def __init__(
        self,
        store: KeyValueStore,
        name: str,
        model: type[M],
        *,
        strict: bool = False,
        check: Callable[[M], object] = lambda row: None,
    ) -> None:
        self._store = store
        self._key = f"table:{name}"
        self._model = model
        self._strict = strict
        self._validate = check
        self._refresh_lock = asyncio.Lock()
        self._stored: dict[str, bytes] = {}
        self.rows: dict[str, M] = {}  # replaced on every change, so an identity comparison detects changes
        self.unreadable: dict[str, str] = {}  # row name to error message
        self.versions: dict[str, str] = {}  # of every row, readable or not
        self.ever_had_rows = False

    def __contains__(self, name: str) -> bool:
        """Whether the row exists, readable or not."""
        return name in self._stored

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        await self.refresh()
        async with run_in_background(run_periodically(REFRESH_INTERVAL_S, self.refresh)):
            yield

    async def refresh(self) -> None:
        async with self._refresh_lock:  # otherwise a stale read could finish last and overwrite a change
            stored = await self._store.get_fields(self._key)
            if stored != self._stored:
                self._load_rows(stored)

    async def try_refresh(self) -> None:
        """During a store outage, keep the cached rows."""
        with suppress(StoreUnavailableError):
            await self.refresh()

    async def find_row(self, name: str) -> M | None:
        """Also finds a row that another process has only just added."""
        if name not in self._stored and await self._store.get_field(self._key, name) is not None:
            await self.refresh()
        return self.rows.get(name)

    async def put(self, name: str, row: M) -> None:
        await self.update(name, lambda current: row)

    async def update(
        self, name: str, edit: Callable[[M | None], M], precondition: Precondition = UNCONDITIONAL
    ) -> tuple[M, str]:
        """Atomically store `edit(current row)`, and return it with its version. `edit` may be called repeatedly."""
        try:
            while True:
                stored = await self._store.get_field(self._key, name)
                precondition.check_version(name, None if stored is None else compute_version(name, stored))
                current = None if stored is None else self._parse_row(stored)[0]
                row = edit(current)
                document = row.model_dump(mode="json", exclude_defaults=self._strict)
                if stored and current is not None:
                    copy_unknown_fields(from_json(stored), current.model_dump(mode="json"), document)
                if await self._store.swap_field(self._key, name, stored, encoded := to_json(document)):
                    return row, compute_version(name, encoded)
        finally:
            await self.try_refresh()

    async def copy_row(self, source: str, destination: str) -> None:
        """Also copies an unreadable row."""
        await self._store.set_field(self._key, destination, self._stored[source])
        await self.refresh()

    async def remove(self, name: str) -> None:
        await self._store.delete_field(self._key, name)
        await self.refresh()

    def _load_rows(self, stored: dict[str, bytes]) -> None:
        rows, unreadable = {}, {}
        for name, encoded in sorted(stored.items()):
            if encoded == self._stored.get(name):
                row, error = self.rows.get(name), self.unreadable.get(name, "")
            else:
                row, error = self._parse_row(encoded)
                if row is None:
                    log.error("a stored row is unreadable, and is not used", table=self._key, row=name, error=error)
            if row is None:
                unreadable[name] = error
            else:
                rows[name] = row
        self.rows, self.unreadable, self._stored = rows, unreadable, stored
        self.versions = {name: compute_version(name, encoded) for name, encoded in stored.items()}
        self.ever_had_rows |= bool(stored)

    def _parse_row(self, encoded: bytes) -> tuple[M | None, str]:
        """The row, or None and an error message."""
        try:
            row = self._model.model_validate_json(encoded, extra=None if self._strict else "ignore")
            self._validate(row)
        except Exception as error:  # noqa: BLE001 - one invalid row must not disable the table
            reason = build_body_error(error) if isinstance(error, ValidationError) else error
            return None, str(reason)[:MAX_ERROR_CHARS]
        return row, ""


def copy_unknown_fields(stored: Any, known: Any, edited: Any) -> None:
    """Add to `edited` the fields, at any depth, that `stored` has and `known` (`stored` as parsed here) lacks."""
    if all(isinstance(value, dict) for value in (stored, known, edited)):
        for name, value in stored.items():
            if name not in known:
                edited.setdefault(name, value)
            elif name in edited:
                copy_unknown_fields(value, known[name], edited[name])
    elif all(isinstance(value, list) for value in (stored, known, edited)):
        # An unchanged item is found wherever it has moved. A changed one is identified only by its index.
        pairs = [
            (stored_item, known_item, edited[edited.index(known_item) if known_item in edited else index])
            for index, (stored_item, known_item) in enumerate(zip(stored, known, strict=False))
            if known_item in edited or (len(edited) == len(known) and edited[index] not in known)
        ]
        for pair in pairs:
            copy_unknown_fields(*pair)
