"""Templates and profiles by name, from the operator's files and from the API."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import structlog

from moebus.config.loader import load_file
from moebus.config.profile import Profile
from moebus.config.template import Template
from moebus.core.errors import MoebusError, SetupError, build_field_error
from moebus.core.tasks import run_in_background, run_periodically
from moebus.store.cached_table import CachedTable, check_name
from moebus.store.protocols import KeyValueStore
from moebus.store.versions import UNCONDITIONAL, Precondition

log = structlog.get_logger()

RELOAD_INTERVAL_S = 1.0
PUBLIC_OWNER = ""  # the owner of the entries that every key may use
# Enabling one sends text to a store or to the web, so a save without a version must set it explicitly.
DATA_FLAGS = ("enable_cache", "enable_graphrag", "enable_web_research")


@dataclass(slots=True, frozen=True)
class CatalogEntry[D: (Template, Profile)]:
    name: str
    document: D
    owner: str = PUBLIC_OWNER
    read_only: bool = False
    version: str | None = None  # None if it is read-only


class Catalog[D: (Template, Profile)]:
    """Precedence: files, shared entries, an owner's entries. `check` raises MoebusError for an invalid document."""

    def __init__(
        self, model: type[D], configured: Mapping[str, Path | D], store: KeyValueStore, check: Callable[[D], None]
    ) -> None:
        self._model: type[D] = model
        self._validate: Callable[[D], None] = check
        self._configured: Mapping[str, Path | D] = configured
        self._saved: CachedTable[D] = CachedTable(store, model.__name__.lower(), model)
        self._file_versions: dict[str, tuple[int, int] | None] = {}
        self._read_only: dict[str, D] = {name: self._load_document(name) for name in configured}

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with self._saved.lifespan(), run_in_background(run_periodically(RELOAD_INTERVAL_S, self.reload_files)):
            yield

    def get(self, name: str, owner: str = PUBLIC_OWNER) -> D | None:
        saved = {} if "/" in name else self._saved.rows  # or "a/team" would resolve under the owner "team/bob"
        shared = f"{name}/"  # a shared entry shadows the owner's, even if it is unreadable
        return self._read_only.get(name) or saved.get(shared if shared in self._saved else shared + owner)

    async def refresh(self) -> None:
        """Read other processes' changes now, if the store is available."""
        await self._saved.try_refresh()

    def list_unreadable(self, owner: str | None) -> list[dict[str, str]]:
        """The unreadable entries of `owner`, or of all owners if it is None."""
        rows = []
        for key, error in self._saved.unreadable.items():
            name, _, saved_by = key.partition("/")
            if owner in (None, saved_by):
                rows.append({"name": name, "owner": saved_by, "error": error})
        return rows

    def list_entries(self, owner: str | None) -> list[CatalogEntry[D]]:
        """The entries that `owner` can use, or all entries if it is None."""
        entries = [CatalogEntry(name, document, read_only=True) for name, document in self._read_only.items()]
        for key, document in self._saved.rows.items():
            name, _, saved_by = key.partition("/")
            if owner is None or (saved_by in (PUBLIC_OWNER, owner) and self.get(name, owner) is document):
                entries.append(CatalogEntry(name, document, saved_by, version=self._saved.versions[key]))
        return entries

    def validate_save(self, name: str, owner: str, document: D, precondition: Precondition = UNCONDITIONAL) -> None:
        """Raise the error that `save` would raise."""
        check_name(name)
        if name == "auto":
            raise build_field_error("name", "'auto' stands for the default template; use another")
        if name in self._read_only or (owner != PUBLIC_OWNER and f"{name}/" in self._saved):
            raise MoebusError("conflict", f"'{name}' is read-only. Save your copy under another name.")
        self._validate(document)
        precondition.check_version(f"{name}/{owner}", self._saved.versions.get(f"{name}/{owner}"))

    async def save(
        self, name: str, owner: str, document: D, precondition: Precondition = UNCONDITIONAL
    ) -> CatalogEntry[D]:
        def replace_document(current: D | None) -> D:
            if precondition.has_version or not isinstance(current, Template):
                return document
            omitted = set(DATA_FLAGS) - document.model_fields_set
            return document.model_copy(update={flag: getattr(current, flag) for flag in omitted})

        self.validate_save(name, owner, document)
        saved, version = await self._saved.update(f"{name}/{owner}", replace_document, precondition)
        return CatalogEntry(name, saved, owner, version=version)

    async def remove(self, name: str, owner: str, precondition: Precondition = UNCONDITIONAL) -> None:
        await self._saved.refresh()
        if f"{name}/{owner}" in self._saved:
            precondition.check_version(f"{name}/{owner}", self._saved.versions[f"{name}/{owner}"])
            await self._saved.remove(f"{name}/{owner}")
        elif self.get(name):
            raise MoebusError("conflict", f"'{name}' is read-only.")
        else:
            raise MoebusError("not_found", f"There is no {self._model.__name__.lower()} '{name}'.")

    async def reload_files(self) -> None:
        """Reload modified files. An invalid file is logged, and its last valid version stays in use."""
        for name, source in self._configured.items():
            if isinstance(source, Path) and _get_file_version(source) != self._file_versions[name]:
                try:
                    self._read_only[name] = self._load_document(name)
                    log.info("reloaded", file=str(source))
                except SetupError as error:
                    log.error("invalid file not reloaded, keeping the last valid version", error=str(error))

    def _load_document(self, name: str) -> D:
        source = self._configured[name]
        if isinstance(source, Path):
            self._file_versions[name] = _get_file_version(source)
            document, error_prefix = load_file(self._model, source), f"{source}: "
        else:
            document, error_prefix = source, f"{self._model.__name__.lower()}s.{name}."
        try:
            self._validate(document)
        except MoebusError as error:
            raise SetupError(f"{error_prefix}{error}") from None
        return document


def _get_file_version(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size
